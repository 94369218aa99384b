"""Values of any type to float64, with numbers spelled as people spell them."""

import contextlib
import math
from typing import Any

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
    text_buffers,
)
from fmstream.kernels.text import parse_counts

Floats = NDArray[np.float64]
MISSING = (
    r"^(|n\.?/?a\.?|n\.?/?d\.?|[-+]?nan|nat|<na>|<?null>?|\(null\)|nil|none|missing|unknown|"
    r"undefined|not available|#(n/a|null!|div/0!|value!|num!)|\?+|-+|–|—|\.+|\\n)$"
)
NOT_A_NUMBER = "is not a number. Mend it, or read the column as ids with --categorical."
AMBIGUOUS = (
    "is ambiguous: is the comma a decimal mark? Say with --decimal , or --decimal . "
    "If the column holds codes, train with --categorical."
)
OTHER_MARK = (
    "is ambiguous: the cells around it have another decimal mark than the column had in "
    "training. Say with --decimal , or --decimal ."
)
PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# Numbers that need their marks changed. A cell like 1,234 is both.
DECIMAL_POINT = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
DECIMAL_COMMA = r"^[-+]?(\d+,\d+(e[-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)$"
_BOTH_WAYS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
CURRENCIES, GROUPERS = "$€£¥", "'’\u00a0\u202f"
_ORNAMENTS = f"^([-+]?)[{CURRENCIES}] *|[ \u00a0]*[{CURRENCIES}%]$|[{GROUPERS}]"
_SECONDS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def to_numbers(
    array: pa.Array, decimal: str | None, reject: Reject, inferred: bool = False
) -> Floats:
    """NaN where a value is missing or rejected.

    `decimal` decides the cells that can be read both ways. With "", 2.500 is 2.5 and 1,234 is
    rejected. With None, the other cells of this array decide. If `decimal` was `inferred`
    and the other cells prove the other mark, those that can be read both ways are rejected.
    """
    array, unit = decoded(array), 1.0
    kind = array.type
    if is_text(kind) or pa.types.is_decimal(kind):
        # Decimals go through text, which rounds them as their CSV copy is rounded.
        return _parse(as_text(array), decimal if is_text(kind) else None, reject, inferred)
    if pa.types.is_date(kind):
        array = array.cast(pa.timestamp("ms"))
    if pa.types.is_temporal(kind):
        unit = _SECONDS[array.type.unit]
        array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    try:
        numbers = _floats(array)
    except pa.ArrowNotImplementedError:
        raise WrongTypeError(f"holds {kind} where a number is expected") from None
    return numbers / unit if unit != 1 else numbers


def plain_number(value: Any, decimal: str | None) -> float:
    """One Python value. Raises ValueError or TypeError for what only `to_numbers` can judge."""
    if type(value) is str and (decimal == "," or "_" in value or not value.isascii()):
        raise ValueError
    return math.nan if value is None or value == "" else float(value)


def whole_numbers(array: pa.Array) -> NDArray[np.int64] | None:
    """A column of plain counts, which are quicker to parse and to bin than floats are.

    What lies under a null is arbitrary.
    """
    if pa.types.is_signed_integer(array.type):
        return raw_values(array if array.type == pa.int64() else array.cast(pa.int64()), np.int64)
    if array.type == pa.string():
        values = np.empty(len(array), np.int64)
        empty = parse_counts(*text_buffers(array), len(array), values)
        if empty == 0 or (empty > 0 and pc.min(pc.binary_length(array)).as_py()):
            return values
    return None


def _floats(array: pa.Array) -> Floats:
    floats = array.cast(pa.float64(), safe=False)
    values = raw_values(floats, np.float64)
    return np.where(mask_of(floats.is_valid()), values, np.nan) if floats.null_count else values


def _parse(text: pa.Array, decimal: str | None, reject: Reject, inferred: bool) -> Floats:
    if decimal != ",":
        with contextlib.suppress(pa.ArrowInvalid):
            _floats(text[:64])  # Arrow is slow to fail on a whole array.
            return _floats(text)
    cells = text.dictionary_encode(null_encoding="encode")
    places = raw_values(cells.indices, np.int32)

    def reject_cells(distinct: NDArray[np.int64], reason: str) -> None:
        if len(distinct):
            reject(np.flatnonzero(np.isin(places, distinct)), reason)

    return _parse_distinct(cells.dictionary, decimal, reject_cells, inferred)[places]


def _parse_distinct(text: pa.Array, decimal: str | None, reject: Reject, inferred: bool) -> Floats:
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    missing = ~mask_of(text.is_valid()) | _matches(text, MISSING)
    usable = _matches(text, PLAIN)
    percent = ambiguous = disputed = np.zeros(len(text), bool)
    if decimal == "," or not (usable | missing).all():
        percent = mask_of(pc.ends_with(text, "%"))
        mark = decimal_mark(text) if decimal is None else decimal
        text = _bare(text)
        if decimal and inferred:
            both_ways = _matches(text, _BOTH_WAYS)
            if both_ways.any() and decimal_mark(text) not in ("", decimal):
                disputed = both_ways
        text, ambiguous = _with_decimal_points(text, mark)
        usable = _matches(text, PLAIN) & ~disputed
    reject(np.flatnonzero(disputed), OTHER_MARK)
    reject(np.flatnonzero(ambiguous), AMBIGUOUS)
    reject(np.flatnonzero(~usable & ~missing & ~ambiguous & ~disputed), NOT_A_NUMBER)
    numbers = np.full(len(text), np.nan)
    numbers[usable] = _floats(text.take(np.flatnonzero(usable)))
    return numbers / np.where(percent, 100, 1)


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return mask_of(pc.match_substring_regex(text, pattern))


def _bare(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), _ORNAMENTS, r"\1")


def decimal_mark(text: pa.Array) -> str:
    """The mark that more cells prove, as 1,5 or 1,234.5 does. Empty if neither."""
    text = _bare(pc.ascii_lower(pc.ascii_trim_whitespace(text)))
    as_point = _matches(text, f"{DECIMAL_POINT}|{PLAIN}")
    as_comma = _matches(text, rf"{DECIMAL_COMMA}|^[-+]?\d+(e[-+]?\d+)?$|inf")
    points, commas = (as_point & ~as_comma).sum(), (as_comma & ~as_point).sum()
    if points == commas:
        return ""
    return "." if points > commas else ","


def _with_decimal_points(text: pa.Array, mark: str) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Take out thousands marks, and turn decimal commas into points. Also the cells left open."""
    as_point, as_comma = _matches(text, DECIMAL_POINT), _matches(text, DECIMAL_COMMA)
    ambiguous = as_point & as_comma & (not mark)
    if mark != ",":
        as_comma = as_comma & ~as_point & ~_matches(text, PLAIN)
    from_point = pc.replace_substring(text, ",", "")
    from_comma = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    text = pc.if_else(pa.array(as_point & ~ambiguous), from_point, text)
    return pc.if_else(pa.array(as_comma), from_comma, text), ambiguous
