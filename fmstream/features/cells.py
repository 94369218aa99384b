"""Small facts about Arrow arrays that every conversion needs."""

import math
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from fmstream.kernels.hashing import mark_missing
from fmstream.sources.batch import unset

# Reports cells that cannot be used: (their positions, why). The conversion then goes on.
Reject = Callable[[NDArray[Any], str], None]


class WrongTypeError(Exception):
    """A whole column has a type that its role cannot take. The encoder says which and where."""


def overlook(rows: NDArray[Any], reason: str) -> None:
    """The `Reject` of a conversion whose failures may pass as missing."""


def require_length(length: int, *arrays: Sized) -> None:
    """Kernels check no bounds, so their callers do."""
    for array in arrays:
        if len(array) != length:
            raise ValueError(f"An array has {len(array):,} items where {length:,} are expected.")


def pooled(rows: int, width: int) -> NDArray[np.uint32]:
    return unset(rows * width, np.uint32).reshape(rows, width)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def as_text(array: pa.Array) -> pa.Array:
    """Strings. Bytes that are not UTF-8 pass through unchecked, to fail as numbers or times."""
    array = decoded(array)
    if array.type in (pa.binary(), pa.large_binary()):
        return array.view(pa.string() if array.type == pa.binary() else pa.large_string())
    return array if is_text(array.type) else array.cast(pa.string())


def cell_text(cell: pa.Scalar) -> str:
    """A cell as explanations show it."""
    value = cell.as_py()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "(missing)"
    return str(value).strip(" ")


def raw_values(array: pa.Array, dtype: DTypeLike, extra: int = 0) -> NDArray[Any]:
    """A view of the values or offsets buffer. What lies under a null is arbitrary."""
    if not len(array):
        return np.zeros(extra, dtype)
    skipped = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array) + extra, skipped)


def text_buffers(array: pa.Array) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """The bytes of a text array, and where each cell starts in them."""
    large = array.type in (pa.large_string(), pa.large_binary())
    offsets = raw_values(array, np.int64 if large else np.int32, extra=1)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8), offsets


def mask_of(flags: pa.Array) -> NDArray[np.bool_]:
    """A Boolean array, with null as false."""
    mask: NDArray[np.bool_] = raw_values(flags.cast(pa.uint8()), np.bool_)
    return mask & mask_of(flags.is_valid()) if flags.null_count else mask


def with_missing(array: pa.Array, codes: NDArray[np.uint64], missing: int) -> NDArray[np.uint64]:
    """Set the codes of the array's nulls."""
    require_length(len(array), codes)
    if array.null_count:
        valid = np.frombuffer(array.buffers()[0], np.uint8)
        mark_missing(valid, array.offset, len(array), missing, codes)
    return codes
