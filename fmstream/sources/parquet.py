"""Parquet, a bounded batch at a time, however large its row groups are."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fmstream.sources.batch import (
    Load,
    Reader,
    Request,
    decoded_size,
    key_of,
    rows_per_batch,
)
from fmstream.sources.listing import DataFile
from fmstream.sources.tables import batch_of, flat_names, index_columns

MAGIC = b"PAR1"
SMALL_FILE = 1 << 20
SMALL_GROUP = 8192  # Rows below which looking at a group's encodings costs more than it saves.
SMALL_DICTIONARY = 200_000  # Bytes. Arrow repeats the dictionary in every batch.
FIRST_ROWS = 1024  # Read before it is known how much memory a row takes.


class ParquetReader(Reader):
    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        return head.startswith(MAGIC) or file.path.lower().endswith((".parquet", ".pq"))

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        self.name, self._source = file.name, file.open()
        self._threads = request.threads > 1
        if file.size <= SMALL_FILE:
            self._source, self._threads = pa.BufferReader(self._source.read_buffer()), False
        self._plain = self._open()
        self._footer, schema = self._plain.metadata, self._plain.schema_arrow
        self._top = {
            name: field.name for field in schema for name in flat_names(field.name, field.type)
        }
        self.names, self.parts = list(self._top), self._footer.num_row_groups
        sizes = (self._footer.row_group(group).num_rows for group in range(self.parts))
        self._starts = [0, *itertools.accumulate(sizes)]
        self.categoricals = _categoricals(schema)
        self._has_lists = any(map(pa.types.is_nested, schema.types))

    @property
    def rows(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def not_features(self) -> tuple[tuple[str, str], ...]:  # type: ignore[override]
        return index_columns(self.names, self._footer.metadata)

    def _open(self, **options: Any) -> pq.ParquetFile:
        # Arrow's defaults hold whole column chunks in memory, skip checksums, and wrap INT96
        # times outside the years 1677 to 2262. Spark writes them in microseconds.
        return pq.ParquetFile(
            self._source,
            pre_buffer=False,
            buffer_size=1 << 18,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",
            **options,
        )

    def _columns(self, keys: Sequence[str]) -> list[str]:
        wanted = set(keys)
        return list(dict.fromkeys(top for name, top in self._top.items() if key_of(name) in wanted))

    def _plan(self, group: int, columns: list[str]) -> tuple[pq.ParquetFile, int]:
        """Choose a group's batch size, and the text columns to leave as dictionaries."""
        footer = self._footer.row_group(group)
        values, dictionaries, wanted = footer.num_rows * len(columns), [], set(columns)
        large = footer.num_rows >= SMALL_GROUP or footer.total_byte_size > SMALL_FILE
        if large or self._has_lists:
            for chunk in map(footer.column, range(footer.num_columns)):
                values += chunk.num_values - footer.num_rows
                if large and chunk.path_in_schema in wanted and _is_small_dictionary(chunk):
                    dictionaries.append(chunk.path_in_schema)
        size = rows_per_batch(footer.num_rows, values, footer.total_byte_size)
        if not dictionaries:
            return self._plain, size
        return self._open(metadata=self._footer, read_dictionary=dictionaries), size

    def loads(self, keys: Sequence[str], parts: range | None = None) -> Iterator[Load]:
        columns, groups = self._columns(keys), range(self.parts) if parts is None else parts
        # The footer gives encoded sizes, and a text that repeats is encoded once. So each batch
        # is also limited by the memory that the one before it took.
        row, fitting = self._starts[groups.start], FIRST_ROWS
        while groups:
            file, size = self._plan(groups.start, columns)
            count = 1  # Small groups are read several at a time.
            while count < len(groups) and file is self._plain:
                if self._starts[groups[count] + 1] - row > size:
                    break
                count += 1
            chosen, groups = groups[:count], groups[count:]
            for records in file.iter_batches(min(size, fitting), chosen, columns, self._threads):
                yield functools.partial(batch_of, records, keys, self.name, row)
                row += records.num_rows
                if row < self.rows:
                    fitting = _fitting(records)
                    file.reader.set_batch_size(min(size, fitting))  # Arrow reads it for each batch.


def _categoricals(schema: pa.Schema) -> frozenset[str]:
    """Arrow reads a dictionary of integers back as plain integers, so only the metadata tells."""
    try:
        columns = schema.pandas_metadata["columns"]
        return frozenset(c["field_name"] for c in columns if c["pandas_type"] == "categorical")
    except (KeyError, TypeError, ValueError):
        return frozenset()


def _fitting(records: pa.RecordBatch) -> int:
    """How many rows like these make a batch."""
    return rows_per_batch(records.num_rows, 0, sum(map(decoded_size, records.columns)))


def _is_small_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether a text chunk is dictionary-encoded throughout: plain text takes 4 bytes or more."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    size = chunk.data_page_offset - chunk.dictionary_page_offset
    return bool(
        0 < size < SMALL_DICTIONARY
        and chunk.total_uncompressed_size < 4 * chunk.num_values
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )
