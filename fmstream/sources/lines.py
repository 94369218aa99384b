"""Text files as UTF-8 chunks of whole rows, which threads then parse independently."""

import codecs
import contextlib
import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.kernels.text import NEWLINE, RETURN, count_marks
from fmstream.sources.batch import BATCH_ROWS, BATCH_VALUES, Batch, Load, Reader, unset
from fmstream.sources.compression import codec_of, decompressed
from fmstream.sources.failures import retried
from fmstream.sources.listing import DataFile

CHUNK = 6 << 20
CHUNK_ROWS, CHUNK_CELLS = 4 * BATCH_ROWS, 4 * BATCH_VALUES  # Short rows grow when they are parsed.
HEAD = 1 << 18
LONGEST_ROW = 32 << 20
NOT_TEXT = "not UTF-8 text. Name the encoding that it was saved in with --encoding."
MEASURED = 1 << 20  # Bytes of a compressed file, from which its compression is judged.

Bytes = NDArray[np.uint8]


class Chunk(NamedTuple):
    text: Bytes  # Whole lines.
    first_line: int
    lines: int
    plain_quotes: bool  # They pair up, and none follows a space.
    quotes: int
    escaped_quotes: int  # Those that follow a backslash.


@contextlib.contextmanager
def open_text(file: DataFile, encoding: str) -> Iterator[pa.NativeFile]:
    """The file's content, decompressed and in UTF-8."""
    with file.open() as source, decompressed(file.name, source, codec_of(file)) as stream:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            yield stream
        else:
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")


def read_head(file: DataFile, encoding: str) -> bytes:
    """Enough of the start to hold a title, the header and some rows."""
    with open_text(file, encoding) as stream:
        head = more = stream.read(HEAD)
        while more and len(head) < LONGEST_ROW and max(map(head.count, b"\n\r")) < 8:
            more = stream.read(len(head))
            head += more
    return bytes(head)


def _decompressed_size(file: DataFile) -> int:
    """Exact for a file that is small on disk, which may hold any amount."""
    size = 0
    with file.open() as source, decompressed(file.name, source, codec_of(file)) as stream:
        while part := stream.read_buffer(HEAD).size:
            size += part
            if MEASURED <= source.tell() < file.size:
                return int(size * file.size // source.tell())
    return size


def byte_order_mark(head: bytes) -> int:
    """Its length, or 0 if the text has none."""
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def _row_size(text: bytes) -> float:
    """The mean length of a line, less one so long that it would hide the others."""
    size, lines = len(text), count_lines(text)
    middle = size // 2
    start, end = text.rfind(b"\n", 0, middle) + 1, text.find(b"\n", middle) + 1 or size
    if start + size - end and end - start > middle and lines > 1:
        size, lines = size - (end - start), lines - 1
    return max(1.0, size / max(1, lines))


def _chunk(text: Bytes, first_line: int) -> Chunk:
    counts = np.zeros(4, np.int64)
    count_marks(text, len(text), counts)
    lines, quotes, padded, escaped = counts.tolist()
    return Chunk(text, first_line, lines, quotes % 2 == 0 and padded == 0, quotes, escaped)


def count_lines(text: bytes) -> int:
    return _chunk(np.frombuffer(text, np.uint8), 0).lines


def _after_last(text: Bytes, line_ends: bytes) -> int:
    """One past the last line end, or 0. A CR at the very end may be half of one."""
    if len(text) and text[-1] == RETURN:
        text = text[:-1]
    for start in (max(0, len(text) - 4096), 0):
        if found := max(map(text[start:].tobytes().rfind, line_ends)) + 1:
            return start + found
    return 0


class LineReader(Reader):
    """The streaming and sampling that all text formats share."""

    line_ends = b"\n"  # The bytes after which a chunk may be cut.

    def __init__(self, file: DataFile, head: bytes, encoding: str, skip: int) -> None:
        """`skip` is the bytes before the first row."""
        self.name, self._file, self._encoding = file.name, file, encoding
        self._skip, self._first_line = skip, count_lines(head[:skip]) + 1
        self._row_size = _row_size(head[skip:])
        whole = len(head) < HEAD
        self._body = head[skip:] if whole else None
        self._compressed = not whole and codec_of(file) is not None
        self._seekable = not self._compressed and codecs.lookup(encoding).name == "utf-8"

    @functools.cached_property
    def _size(self) -> int:
        """Bytes of text. May be an estimate."""
        if self._body is not None:
            return self._skip + len(self._body)
        if self._compressed:
            return retried(self.name, lambda: _decompressed_size(self._file))
        return self._file.size

    @property
    def rows(self) -> int:
        return round((self._size - self._skip) / self._row_size)

    def _chunk_size(self, columns: int) -> int:
        return min(CHUNK, int(self._row_size * min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1))))

    @abstractmethod
    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch: ...

    def whole_rows(self, chunk: Chunk) -> int:
        """How many bytes of the chunk are sure to be whole rows."""
        return len(chunk.text)

    def _chunks(self, step: int) -> Iterator[Chunk]:
        line, rest = self._first_line, np.frombuffer(self._body or b"", np.uint8)
        if self._body is None:
            with open_text(self._file, self._encoding) as stream:
                stream.read(self._skip)
                while True:
                    more = min(CHUNK, max(step, len(rest)))  # A long row takes longer steps.
                    text = unset(len(rest) + more, np.uint8)
                    text[: len(rest)] = rest
                    if not (size := stream.readinto(text[len(rest) :])):
                        break
                    text = text[: len(rest) + size]
                    if end := _after_last(text, self.line_ends):
                        chunk = _chunk(text[:end], line)
                        if (whole := self.whole_rows(chunk)) < end and (end := whole):
                            chunk = _chunk(text[:end], line)
                    rest = text[end:]
                    if end:
                        line += chunk.lines
                        yield chunk
                    if len(rest) > LONGEST_ROW:
                        raise DataError(
                            f"{self.name}, line {line}: a row is longer than the limit of "
                            f"{LONGEST_ROW >> 20} MB. Is a quote left open?"
                        )
        if len(rest):
            ending = b"" if rest[-1] == NEWLINE else b"\n"
            yield _chunk(np.append(rest, np.frombuffer(ending, np.uint8)), line)

    def loads(self, keys: Sequence[str], parts: range | None = None) -> Iterator[Load]:
        for chunk in self._chunks(self._chunk_size(len(keys))):
            yield functools.partial(self.parse, chunk, keys)

    def spots(self, keys: Sequence[str], places: Sequence[float], rows: int) -> Iterator[Load]:
        step = self._chunk_size(len(keys))
        size = min(step, int(rows * self._row_size))
        if not self._seekable or self._size < 2 * size * len(places):
            # A lone stream is read to its end, and parsed here and there; one of many, only begun.
            stride = max(1, self._size // step // len(places)) if len(places) > 1 else 1
            for number, load in enumerate(self.loads(keys)):
                if number % stride == 0:
                    yield load
                    if len(places) == 1:
                        return
            return

        def spot(place: float) -> Batch:
            start = self._skip + int(place * (self._size - self._skip - size))
            with self._file.open() as source:
                _, *lines = source.read_at(size, start).splitlines(keepends=True) or [b""]
            text = np.frombuffer(bytearray().join(lines), np.uint8)
            if len(text := text[: _after_last(text, self.line_ends)]):
                batch = self.parse(_chunk(text, 0), keys)
                # Faults may only mean that the spot began inside a quoted cell.
                if not batch.faults:
                    near = f"{self.name}, near byte {start}"
                    return dataclasses.replace(batch, locate=lambda row: near)
            first = next(self.loads(keys), None)
            return first() if first else Batch({}, 0, str)

        for place in places:
            yield functools.partial(spot, place)
