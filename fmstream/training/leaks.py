"""Notice a column that gives the label away. It is reported and kept: only the user can know."""

import numpy as np
from numpy.typing import NDArray

from fmstream.features.schema import Field
from fmstream.kernels.blocks import ENTRY_COUNT, FIELD, HEADER
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import indices_of
from fmstream.training.data.ids import KeyedRows

SUSPICIOUS = 0.9  # Of the label's variance.
LEAK_ROWS = 8000
# A column is filled for one class alone if it covers this much of it, and chance is ruled out.
LEAST_COVER, MOST_CHANCE = 0.25, 1e-9


def _explained(ids: np.ndarray, labels: np.ndarray) -> float:
    """Predict each row's label from the other rows that share its value."""
    labels, values = labels - labels.mean(), np.unique(ids, return_inverse=True)[1]
    others = np.bincount(values)[values] - 1
    guesses = (np.bincount(values, labels)[values] - labels) / np.maximum(others, 1)
    return float(1 - ((labels - guesses) ** 2).mean() / labels.var())


def _filled(field: Field, number: int, rows: KeyedRows) -> NDArray[np.bool_]:
    block = rows.block
    if not field.single_valued:
        owners = np.repeat(np.arange(block.rows), block.records[:, ENTRY_COUNT])
        return np.bincount(owners[block.entries[:, FIELD] == number], minlength=block.rows) > 0
    codes = indices_of(rows.keys[block.records[:, HEADER + number]])
    is_filled: NDArray[np.bool_] = codes != field.missing_code
    if is_filled.all():  # Then the commonest value may stand for none, as 0 or "-" does.
        values, counts = np.unique(codes, return_counts=True)
        is_filled = codes != values[counts.argmax()]
    return is_filled


def _how_it_leaks(field: Field, number: int, rows: KeyedRows, labels: np.ndarray) -> str | None:
    if field.single_valued:
        explained = _explained(rows.block.records[:, HEADER + number], labels)
        if explained > SUSPICIOUS:
            return f"alone explains {explained:.0%} of the label"
    if field.is_cross:
        return None
    is_filled = _filled(field, number, rows)
    count = int(is_filled.sum())
    for which, members in (("positive", labels > 0), ("not positive", labels <= 0)):
        is_telling = count >= LEAST_COVER * members.sum() and members.mean() ** count < MOST_CHANCE
        if is_telling and members[is_filled].all():
            return f"is filled only where the label is {which}"
    return None


def leak_warnings(spec: ModelSpec, rows: KeyedRows) -> list[str]:
    labels = rows.block.labels
    if len(labels) < 50 or not labels.var():
        return []
    leaks: dict[str, str] = {}
    for number, field in enumerate(spec.schema.fields):
        if how := _how_it_leaks(field, number, rows, labels):
            leaks.setdefault(field.title, how)
    return [
        f"Column '{name}' {how}, and may give it away (a leak). It is kept: if it is not known at "
        "prediction time, give --ignore."
        for name, how in leaks.items()
    ]
