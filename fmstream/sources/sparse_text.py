"""libsvm and libffm text, as a column `label` and maps from index to value."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.kernels.sparse_text import COLON, group_by_field, mark_fields, parse_sparse
from fmstream.parallel import in_order
from fmstream.sources.batch import MOST_COLUMNS, Batch, Reader, Request, Survey
from fmstream.sources.failures import retried
from fmstream.sources.lines import Chunk, LineReader, byte_order_mark
from fmstream.sources.listing import DataFile

_NUMBER = rb"[-+.\d][-+.\deE]*"
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#.*\n)*+"
# Labels of rows without features, maybe a label:weight, then a first entry that ends no title.
_START = re.compile(
    rb"%s(?:%s\s++)*+(?:%s:%s[ \t]+)?(?:qid:\d+\s+)?(\d+:)?\d+:%s(?:[ \t]+[\d#]|[ \t]*\r?(?:\n|$))"
    % (_COMMENTS, _NUMBER, _NUMBER, _NUMBER, _NUMBER)
)
_FIRST_WORD = re.compile(rb"^[ \t]*(%s)(?::(%s))?(?!\S)(.*)" % (_NUMBER, _NUMBER), re.MULTILINE)
_INDEX = re.compile(rb"(?<!\S)(\d{1,20}):")
JUDGED_LINES = 200
_FIELD = re.compile(r"field_(0|[1-9]\d{0,3})")


def _always_labelled(head: bytes) -> bool:
    """Whether a first `1:2` is XGBoost's label and weight, or an entry of an unlabelled row."""
    lines = [match.groups() for match in itertools.islice(_FIRST_WORD.finditer(head), JUDGED_LINES)]
    pairs = [(first, value, rest) for first, value, rest in lines if value]
    if not all(first.isdigit() for first, _, _ in pairs):
        return True
    firsts = {first for first, _, _ in pairs}
    if labels := {first.lstrip(b"+") for first, value, _ in lines if not value}:
        return firsts <= labels | {b"0", b"1"}
    # Indices rise along a row, and a label takes no part in that.
    rows = [(float(first), [*map(int, _INDEX.findall(rest))]) for first, _, rest in pairs]
    if all(indices == sorted(indices) for _, indices in rows) and any(
        indices and indices[0] <= first for first, indices in rows
    ):
        return True
    # As indices, 0 and 1 would be a one-hot pair, or else 1 would be in every row.
    one_hot = all(re.fullmatch(rb"1(\.0*)?", value) for _, value, _ in pairs)
    one_follows_zero = all(1 in indices for first, indices in rows if first == 0)
    return firsts == {b"0", b"1"} and not one_hot and not one_follows_zero


class _Rows(NamedTuple):
    batch: Batch  # With the label alone.
    ends: NDArray[np.int32]  # Of each row's entries, after a zero.
    fields: NDArray[np.int64]
    indices: NDArray[np.int64 | np.uint64]
    values: NDArray[np.float64]


class SparseTextReader(LineReader):
    """libsvm has one map, `features`. libffm has one for each field: `field_0`, `field_1`, ..."""

    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        return _START.match(head) is not None

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        mark = byte_order_mark(head)
        super().__init__(file, head, request.reading.encoding, mark)
        start = _START.match(head)
        self._has_fields = bool(start and start[1])
        self._always_labelled = not self._has_fields and _always_labelled(head[mark:])
        self._threads = request.threads
        named = " ".join([*request.known, *request.reading.columns]).lower()
        self._named = {*map(int, re.findall(r"field_(\d{1,4})\b", named))}

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return self.survey([]).names

    def survey(self, others: Iterable[Reader]) -> Survey:
        if not self._has_fields:
            return Survey(["label", "features"])
        fields = self._named | self._fields
        for other in others:
            if isinstance(other, SparseTextReader) and other._has_fields:
                fields |= other._fields
        # Fields that are numbered closely are all taken to exist.
        count = max(fields, default=0) + 1
        numbers = range(count) if count <= 2 * len(fields) else sorted(fields)
        return Survey(["label", *(f"field_{field}" for field in numbers)], open_ended=True)

    @functools.cached_property
    def _fields(self) -> set[int]:
        """Any line may bring a new one, so this takes a pass over the file."""

        def fields_in(chunk: Chunk) -> list[int]:
            mentioned = np.zeros(MOST_COLUMNS, np.uint8)
            mark_fields(chunk.text, len(chunk.text), mentioned, MOST_COLUMNS)
            return [*map(int, np.flatnonzero(mentioned))]

        def search() -> set[int]:
            found = in_order(fields_in, self._chunks(self._chunk_size(1)), self._threads)
            return set(itertools.chain.from_iterable(found))

        return retried(self.name, search)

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
        weights = np.empty(chunk.lines)
        ends, lines = np.zeros(chunk.lines + 1, np.int32), np.empty(chunk.lines, np.int64)
        fields, indices = np.empty(most, np.int64), np.empty(most, np.int64)
        values = np.empty(most, np.float64)
        rows = parse_sparse(
            chunk.text,
            len(chunk.text),
            self._has_fields,
            self._always_labelled,
            (labels, weights, ends, lines, faulty),
            (fields, indices, values),
        )
        ends, first_line, count = ends[: rows + 1], chunk.first_line, ends[rows]
        form = "field:index:value" if self._has_fields else "index:value"
        batch = Batch(
            {"label": pa.array(labels[:rows], from_pandas=True)},
            rows,
            lambda row: f"{self.name}, line {first_line + lines[row]}",
            dict.fromkeys(np.flatnonzero(faulty[:rows]).tolist(), f"not 'label {form} ...'."),
            weights=weights[:rows],
        )
        ids: NDArray[Any] = indices[:count]
        if ids.min(initial=0) < 0:  # Only then, as signed ids are hashed faster.
            ids = ids.view(np.uint64)
        return _Rows(batch, ends, fields[:count], ids, values[:count])

    def _maps(self, rows: _Rows, keys: Sequence[str]) -> dict[str, pa.Array]:
        """Only fields that are both wanted and mentioned get offsets of their own."""
        batch, ends, fields, indices, values = rows
        wanted = {int(match[1]): key for key in keys if (match := _FIELD.fullmatch(key))}
        if (last := fields.max(initial=0)) >= MOST_COLUMNS:
            row = int(ends.searchsorted(fields.argmax(), "right")) - 1
            raise DataError(
                f"{batch.locate(row)}: field {last} is above the limit of {MOST_COLUMNS - 1}. "
                "Number the fields from 0."
            )
        known = max(last, max(wanted, default=0)) + 1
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
