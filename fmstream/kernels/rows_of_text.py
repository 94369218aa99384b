"""Find the rows of delimited text, and rewrite them in the one spelling that Arrow reads."""

# ruff: noqa: SIM109  (Comparisons compile to less than a search of a tuple.)

from numpy import uint64 as u64

from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer

QUOTE, SPACE, TAB, RETURN, NEWLINE, COMMA, SLASH = b'" \t\r\n,\\'
PLUS, MINUS, POINT, ZERO, NINE = b"+-.09"

# How a quote is written inside a cell. With NO_QUOTES it is a character like any other.
DOUBLED, BACKSLASH, NO_QUOTES = range(3)
# What `rewrite_rows` tells of each row: its end in the new text and in the old, and so on.
END, SOURCE_END, LINE, CELLS, KIND, ROW_FACTS = range(6)
FILLED, BLANK, STRAY_QUOTE = range(3)
# How the quotes of a row end: at their cells' ends, before more text, or not at all.
CLOSED, EARLY, OPEN = range(3)
MANY_LINES = 20  # So many lines that look like rows are rows.


@inline
def _ends_line(text: Pointer, at: int, size: int) -> bool:
    return text[at] == NEWLINE or (
        text[at] == RETURN and (at + 1 == size or text[at + 1] != NEWLINE)
    )


@inline
def _copy_row(
    text: Pointer, at: int, size: int, separator: int, runs: int, quotes: int, out: Pointer, to: int
) -> tuple[int, int, int, int, int, int]:
    """Returns the row's ends in `text` and in `out`, its lines, cells and kind, and its closing."""
    lines, cells, kind, closing = 0, 1, BLANK, CLOSED
    while True:
        if quotes == DOUBLED and not runs:  # Copy the cells that hold nothing special in one go.
            start, ahead, passed = at, at, 0
            while text[u64(ahead)] > QUOTE or text[u64(ahead)] == separator:
                byte = text[u64(ahead)]
                out[u64(to + ahead - start)] = byte
                ahead += 1
                passed += byte == separator
            at = ahead
            while at > start and text[at - 1] != separator:
                at -= 1
            if ahead - start > passed:
                kind = FILLED
            to, cells = to + at - start, cells + passed
        # A quote that follows padding goes to the start of its cell, where Arrow expects it.
        start = at
        while (text[at] == SPACE or text[at] == TAB) and (text[at] != separator or runs):
            at += 1
        quoted = text[at] == QUOTE and quotes != NO_QUOTES
        wrapped = quoted or quotes != DOUBLED
        if wrapped:
            out[to] = QUOTE
            to += 1
        for padding in range(at if runs else start, at):
            out[to] = text[padding]
            to += 1
        at += quoted
        closed = False
        while at < size:
            byte = text[at]
            if byte == SLASH and quotes == BACKSLASH:
                after = text[at + 1]
                if after == QUOTE or after == SLASH or after == separator:
                    at, byte = at + 1, after
            elif quoted:
                if byte == QUOTE and text[at + 1] == QUOTE:
                    at += 1
                elif byte == QUOTE:
                    at, quoted, closed = at + 1, False, True
                    continue
                lines += _ends_line(text, at, size)
            elif byte == separator or byte == NEWLINE or byte == RETURN or (byte == TAB and runs):
                break
            if quoted or (byte != SPACE and byte != TAB):
                kind = FILLED
                if closed:
                    closing = EARLY
            if byte == QUOTE and wrapped:
                out[to] = QUOTE
                to += 1
            out[to] = byte
            at, to = at + 1, to + 1
        if at == size:
            return at, to, lines, cells, kind, OPEN
        if wrapped:
            out[to] = QUOTE
            to += 1
        while runs and (text[at] == separator or text[at] == TAB):
            at += 1
        if text[at] == NEWLINE or text[at] == RETURN:
            out[to] = NEWLINE
            at += 1 if _ends_line(text, at, size) else 2
            return at, to + 1, lines + 1, cells, kind, closing
        out[to] = separator
        at, to, cells = at + (0 if runs else 1), to + 1, cells + 1


@inline
def _holds_rows(text: Pointer, start: int, end: int, separator: int, width: int) -> bool:
    """Whether lines that quotes would join are rows: wide enough, and with numbers in one column.

    Prose has commas too, but seldom a number between the same two on every line.
    """
    separators = 0
    for at in range(start, end):
        separators += text[u64(at)] == separator
    if separators < 2 * (width - 1):  # Too few for two rows, as in nearly all quoted prose.
        return False
    lines, full, common, anywhere = 0, 0, -1, 0
    cells, numbers, digits, letters, length = 0, 0, False, False, 0
    for at in range(start, end):
        byte = text[at]
        ends = byte == NEWLINE or byte == RETURN
        if ends and not length:
            continue
        length += 1
        if ends or byte == separator:
            if digits and not letters:
                numbers |= 1 << (cells & 63)
            cells, digits, letters = cells + 1, False, False
        elif ZERO <= byte <= NINE:
            digits = True
        elif byte != POINT and byte != MINUS and byte != PLUS and byte != SPACE:
            letters = True
        if ends:
            width = width or cells
            if cells == width:
                full, common, anywhere = full + 1, common & numbers, anywhere | numbers
            lines, cells, numbers, length = lines + 1, 0, 0, 0
    if full < 2 or 2 * full <= lines:
        return False
    if full >= MANY_LINES:
        return True
    return width > 1 and (separator == TAB or common != 0 or (anywhere == 0 and full == lines))


@kernel
def rewrite_rows(
    text: Pointer,
    size: int,
    separator: int,
    runs: int,
    quotes: int,
    sure: int,
    width: int,
    more: int,
    out: Pointer,
    rows: Pointer,
) -> int:
    """Rewrite and describe each row of a text of whole lines, and return how many there are.

    A row that is unsound as `quotes` and `runs` have it is tried in the other spellings, unless
    the quotes are `sure`. A quote that would swallow other rows costs at most its own line.
    `width` is 0 if unknown. If `more` text follows, a row that may go on there is left out.
    `out` has room for three times the text.
    """
    count, line, at, to = 0, 0, 0, 0
    while at < size:
        # The attempts: as told; the other escape; runs of spaces; as told, leniently; no quotes.
        end, stop, lines, cells, kind, stray = at, to, 0, 0, BLANK, False
        for attempt in range(5):
            if attempt == 1 and (sure or quotes == NO_QUOTES):
                continue
            if attempt == 2 and (runs or separator != SPACE):
                continue
            spelling = NO_QUOTES if attempt == 4 else 1 - quotes if attempt == 1 else quotes
            end, stop, lines, cells, kind, closing = _copy_row(
                text, at, size, separator, 1 if attempt == 2 else runs, spelling, out, to
            )
            fits = cells == width or not width
            joins = lines > 1 or closing == OPEN
            swallows = joins and _holds_rows(text, at, end, separator, width)
            if closing == OPEN and more and attempt < 2 and (lines < MANY_LINES or not swallows):
                return count
            if attempt < 3:
                if fits and closing == CLOSED and (sure or not swallows):
                    break
            elif attempt == 3:
                if not joins and (fits or separator != TAB):
                    break
                if joins and closing == CLOSED and not swallows and lines < MANY_LINES:
                    break
                stray = joins
            elif stray and (not fits or sure or separator == COMMA or separator == SPACE):
                kind = STRAY_QUOTE  # Such cells need quotes, so the line may be cut short.
        facts = count * ROW_FACTS
        rows[facts + END], rows[facts + SOURCE_END], rows[facts + LINE] = stop, end, line
        rows[facts + CELLS], rows[facts + KIND] = cells, kind
        count, line, at, to = count + 1, line + lines, end, stop
    return count
