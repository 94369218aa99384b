"""Hold a new partition against recent ones, before anything is learned from it.

A gate compares two models on the same rows, so it cannot see a fault that is in all the rows.
Every bound here is the range of recent history, widened by a margin and by sampling noise.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fmstream.features.schema import Schema
from fmstream.kernels.blocks import FIELD, HEADER, ID
from fmstream.kernels.vocabulary import ABSENT, RARE_INDEX
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.state.parameters import Parameters
from fmstream.state.vocabulary import KeyTable, fields_of, indices_of, within_regions
from fmstream.training.data.ids import KeyedRows
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import true_mean

Profile = dict[str, Any]

SAMPLE_ROWS, HISTORY, SETTLED = 30_000, 14, 3
ERRORS = 4  # Standard errors.
ROW_FACTOR, LABEL_MARGIN, SHARE_MARGIN, LOSS_FACTOR, LEAST_SKILL = 5, 0.5, 0.25, 1.5, 0.15


def _ids_of(rows: KeyedRows, schema: Schema, number: int) -> np.ndarray:
    """A field's values, as places in the rows' keys."""
    if schema.fields[number].single_valued:
        return rows.block.records[:, HEADER + number]
    return rows.block.entries[rows.block.entries[:, FIELD] == number, ID]


def model_view(parameters: Parameters, sample: KeyedRows, negatives_kept: float) -> Profile:
    """How the rows look to a model that has not learned them."""
    spec, vocabulary, unseen = parameters.spec, parameters.vocabulary, {}
    keys = within_regions(sample.keys, vocabulary.sizes)
    is_unseen = (vocabulary.find(keys) == ABSENT) & (
        KeyTable(parameters.pending.keys).find(keys) == ABSENT
    )
    is_unseen |= indices_of(keys) == RARE_INDEX
    # To a column that was just added every value is new.
    known = np.append(vocabulary.fields, fields_of(parameters.pending.keys))
    was_met = np.bincount(known) > 1
    for number, field in enumerate(spec.schema.fields):
        ids = _ids_of(sample, spec.schema, number)
        # One new value, such as a month, says nothing.
        if field.hashed and was_met[number] and len(ids) and np.ptp(ids):
            unseen[field.name] = float(is_unseen[ids].mean())
    block = sample.under(vocabulary)
    scored = Scored.of(block, parameters.scorer.scores(block), negatives_kept)
    metrics = Metrics(spec.objective, buckets=0)
    metrics.add(scored)
    constant, varied = metrics.constant_value(), np.ptp(scored.labels) and np.ptp(scored.scores)
    return {
        "unseen": unseen,
        "loss": scored.metric(spec.objective),
        "relative_loss": scored.metric(spec.objective) / constant if varied else None,
        "skill": float(np.corrcoef(scored.scores, scored.labels)[0, 1]) if varied else None,
    }


def _missing_shares(schema: Schema, rows: KeyedRows) -> dict[str, float]:
    shares, sample = {}, rows.block
    for number, field in enumerate(schema.fields):
        if field.single_valued and field.missing_code is not None:
            is_missing = indices_of(rows.keys)[_ids_of(rows, schema, number)] == field.missing_code
            shares[field.name] = float(is_missing.mean())
        elif not field.single_valued:
            entries = np.flatnonzero(sample.entries[:, FIELD] == number)
            filled = np.unique(sample.starts.searchsorted(entries, "right"))
            shares[field.name] = 1 - len(filled) / sample.rows
    return shares


def profile_of(
    parameters: Parameters,
    stats: DatasetStats,
    sample: KeyedRows,
    negatives_kept: float,
    trained: bool,
) -> Profile:
    """`level` is the mean label as log odds, or in deviations; `error` is its standard error."""
    spec, mean, rows = parameters.spec, true_mean(stats, negatives_kept), stats.rows
    level, error = spec.objective.score_error(stats.mean, stats.variance, rows)
    level, error = level / spec.label_scale + math.log(negatives_kept), error / spec.label_scale
    rows = round(rows * stats.mean / mean if mean and negatives_kept < 1 else rows / negatives_kept)
    return {
        "rows": rows,
        "sampled": sample.rows,
        "mean": mean,
        "level": level,
        "error": error,
        "missing": _missing_shares(spec.schema, sample),
        **(model_view(parameters, sample, negatives_kept) if trained else {}),
    }


def recent(profiles: list[Profile]) -> list[Profile]:
    """The last ones, since the last change that the user accepted."""
    start = max((place for place, p in enumerate(profiles) if p.get("accepted")), default=0)
    return profiles[start:][-HISTORY:]


def faults(new: Profile, history: list[Profile], whole: bool, dated: bool) -> list[str]:
    """`whole` is false for late files, whose number of rows says nothing."""
    counts = [profile["rows"] for profile in history if not profile.get("late")]
    return [
        *(_row_faults(new["rows"], counts, dated) if whole and counts else ()),
        *_label_faults(new, history),
        *_missing_faults(new, history),
        *_unseen_faults(new, history),
        *_loss_faults(new, history),
    ]


def _row_faults(rows: int, counts: list[int], dated: bool) -> Iterator[str]:
    settled = len(counts) >= SETTLED  # A log's first day is often a part of one.
    if ((settled or dated) and rows * ROW_FACTOR < min(counts)) or (
        settled and rows > ROW_FACTOR * max(counts)
    ):
        yield f"its row count is {rows:,}, against {min(counts):,} to {max(counts):,} lately"


def _label_faults(new: Profile, history: list[Profile]) -> Iterator[str]:
    if not history:
        return
    gaps = [new["level"] - old["level"] for old in history]
    allowed = [LABEL_MARGIN + ERRORS * math.hypot(new["error"], old["error"]) for old in history]
    typical = int(np.argmin(allowed))
    outside = min(gaps) > LABEL_MARGIN or max(gaps) < -LABEL_MARGIN
    if outside and abs(gaps[typical]) > allowed[typical]:
        means = [old["mean"] for old in history]
        usual = f"{min(means):.4g} to {max(means):.4g}"
        yield f"its label rate is {new['mean']:.4g}, against {usual} lately"


def _share_noise(new: Profile) -> float:
    return float(ERRORS * 0.5 / new["sampled"] ** 0.5)


def _missing_faults(new: Profile, history: list[Profile]) -> Iterator[str]:
    margin = SHARE_MARGIN + _share_noise(new)
    for name, share in new["missing"].items():
        shares = [old["missing"][name] for old in history if name in old["missing"]]
        if shares and not min(shares) - margin <= share <= max(shares) + margin:
            usual = f"{min(shares):.0%} to {max(shares):.0%}"
            yield f"column '{name}' is missing in {share:.0%} of rows, against {usual} lately"


def _unseen_faults(new: Profile, history: list[Profile]) -> Iterator[str]:
    for name, share in new.get("unseen", {}).items():
        shares = [old["unseen"][name] for old in history if name in old.get("unseen", {})]
        if shares:
            # Ids turn over daily. Until history shows how fast, only a clean break counts.
            usual = max(shares) if len(shares) < SETTLED else float(np.median(shares))
            part = 0.9 if len(shares) < SETTLED else 0.75
            margin = max(SHARE_MARGIN, part * (1 - usual), _share_noise(new))
            if share > usual + margin:
                yield (
                    f"{share:.0%} of the values in column '{name}' were never seen, against "
                    f"{usual:.0%} lately: has their format changed?"
                )


def _loss_faults(new: Profile, history: list[Profile]) -> Iterator[str]:
    past = [old for old in history if old.get("skill") is not None]
    if new.get("skill") is None or not past:
        return
    noise = ERRORS / new["sampled"] ** 0.5
    skill, loss = (
        float(np.median([old[key] for old in past])) for key in ("skill", "relative_loss")
    )
    lost_skill = new["skill"] < min(LEAST_SKILL * skill, skill - 2 * noise)
    worst = LOSS_FACTOR * max(loss, 0.5) * (1 + noise + ERRORS * new["error"])
    if lost_skill or new["relative_loss"] > worst:
        yield (
            f"the live model's loss on it is {new['relative_loss']:.2f} of a constant's, against "
            f"{loss:.2f} lately: are its labels {'flipped' if new['skill'] < -noise else 'right'}?"
        )
