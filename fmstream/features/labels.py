"""A batch's labels, weights and times."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import Reject, as_text, decoded, is_text, mask_of, overlook
from fmstream.features.ids import WHOLE_WITH_ZEROS
from fmstream.features.numbers import Floats, to_numbers
from fmstream.features.schema import Schema, Target
from fmstream.features.times import to_seconds
from fmstream.objectives import objective_named

LARGEST = 1e30  # Labels and weights are stored as float32.
Column = Callable[[str], tuple[pa.Array, Reject]]


class Labels(NamedTuple):
    values: Floats
    weights: Floats | float
    split_keys: Floats | float
    negatives: dict[int, int]  # The first row that spells "no" as 0, and the first as -1.


def label_words(array: pa.Array) -> pa.Array:
    """Text labels as they are compared: whatever their case and padding."""
    words = pc.utf8_lower(pc.ascii_trim_whitespace(as_text(array)))
    whole = pc.match_substring_regex(words, f"^{WHOLE_WITH_ZEROS}$")
    return pc.if_else(whole, pc.replace_substring_regex(words, r"\..*", ""), words)


def _named_classes(array: pa.Array, target: Target, reject: Reject) -> Floats:
    words = label_words(array)
    positive, negative = label_words(pa.array([target.positive, target.negative], pa.string()))
    is_positive = mask_of(pc.equal(words, positive))
    if target.negative is not None:
        other = mask_of(pc.not_equal(words, negative)) & ~is_positive
        reject(
            np.flatnonzero(other & mask_of(pc.not_equal(words, ""))),
            f"is a third label, beside '{target.positive}' and '{target.negative}'.",
        )
    return np.where(mask_of(pc.not_equal(words, "")), is_positive, np.nan)


def _classes(array: pa.Array, decimal: str | None, reject: Reject) -> Floats:
    """0, 1 or -1, from numbers and from the words true and false."""
    array, unread = decoded(array), np.zeros(len(array), bool)
    values = to_numbers(array, decimal, lambda rows, _: unread.put(rows, True))
    if unread.any() and is_text(array.type):
        words = label_words(array)
        for value, word in enumerate(("false", "true")):
            matches = mask_of(pc.equal(words, word))
            values, unread = np.where(matches, value, values), unread & ~matches
    reject(
        np.flatnonzero(unread),
        "is a text label. Say which value means 1 with --positive VALUE.",
    )
    reject(
        np.flatnonzero((np.abs(values) != 1) & (np.abs(values) > 0)),
        "is not 0, 1 or -1. Use --loss squared for numbers, --views for totals, "
        "or --positive VALUE for two other values.",
    )
    return values


def _amounts(
    column: Column, name: str, decimal: str | None, what: str, lowest: float = 0
) -> Floats:
    array, reject = column(name)
    values = to_numbers(array, decimal, lambda rows, _: reject(rows, f"is not {what}."))
    usable = (np.abs(values) < LARGEST) & (values >= lowest)
    reject(np.flatnonzero(~usable), f"is not {what}.")
    return np.where(usable, values, 0)


def row_times(array: pa.Array, schema: Schema, reject: Reject) -> Floats:
    """Times, or any numbers that rise with time."""
    spelling = schema.time_format_of(schema.target)
    if not spelling:
        with contextlib.suppress(pa.ArrowException):
            numbers = to_numbers(array, schema.decimal, overlook)
            if not np.isnan(numbers).any():
                return numbers
    return to_seconds(array, spelling, reject)


def read_labels(schema: Schema, column: Column) -> Labels:
    target, decimal = schema.target, schema.decimal_of(schema.target)
    objective = objective_named(target.loss)
    array, reject = column(target.label)
    weights: Floats | float = 1.0
    split_keys: Floats | float = 0.0
    negatives = {}
    if target.views:
        weights = _amounts(column, target.views, decimal, "a count of views")
        clicks = _amounts(column, target.label, decimal, "a count of clicks")
        reject(np.flatnonzero(clicks > weights), f"is more than the row's '{target.views}'.")
        values = clicks / np.where(weights > 0, weights, 1)
    elif not objective.classifies:
        meaning, lowest = objective.label_meaning, objective.lowest_label
        values = _amounts(column, target.label, decimal, meaning, lowest)
    else:
        if target.positive is None:
            values = _classes(array, decimal, reject)
        else:
            values = _named_classes(array, target, reject)
        reject(np.flatnonzero(np.isnan(values)), "is missing. Every row needs a label.")
        negatives = {no: int(rows.argmax()) for no in (0, -1) if (rows := values == no).any()}
        values = (values == 1).astype(np.float64)
    if target.weight:
        weights = weights * _amounts(column, target.weight, decimal, "a weight, 0 or more")
    if target.time:
        array, reject = column(target.time)
        times = row_times(array, schema, reject)
        # A row without a time is never among the newest.
        split_keys = np.nan_to_num((times - target.newest) / target.time_step, nan=-LARGEST)
    return Labels(values, weights, split_keys, negatives)
