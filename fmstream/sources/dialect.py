"""Work out a delimited file's separator, quotes, header and column names from its first rows."""

import csv
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.config import SEPARATOR_NAMES
from fmstream.errors import DataError
from fmstream.kernels.rows_of_text import (
    BACKSLASH,
    BLANK,
    CELLS,
    DOUBLED,
    END,
    FILLED,
    KIND,
    NO_QUOTES,
    ROW_FACTS,
    SOURCE_END,
    rewrite_rows,
)
from fmstream.sources.batch import Request, key_of
from fmstream.sources.lines import NOT_TEXT, Bytes, byte_order_mark, count_lines

SEPARATORS = b"\x01\x1f\t;|,"  # On a tie the comma loses: it also marks decimals and joins tags.
RARE_SEPARATORS = b" ^~:"  # Cells often hold these, so they separate only where no other does.
REPEATED = b" :"  # A run of these may be one separator.
QUOTES = {"doubled": DOUBLED, "backslash": BACKSLASH, "none": NO_QUOTES}
LOOKED_AT = 60  # Rows, of which a title may take all but a few.
_FIRST_LINES = re.compile(rb"(?:[^\r\n]*+(?:\r\n?|\n)?){%d}" % LOOKED_AT)
_NUMBER = re.compile(r"[-+]?[.,]?\d[-+.,\deE]*")
_NAME = re.compile(r"(?!(?:n/?a|nan|null|none|nil|missing|unknown|inf\w*)$)[^\W\d].*", re.I)


class Spelling(NamedTuple):
    separator: int
    runs: bool = False  # Several separators in a row are one.
    quotes: int = DOUBLED
    sure: bool = False  # The user named the quotes, so no row is tried another way.


class Dialect(NamedTuple):
    spelling: Spelling
    names: list[str]
    skip: int  # Bytes before the first row.
    headerless: bool  # The names are not the file's own.
    header: list[str]  # The cells of a line that is no row, wherever it stands.


class Rows:
    """A text of whole lines as standard CSV, with the facts of each row."""

    def __init__(
        self, text: Bytes, lines: int, spelling: Spelling, width: int = 0, more: bool = False
    ) -> None:
        self.spelling = spelling
        out = np.empty(3 * len(text), np.uint8)
        facts = np.zeros((lines + 1, ROW_FACTS), np.int64)
        count = rewrite_rows(text, len(text), *map(int, spelling), width, int(more), out, facts)
        self.facts: NDArray[np.int64] = facts[:count]
        self.text = out[: self._start(count, END)]

    def _start(self, row: int, fact: int) -> int:
        return int(self.facts[row - 1, fact]) if row else 0

    def bytes_before(self, row: int) -> int:
        """In the text as it was given."""
        return self._start(row, SOURCE_END)

    def line(self, row: int) -> bytes:
        return self.text[self._start(row, END) : self._start(row + 1, END)].tobytes()

    def cells(self, row: int) -> list[str]:
        line = self.line(row).decode(errors="replace").rstrip("\r\n")
        try:
            cells = next(csv.reader([line], delimiter=chr(self.spelling.separator)))
        except (csv.Error, ValueError):  # A cell too long, or too odd, to be a name.
            return []
        return [cell.strip() for cell in cells]


def _rows(text: bytes, spelling: Spelling, width: int = 0) -> Rows:
    if not text.endswith((b"\r", b"\n")):
        text += b"\n"
    return Rows(np.frombuffer(text, np.uint8), count_lines(text), spelling, width)


class _Head:
    """The first rows, as one spelling would split them."""

    def __init__(self, text: bytes, spelling: Spelling, known: set[str]) -> None:
        self.rows = _rows(text, spelling)
        self.filled = np.flatnonzero(self.rows.facts[:, KIND] == FILLED).tolist()
        widths = Counter(self.rows.facts[self.filled, CELLS].tolist())
        self.width: int = max(widths, key=lambda n: (n > 1, widths[n], n), default=1)
        self.agreeing = widths[self.width]
        self.consistent = self.width > 1 and 2 * self.agreeing >= len(self.filled)
        self.header, self.matches, self.fits = None, 0, False
        # The row with the most known names; of those, the first that is as wide as the rest.
        for row in self.filled if known else ():
            cells = self.rows.cells(row)
            score = (len(known.intersection(map(key_of, cells))), len(cells) == self.width)
            if score[0] and score > (self.matches, self.fits):
                self.header, (self.matches, self.fits) = row, score
            if score == (len(known), True):
                break

    def filled_before(self, row: int) -> int:
        """How many rows above this one are as wide as the data."""
        return int(np.count_nonzero(self.rows.facts[:row, CELLS] == self.width))

    def first_full_row(self) -> int:
        full = (r for r in self.filled if 2 * sum(map(bool, self.rows.cells(r))) > self.width)
        return int(next(full, self.filled[0]))

    def is_names(self, row: int) -> bool:
        """Whether the row is distinct words that never recur, with one above numbers alone."""
        names = self.rows.cells(row)
        if len(set(names)) != self.width or not all(map(_NAME.fullmatch, names)):
            return False
        below = (self.rows.cells(other) for other in self.filled if other > row)
        rows = [cells for cells in below if len(cells) == self.width and cells != names]
        columns = [set(column) - {""} for column in zip(*rows, strict=True)]
        if any(name in column for name, column in zip(names, columns, strict=False)):
            return False
        return any(column and all(map(_NUMBER.fullmatch, column)) for column in columns)


def _spellings(text: bytes, request: Request) -> list[Spelling]:
    """Those worth trying, of which the first wins a tie."""
    reading, kept = request.reading, request.kept
    named = reading.separator or kept.separator or ""
    separators = SEPARATOR_NAMES.get(named, named).encode()
    if not reading.separator:
        separators += bytes(s for s in SEPARATORS if s in text) or b","
        separators += bytes(s for s in RARE_SEPARATORS if s in text)
    quotes = reading.quotes or kept.quotes
    # A file that quotes its first cell does use quotes, whatever the model's files did.
    if not reading.quotes and quotes == "none" and text.startswith(b'"'):
        quotes = None
    sure = bool(reading.quotes) or quotes == "doubled"
    return [
        Spelling(separator, runs, QUOTES[quotes or "doubled"], sure)
        for separator in dict.fromkeys(separators)
        for runs in ((False, True) if separator in REPEATED else (False,))
    ]


def _best_head(text: bytes, request: Request) -> _Head:
    known = set(map(key_of, request.known))
    spellings = _spellings(text, request)
    names = request.reading.columns or request.headerless
    preferred = set(SEPARATORS) | {spellings[0].separator}
    heads = [_Head(text, s, known) for s in spellings if s.separator in preferred]
    if not any(head.consistent and head.fits for head in heads):
        rare = (_Head(text, s, known) for s in spellings if s.separator not in preferred)
        heads += [head for head in rare if head.consistent and (head.fits or not head.matches)]

    def fitness(head: _Head) -> tuple[int, ...]:
        as_named = len(names) - head.width in (0, 1)
        usual = head.rows.spelling.separator in preferred
        return head.matches, as_named, head.consistent, usual, head.agreeing, head.fits

    return max(heads, key=fitness)


def _with_escapes(spelling: Spelling, head: bytes, width: int) -> Spelling:
    """Backslashes escape if more rows are then whole, or if every quote follows one."""
    if spelling.sure or spelling.quotes == NO_QUOTES or b"\\" not in head:
        return spelling

    def whole_rows(quotes: int) -> int:
        facts = _rows(head, spelling._replace(quotes=quotes, sure=True), width).facts
        return int(np.count_nonzero((facts[:, CELLS] == width) & (facts[:, KIND] <= BLANK)))

    gain = whole_rows(BACKSLASH) - whole_rows(DOUBLED)
    if gain == 0 and 0 < head.count(b'"') == head.count(b'\\"'):
        gain = 1
    return spelling._replace(quotes=BACKSLASH if gain > 0 else DOUBLED) if gain else spelling


def sniff(name: str, start: bytes, request: Request) -> Dialect:
    reading = request.reading
    mark = byte_order_mark(start)
    if b"\0" in start[:4096]:
        raise DataError(f"{name} has NUL bytes, so it is {NOT_TEXT}")
    text = next(_FIRST_LINES.finditer(start, mark))[0]
    head = _best_head(text, request)
    if not head.filled:
        raise DataError(f"{name} is empty, or its first row leaves a quote open.")
    rows, header, first = head.rows, head.header, head.first_full_row()
    spelling = _with_escapes(rows.spelling, start[mark:], head.width)

    def after(row: int) -> int:
        return mark + min(len(text), rows.bytes_before(row + 1))

    unnamed = reading.no_header or bool(reading.columns)
    # A cell that happens to be a column's name does not make its row a header.
    named = 2 * head.matches > min(head.width, len(request.known))
    named = named and header is not None and head.filled_before(header) == 0
    if unnamed or (request.headerless and not named):
        names = _given_names(name, head.width, request)
        cells = rows.cells(first)
        if sorted(map(key_of, cells)) == sorted(map(key_of, names)):
            return Dialect(spelling, cells, after(first), True, cells)
        if head.is_names(first):
            return Dialect(spelling, names, after(first), True, cells)
        return Dialect(spelling, names, mark, True, names)
    header = first if header is None else header
    try:
        rows.line(header).decode()
    except UnicodeDecodeError:
        raise DataError(f"{name}: the header is {NOT_TEXT}") from None
    names = rows.cells(header)
    return Dialect(spelling, names, after(header), False, names)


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
