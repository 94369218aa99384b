"""Work out a delimited file's separator, header and column names from its first rows."""

import codecs
import csv
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.kernels.text import (
    BLANK,
    CELLS,
    END,
    KIND,
    ROW_FACTS,
    UNFINISHED,
    find_rows,
)
from fmstream.sources.batch import Request, key_of
from fmstream.sources.lines import count_lines

SEPARATORS = b"\t;|,"  # On a tie the comma loses: it also marks decimals and joins tags.
NOT_TEXT = "not UTF-8 text. Name the encoding with --encoding, such as cp1252 or utf-16."
LOOKED_AT = 60  # Rows, of which a title may take all but a few.
_FIRST_LINES = re.compile(rb"(?:[^\r\n]*+(?:\r\n?|\n)?){%d}" % LOOKED_AT)


class Dialect(NamedTuple):
    separator: int
    names: list[str]
    skip: int  # Bytes before the first row.
    headerless: bool


def describe_rows(text: NDArray[np.uint8], lines: int, separator: int) -> NDArray[np.int64]:
    rows = np.zeros((lines + 1, ROW_FACTS), np.int64)
    return rows[: find_rows(text, len(text), separator, rows)]


class _Head:
    """The first rows, as one separator would split them."""

    def __init__(self, text: bytes, separator: int) -> None:
        self.separator, self._text = separator, np.frombuffer(bytearray(text), np.uint8)
        self.rows = describe_rows(self._text, count_lines(text), separator)
        self.filled = np.flatnonzero(~np.isin(self.rows[:, KIND], (BLANK, UNFINISHED))).tolist()
        widths = Counter(self.rows[self.filled, CELLS].tolist())
        self.width: int = max(widths, key=lambda n: (n > 1, widths[n], n), default=1)
        self.agreeing = widths[self.width]

    def start(self, row: int) -> int:
        return int(self.rows[row - 1, END]) if row else 0

    def line(self, row: int) -> bytes:
        return self._text[self.start(row) : self.start(row + 1)].tobytes()

    def cells(self, row: int) -> list[str]:
        line = self.line(row).decode(errors="replace")
        try:
            cells = next(csv.reader([line.rstrip("\r\n")], delimiter=chr(self.separator)))
        except csv.Error:  # A cell too long, or too odd, to be a name.
            return []
        return [cell.strip() for cell in cells]

    def header(self, known: set[str]) -> int | None:
        """The row with the most known names; of those, the first that is as wide as the rest."""
        best, best_score = None, (0, False)
        for row in self.filled if known else ():
            cells = self.cells(row)
            score = (len(known.intersection(map(key_of, cells))), len(cells) == self.width)
            if score[0] and score > best_score:
                best, best_score = row, score
            if best_score == (len(known), True):
                break
        return best


def sniff(name: str, head: bytes, request: Request) -> Dialect:
    reading = request.reading
    mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if b"\0" in head[:4096]:
        raise DataError(f"{name} has NUL bytes, so it is {NOT_TEXT} Save a spreadsheet as CSV.")
    text = next(_FIRST_LINES.finditer(head, mark))[0]
    if not text.endswith((b"\r", b"\n")):
        text += b"\n"
    given = reading.separator and re.sub(r"^(tab|\\t)$", "\t", reading.separator).encode()
    present = [separator for separator in SEPARATORS if separator in text]
    heads = [_Head(text, separator) for separator in given or present or b","]
    known = set(map(key_of, request.known))
    unnamed = reading.no_header or bool(reading.columns)
    headers = [head.header(known) for head in heads]

    def fitness(index: int) -> tuple[bool, bool, int, bool]:
        head, header = heads[index], headers[index]
        consistent = head.width > 1 and 2 * head.agreeing >= len(head.filled)
        fits = header is not None and head.rows[header, CELLS] == head.width
        return header is not None, consistent, head.agreeing, fits

    chosen = max(range(len(heads)), key=fitness)
    rows, header = heads[chosen], headers[chosen]
    if not rows.filled:
        raise DataError(f"{name} is empty, or its first row leaves a quote open.")
    if unnamed or (header is None and request.headerless):
        names = _given_names(name, rows.width, request)
        repeated = header is not None and [*map(key_of, rows.cells(header))] == [
            *map(key_of, names)
        ]
        skip = rows.start(header + 1) if repeated and header is not None else 0
        return Dialect(rows.separator, names, mark + skip, True)
    if header is None:
        full = (row for row in rows.filled if 2 * sum(map(bool, rows.cells(row))) > rows.width)
        header = next(full, rows.filled[0])
    try:
        rows.line(header).decode()
    except UnicodeDecodeError:
        raise DataError(f"{name}: the header is {NOT_TEXT}") from None
    return Dialect(rows.separator, rows.cells(header), mark + rows.start(header + 1), False)


def _given_names(name: str, width: int, request: Request) -> list[str]:
    names = list(request.reading.columns or request.headerless or map("c{}".format, range(width)))
    unlabelled = [column for column in names if key_of(column) != key_of(request.label or "")]
    for choice in (names, unlabelled):
        if len(choice) == width:
            return choice
    raise DataError(
        f"{name} has no header and {width} columns, but {len(names)} are named "
        f"({', '.join(names[:5])}, ...). Name them with --columns."
    )
