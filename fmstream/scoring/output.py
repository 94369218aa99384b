"""Write predictions as Parquet or as delimited text."""

import contextlib
import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pcsv
import pyarrow.parquet as pq

from fmstream.errors import DataError, UsageError
from fmstream.features.cells import decoded, is_text
from fmstream.files import needing_room, replacing

SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
FORMULA_START = r"^\s*[-+=@]"
SIGNED_WORD = r"^\s*[-+]([\d.,]+[eE][-+]\d+|[\w.,]*)\s*$"


def check_suffix(name: str) -> None:
    if Path(name).suffix and not name.lower().endswith(SUFFIXES):
        raise UsageError(f"--out {name}: the name must end in one of {', '.join(SUFFIXES)}.")


def _is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def _inert(column: pa.Array) -> pa.Array:
    """Put ' before what a spreadsheet would run. Ids such as -5 or +xY3 must stay as they are."""
    if not is_text(column.type):
        return column
    starts = pc.match_substring_regex(column, FORMULA_START)
    if not pc.any(starts).as_py():
        return column
    is_formula = pc.and_not(starts, pc.match_substring_regex(column, SIGNED_WORD))
    return pc.if_else(is_formula, pc.binary_replace_slice(column, 0, 0, "'"), column)


def _write_text(batches: Iterable[pa.RecordBatch], sink: Any, delimiter: str) -> None:
    """Each batch in its own types, which may differ from file to file."""
    for number, batch in enumerate(batches):
        names = _inert(pa.array(batch.schema.names)).to_pylist()
        plain = all(re.fullmatch(r"[\w .-]+", name) for name in names)
        options = pcsv.WriteOptions(
            include_header=number == 0,
            delimiter=delimiter,
            quoting_header="none" if plain else "needed",
        )
        pcsv.write_csv(pa.record_batch([*map(_inert, batch.columns)], names), sink, options)


def _type_for(kind: pa.DataType, column: pa.Array) -> pa.DataType:
    """A type that holds both the cells written so far, as `kind`, and these."""
    if column.type == kind or column.null_count == len(column):
        return kind
    with contextlib.suppress(*CAST_ERRORS):
        if column.cast(kind).cast(column.type).equals(column):
            return kind
    with contextlib.suppress(*CAST_ERRORS):
        both = [pa.schema({"cells": kind}), pa.schema({"cells": column.type})]
        return pa.unify_schemas(both, promote_options="permissive")[0].type
    return pa.string()


def _parquet_writer(sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
    kept = schema.names[:-1]
    return pq.ParquetWriter(sink, schema, use_dictionary=kept, write_statistics=kept)


def _write_parquet(batches: Iterable[pa.RecordBatch], sink: Any, schema: pa.Schema) -> None:
    """When a column outgrows its type, as integers do at 007, the file is written again."""
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(_parquet_writer(sink, schema))
        for batch in batches:
            kinds = [*map(_type_for, schema.types, batch.columns)]
            if kinds != schema.types:
                if not sink.seekable():
                    raise DataError("A --keep column changes its type. Write to a file, or as CSV.")
                schema = pa.schema(zip(schema.names, kinds, strict=True))
                writer.close()
                sink.flush()
                with tempfile.TemporaryFile() as earlier, open(sink.name, "rb") as written:
                    shutil.copyfileobj(written, earlier)
                    sink.seek(0)
                    sink.truncate()
                    writer = stack.enter_context(_parquet_writer(sink, schema))
                    for records in pq.ParquetFile(earlier).iter_batches():
                        writer.write_batch(records.cast(schema))
            writer.write_batch(batch if batch.schema == schema else batch.cast(schema))


class _Unclosed:
    """Lets Arrow finish a compressed stream without closing the file, which is yet to be synced."""

    closed = False

    def __init__(self, file: Any) -> None:
        self.write = file.write
        self.flush = file.flush
        self.close = file.flush


def write_predictions(
    batches: Iterable[pa.RecordBatch], path: Path | None, name: str, source: str
) -> int:
    """In the format that `name` implies; to standard output if there is no path.

    A file appears only once it is whole.
    """
    rows, name = 0, name.lower()

    def counted() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in batches:
            yield pa.record_batch([*map(decoded, batch.columns)], batch.schema.names)
            rows += batch.num_rows

    later = counted()
    if (first := next(later, None)) is None:
        raise DataError(f"{source} has no rows to predict.")
    every = itertools.chain([first], later)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(needing_room(path or "standard output"))
            sink = stack.enter_context(replacing(path)) if path else sys.stdout.buffer
            if name.endswith(".gz"):
                sink = stack.enter_context(pa.CompressedOutputStream(_Unclosed(sink), "gzip"))
            if _is_parquet(name):
                _write_parquet(every, sink, first.schema)
            else:
                _write_text(every, sink, "\t" if ".tsv" in name else ",")
    except CAST_ERRORS as error:
        raise DataError(f"A --keep column cannot be written, after row {rows:,}: {error}") from None
    return rows
