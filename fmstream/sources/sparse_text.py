"""libsvm and libffm text, as a column `label` and maps from index to value."""

import codecs
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.kernels.text import COLON, group_by_field, parse_sparse
from fmstream.sources.batch import MOST_COLUMNS, Batch, Request
from fmstream.sources.failures import retried
from fmstream.sources.lines import Chunk, LineReader
from fmstream.sources.listing import DataFile

_NUMBER = rb"[-+.\d][-+.\deE]*"
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#.*\n)*+"
# Labels of rows without features, then a first entry that is not the end of a title.
_START = re.compile(
    rb"%s(?:%s\s++)*+(?:qid:\d+\s+)?(\d+:)?\d+:%s(?:[ \t]+[\d#]|[ \t]*\r?(?:\n|$))"
    % (_COMMENTS, _NUMBER, _NUMBER)
)
_FIELD = re.compile(r"field_(0|[1-9]\d{0,3})")


class _Rows(NamedTuple):
    batch: Batch  # With the label alone.
    ends: NDArray[np.int32]  # Of each row's entries, after a zero.
    fields: NDArray[np.int64]
    indices: NDArray[np.int64]
    values: NDArray[np.float64]


class SparseTextReader(LineReader):
    """libsvm has one map, `features`. libffm has one for each field: `field_0`, `field_1`, ..."""

    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        return _START.match(head) is not None

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        super().__init__(file, head, request.reading.encoding, mark)
        start = _START.match(head)
        self._has_fields = bool(start and start[1])
        self._fields: set[int] = set()  # Those that the first rows mention, or the job names.
        if self._has_fields:
            named = " ".join([*request.known, *request.reading.columns]).lower().encode()
            numbers = re.findall(rb"(?<!\S)(\d+):\d+:", head) + re.findall(rb"field_(\d+)", named)
            self._fields = {field for field in map(int, set(numbers)) if field < MOST_COLUMNS}
        self._count = max(self._fields, default=0) + 1

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """Fields that are numbered closely are all taken to exist. Others are looked for."""
        if not self._has_fields:
            return ["label", "features"]
        fields = set(range(self._count))
        if self._count > 2 * len(self._fields):
            fields = self._fields | retried(self.name, self._mentioned)
        return ["label", *(f"field_{field}" for field in sorted(fields))]

    def _mentioned(self) -> set[int]:
        found: set[int] = set()
        for chunk in self._chunks(self._chunk_size(1)):
            fields = self._rows(chunk).fields
            found.update(np.flatnonzero(np.bincount(fields[fields < MOST_COLUMNS])).tolist())
        return found

    def check_names(self) -> None:
        """They are distinct and few enough, and listing them may take a pass over the file."""

    def supplied(self, keys: Sequence[str]) -> list[str]:
        if not self._has_fields:
            return super().supplied(keys)
        # A file that never mentions a field still has it, empty.
        return [key for key in keys if key == "label" or _FIELD.fullmatch(key)]

    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        rows = self._rows(chunk)
        if self._has_fields:
            maps = self._maps(rows, keys)
        else:
            maps = {"features": pa.MapArray.from_arrays(rows.ends, rows.indices, rows.values)}
        columns = rows.batch.columns | maps
        return dataclasses.replace(rows.batch, columns={key: columns[key] for key in keys})

    def _rows(self, chunk: Chunk) -> _Rows:
        most = int(np.count_nonzero(chunk.text == COLON)) + 1
        labels, faulty = np.empty(chunk.lines), np.empty(chunk.lines, np.uint8)
        ends, lines = np.zeros(chunk.lines + 1, np.int32), np.empty(chunk.lines, np.int64)
        fields, indices = np.empty(most, np.int64), np.empty(most, np.int64)
        values = np.empty(most, np.float64)
        rows = parse_sparse(
            chunk.text,
            len(chunk.text),
            self._has_fields,
            (labels, ends, lines, faulty),
            (fields, indices, values),
        )
        ends, first_line, count = ends[: rows + 1], chunk.first_line, ends[rows]
        form = "field:index:value" if self._has_fields else "index:value"
        batch = Batch(
            {"label": pa.array(labels[:rows], from_pandas=True)},
            rows,
            lambda row: f"{self.name}, line {first_line + lines[row]}",
            dict.fromkeys(np.flatnonzero(faulty[:rows]).tolist(), f"not 'label {form} ...'."),
        )
        return _Rows(batch, ends, fields[:count], indices[:count], values[:count])

    def _maps(self, rows: _Rows, keys: Sequence[str]) -> dict[str, pa.Array]:
        """Only fields that are both wanted and mentioned get offsets of their own."""
        batch, ends, fields, indices, values = rows
        wanted = {int(match[1]): key for key in keys if (match := _FIELD.fullmatch(key))}
        known = max(self._count, max(wanted, default=0) + 1)
        if (last := fields.max(initial=0)) >= known:
            row = int(ends.searchsorted(fields.argmax(), "right")) - 1
            advice = f"not among those of the first rows. Declare it with --columns field_{last}."
            if last >= MOST_COLUMNS:
                advice = f"above the limit of {MOST_COLUMNS - 1}. Number the fields from 0."
            raise DataError(f"{batch.locate(row)}: field {last} is {advice}")
        sizes = np.bincount(fields, minlength=known)
        present = [field for field in sorted(wanted) if sizes[field]]
        group_of = np.full(known, len(present))  # The last group takes what is not wanted.
        group_of[present] = np.arange(len(present))
        starts = np.empty((len(present) + 1, batch.rows + 1), np.int32)
        starts[:, 0] = np.cumsum([0, *sizes[present]])
        grouped = np.empty_like(indices), np.empty_like(values)
        entries = group_of[fields], indices, values
        group_by_field(ends, batch.rows, len(starts), entries, starts, grouped)
        empty = pa.MapArray.from_arrays(np.zeros_like(ends), indices[:0], values[:0])
        maps = dict.fromkeys(wanted.values(), empty)
        for field, offsets in zip(present, starts[:-1], strict=True):
            own = (array[offsets[0] : offsets[-1]] for array in grouped)
            maps[wanted[field]] = pa.MapArray.from_arrays(offsets - offsets[0], *own)
        return maps
