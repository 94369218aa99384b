"""All that the rest of the code may ask of a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy import float32 as f32

from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import Pointer

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class Objective(ABC):
    """A *score* is what the model adds up, and the *link* turns it into a prediction.

    `loss` and its derivatives are written with NumPy's functions and float32 constants, so that the
    same lines serve kernels and arrays.
    """

    metric: str  # The name under which `metric_of` is reported.
    label_meaning = "a finite number"  # For errors.
    lowest_label = -math.inf
    classifies = False  # Labels are shares of one of two classes, so there is an AUC.

    @staticmethod
    @abstractmethod
    def loss(score: Any, label: Any) -> Any:
        """Least, on average, where the prediction is the mean label."""

    @staticmethod
    @abstractmethod
    def gradient(score: Any, label: Any) -> Any:
        """The derivative of `loss` in the score."""

    @staticmethod
    @abstractmethod
    def curvature(score: Any, label: Any) -> Any:
        """The derivative of `gradient` in the score, or more. It bounds a batch's step."""

    @abstractmethod
    def link(self, score: Any) -> Any:
        """For a float or an array."""

    @abstractmethod
    def onnx_link(self, graph: "Graph", score: "Value") -> "Value": ...

    @abstractmethod
    def score_of(self, mean: float) -> float:
        """The inverse of the link, kept finite. Of the mean label, it is the first bias."""

    @abstractmethod
    def score_error(self, mean: float, variance: float, rows: int) -> tuple[float, float]:
        """The score of some rows' mean label, and its standard error."""

    def metric_of(self, mean_loss: float) -> float:
        return mean_loss

    def label_scaling(self, mean: float, variance: float) -> tuple[float, float]:
        """The shift and the scale that labels and scores are learned without."""
        return 0.0, 1.0

    def loss_unit(self, mean: float) -> float:
        """Training divides the loss by this, so that one range of rates fits all data."""
        return 1.0

    def penalty_scale(self, mean: float, variance: float) -> float:
        """Multiplies the default penalties, which must shrink where gradients do."""
        return 1.0

    @property
    def counts_events(self) -> bool:
        """Whether a prediction is a rate, so that predicted over observed means something."""
        return self.lowest_label == 0

    def batch_gradients(self) -> Callable[..., Any]:
        """Build the kernels' step. An objective whose rows compete overrides it."""
        loss, gradient, curvature = map(inline, (self.loss, self.gradient, self.curvature))

        @inline
        def gradients_of(
            scores: Pointer,
            labels: Pointer,
            weights: Pointer,
            rows: int,
            gradients: Pointer,
            curvatures: Pointer,
        ) -> Any:
            """Write each row's weighted derivatives, and return the weighted sum of losses."""
            summed = f32(0)
            for row in range(rows):
                score, label, weight = scores[row], labels[row], weights[row]
                gradients[row] = gradient(score, label) * weight
                curvatures[row] = curvature(score, label) * weight
                summed += loss(score, label) * weight
            return summed

        return gradients_of
