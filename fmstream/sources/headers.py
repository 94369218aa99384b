"""Find header lines among the rows, as where files were joined end to end."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.sources.batch import key_of

_AROUND = ' \t"\ufeff'  # A joined file's byte-order mark hides the quote that follows it.


def _bare(cell: str) -> str:
    return key_of(cell.strip(_AROUND))


class Header:
    def __init__(self, cells: Sequence[str]) -> None:
        names = [cell.strip(_AROUND) for cell in cells]
        self._keys = list(map(key_of, names))
        self._names = [cased for name in names for cased in (name, name.lower(), name.upper())]
        starts = {
            start.encode()[0] for start in {*_AROUND, *(name[:1] for name in self._names)} - {""}
        }
        self._may_start = np.zeros(256, np.bool_)
        self._may_start[list(starts)] = True

    def suspects(self, columns: Iterable[pa.Array]) -> NDArray[np.int64]:
        """The rows with a name in every one of these columns. Most fail on their first byte."""
        shortest, *others = sorted(
            columns, key=lambda c: (c.null_count > 0, c.get_total_buffer_size())
        )
        _, offsets, content = shortest.buffers()
        if not content:
            return np.empty(0, np.int64)
        starts = np.frombuffer(offsets, np.int32, len(shortest), 4 * shortest.offset)
        first_bytes = np.frombuffer(content, np.uint8).take(starts, mode="clip")
        rows = np.flatnonzero(self._may_start.take(first_bytes))
        for column in (shortest, *others):
            if not len(rows):
                break
            cells = pc.utf8_lower(pc.utf8_trim(column.take(rows), _AROUND))
            named = pc.is_in(cells, pc.utf8_lower(pa.array(self._names)))
            rows = rows[named.to_numpy(zero_copy_only=False)]
        return rows

    def is_repeated_by(self, file_name: str, cells: Sequence[str]) -> bool:
        keys = list(map(_bare, cells))
        if keys != self._keys and sorted(keys) == sorted(self._keys):
            raise DataError(
                f"{file_name} has a second header, with the columns in another order "
                f"({', '.join(cells[:5])}, ...). Give its parts as separate files."
            )
        return keys == self._keys


@functools.lru_cache(16)
def header_of(cells: tuple[str, ...]) -> Header:
    """Many small files have the same header."""
    return Header(cells)
