"""Tell whether a column holds times, and settle how they are spelled."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.errors import DataError
from fmstream.features.cells import mask_of
from fmstream.features.infer.integers import named_like_an_id
from fmstream.features.numbers import PLAIN
from fmstream.features.times import (
    COMPACT,
    ISO,
    UNIX,
    ambiguity,
    compact_range,
    spelled,
    spellings_of,
)

if TYPE_CHECKING:
    from fmstream.features.infer.sample import ColumnSample

NEARLY_ALL = 0.9
DAYS_IN_A_MONTH = 31  # No more ids in a row than this can pass for dates.
UNIX_YEARS = (946_684_800, 2_208_988_800)  # 2000 to 2040, in seconds.
LONGEST_LOG = 25 * 365 * 86_400  # Seconds. Numbers that spread wider need a time's name.
UNIX_UNITS = (1, 1e3, 1e6, 1e9)
_DATE = r"^(\w{3}, )?\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{1,4}(,?[ T].*|(:\d\d){3} .*)?$"
_TIME_NAME = re.compile(
    r"(?i:time|date|epoch|unix|(^|[\W_])(ts|dt|at|on|day|hour|when|seen|created|updated)([\W_]|$))"
    r"|[a-z](At|Ts)$"
)


def time_format_of(column: ColumnSample) -> str:
    """--time-format if it fits any of the column, or else the column's own. Empty if none."""
    if len(column.text) and column.share_matching(PLAIN) < NEARLY_ALL:
        return _of_text(column)
    if any(pa.types.is_temporal(a.type) or pa.types.is_nested(a.type) for a in column.filled):
        return column.spelling or ""
    values = column.distribution.values
    values = values[(values > 0) & (values < 1e14)]
    if not len(values) or not np.array_equal(values, np.trunc(values)):
        return column.spelling or ""
    cells = pa.array(values.astype(np.int64)).cast(pa.string())
    for spelling in (column.spelling, COMPACT.get(len(cells[len(cells) // 2].as_py()))):
        if spelling and _share_fitting(cells, spelling) > NEARLY_ALL:
            return spelling
    # Unix times of the 2030s look like 2026013112, so the model must know that these are not.
    ranges = map(compact_range, COMPACT.values())
    if any(((values >= low) & (values < high)).any() for low, high in ranges):
        return column.spelling or UNIX
    return column.spelling or ""


def _share_fitting(cells: pa.Array, spelling: str) -> float:
    return float(np.mean(~np.isnan(spelled(cells, spelling)))) if len(cells) else 0.0


def _of_text(column: ColumnSample) -> str:
    if column.spelling and _share_fitting(column.glance, column.spelling):
        return column.spelling
    if column.share_matching(ISO) > NEARLY_ALL or column.share_matching(_DATE) < NEARLY_ALL:
        return column.spelling or ""
    cells = pc.ascii_trim_whitespace(column.text.unique())
    cells = cells.take(np.flatnonzero(mask_of(pc.match_substring_regex(cells, _DATE))))
    spellings = spellings_of(cells, NEARLY_ALL)
    if len(spellings) > 1:
        raise DataError(f"Column '{column.name}': '{cells[0]}' {ambiguity(spellings)}")
    return spellings[0] if spellings else column.spelling or ""


def are_written_times(column: ColumnSample) -> bool:
    """Whether text that is not numbers is times."""
    if column.share_matching(ISO) > NEARLY_ALL:
        return True
    if column.share_matching(PLAIN) >= NEARLY_ALL or not column.time_format:
        return False
    return _share_fitting(column.glance, column.time_format) > 0.5


def roles_of_numeric_times(column: ColumnSample) -> list[str]:
    """The roles of Unix times, and of numbers like 2026013112. No roles for other numbers."""
    sample = column.distribution
    known = sample.sorted[sample.sorted > 0]  # 0 and -1 often stand for "never".
    if not len(known) or named_like_an_id(column.name):
        return []
    low, high = known[len(known) // 100], known[-1 - len(known) // 100]
    if low < 1e7:
        return []
    named = column.is_time or _TIME_NAME.search(column.name) is not None
    distinct = np.unique(known)
    if column.time_format in COMPACT.values() and high < 1e14:
        cells = pa.array(distinct.astype(np.int64)).cast(pa.string())
        if _share_fitting(cells, column.time_format) > NEARLY_ALL:
            return (
                ["timestamps"]
                if named or len(distinct) > DAYS_IN_A_MONTH
                else ["categorical", "timestamps"]
            )
    units = [u for u in UNIX_UNITS if UNIX_YEARS[0] <= low / u and high / u < UNIX_YEARS[1]]
    if not units:
        return []
    if named or not (distinct / units[0] % 60).any():
        return ["timestamps"]
    if not 3600 <= (high - low) / units[0] <= LONGEST_LOG:
        return []
    # Numbers of this size that recur may as well be ids.
    are_exact = all(not pa.types.is_floating(array.type) for array in column.filled)
    if are_exact and len(distinct) < len(known) / 2:
        return ["categorical", "timestamps"]
    return ["timestamps"]
