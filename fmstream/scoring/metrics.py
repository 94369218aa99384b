"""Weighted metrics over any number of rows, in a fixed amount of memory."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import LABEL, WEIGHT, Block
from fmstream.kernels.losses import LOSSES

Floats = NDArray[np.float64]
LOG_ODDS = 16  # The histogram spans this either side of zero.
BUCKETS = 1 << 18
CURVE_POINTS = 100


class Scored(NamedTuple):
    scores: Floats
    labels: Floats
    weights: Floats

    @staticmethod
    def of(block: Block, scores: Floats, negatives_kept: float = 1.0) -> "Scored":
        """Negatives that were sampled weigh as much as those that they stand for."""
        labels, weights = (block.column(word).astype(np.float64) for word in (LABEL, WEIGHT))
        if negatives_kept < 1:
            whole = labels + (1 - labels) / negatives_kept
            labels, weights = labels / whole, weights * whole
        return Scored(scores, labels, weights)

    def losses(self, binary: bool) -> Floats:
        """Each row's log loss or squared error, unweighted."""
        scores, labels, _ = self
        if not binary:
            return (scores - labels) ** 2
        losses: Floats = np.log1p(np.exp(-np.abs(scores))) + np.maximum(scores, 0) - labels * scores
        return losses

    def loss(self, binary: bool) -> float:
        """Log loss, or RMSE."""
        mean = float(np.average(self.losses(binary), weights=self.weights))
        return mean if binary else math.sqrt(mean)


def entropy(rate: float) -> float:
    return -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)


def loss_name(binary: bool) -> str:
    return "log_loss" if binary else "rmse"


class Metrics:
    """AUC comes from a histogram of log odds: rows in one bucket count as tied."""

    def __init__(self, loss: str, buckets: int = BUCKETS) -> None:
        self.loss, self.binary, self.rows = loss, LOSSES[loss].binary, 0
        # Sums of weight times: 1, loss, label, prediction, absolute error.
        self.sums = np.zeros(5)
        self.spread = 0.0  # Of the labels about their mean.
        self.histogram = np.zeros((2, buckets * self.binary))  # Negatives, then positives.

    def add(self, scored: Scored) -> None:
        scores, labels, weights = scored
        if not weights.any():
            return
        predictions = LOSSES[self.loss].link(scores)
        terms = (1, scored.losses(self.binary), labels, predictions, np.abs(predictions - labels))
        sums = np.array([(weights * term).sum() for term in terms])
        spread = (weights * (labels - sums[2] / sums[0]) ** 2).sum()
        self._absorb(len(scores), sums, spread)
        if self.binary:
            count = self.histogram.shape[1]
            buckets = np.clip((scores / LOG_ODDS + 1) * (count / 2), 0, count - 1).astype(np.intp)
            np.add.at(self.histogram[0], buckets, weights * (1 - labels))
            np.add.at(self.histogram[1], buckets, weights * labels)

    def _absorb(self, rows: int, sums: Floats, spread: float) -> None:
        if self.sums[0] and sums[0]:
            gap = sums[2] / sums[0] - self.sums[2] / self.sums[0]
            spread += gap**2 * sums[0] * self.sums[0] / (sums[0] + self.sums[0])
        self.rows, self.sums, self.spread = self.rows + rows, self.sums + sums, self.spread + spread

    def merge(self, other: "Metrics") -> "Metrics":
        self._absorb(other.rows, other.sums, other.spread)
        self.histogram = self.histogram + other.histogram
        return self

    def constant_loss(self, constant: float | None = None) -> float:
        """The loss of predicting one number for every row: by default, their own mean."""
        mean = float(self.sums[2] / self.sums[0])
        constant = mean if constant is None else constant
        if not self.binary:
            return math.sqrt(self.spread / self.sums[0] + (mean - constant) ** 2)
        constant = min(max(constant, 1e-12), 1 - 1e-12)
        return -mean * math.log(constant) - (1 - mean) * math.log(1 - constant)

    def _filled(self) -> tuple[NDArray[np.intp], Floats, Floats]:
        filled = np.flatnonzero(self.histogram[0] + self.histogram[1] > 0)
        return filled, self.histogram[0, filled], self.histogram[1, filled]

    def summary(self) -> dict[str, Any]:
        """What is undefined, such as the AUC of one class, is None."""
        weight = float(self.sums[0])
        loss, label, prediction, error = (self.sums[1:] / (weight or 1)).tolist()
        if self.binary:
            _, negatives, positives = self._filled()
            pairs = negatives.sum() * positives.sum()
            ordered = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
            particular = {
                "log_loss": loss,
                "auc": float(ordered / pairs) if pairs else None,
                "normalised_entropy": loss / entropy(label) if pairs and entropy(label) else None,
                "calibration": prediction / label if label else None,
            }
        else:
            particular = {"rmse": math.sqrt(loss), "mae": error}
        values = {**particular, "mean_label": label, "mean_prediction": prediction}
        return {"rows": self.rows, **(values if weight else dict.fromkeys(values))}

    def curve(self) -> dict[str, list[float]]:
        """From high scores to low, in equal steps of weight: enough for ROC and calibration."""
        filled, negatives, positives = (values[::-1] for values in self._filled())
        if not len(filled):
            return {}
        weights = negatives + positives
        scores = ((filled + 0.5) * 2 / self.histogram.shape[1] - 1) * LOG_ODDS
        steps = (np.cumsum(weights) - weights) * CURVE_POINTS // weights.sum()
        starts = np.flatnonzero(np.diff(steps, prepend=-1))
        predicted = weights * LOSSES[self.loss].link(scores)
        parts = {"negatives": negatives, "positives": positives, "predicted": predicted}
        return {
            name: [float(f"{total:.5g}") for total in np.add.reduceat(values, starts)]
            for name, values in parts.items()
        }
