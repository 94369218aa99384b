"""Cells that hold many features: lists, joined tags, maps and vectors."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fmstream.features.cells import (
    Reject,
    WrongTypeError,
    as_text,
    decoded,
    is_text,
    mask_of,
    raw_values,
)

LONGEST_LIST = 100_000


class Items(NamedTuple):
    """A column's items, row after row."""

    lengths: NDArray[np.int64]
    names: pa.Array
    values: pa.Array | None = None

    def rejecting(self, reject: Reject) -> Reject:
        """A `Reject` that takes positions of items."""

        def reject_items(items: NDArray[Any], reason: str) -> None:
            if len(items):
                reject(np.unique(np.cumsum(self.lengths).searchsorted(items, "right")), reason)

        return reject_items


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _flatten(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    lengths = raw_values(array.value_lengths().cast(pa.int64()), np.int64)
    return np.where(mask_of(array.is_valid()), lengths, 0), array.flatten()


def _single(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_nested(array.type):
        raise WrongTypeError(f"holds {kind}, which is nested more than one level deep")
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def tags_of(array: pa.Array, separator: str | None) -> Items:
    """A single value is a list of one. Text is split where the model has a separator."""
    array = decoded(array)
    if separator and is_text(array.type):
        array = pc.split_pattern(as_text(array), separator)
    if is_list(array.type):
        lengths, names = _flatten(array)
    else:
        lengths, names = np.ones(len(array), np.int64), array
    return Items(lengths, _single(names, array.type))


def pairs_of(array: pa.Array, values: pa.Array | None = None) -> Items:
    """Names and values from a map, a Spark vector, a list of numbers, or two lists."""
    kind = array.type
    if array.null_count == len(array):
        return Items(np.zeros(len(array), np.int64), pa.nulls(0), pa.nulls(0))
    if pa.types.is_struct(kind):
        return _spark_vector(array)
    if not (is_list(kind) or pa.types.is_map(kind)) or (values and not is_list(values.type)):
        raise WrongTypeError(f"holds {kind} where a map, a vector or lists are expected")
    lengths, items = _flatten(array)
    if values is not None:
        counts, numbers = _flatten(values)
        if (counts != lengths).any():
            raise WrongTypeError("has rows with more or fewer values than indices")
        names = items
    elif pa.types.is_struct(items.type) and items.type.num_fields == 2:
        names, numbers = items.flatten()
    else:
        names, numbers = pa.array(places_within(lengths)), items
    return Items(lengths, _single(names, kind), _single(numbers, kind))


def places_within(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each item's position in its own list."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _spark_vector(array: pa.Array) -> Items:
    """Type 0 lists its indices; type 1 is dense."""
    if array.type.num_fields != 4:
        raise WrongTypeError(f"holds {array.type} where a map, a vector or lists are expected")
    form, _, indices, values = array.flatten()
    lengths, numbers = _flatten(values)
    counts, listed = _flatten(indices)
    is_sparse = mask_of(pc.equal(form, 0))
    if (counts != np.where(is_sparse, lengths, 0)).any():
        raise WrongTypeError("has vectors with more or fewer values than indices")
    names = places_within(lengths)
    names[np.repeat(is_sparse, lengths)] = raw_values(listed.cast(pa.int64()), np.int64)
    return Items(lengths, pa.array(names), numbers)
