"""Arrow tables in memory, and the flattening of struct columns that Parquet shares."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.sources.batch import Batch, Load, Reader, key_of, rows_per_batch

SPARK_VECTOR = ["type", "size", "indices", "values"]
# What pandas calls an index with no name: in Parquet, and once it has read its own CSV back.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)*")
_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def _unviewed(kind: pa.DataType) -> pa.DataType:
    """The type with no text views in it, for which Arrow lacks many functions."""
    if isinstance(kind, pa.DictionaryType):
        return pa.dictionary(kind.index_type, _unviewed(kind.value_type), kind.ordered)
    if isinstance(kind, pa.StructType):
        return pa.struct([child.with_type(_unviewed(child.type)) for child in kind])
    if isinstance(kind, pa.MapType):
        return pa.map_(_unviewed(kind.key_type), _unviewed(kind.item_type), kind.keys_sorted)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item = _unviewed(kind.value_type)
        return kind if item == kind.value_type else pa.large_list(item)
    return _UNVIEWED.get(kind.id, kind)


def _plain(array: Any) -> Any:
    """An array or a chunked array, in a layout that every function takes."""
    if isinstance(array.type, pa.RunEndEncodedType):
        array = pc.run_end_decode(array)
    kind = _unviewed(array.type)
    return array if kind == array.type else array.cast(kind)


def plain_table(table: pa.Table) -> pa.Table:
    columns = [*map(_plain, table.columns)]
    return pa.table(columns, names=table.column_names, metadata=table.schema.metadata)


def index_columns(names: Sequence[str], metadata: Any = None) -> tuple[tuple[str, str], ...]:
    """The columns that were a frame's index, by name or by pandas's metadata, as `not_features`."""
    try:
        index = json.loads(metadata[b"pandas"])["index_columns"]
    except (KeyError, TypeError, ValueError):
        index = []
    found = (name for name in names if name in index or _UNNAMED_INDEX.fullmatch(name))
    return tuple((name, "a pandas index") for name in found)


def _opens(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.StructType) and [child.name for child in kind] != SPARK_VECTOR


def flat_names(name: str, kind: pa.DataType) -> list[str]:
    """A struct's members are columns named `struct.member`."""
    if not _opens(kind):
        return [name]
    return [flat for child in kind for flat in flat_names(f"{name}.{child.name}", child.type)]


def _flat_arrays(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    array = _plain(array)
    kind = array.type
    if _opens(kind):
        for child, member in zip(kind, array.flatten(), strict=True):
            yield from _flat_arrays(f"{name}.{child.name}", member)
    elif isinstance(kind, pa.BaseExtensionType):
        yield key_of(name), array.storage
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
        self.not_features = index_columns(self.names, table.schema.metadata)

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
