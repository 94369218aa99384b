"""Whatever a user passes as data, opened as a Dataset."""

import contextlib
import io
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from fmstream.errors import DataError, UsageError, refuse_credentials
from fmstream.files import needing_room
from fmstream.progress import log
from fmstream.sources.batch import Request
from fmstream.sources.dataset import Dataset, Piece
from fmstream.sources.failures import blaming
from fmstream.sources.lakes import Lake
from fmstream.sources.listing import DataFile, list_files, once_each, select
from fmstream.sources.parquet import ParquetReader
from fmstream.sources.tables import plain_table

# A path, glob, URI or "-"; a list of them; a dict of columns; a list of row dicts; or an Arrow
# table, a pandas or Polars frame, or anything else with `__arrow_c_stream__`.
Data: TypeAlias = Any
_MAY_BE_JOINED = re.compile(r"[|,;\s\[{]")


class _Copy(io.BufferedWriter):
    """A file that is hashed as it is written, so that it need not be read for that."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.hash = xxhash.xxh3_128()

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return super().write(content)


@contextlib.contextmanager
def open_data(data: Data, request: Request, scratch: Path | None = None) -> Iterator[Dataset]:
    """Streams can be read only once, so they are copied to a file under `scratch` first."""
    reading = request.reading
    with contextlib.ExitStack() as stack:

        @contextlib.contextmanager
        def copy(name: str, files: list[DataFile]) -> Iterator[BinaryIO]:
            if scratch:
                scratch.mkdir(parents=True, exist_ok=True)
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)), "copy")
            with needing_room(path), _Copy(path) as file:
                yield file
            size, digest = path.stat().st_size, file.hash.hexdigest()
            files.append(DataFile(name, str(path.absolute()), size, 0, digest=digest))

        files: list[DataFile] = []
        lakes: dict[str, Lake] = {}
        locations = locations_of(data)
        if locations is None and (table := as_table(data)) is not None:
            yield Dataset([Piece(table)], request)
            return
        if locations is None:
            with copy("the stream", files) as file:
                _write_stream(pa.RecordBatchReader.from_stream(data), file)
        for location in locations or ():
            if location == "-":
                with copy("standard input", files) as file:
                    shutil.copyfileobj(sys.stdin.buffer, file, 1 << 20)
            elif os.path.exists(location) and stat.S_ISFIFO(os.stat(location).st_mode):
                with copy(location, files) as file, open(location, "rb") as pipe:
                    shutil.copyfileobj(pipe, file, 1 << 20)
            else:
                files += files_at(location, lakes)
        if not (files := select(distinct(files, locations or []), reading.where)):
            raise DataError(f"No partition passes --where {' '.join(reading.where)}.")
        yield Dataset([*map(Piece, files)], request)


def _write_stream(stream: pa.RecordBatchReader, file: BinaryIO) -> None:
    schema = plain_table(pa.Table.from_batches([], stream.schema)).schema
    places = [place for place, column in enumerate(schema) if _fits_parquet(column)]
    schema = pa.schema([schema[place] for place in places], schema.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        for records in stream:
            writer.write_table(plain_table(pa.table(records.select(places))))


def _fits_parquet(column: pa.Field) -> bool:
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([column])).close()
    except pa.ArrowNotImplementedError:
        log.warning(f"The stream's column '{column.name}' is left out: it holds {column.type}.")
        return False
    return True


def locations_of(data: Data) -> list[str] | None:
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        locations = [os.fspath(item) for item in items]
        for location in locations:
            refuse_credentials(location)
        return locations
    return None


def distinct(files: list[DataFile], locations: list[str]) -> list[DataFile]:
    """The files of all locations, each once."""
    if not files:
        raise DataError(f"Nothing to read at {locations[0]}: its table's log does not name it.")
    return once_each(files)


def files_at(location: str, lakes: dict[str, Lake], required: bool = True) -> list[DataFile]:
    with blaming(location):
        listed = list_files(location, lakes)
    # Spark and Hadoop write a text file of no bytes for a task with no rows.
    files = [f for f in listed if f.size or not f.relative or ParquetReader.recognises(f, b"")]
    if not listed and os.path.isfile(location):  # A shell's glob names removed files too.
        log.info(f"{location} is passed over: its table's log does not name it.")
    elif required and not files:
        found = f"{listed[0].name} is empty" if listed else "it has no data files"
        raise DataError(f"Nothing to read at {location}: {found}.")
    if len(files) < len(listed):
        log.info(f"Empty files passed over in {location}: {len(listed) - len(files)}.")
    return files


def as_table(data: Data) -> pa.Table | None:
    """The data as a table if it is in memory, and None if it is a stream."""
    library = type(data).__module__.partition(".")[0]
    try:
        if isinstance(data, list):
            names = dict.fromkeys(name for row in data for name in row)
            data = {name: [row.get(name) for row in data] for name in names}
        if isinstance(data, Mapping):
            return plain_table(pa.table({str(name): as_array(v) for name, v in data.items()}))
        if library == "pandas":
            arrays = [as_array(values) for _, values in data.items()]
            return pa.table(arrays, names=list(map(str, data.columns)))
        if isinstance(data, pa.Table | pa.RecordBatch):
            return plain_table(pa.table(data))
        if library == "polars":
            return plain_table(data.lazy().collect().to_arrow())
    except (pa.ArrowException, TypeError, AttributeError) as error:
        raise DataError(f"The data is not a table: {error}") from None
    if not hasattr(data, "__arrow_c_stream__"):
        raise UsageError(f"Data is a path, a table or an Arrow stream, not {type(data).__name__}.")
    return None


def as_array(values: Any) -> pa.Array:
    """A column of Python objects. Mixed types, such as 41 and "n/a", mean what their text means."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    first = next((value for value in values if value is not None), None)
    if isinstance(first, dict) and all(isinstance(x, int | float) for x in first.values()):
        # Dicts of numbers are maps: their keys are data, and differ from row to row.
        maps = (value.items() if isinstance(value, dict) else () for value in values)
        pairs = [[(str(key), number) for key, number in items] for items in maps]
        return pa.array(pairs, pa.map_(pa.string(), pa.float64()))
    if isinstance(first, date) and not isinstance(first, datetime):
        values = _with_times(values)
    # Arrow would read a text among lists as a list of its characters.
    if not (isinstance(first, list) and any(isinstance(value, str) for value in values)):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            return pa.array(values, from_pandas=True)
    if any(isinstance(value, list) for value in values):
        for value in values:
            if isinstance(value, str) and _MAY_BE_JOINED.search(value.strip()):
                raise DataError(
                    f"A column mixes lists with text such as {value!r}, which may be one item or "
                    "several. Give all its cells as lists, or all as text."
                )
        lists = (value if isinstance(value, list) else [value] for value in values)
        return pa.array([[*map(_text, items)] for items in lists], pa.list_(pa.string()))
    if any(isinstance(value, bytes) for value in values):
        return pa.array([v if isinstance(v, bytes) else _text(v) for v in values], pa.binary())
    return pa.array([*map(_text, values)], pa.string())


def _with_times(values: Any) -> Any:
    """Arrow takes the type of the first date, and would cut later times down to their days."""
    if not any(isinstance(value, datetime) and value == value for value in values):
        return values
    return [datetime.combine(v, time()) if type(v) is date else v for v in values]


def _text(value: Any) -> str | None:
    return None if value is None or value != value else str(value)


def fingerprint(dataset: Dataset) -> dict[str, str]:
    """For each input, something that changes when it does."""
    prints = {}
    for source in (piece.source for piece in dataset.pieces):
        if not isinstance(source, DataFile):
            digest = xxhash.xxh3_128()
            for records in source.to_batches(1 << 16):
                digest.update(records.serialize())
                for column in filter(lambda c: pa.types.is_dictionary(c.type), records.columns):
                    digest.update(pa.record_batch([column.dictionary], ["values"]).serialize())
            prints[f"table {source.column_names}"] = digest.hexdigest()
        elif source.digest:
            prints[source.name] = source.digest
        else:
            prints[source.path] = f"{source.size} bytes, modified {source.modified}"
    return prints
