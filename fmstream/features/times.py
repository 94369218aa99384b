"""Timestamps, dates and their spellings to seconds since 1970, in UTC."""

import contextlib
import itertools
import re
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fmstream.features.cells import Reject, as_text, decoded, is_text, mask_of, overlook
from fmstream.features.numbers import MISSING, Floats, to_numbers
from fmstream.sources.batch import invalid_rows

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

ISO = (
    r"^(\d{4}-\d\d-\d\d|(\d{4}-\d\d-\d\d[ T]\d\d(:\d\d(:\d\d([.,]\d+)?)?)?"
    r"|\d{8}T\d{4}(\d\d([.,]\d+)?)?) ?(Z|UTC|[-+]\d\d(:?\d\d)?)?)$"
)
NOT_A_TIME = "is not a time that can be read. Give its spelling with --time-format."
UNKNOWN_ZONE = "has a time zone that is unknown or ambiguous. Write it as an offset, like -0600."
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
_CLOCKS = [
    "",
    *(
        f" {clock}{zone}"
        for zone in ("", " %Z", " %z")
        for clock in ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
    ),
    *(", %H:%M:%S", ", %I:%M:%S %p"),  # JavaScript's toLocaleString.
    *("T%H:%M %Z", "T%H:%M:%S %Z"),
]
_SPELLINGS = [
    *map("".join, itertools.product(_DATES, _CLOCKS)),
    "%d/%b/%Y:%H:%M:%S %z",  # Apache's logs.
    *("%a, %d %b %Y %H:%M:%S %Z", "%a, %d %b %Y %H:%M:%S %z"),  # RFC 1123.
]
UNIX = "%s"
# Times that are one number, by its count of digits.
COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Arrow reads past the name of a zone, as if it were UTC. CST, IST and BST each name several.
_ZONES = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"MSK": 3, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
}
_ZONE_NAME = r"%Z|\b[A-Z]{2,4}T\b"
_MOST_SHAPES = 200
_YEAR_1900 = -2208988800
_TOO_SMALL = (1e4, 1e8)  # For Unix times: more likely 20260131, or a spreadsheet's day.
_LAST_IN_SECONDS = 1e11  # Larger numbers count milliseconds, microseconds or nanoseconds.


def spelled(text: pa.Array, spelling: str) -> Floats:
    """NaN where the spelling does not fit."""
    if spelling == UNIX:
        return _unix(to_numbers(text, "", overlook), overlook)
    if re.search(_ZONE_NAME, spelling):
        spelling = re.sub(_ZONE_NAME, "%z", spelling)
        for name, hours in _ZONES.items():
            text = pc.replace_substring_regex(text, rf"\b{name}\b", f"{hours:+03}00")
    times = pc.strptime(text, spelling, "s", error_is_null=True)
    if ":%S" in spelling and times.null_count > text.null_count:
        # strptime reads no fractions of a second.
        whole = pc.replace_substring_regex(text, r"(:\d\d:\d\d)[.,]\d+", r"\1")
        times = pc.coalesce(times, pc.strptime(whole, spelling, "s", error_is_null=True))
    seconds = to_numbers(times, None, overlook)
    if spelling in COMPACT.values():  # strptime also takes one digit for two.
        digits = len(spelling) + 2
        fits = mask_of(pc.match_substring_regex(text, rf"^(19|20)\d{{{digits - 2}}}$"))
        seconds = np.where(fits, seconds, np.nan)
    return np.where(seconds > _YEAR_1900, seconds, np.nan)  # %Y takes 26 as the year 26.


def _readings(text: pa.Array) -> dict[str, Floats]:
    """By each spelling that fits some cell."""
    # Cells that differ only in their digits have one shape, which rules most clocks out at once.
    shapes = pc.replace_substring_regex(text, r"\d", "1")
    firsts = pc.index_in(shapes.unique()[:_MOST_SHAPES], shapes)
    probes = pa.concat_arrays([text.take(firsts), shapes.take(firsts)])
    zoned = _has_zone(probes).any()
    candidates = [spelling for spelling in _SPELLINGS if zoned or "%Z" not in spelling]
    return {c: spelled(text, c) for c in candidates if not np.isnan(spelled(probes, c)).all()}


def _has_zone(text: pa.Array) -> NDArray[np.bool_]:
    return mask_of(pc.match_substring_regex(text, r"\d:\d\d.* [A-Z]{3,5}$"))


def spellings_of(text: pa.Array, share: float = 1.0) -> list[str]:
    """The spellings that fit most cells, and this share. Two mean that day and month may swap."""
    readings = _readings(text)
    fitted = {c: float(np.sum(~np.isnan(seconds))) for c, seconds in readings.items()}
    needed = max([share * len(text), *fitted.values()])
    best = [c for c in readings if fitted[c] >= needed]
    return list({readings[c].tobytes(): c for c in reversed(best)}.values())[::-1]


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
        (r"[.,]\d+| ?(Z|UTC)$", ""),
        (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)", r"\1-\2-\3T\4:\5"),
        (r"^(.{13}:\d\d)(\d\d)", r"\1:\2"),
        (r" ([-+])", r"\1"),
        (r"^(.{10})$", r"\1 00"),
        (r"^(.{11}[\d:]+)$", r"\1Z"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text.cast(pa.timestamp("us", "UTC"))


def to_seconds(array: pa.Array, spelling: str | None, reject: Reject) -> Floats:
    """NaN where a time is missing or rejected. Numbers are Unix times, unless `spelling` fits.

    ISO 8601 is always read. With the spelling "", so is a cell that has only one reading.
    With None, the other cells of this array decide.
    """
    array = decoded(array)
    if pa.types.is_temporal(array.type) or pa.types.is_nested(array.type):
        return to_numbers(array, None, reject)
    if not spelling and is_text(array.type) and (iso := _uniform_iso(as_text(array))) is not None:
        return to_numbers(iso, None, reject)
    seconds = np.full(len(array), np.nan)
    if spelling or is_text(array.type):
        whole = array
        if pa.types.is_floating(array.type):
            whole = pc.if_else(pc.is_finite(array), array, None).cast(pa.int64(), safe=False)
        text = pc.ascii_trim_whitespace(as_text(whole))
        if spelling:
            seconds = spelled(text, spelling)
        rest = np.flatnonzero(np.isnan(seconds) & mask_of(text.is_valid()))
        if len(rest):
            seconds[rest] = _recognise(
                text.take(rest), spelling, lambda rows, why: reject(rest[rows], why)
            )
        return seconds
    numbers = to_numbers(array, None, reject)
    return _unix(numbers if spelling is None else _unless_compact(numbers, reject), reject)


def _unless_compact(numbers: Floats, reject: Reject) -> Floats:
    """Refuse the likes of 2026013112 in a column that had no such cells in training."""
    for spelling in list(COMPACT.values())[1:]:
        low, high = compact_range(spelling)
        if len(rows := np.flatnonzero((numbers >= low) & (numbers < high))):
            text = pa.array(numbers[rows].astype(np.int64)).cast(pa.string())
            reject(
                rows[~np.isnan(spelled(text, spelling))],
                f"could be a date or a Unix time. Say with --time-format {spelling} or {UNIX}.",
            )
    return numbers


def _unix(numbers: Floats, reject: Reject) -> Floats:
    too_small = (numbers >= _TOO_SMALL[0]) & (numbers < _TOO_SMALL[1])
    reject(np.flatnonzero(too_small), NOT_UNIX)
    numbers = np.where(np.isfinite(numbers) & ~too_small, numbers, np.nan)
    for _ in ("ms", "us", "ns"):
        numbers = np.where(np.abs(numbers) >= _LAST_IN_SECONDS, numbers / 1000, numbers)
    return numbers


def compact_range(spelling: str | None) -> tuple[float, float]:
    """The numbers that are meant in this spelling, rather than as Unix times."""
    if spelling not in COMPACT.values():
        return 0.0, 0.0
    return 19 * 10.0 ** len(str(spelling)), 21 * 10.0 ** len(str(spelling))


def onnx_seconds(graph: "Graph", numbers: "Value", spelling: str | None) -> "Value":
    """Numbers as `to_seconds` reads them: Unix times in any unit, or like 2026013112."""

    def within(low: float, high: float) -> "Value":
        return graph.And(graph.GreaterOrEqual(numbers, low), graph.Less(numbers, high))

    times = graph.Where(within(*_TOO_SMALL), np.nan, numbers)
    for _ in ("ms", "us", "ns"):
        is_finer = graph.GreaterOrEqual(graph.Abs(times), _LAST_IN_SECONDS)
        times = graph.Where(is_finer, graph.Div(times, 1e3), times)
    if spelling in ("%y%m%d", "%y%m%d%H"):
        century = 10.0 ** len(spelling)
        full = graph.Add(
            numbers, graph.Where(within(0.69 * century, century), 19 * century, 20 * century)
        )
        return graph.Where(within(0.0, century), _onnx_compact(graph, full, len(spelling)), times)
    if spelling in COMPACT.values():
        compact = _onnx_compact(graph, numbers, len(str(spelling)))
        return graph.Where(within(*compact_range(spelling)), compact, times)
    return times


def _onnx_compact(graph: "Graph", numbers: "Value", digits: int) -> "Value":
    """The start of the hour of times like 2026013112, which have `digits` after the century."""
    if digits < 8:
        hours = graph.Mul(numbers, 100.0)
    else:
        hours = graph.Floor(graph.Div(numbers, 10.0 ** (digits - 8)))

    def split(number: "Value") -> tuple["Value", "Value"]:
        rest = graph.Floor(graph.Div(number, 100.0))
        return rest, graph.Sub(number, graph.Mul(rest, 100.0))

    days, hour = split(hours)
    months, day = split(days)
    year, month = split(months)
    starts = np.arange("1900-01", "2100-01", dtype="datetime64[M]").astype("datetime64[s]")
    place = graph.to_int64(graph.Add(graph.Mul(graph.Sub(year, 1900.0), 12.0), month))
    start = graph.Gather(starts.astype(float), graph.Clip(graph.Sub(place, 1), 0, len(starts) - 1))
    into = graph.Add(graph.Mul(graph.Sub(day, 1.0), 24.0), hour)
    return graph.Add(start, graph.Mul(into, 3600.0))


def _recognise(text: pa.Array, spelling: str | None, reject: Reject) -> Floats:
    """The cells that the column's spelling does not fit."""
    seconds = np.full(len(text), np.nan)
    iso = np.flatnonzero(mask_of(pc.match_substring_regex(text, ISO)))
    iso = np.delete(iso, invalid_rows(text.take(iso), _iso)) if len(iso) else iso
    seconds[iso] = to_numbers(_iso(text.take(iso)), None, reject)
    if len(rest := np.flatnonzero(np.isnan(seconds))):
        numbers = to_numbers(text.take(rest), "", overlook)
        if spelling == "":
            _unless_compact(numbers, lambda rows, why: reject(rest[rows], why))
        low, high = compact_range(spelling)
        numbers = np.where((numbers >= low) & (numbers < high), np.nan, numbers)
        seconds[rest] = _unix(numbers, lambda rows, why: reject(rest[rows], why))
        missing = mask_of(pc.match_substring_regex(text.take(rest), MISSING, ignore_case=True))
        rest = rest[np.isnan(numbers) & ~missing]
    if len(rest):
        seconds[rest] = _by_other_spellings(
            text.take(rest), spelling, lambda rows, why: reject(rest[rows], why)
        )
    return seconds


def _by_other_spellings(text: pa.Array, spelling: str | None, reject: Reject) -> Floats:
    if spelling is None and len(spellings := spellings_of(text)) == 1:
        return spelled(text, spellings[0])
    readings = _readings(text)
    every = np.array([np.full(len(text), np.nan), *readings.values()])
    earliest, latest = np.fmin.reduce(every), np.fmax.reduce(every)
    unread, zoned = np.isnan(earliest), _has_zone(text)
    reject(np.flatnonzero(unread & zoned), UNKNOWN_ZONE)
    reject(np.flatnonzero(unread & ~zoned), NOT_A_TIME)
    if spelling:
        reject(
            np.flatnonzero(~unread),
            f"does not fit the column's spelling, '{spelling}'. Give its own with --time-format.",
        )
        return np.full(len(text), np.nan)
    if len(doubtful := np.flatnonzero(earliest < latest)):
        fitting = [c for c, seconds in readings.items() if not np.isnan(seconds[doubtful[0]])]
        reject(doubtful, ambiguity(fitting))
    return np.where(earliest == latest, earliest, np.nan)
