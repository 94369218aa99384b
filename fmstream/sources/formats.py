"""Which reader a file gets. Content decides, so standard input and odd suffixes work."""

import codecs
import contextlib
import dataclasses
from collections.abc import Callable

from fmstream.errors import DataError, ReadError
from fmstream.sources.batch import Reader, Request, key_of
from fmstream.sources.delimited import DelimitedReader
from fmstream.sources.failures import retried
from fmstream.sources.foreign import refuse_foreign
from fmstream.sources.json_lines import JsonLinesReader
from fmstream.sources.lines import read_head
from fmstream.sources.listing import DataFile
from fmstream.sources.parquet import ParquetReader
from fmstream.sources.sparse_text import SparseTextReader
from fmstream.sources.vw import VwReader

# The first that recognises a file reads it. Binary formats see the first bytes as they are, and
# text formats see them decompressed and in UTF-8.
BINARY_FORMATS = (ParquetReader,)
TEXT_FORMATS = (JsonLinesReader, VwReader, SparseTextReader, DelimitedReader)
# What --format names. A Delta table's files are Parquet.
NAMED: dict[str | None, Callable[[DataFile, bytes, Request], Reader]] = {
    "parquet": ParquetReader,
    "delta": ParquetReader,
    "csv": DelimitedReader,
    "jsonl": JsonLinesReader,
    "libsvm": SparseTextReader,
    "libffm": SparseTextReader,
    "vw": VwReader,
}


def open_reader(file: DataFile, request: Request) -> Reader:
    reader = retried(file.name, lambda: _open(file, request))
    reader.check_names()
    return reader


def _open(file: DataFile, request: Request) -> Reader:
    with file.open() as source:
        if source.size() < file.size:
            raise ReadError(f"{file.name} has changed: it is shorter than when the run began.")
        head = source.read(8)
    named = NAMED.get(request.reading.format)
    binary = named or next((form for form in BINARY_FORMATS if form.recognises(file, head)), None)
    if binary and binary in BINARY_FORMATS:
        return binary(file, head, request)
    head = read_head(file, "utf-8")
    if not named or b"\0" in head:
        refuse_foreign(file.name, head)
    request = _with_kept_encoding(request, head)
    if request.reading.encoding != "utf-8":
        head = read_head(file, request.reading.encoding)
    return named(file, head, request) if named else _open_text(file, head, request)


def _open_text(file: DataFile, head: bytes, request: Request) -> Reader:
    """The model's own format serves where the recognised one gives none of its columns."""
    recognised = next(form for form in TEXT_FORMATS if form.recognises(file, head))
    kept = NAMED.get(request.kept.format)
    if not kept or kept is recognised or kept in BINARY_FORMATS:
        return recognised(file, head, request)
    with contextlib.suppress(DataError):
        reader = recognised(file, head, request)
        if reader.supplied([key_of(name) for name in request.known if name != request.label]):
            return reader
    return kept(file, head, request)


def _with_kept_encoding(request: Request, head: bytes) -> Request:
    """The model's encoding serves unless a flag names one, or the file is plainly UTF-8."""
    encoding = request.kept.encoding
    if not encoding or request.reading.names_encoding:
        return request
    with contextlib.suppress(UnicodeDecodeError):
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
        could_be_either = text.isascii() and b"a\n".decode(encoding, "replace") == "a\n"
        if "\0" not in text and not could_be_either:
            return request
    reading = dataclasses.replace(request.reading, encoding=encoding)
    return dataclasses.replace(request, reading=reading)
