"""libsvm and libffm text, as a column `label` and maps from index to value."""

import codecs
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fmstream.errors import DataError
from fmstream.kernels.text import COLON, group_by_field, parse_sparse
from fmstream.sources.batch import MOST_COLUMNS, Batch, Request
from fmstream.sources.lines import Chunk, LineReader
from fmstream.sources.listing import DataFile

_NUMBER = rb"[-+.\d][-+.\deE]*"
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#.*\n)*+"
# Labels of rows without features, then a first entry that is not the end of a title.
_START = re.compile(
    rb"%s(?:%s\s++)*+(?:qid:\d+\s+)?(\d+:)?\d+:%s(?:[ \t]+[\d#]|[ \t]*\r?(?:\n|$))"
    % (_COMMENTS, _NUMBER, _NUMBER)
)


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
        self.names = ["label", "features"]
        if self._has_fields:
            # A file that never mentions a field still has it, empty.
            named = " ".join([*request.known, *request.reading.columns]).lower().encode()
            numbers = re.findall(rb"(?<!\S)(\d+):\d+:", head) + re.findall(rb"field_(\d+)", named)
            count = min(max(map(int, set(numbers))) + 1, MOST_COLUMNS)
            self.names = ["label", *(f"field_{field}" for field in range(count))]

    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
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
            {},
            rows,
            lambda row: f"{self.name}, line {first_line + lines[row]}",
            dict.fromkeys(np.flatnonzero(faulty[:rows]).tolist(), f"not 'label {form} ...'."),
        )
        columns = {"label": pa.array(labels[:rows], from_pandas=True)}
        if not self._has_fields:
            columns["features"] = pa.MapArray.from_arrays(ends, indices[:count], values[:count])
        else:
            fields, known = fields[:count], len(self.names) - 1
            if count and fields.max() >= known:
                row = int(ends.searchsorted(fields.argmax(), "right")) - 1
                raise DataError(
                    f"{batch.locate(row)}: field {fields.max()} is not among those of the "
                    f"first rows. Declare it with --columns field_{fields.max()}."
                )
            sizes = np.bincount(fields, minlength=known)
            starts = np.empty((known, rows + 1), np.int32)
            starts[:, 0] = np.cumsum(sizes) - sizes
            grouped = np.empty(count, np.int64), np.empty(count, np.float64)
            group_by_field(ends, rows, known, (fields, indices, values), starts, grouped)
            for name, offsets in zip(self.names[1:], starts, strict=True):
                own = (array[offsets[0] : offsets[-1]] for array in grouped)
                columns[name] = pa.MapArray.from_arrays(offsets - offsets[0], *own)
        return dataclasses.replace(batch, columns={key: columns[key] for key in keys})
