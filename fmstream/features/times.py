"""Timestamps, dates and their spellings to seconds since 1970, in UTC."""

import contextlib
import itertools
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import Reject, as_text, decoded, is_text, mask_of, overlook
from fmstream.features.numbers import MISSING, Floats, to_numbers
from fmstream.sources.batch import invalid_rows

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

ISO = r"^\d{4}-\d\d-\d\d([ T]\d\d(:\d\d(:\d\d(\.\d+)?)?)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)?)?$"
NOT_A_TIME = "is not a time that can be read. Give its spelling with --time-format."
NOT_UNIX = (
    "is too small for a Unix time. If it is like 20260131, give --time-format %Y%m%d; "
    "if it is a spreadsheet's day number, save the column as dates."
)
_DATES = [
    *(f"%Y{mark}%m{mark}%d" for mark in "/.-"),
    *(f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_YEAR_1900 = -2208988800
_LAST_IN_SECONDS = 1e11  # Larger numbers count milliseconds, microseconds or nanoseconds.


def _spelled(text: pa.Array, spelling: str) -> Floats:
    seconds = to_numbers(pc.strptime(text, spelling, "s", error_is_null=True), None, overlook)
    return np.where(seconds > _YEAR_1900, seconds, np.nan)  # %Y takes 26 as the year 26.


def spellings_of(text: pa.Array) -> list[str]:
    """The spellings that fit every one of these cells. Two mean that day and month may swap."""
    candidates = map("".join, itertools.product(_DATES, _CLOCKS))
    fits = (c for c in candidates if not np.isnan(_spelled(text[:1], c)).any())
    readings = {c: _spelled(text, c) for c in fits}
    distinct = {v.tobytes(): c for c, v in readings.items() if not np.isnan(v).any()}
    return list(distinct.values())


def ambiguity(spellings: list[str]) -> str:
    return (
        f"could be day or month first. Say with --time-format '{spellings[0]}' or '{spellings[1]}'."
    )


def _uniform_iso(text: pa.Array) -> pa.Array | None:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:64].cast(kind)  # Arrow is slow to fail on a whole array.
            return text.cast(kind)
    return None


def _iso(text: pa.Array) -> pa.Array:
    if (times := _uniform_iso(text)) is not None:
        return times
    # Mixed precisions and zones: bring every cell to one form.
    for pattern, replacement in (
        (r"\.\d+| ?(Z|UTC)$", ""),
        (r" ([-+])", r"\1"),
        (r"^(.{10})$", r"\1 00"),
        (r"^(.{11}[\d:]+)$", r"\1Z"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text.cast(pa.timestamp("us", "UTC"))


def to_seconds(array: pa.Array, spelling: str | None, reject: Reject) -> Floats:
    """NaN where a time is missing or rejected. Numbers are Unix times, unless `spelling` fits."""
    array = decoded(array)
    if pa.types.is_temporal(array.type) or pa.types.is_nested(array.type):
        return to_numbers(array, None, reject)
    if not spelling and is_text(array.type) and (iso := _uniform_iso(as_text(array))) is not None:
        return to_numbers(iso, None, reject)
    seconds = np.full(len(array), np.nan)
    if spelling or is_text(array.type):
        whole = array.cast(pa.int64(), safe=False) if pa.types.is_floating(array.type) else array
        text = pc.ascii_trim_whitespace(as_text(whole))
        if spelling:
            seconds = _spelled(text, spelling)
        rest = np.flatnonzero(np.isnan(seconds) & mask_of(text.is_valid()))
        if len(rest):
            seconds[rest] = _recognise(text.take(rest), lambda rows, why: reject(rest[rows], why))
        return seconds
    return _unix(to_numbers(array, None, reject), reject)


def _unix(numbers: Floats, reject: Reject) -> Floats:
    numbers = np.where(np.isfinite(numbers), numbers, np.nan)
    reject(np.flatnonzero((numbers >= 1e4) & (numbers < 1e8)), NOT_UNIX)
    for _ in ("ms", "us", "ns"):
        numbers = np.where(np.abs(numbers) >= _LAST_IN_SECONDS, numbers / 1000, numbers)
    return numbers


def onnx_seconds(graph: "Graph", times: "Value") -> "Value":
    """Unix times in any unit, as `_unix` reads them."""
    for _ in ("ms", "us", "ns"):
        is_finer = graph.GreaterOrEqual(graph.Abs(times), _LAST_IN_SECONDS)
        times = graph.Where(is_finer, graph.Div(times, 1e3), times)
    return times


def _recognise(text: pa.Array, reject: Reject) -> Floats:
    seconds = np.full(len(text), np.nan)
    iso = np.flatnonzero(mask_of(pc.match_substring_regex(text, ISO)))
    iso = np.delete(iso, invalid_rows(text.take(iso), _iso)) if len(iso) else iso
    seconds[iso] = to_numbers(_iso(text.take(iso)), None, reject)
    if len(rest := np.flatnonzero(np.isnan(seconds))):
        numbers = to_numbers(text.take(rest), None, overlook)
        seconds[rest] = _unix(numbers, lambda rows, why: reject(rest[rows], why))
        missing = mask_of(pc.match_substring_regex(text, MISSING, ignore_case=True))
        rest = np.flatnonzero(np.isnan(seconds) & ~missing)
    if len(rest):
        spellings = spellings_of(text.take(rest))
        if len(spellings) == 1:
            seconds[rest] = _spelled(text.take(rest), spellings[0])
        else:
            reject(rest, ambiguity(spellings) if spellings else NOT_A_TIME)
    return seconds
