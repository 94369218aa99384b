"""How each kind of field turns a batch's cells into codes and values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mmh3
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.features.cells import Reject, overlook, with_missing
from fmstream.features.ids import id_codes
from fmstream.features.lists import LONGEST_LIST, Items, pairs_of, tags_of
from fmstream.features.numbers import Floats, to_numbers, whole_numbers
from fmstream.features.schema import Field, Schema
from fmstream.features.times import hour_of, to_seconds, weekday_of
from fmstream.kernels.blocks import Words, merge_repeats, share_out
from fmstream.kernels.hashing import KNOWN_COUNTS, MOST_EDGES, bin_counts, bin_numbers
from fmstream.sources.batch import MOST_COLUMNS

VALUE_LIMIT = 10.0  # Standard deviations. One wild value must not wreck the weights it meets.
SPARSE_LIMIT = 100.0
CLOCK_EDGES = {"hour": tuple(np.arange(23) + 0.5), "weekday": tuple(np.arange(6) + 0.5)}


class Entries(NamedTuple):
    """A sparse field's features, row after row."""

    lengths: NDArray[np.int64]
    codes: Words
    values: NDArray[np.float32]


@functools.lru_cache(MOST_COLUMNS)
def _padded(edges: tuple[float, ...]) -> Floats:
    return np.array([*edges, *[np.nan] * (MOST_EDGES - len(edges))])


def bin_codes(numbers: np.ndarray, edges: tuple[float, ...], out: Words | None = None) -> Words:
    codes = np.empty(len(numbers), np.uint32) if out is None else out
    if numbers.dtype == np.int64:
        bin_counts(numbers, len(numbers), _padded(edges), _codes_of_counts(edges), codes)
    else:
        bin_numbers(numbers, len(numbers), _padded(edges), codes)
    return codes


@functools.lru_cache(MOST_COLUMNS)
def _codes_of_counts(edges: tuple[float, ...]) -> Words:
    return bin_codes(np.arange(KNOWN_COUNTS, dtype=float), edges)


def _id(field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Words) -> None:
    id_codes(array, field.seed, reject, out)


def _bins(field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Words) -> None:
    if (whole := whole_numbers(array)) is not None:
        with_missing(array, bin_codes(whole, field.edges, out), 0)
    else:
        numbers = to_numbers(array, schema.decimal, overlook if field.lenient else reject)
        bin_codes(numbers, field.edges, out)


def _clock(field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Words) -> None:
    seconds = to_seconds(array, schema.time_format, reject)
    part = hour_of(seconds) if field.kind == "hour" else weekday_of(seconds)
    bin_codes(part, CLOCK_EDGES[field.kind], out)


def _merged(items: Items, codes: Words, values: NDArray[np.float32]) -> Entries:
    """A repeated item is one feature, as its steps would otherwise add up unchecked."""
    lengths = items.lengths.copy()
    places = np.zeros(256 << (int(lengths.max(initial=0)) // 32).bit_length(), np.int32)
    count = merge_repeats(lengths, len(lengths), codes, values, places, len(places) - 1)
    return Entries(lengths, codes[:count], values[:count])


def _check_lengths(items: Items, reject: Reject) -> None:
    too_long = np.flatnonzero(items.lengths > LONGEST_LIST)
    reject(too_long, f"has more than the limit of {LONGEST_LIST:,} items.")


def _value(field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject) -> Entries:
    numbers = to_numbers(arrays[0], schema.decimal, reject)
    present = ~np.isnan(numbers)
    with np.errstate(over="ignore"):
        values = np.clip((numbers[present] - field.center) / field.scale, -VALUE_LIMIT, VALUE_LIMIT)
    return Entries(present.astype(np.int64), np.zeros(len(values), np.uint32), values.astype("f4"))


def _tags(field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject) -> Entries:
    items = tags_of(arrays[0], field.separator)
    _check_lengths(items, reject)
    codes = id_codes(items.names, field.seed, items.rejecting(reject))
    values, missing = np.empty(len(codes), np.float32), mmh3.hash(b"", field.seed, signed=False)
    share_out(items.lengths, len(items.lengths), codes, missing, values)
    return _merged(items, codes, values)


def _sparse(field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject) -> Entries:
    items = pairs_of(*arrays)
    _check_lengths(items, reject)
    values = to_numbers(items.values, schema.decimal, items.rejecting(reject))
    codes = id_codes(items.names, field.seed, items.rejecting(reject))
    if field.squash:
        large, values = np.flatnonzero(np.abs(values) > 1), values.copy()
        values[large] = np.copysign(1 + np.log(np.abs(values[large])), values[large])
    return _merged(items, codes, np.clip(values, -SPARSE_LIMIT, SPARSE_LIMIT).astype(np.float32))


DENSE_KINDS: dict[str, Callable[[Field, Schema, pa.Array, Reject, Words], None]] = {
    "id": _id,
    "bins": _bins,
    "hour": _clock,
    "weekday": _clock,
}
SPARSE_KINDS: dict[str, Callable[[Field, Schema, list[pa.Array], Reject], Entries]] = {
    "value": _value,
    "tags": _tags,
    "sparse": _sparse,
}
