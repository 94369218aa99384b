"""Which reader a file gets. Content decides, so standard input and odd suffixes work."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from fmstream.errors import DataError
from fmstream.sources.batch import Reader, Request
from fmstream.sources.delimited import DelimitedReader
from fmstream.sources.lines import read_head
from fmstream.sources.listing import DataFile
from fmstream.sources.parquet import ParquetReader
from fmstream.sources.sparse_text import SparseTextReader

# The first that recognises a file reads it. Binary formats see the first bytes as they are, and
# text formats see them decompressed and in UTF-8.
BINARY_FORMATS = (ParquetReader,)
TEXT_FORMATS = (SparseTextReader, DelimitedReader)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Name the file in whatever Arrow raises about it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise DataError(f"{name} cannot be read: {' '.join(str(error).split())}") from None


def open_reader(file: DataFile, request: Request) -> Reader:
    with blaming(file.name):
        with file.open() as source:
            head = source.read(8)
        binary = next((form for form in BINARY_FORMATS if form.recognises(file, head)), None)
        if not binary:
            head = read_head(file, request.reading.encoding)
        reader_of = binary or next(form for form in TEXT_FORMATS if form.recognises(file, head))
        reader: Reader = reader_of(file, head, request)
    reader.check_names()
    return reader
