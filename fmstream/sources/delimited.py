"""CSV and its relatives. Every cell is read as text, since inference corrupts ids."""

import codecs
import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
from numpy.typing import NDArray

from fmstream.kernels.rows_of_text import (
    BACKSLASH,
    BLANK,
    CELLS,
    DOUBLED,
    END,
    KIND,
    LINE,
    SLASH,
    STRAY_QUOTE,
)
from fmstream.sources.batch import Batch, Request, check_lengths, invalid_rows, key_of
from fmstream.sources.dialect import Rows, sniff
from fmstream.sources.headers import header_of
from fmstream.sources.lines import NOT_TEXT, Bytes, Chunk, LineReader
from fmstream.sources.listing import DataFile

PARSED_AT_ONCE = 1 << 19  # Bytes. Arrow converts a block column by column, so it should be cached.
_MARK = np.frombuffer(codecs.BOM_UTF8, np.uint8)


class DelimitedReader(LineReader):
    line_ends = b"\n\r"

    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        return True

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        dialect = sniff(file.name, head, request)
        self._spelling, self._header = dialect.spelling, header_of(tuple(dialect.header))
        super().__init__(file, head, request.reading.encoding, dialect.skip)
        # A column with no name is a spreadsheet's margin or a data frame's index.
        self.names, self.headerless = list(filter(None, dialect.names)), dialect.headerless
        self._keys = [key_of(name) or f" {place}" for place, name in enumerate(dialect.names)]
        label = key_of(request.label or "")
        self._label = label if label in self._keys else None

    def _is_plain(self, chunk: Chunk) -> bool:
        """Whether Arrow reads the chunk's quotes and separators as they are meant."""
        if self._spelling.runs or not chunk.plain_quotes or chunk.escaped_quotes:
            return False
        if self._spelling.quotes == BACKSLASH:
            return SLASH not in chunk.text
        return self._spelling.quotes == DOUBLED or not chunk.quotes

    def whole_rows(self, chunk: Chunk) -> int:
        if not chunk.quotes or (chunk.plain_quotes and not chunk.escaped_quotes):
            return len(chunk.text)
        rows = Rows(chunk.text, chunk.lines, self._spelling, len(self._keys), more=True)
        return rows.bytes_before(len(rows.facts))

    def _read(self, text: Bytes, keys: Sequence[str], longest: int) -> dict[str, pa.Array]:
        table = pcsv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pcsv.ReadOptions(
                use_threads=False, block_size=max(PARSED_AT_ONCE, longest), column_names=self._keys
            ),
            pcsv.ParseOptions(
                delimiter=chr(self._spelling.separator), ignore_empty_lines=len(self._keys) > 1
            ),
            pcsv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                include_columns=keys,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return {key: table[key].combine_chunks() for key in keys}

    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        """Trust Arrow alone when each line gives a row. Otherwise look at every byte."""
        if self._is_plain(chunk):
            with contextlib.suppress(pa.ArrowInvalid):
                extra = [self._label] if self._label and self._label not in keys else []
                columns = self._read(chunk.text, [*keys, *extra], 0)
                label = columns[self._label] if self._label else None
                rows = len(columns[keys[0]])
                whole = rows == chunk.lines and not (label is not None and label.null_count)
                if whole and not len(self._header.suspects(columns.values())):
                    first = chunk.first_line
                    columns = {key: columns[key] for key in keys}
                    return Batch(columns, rows, lambda row: f"{self.name}, line {first + row}")
        return self._parse_carefully(chunk, keys)

    def _parse_carefully(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        width = len(self._keys)
        rewritten = Rows(chunk.text, chunk.lines, self._spelling, width)
        rows, text = rewritten.facts, rewritten.text
        sizes = np.diff(rows[:, END], prepend=0)
        # Empty cells alone are a row of missing values, unless the file has labels.
        is_row = (rows[:, KIND] != BLANK) | ((rows[:, CELLS] == width) & (self._label is None))
        faults = {
            int(row): self._fault(rows[row])
            for row in np.flatnonzero(
                is_row & ((rows[:, CELLS] != width) | (rows[:, KIND] > BLANK))
            )
        }
        faults.update(dict.fromkeys(_undecodable(text, rows[:, END]), NOT_TEXT))
        readable = is_row.copy()
        readable[list(faults)] = False
        text = text if readable.all() else text[np.repeat(readable, sizes)]
        columns = {key: pa.array([], pa.string()) for key in keys}
        if len(text):
            # Arrow drops one byte-order mark. It gets its own, so that it sees the same rows.
            text = np.concatenate([_MARK, text])
            columns = self._read(text, keys, len(text))
        check_lengths(columns, int(readable.sum()), f"{self.name}, line {chunk.first_line}")
        places = np.cumsum(readable) - 1
        suspects = np.flatnonzero(readable)[self._header.suspects(columns.values())]
        headers = [
            row for row in suspects if self._header.is_repeated_by(self.name, rewritten.cells(row))
        ]
        is_row[headers] = False
        if faults or headers:
            places = pa.array(places[is_row], mask=~readable[is_row])
            columns = {key: column.take(places) for key, column in columns.items()}
        lines, positions = chunk.first_line + rows[is_row, LINE], np.cumsum(is_row) - 1
        return Batch(
            columns,
            len(lines),
            lambda row: f"{self.name}, line {lines[row]}",
            {int(positions[row]): fault for row, fault in faults.items()},
        )

    def _fault(self, row: NDArray[np.int64]) -> str:
        if row[KIND] == STRAY_QUOTE:
            return (
                "a quote is left open, and would swallow the rows after it. Close or remove it. "
                "If no cell is quoted, give --quotes none; if this one is, --quotes doubled."
            )
        cells, width = row[CELLS], len(self._keys)
        place = (
            f"column '{self._keys[cells]}' is missing."
            if cells < width
            else "is a separator unquoted?"
        )
        return f"{cells} cells where {width} are expected: {place}"


def _undecodable(text: Bytes, ends: NDArray[np.int64]) -> list[int]:
    """The rows that are not UTF-8."""
    offsets = pa.py_buffer(np.concatenate([[0], ends]))
    rows = pa.Array.from_buffers(pa.large_string(), len(ends), [None, offsets, pa.py_buffer(text)])
    return invalid_rows(rows, lambda part: part.validate(full=True))
