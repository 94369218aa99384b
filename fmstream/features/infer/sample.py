"""A sample of one column's cells, read as text or as numbers on demand."""

import functools
from dataclasses import dataclass
from dataclasses import field as attribute

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import as_text, decoded, is_text, mask_of, overlook
from fmstream.features.infer.bins import Distribution
from fmstream.features.infer.times import time_format_of
from fmstream.features.numbers import NOT_A_NUMBER, Floats, decimal_mark, to_numbers

GLANCE = 256  # Cells that are enough to rule a kind of text out.


@dataclass
class ColumnSample:
    name: str
    arrays: list[pa.Array]  # One for each run of files that agree on types.
    residuals: Floats
    rows: int  # In the whole data.
    decimal: str | None  # --decimal
    spelling: str | None  # --time-format
    named: bool = False  # Whether the user gave its role.
    is_time: bool = False  # Whether --time names it.
    was_categorical: bool = False  # In the frame that its file was written from.
    junk: int = attribute(default=0, init=False)  # Cells that `numbers` could not read,
    ambiguous: int = attribute(default=0, init=False)  # and those of them that are like 1,234.

    @functools.cached_property
    def filled(self) -> list[pa.Array]:
        return [decoded(array) for array in self.arrays if array.null_count < len(array)]

    @functools.cached_property
    def text(self) -> pa.Array:
        """The cells that are text, and not empty."""
        parts = [
            as_text(array).cast(pa.large_string()) for array in self.filled if is_text(array.type)
        ]
        return pa.concat_arrays(parts or [pa.array([], pa.large_string())]).drop_null()

    @functools.cached_property
    def glance(self) -> pa.Array:
        spread = np.linspace(0, len(self.text) - 1, min(GLANCE, len(self.text))).astype(np.int64)
        cells = pc.ascii_trim_whitespace(self.text.take(spread))
        return cells.take(
            np.flatnonzero(mask_of(pc.match_substring_regex(cells, r"\d|.{5}|[,|;]")))
        )

    @functools.cached_property
    def _marked(self) -> pa.Array:
        """The distinct cells that are more than digits."""
        digits = mask_of(pc.ascii_is_decimal(self.text))
        return self.text.take(np.flatnonzero(~digits)).unique()

    @functools.cached_property
    def mark(self) -> str:
        """The decimal mark. Empty if no cell shows it."""
        return self.decimal or decimal_mark(self._marked)

    @functools.cached_property
    def formatted(self) -> bool:
        """Whether some number has a comma, a currency or the like."""
        odd = mask_of(pc.match_substring_regex(self._marked, r"\d.*[^-+.\deE\s]|[^-+.\deE\s].*\d"))
        cells = self._marked.take(np.flatnonzero(odd))
        return not np.isnan(to_numbers(cells, self.mark, overlook)).all()

    @functools.cached_property
    def time_format(self) -> str:
        return time_format_of(self)

    @functools.cached_property
    def numbers(self) -> Floats:
        def count(rows: np.ndarray, reason: str) -> None:
            if reason == NOT_A_NUMBER:
                self.junk += len(rows)
            else:
                self.ambiguous += len(rows)

        return np.concatenate([to_numbers(array, self.mark, count) for array in self.arrays])

    @functools.cached_property
    def distribution(self) -> Distribution:
        return Distribution(self.numbers, self.residuals)

    @property
    def missing(self) -> float:
        return sum(array.null_count for array in self.arrays) / len(self.residuals)

    def share_matching(self, pattern: str) -> float:
        matches = mask_of(pc.match_substring_regex(self.glance, pattern))
        return float(matches.mean()) if len(matches) else 0.0
