"""Weighted metrics over any number of rows, in a fixed amount of memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import WEIGHT, Block
from fmstream.objectives import Objective

Floats = NDArray[np.float64]
Figures = dict[str, float | int | None]  # What is undefined, such as one class's AUC, is None.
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
        labels, weights = block.labels, block.column(WEIGHT).astype(np.float64)
        if negatives_kept < 1:
            whole = labels + (1 - labels) / negatives_kept
            labels, weights = labels / whole, weights * whole
        return Scored(scores, labels, weights)

    def losses(self, objective: Objective) -> Floats:
        """Each row's, unweighted."""
        losses: Floats = objective.loss(self.scores, self.labels)
        return losses

    def metric(self, objective: Objective) -> float:
        return objective.metric_of(float(np.average(self.losses(objective), weights=self.weights)))


@dataclass
class _Sums:
    """Over rows, of their weight times each of these."""

    weight: float = 0.0
    loss: float = 0.0
    label: float = 0.0
    prediction: float = 0.0
    absolute_error: float = 0.0
    constant_loss: float = 0.0  # Of predicting the rows' own mean label.

    @property
    def mean_label(self) -> float:
        return self.label / self.weight

    def loss_at(self, objective: Objective, constant: float) -> float:
        """Another constant adds as much loss as it would if every label were the mean."""
        if not self.weight:
            return 0.0
        mean = np.float64(self.mean_label)
        theirs, own = (np.float64(objective.score_of(value)) for value in (constant, mean))
        excess = objective.loss(theirs, mean) - objective.loss(own, mean)
        return self.constant_loss + self.weight * float(excess)

    def plus(self, other: "_Sums", objective: Objective) -> "_Sums":
        both = _Sums(**{name: value + vars(other)[name] for name, value in vars(self).items()})
        if both.weight:
            parts = (part.loss_at(objective, both.mean_label) for part in (self, other))
            both.constant_loss = sum(parts)
        return both


class Metrics:
    """AUC comes from a histogram of log odds: rows in one bucket count as tied."""

    def __init__(self, objective: Objective, buckets: int = BUCKETS) -> None:
        """Without buckets there is no AUC, and rows are added much sooner."""
        self.objective, self.rows, self._sums = objective, 0, _Sums()
        # Negatives, then positives.
        self._histogram = np.zeros((2, buckets if objective.classifies else 0))

    def add(self, scored: Scored) -> Floats:
        """Returns each row's loss."""
        objective, (scores, labels, weights) = self.objective, scored
        losses = scored.losses(objective)
        if not weights.any():
            return losses

        def weighted(values: Floats) -> float:
            return float(np.einsum("i,i", weights, values))

        predictions = objective.link(scores)
        sums = _Sums(
            weight=float(weights.sum()),
            loss=weighted(losses),
            label=weighted(labels),
            prediction=weighted(predictions),
            absolute_error=weighted(np.abs(predictions - labels)),
        )
        constant = np.float64(objective.score_of(sums.mean_label))
        sums.constant_loss = weighted(objective.loss(constant, labels))
        self.rows, self._sums = self.rows + len(scores), self._sums.plus(sums, objective)
        if count := self._histogram.shape[1]:
            buckets = np.clip((scores / LOG_ODDS + 1) * (count / 2), 0, count - 1).astype(np.intp)
            np.add.at(self._histogram[0], buckets, weights * (1 - labels))
            np.add.at(self._histogram[1], buckets, weights * labels)
        return losses

    def merge(self, other: "Metrics") -> "Metrics":
        self.rows += other.rows
        self._sums = self._sums.plus(other._sums, self.objective)
        self._histogram = self._histogram + other._histogram
        return self

    @property
    def value(self) -> float:
        """The objective's own metric."""
        return self.objective.metric_of(self._sums.loss / self._sums.weight)

    def constant_value(self, constant: float | None = None) -> float:
        """The metric of predicting one number for every row: by default, their own mean."""
        sums = self._sums
        loss = sums.loss_at(self.objective, sums.mean_label if constant is None else constant)
        return self.objective.metric_of(max(loss, 0.0) / sums.weight)

    def _filled(self) -> tuple[NDArray[np.intp], Floats, Floats]:
        filled = np.flatnonzero(self._histogram[0] + self._histogram[1] > 0)
        return filled, self._histogram[0, filled], self._histogram[1, filled]

    def _ranking_figures(self) -> Figures:
        _, negatives, positives = self._filled()
        pairs = negatives.sum() * positives.sum()
        if not pairs:
            return {"auc": None, "normalised_entropy": None}
        ordered = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
        entropy = self._sums.loss / self._sums.constant_loss
        return {"auc": float(ordered / pairs), "normalised_entropy": entropy}

    def summary(self) -> Figures:
        objective, sums = self.objective, self._sums
        weight = sums.weight or 1
        figures: Figures = {objective.metric: objective.metric_of(sums.loss / weight)}
        if objective.classifies:
            figures |= self._ranking_figures()
        else:
            figures["mae"] = sums.absolute_error / weight
        if objective.counts_events:
            figures["calibration"] = sums.prediction / sums.label if sums.label else None
        figures |= {"mean_label": sums.label / weight, "mean_prediction": sums.prediction / weight}
        return {"rows": self.rows, **(figures if sums.weight else dict.fromkeys(figures))}

    def curve(self) -> dict[str, list[float]]:
        """From high scores to low, in equal steps of weight: enough for ROC and calibration."""
        filled, negatives, positives = (values[::-1] for values in self._filled())
        if not len(filled):
            return {}
        weights = negatives + positives
        scores = ((filled + 0.5) * 2 / self._histogram.shape[1] - 1) * LOG_ODDS
        steps = (np.cumsum(weights) - weights) * CURVE_POINTS // weights.sum()
        starts = np.flatnonzero(np.diff(steps, prepend=-1))
        predicted = weights * self.objective.link(scores)
        parts = {"negatives": negatives, "positives": positives, "predicted": predicted}
        return {
            name: [float(f"{total:.5g}") for total in np.add.reduceat(values, starts)]
            for name, values in parts.items()
        }
