"""loss = log(1 + exp(score)) - label * score, for clicks. A score is log odds."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32

from fmstream.objectives.base import Objective

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

LOWEST_SCORE = -700.0  # Below it, exp overflows a float64.
RAREST = 1e-9


class Logistic(Objective):
    metric = "log_loss"
    lowest_label = 0
    classifies = True

    @staticmethod
    def loss(score: Any, label: Any) -> Any:
        softplus = np.log(f32(1) + np.exp(-np.abs(score))) + np.maximum(score, f32(0))
        return softplus - label * score

    @staticmethod
    def gradient(score: Any, label: Any) -> Any:
        # From the exponential that the loss takes too, which the compiler then takes once.
        odds = np.exp(-np.abs(score))
        above_half = f32(1) / (f32(1) + odds)
        return np.maximum(odds, f32(score >= 0)) * above_half - label

    @staticmethod
    def curvature(score: Any, label: Any) -> Any:
        odds = np.exp(-np.abs(score))
        return odds / ((f32(1) + odds) * (f32(1) + odds))

    def link(self, score: Any) -> Any:
        if isinstance(score, float):
            return 1 / (1 + math.exp(-max(score, LOWEST_SCORE)))
        return 1 / (1 + np.exp(-np.maximum(score, LOWEST_SCORE)))

    def onnx_link(self, graph: "Graph", score: "Value") -> "Value":
        # Spelled out, as onnxruntime's Sigmoid is an approximation.
        return graph.Reciprocal(graph.Add(graph.Exp(graph.Neg(score)), 1.0))

    def score_of(self, mean: float) -> float:
        rate = min(max(mean, RAREST), 1 - RAREST)
        return math.log(rate / (1 - rate))

    def score_error(self, mean: float, variance: float, rows: int) -> tuple[float, float]:
        rate = (mean * rows + 0.5) / (rows + 1)
        return self.score_of(rate), (rows * rate * (1 - rate)) ** -0.5

    def penalty_scale(self, mean: float, variance: float) -> float:
        return min(1.0, 6 * variance)


OBJECTIVE = Logistic()
