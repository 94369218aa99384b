"""loss = (score - label)^2 / 2, for ratings and amounts. A score is the prediction."""

import math
from typing import TYPE_CHECKING, Any

from numpy import float32 as f32

from fmstream.objectives.base import Objective

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class Squared(Objective):
    metric = "rmse"

    @staticmethod
    def loss(score: Any, label: Any) -> Any:
        return f32(0.5) * (score - label) * (score - label)

    @staticmethod
    def gradient(score: Any, label: Any) -> Any:
        return score - label

    @staticmethod
    def curvature(score: Any, label: Any) -> Any:
        return f32(1)

    def link(self, score: Any) -> Any:
        return score

    def onnx_link(self, graph: "Graph", score: "Value") -> "Value":
        return score

    def score_of(self, mean: float) -> float:
        return mean

    def score_error(self, mean: float, variance: float, rows: int) -> tuple[float, float]:
        return mean, math.sqrt(variance / rows)

    def metric_of(self, mean_loss: float) -> float:
        return math.sqrt(2 * mean_loss)

    def label_scaling(self, mean: float, variance: float) -> tuple[float, float]:
        return mean, math.sqrt(variance) or 1.0


OBJECTIVE = Squared()
