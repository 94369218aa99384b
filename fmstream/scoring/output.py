"""Write predictions as Parquet or as delimited text."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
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
FORMULA = r"(?s)^\s*(=|[-+@].*[(|!])"


def check_suffix(name: str) -> None:
    if Path(name).suffix and not name.lower().endswith(SUFFIXES):
        raise UsageError(f"--out {name}: the name must end in one of {', '.join(SUFFIXES)}.")


def _is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def _inert(column: pa.Array) -> pa.Array:
    """Put ' before what a spreadsheet would run. Ids such as -5 or +xY3 must stay as they are."""
    column = decoded(column)
    if is_text(column.type) and pc.any(pc.match_substring_regex(column, FORMULA)).as_py():
        return pc.replace_substring_regex(column, FORMULA, r"'\0", max_replacements=1)
    return column


def _writer(stack: contextlib.ExitStack, path: Path | None, name: str, schema: pa.Schema) -> Any:
    stack.enter_context(needing_room(path or "standard output"))
    sink = stack.enter_context(replacing(path)) if path else sys.stdout.buffer
    name = name.lower()
    if _is_parquet(name):
        kept = schema.names[:-1]
        return pq.ParquetWriter(sink, schema, use_dictionary=kept, write_statistics=kept)
    if name.endswith(".gz"):
        sink = stack.enter_context(pa.CompressedOutputStream(_Unclosed(sink), "gzip"))
    plain = all(re.fullmatch(r"[\w .-]+", column) for column in schema.names)
    options = pcsv.WriteOptions(
        delimiter="\t" if ".tsv" in name else ",", quoting_header="none" if plain else "needed"
    )
    return pcsv.CSVWriter(sink, schema, write_options=options)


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
    form = decoded if _is_parquet(name) else _inert
    plain = (pa.record_batch([*map(form, b.columns)], b.schema.names) for b in batches)
    first, rows = next(plain, None), 0
    if first is None:
        raise DataError(f"{source} has no rows to predict.")
    try:
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(_writer(stack, path, name, first.schema))
            for batch in itertools.chain([first], plain):
                writer.write_batch(
                    batch if batch.schema == first.schema else batch.cast(first.schema)
                )
                rows += batch.num_rows
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise DataError(f"A --keep column cannot be written, after row {rows:,}: {error}") from None
    return rows
