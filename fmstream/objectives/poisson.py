"""loss = mean - label + label * log(label / mean), for counts. A score is log(mean).

That is half the Poisson deviance, which is zero for an exact prediction.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32

from fmstream.objectives.base import Objective

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

HIGHEST_SCORE = f32(40)  # The square of its exponential still fits a float32.
LEAST_MEAN = f32(1e-9)


class Poisson(Objective):
    metric = "poisson_deviance"
    label_meaning = "a count, 0 or more"
    lowest_label = 0

    @staticmethod
    def loss(score: Any, label: Any) -> Any:
        score = np.minimum(score, HIGHEST_SCORE)
        return np.exp(score) - label + label * (np.log(np.maximum(label, LEAST_MEAN)) - score)

    @staticmethod
    def gradient(score: Any, label: Any) -> Any:
        return np.exp(np.minimum(score, HIGHEST_SCORE)) - label

    @staticmethod
    def curvature(score: Any, label: Any) -> Any:
        # A step up from too low a score meets the curvature at the label.
        return np.maximum(np.exp(np.minimum(score, HIGHEST_SCORE)), label)

    def link(self, score: Any) -> Any:
        if isinstance(score, float):
            return math.exp(min(score, float(HIGHEST_SCORE)))
        return np.exp(np.minimum(score, HIGHEST_SCORE))

    def onnx_link(self, graph: "Graph", score: "Value") -> "Value":
        return graph.Exp(graph.Min(score, float(HIGHEST_SCORE)))

    def score_of(self, mean: float) -> float:
        return math.log(max(mean, float(LEAST_MEAN)))

    def score_error(self, mean: float, variance: float, rows: int) -> tuple[float, float]:
        mean += 0.5 / rows
        return math.log(mean), math.sqrt(max(variance, mean) / rows) / mean

    def metric_of(self, mean_loss: float) -> float:
        return 2 * mean_loss

    def loss_unit(self, mean: float) -> float:
        return max(1.0, mean)  # The loss's curvature.

    def penalty_scale(self, mean: float, variance: float) -> float:
        return min(1.0, 6 * mean) / self.loss_unit(mean)


OBJECTIVE = Poisson()
