"""Which reader a file gets. Content decides, so standard input and odd suffixes work."""

from fmstream.errors import ReadError
from fmstream.sources.batch import Reader, Request
from fmstream.sources.delimited import DelimitedReader
from fmstream.sources.failures import retried
from fmstream.sources.lines import read_head
from fmstream.sources.listing import DataFile
from fmstream.sources.parquet import ParquetReader
from fmstream.sources.sparse_text import SparseTextReader
from fmstream.sources.vw import VwReader

# The first that recognises a file reads it. Binary formats see the first bytes as they are, and
# text formats see them decompressed and in UTF-8.
BINARY_FORMATS = (ParquetReader,)
TEXT_FORMATS = (VwReader, SparseTextReader, DelimitedReader)


def open_reader(file: DataFile, request: Request) -> Reader:
    reader = retried(file.name, lambda: _open(file, request))
    reader.check_names()
    return reader


def _open(file: DataFile, request: Request) -> Reader:
    with file.open() as source:
        if source.size() < file.size:
            raise ReadError(f"{file.name} has changed: it is shorter than when the run began.")
        head = source.read(8)
    binary = next((form for form in BINARY_FORMATS if form.recognises(file, head)), None)
    if not binary:
        head = read_head(file, request.reading.encoding)
    reader_of = binary or next(form for form in TEXT_FORMATS if form.recognises(file, head))
    return reader_of(file, head, request)
