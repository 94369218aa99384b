"""Compare a candidate with the live model, on rows that neither has learned."""

import math
from typing import Any

import numpy as np

from fmstream.scoring.metrics import Scored
from fmstream.state.scorer import Scorer
from fmstream.training.data.ids import KeyedRows

ERRORS = 3  # Standard errors.
CALIBRATION_MARGIN = 0.1  # Of the mean label; for squared loss, of the labels' deviation.


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    shares = weights / weights.sum()
    mean = float((shares * values).sum())
    return mean, math.sqrt(((shares * (values - mean)) ** 2).sum())


def judge(
    candidate: Scorer, live: Scorer, rows: KeyedRows, negatives_kept: float, tolerance: float
) -> tuple[dict[str, Any], list[str]]:
    """The figures, and the reasons to reject the candidate. No reasons means that it passes."""
    spec, reasons = candidate.spec, []
    ours, theirs = (
        Scored.of(rows.block, model.scores(rows.under(model.vocabulary)), negatives_kept)
        for model in (candidate, live)
    )
    loss, live_loss = ours.metric(spec.objective), theirs.metric(spec.objective)
    base, _ = _mean_and_error(theirs.losses(spec.objective), ours.weights)
    excess, error = _mean_and_error(
        ours.losses(spec.objective) - theirs.losses(spec.objective), ours.weights
    )
    metric_of = spec.objective.metric_of
    if not metric_of(max(base + excess - ERRORS * error, 0)) <= (1 + tolerance) * metric_of(base):
        reasons.append(f"its loss is {loss:.5f}, against {live_loss:.5f} for the live model")

    observed, _ = _mean_and_error(ours.labels, ours.weights)
    (bias, error), (live_bias, _) = (
        _mean_and_error(candidate.link(scored.scores) - scored.labels, ours.weights)
        for scored in (ours, theirs)
    )
    if (
        spec.objective.counts_events
    ):  # A few clicks say little, whatever their sample variance says.
        error = max(error, math.sqrt(max(observed + bias, 0) / rows.rows * negatives_kept))
    margin = CALIBRATION_MARGIN * (observed if spec.objective.counts_events else spec.label_scale)
    if abs(bias) > max(margin + ERRORS * error, abs(live_bias) + margin / 2):
        reasons.append(
            f"it predicts {observed + bias:.4g} on average where {observed:.4g} is observed"
        )
    figures = {
        "rows": rows.rows,
        "loss": loss,
        "live_loss": live_loss,
        "calibration": 1 + bias / observed if observed else None,
        "live_calibration": 1 + live_bias / observed if observed else None,
    }
    return figures, reasons
