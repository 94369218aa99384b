"""Arrow tables in memory, and the flattening of struct columns that Parquet shares."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fmstream.sources.batch import Batch, Load, Reader, key_of, rows_per_batch

SPARK_VECTOR = ["type", "size", "indices", "values"]
_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def _opens(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.StructType) and [child.name for child in kind] != SPARK_VECTOR


def flat_names(name: str, kind: pa.DataType) -> list[str]:
    """A struct's members are columns named `struct.member`."""
    if not _opens(kind):
        return [name]
    return [flat for child in kind for flat in flat_names(f"{name}.{child.name}", child.type)]


def _flat_arrays(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    kind = array.type
    if _opens(kind):
        for child, member in zip(kind, array.flatten(), strict=True):
            yield from _flat_arrays(f"{name}.{child.name}", member)
    elif isinstance(kind, pa.BaseExtensionType):
        yield key_of(name), array.storage
    elif kind.id in _UNVIEWED:
        yield key_of(name), array.cast(_UNVIEWED[kind.id])
    else:
        yield key_of(name), array


def batch_of(
    records: pa.RecordBatch, keys: Sequence[str] | None, source: str, first_row: int
) -> Batch:
    columns: dict[str, pa.Array] = {}
    for name, array in zip(records.schema.names, records.columns, strict=True):
        columns.update(_flat_arrays(name, array))
    return Batch(
        columns if keys is None else {key: columns[key] for key in keys},
        records.num_rows,
        lambda row: f"{source}, row {first_row + row + 1}",
    )


class TableReader(Reader):
    def __init__(self, table: pa.Table) -> None:
        self.name, self._table = "the table", table
        self.names = [flat for field in table.schema for flat in flat_names(field.name, field.type)]

    @property
    def rows(self) -> int:
        return int(self._table.num_rows)

    def _load(self, keys: Sequence[str], start: int, rows: int) -> Batch:
        (records,) = self._table.slice(start, rows).combine_chunks().to_batches()
        return batch_of(records, keys, self.name, start)

    def loads(self, keys: Sequence[str], parts: range | None = None) -> Iterator[Load]:
        step = rows_per_batch(self.rows, self.rows * len(keys), self._table.get_total_buffer_size())
        for start in np.arange(0, self.rows, step).tolist():
            yield functools.partial(self._load, keys, start, step)
