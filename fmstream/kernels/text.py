"""Byte scans of text files: where delimited rows end, and the numbers of libsvm and libffm."""

import numpy as np
from numpy import int64 as i64
from numpy import uint8 as u8

from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, load_word

QUOTE, SPACE, TAB, RETURN, NEWLINE, COLON, HASH = b'" \t\r\n:#'
PLUS, MINUS, POINT, ZERO, NINE, LOWER_E, LOWER_Q = b"+-.09eq"

# What `find_rows` writes for each row, and the kinds of row.
END, LINE, CELLS, KIND, ROW_FACTS = range(5)
FILLED, BLANK, STRAY_QUOTE, UNFINISHED = range(4)


@kernel
def count_marks(text: Pointer, size: int, counts: Pointer) -> int:
    """Count line ends, quotes, and quotes after a space. Byte-wide sums keep this vectorised.

    As for Arrow, a line ends in LF, CR or CR LF, and one text may mix them.
    """
    if size == 0:
        return 0
    counts[0], counts[1] = text[0] == NEWLINE or text[0] == RETURN, text[0] == QUOTE
    for start in range(1, size, 192):
        lines, quotes, padded = u8(0), u8(0), u8(0)
        for at in range(start, min(start + 192, size)):
            ends = (text[at] == RETURN) | ((text[at] == NEWLINE) & (text[at - 1] != RETURN))
            lines = u8(lines + u8(ends))
            quotes = u8(quotes + u8(text[at] == QUOTE))
            padded = u8(padded + u8((text[at] == QUOTE) & (text[at - 1] == SPACE)))
        counts[0] += lines
        counts[1] += quotes
        counts[2] += padded
    return 0


@kernel
def find_rows(text: Pointer, size: int, separator: int, rows: Pointer) -> int:
    """Describe each row of a text of whole lines, and return how many there are.

    A quote that follows padding is moved to the start of its cell, where Arrow expects it.
    A CR that ends a row becomes LF, so that it cannot pair up with an LF when rows are dropped.
    """
    count, line, first_line, cells, cell_start = 0, 0, 0, 1, 0
    kind, quoted, fresh, opened_on = BLANK, False, True, 0
    at = 0
    while at < size:
        byte = text[at]
        at += 1
        ends = byte == NEWLINE or (byte == RETURN and (at == size or text[at] != NEWLINE))
        line += ends
        if quoted:
            if byte == QUOTE and text[at] == QUOTE:
                at += 1
            elif byte == QUOTE:
                quoted, after = False, text[at]
                closes = after == separator or after <= SPACE
                kind = STRAY_QUOTE if line > opened_on and not closes else kind
                continue
            kind = FILLED if kind == BLANK else kind
        elif byte == separator:
            cells, cell_start, fresh = cells + 1, at, True
        elif ends:
            text[at - 1] = NEWLINE
            facts = count * ROW_FACTS
            rows[facts + END], rows[facts + LINE] = at, first_line
            rows[facts + CELLS], rows[facts + KIND] = cells, kind
            count, first_line, cells, cell_start, kind, fresh = count + 1, line, 1, at, BLANK, True
        elif byte == QUOTE and fresh:
            text[at - 1] = SPACE
            text[cell_start] = QUOTE
            quoted, fresh, opened_on = True, False, line
        elif byte != SPACE and byte != RETURN and byte != TAB:
            kind, fresh = FILLED if kind == BLANK else kind, False
    if quoted:
        facts = count * ROW_FACTS
        rows[facts + END], rows[facts + LINE], rows[facts + KIND] = size, first_line, UNFINISHED
    return count + quoted


@kernel
def parse_counts(text: Pointer, offsets: Pointer, count: int, values: Pointer) -> int:
    """Parse cells of up to 15 digits. Returns how many are empty, or -1 at any other text."""
    empty = 0
    for index in range(count):
        start, stop = i64(offsets[index]), i64(offsets[index + 1])
        length = stop - start
        empty += length == 0
        if length <= 4 <= stop:  # Four digits at once, as a loop's end would be mispredicted.
            word = (i64(load_word(text, stop - 4)) ^ 0x30303030) & (-1 << (32 - 8 * length))
            if (word | (word + 0x06060606)) & 0xF0F0F0F0 == 0:
                word = (word * 10 + (word >> 8)) & 0x00FF00FF
                values[index] = (word * 100 + (word >> 16)) & 0xFFFF
                continue
        number, negative = 0, length > 1 and text[start] == MINUS
        for at in range(start + negative, stop):
            if length > 15 or not ZERO <= text[at] <= NINE:
                return -1
            number = number * 10 + (text[at] - ZERO)
        values[index] = -number if negative else number
    return empty


@inline
def _digits(text: Pointer, at: int) -> tuple[int, int]:
    number = 0
    while ZERO <= text[at] <= NINE:
        number = number * 10 + (text[at] - ZERO)
        at += 1
    return number, at


@inline
def _signed(text: Pointer, at: int) -> tuple[int, int]:
    return -1 if text[at] == MINUS else 1, at + (text[at] == MINUS or text[at] == PLUS)


@inline
def _decimal(text: Pointer, at: int) -> tuple[float, int]:
    """A number to float32's precision, or NaN."""
    sign, at = _signed(text, at)
    number, unit, digits, fraction = 0.0, 1.0, 0, False
    while ZERO <= text[at] <= NINE or (text[at] == POINT and not fraction):
        if text[at] == POINT:
            fraction = True
        else:
            number, digits = number * 10 + (text[at] - ZERO), digits + 1
            unit *= 10 if fraction else 1
        at += 1
    if text[at] | SPACE == LOWER_E:
        direction, start = _signed(text, at + 1)
        exponent, at = _digits(text, start)
        unit *= 10.0 ** float(-direction * exponent) if at > start else np.nan
    return sign * number / unit if digits else np.nan, at


@inline
def _key(text: Pointer, start: int) -> tuple[int, int]:
    """Up to 18 digits and a colon, or -1."""
    key, at = _digits(text, start)
    if start < at <= start + 18 and text[at] == COLON:
        return key, at + 1
    return -1, at


@kernel
def parse_sparse(
    text: Pointer,
    size: int,
    has_fields: int,
    rows: tuple[Pointer, Pointer, Pointer, Pointer],
    entries: tuple[Pointer, Pointer, Pointer],
) -> int:
    """Parse `label [field:]index:value ...` lines that end in a newline. Returns how many."""
    labels, ends, lines, faults = rows
    fields, keys, values = entries
    row, count, line, at = 0, 0, 0, 0
    while at < size:
        tokens, first, label, faulty = 0, count, np.nan, False
        while text[at] != NEWLINE:
            if text[at] <= SPACE:
                at += 1
                continue
            if text[at] == HASH:
                while text[at] != NEWLINE:
                    at += 1
                break
            tokens += 1
            key, after = _key(text, at)
            is_query_id = text[at] == LOWER_Q
            if key >= 0:
                if has_fields:
                    fields[count] = key
                    key, after = _key(text, after)
                value, at = _decimal(text, after)
                keys[count], values[count] = key, value
                count += 1
                faulty |= key < 0 or value != value or text[at] > SPACE
            elif not is_query_id:
                label, at = _decimal(text, at)
                faulty |= tokens > 1 or label != label or text[at] > SPACE
            while text[at] > SPACE:
                at += 1
        if tokens:
            count = first if faulty else count
            labels[row], ends[row + 1], lines[row], faults[row] = label, count, line, faulty
            row += 1
        at, line = at + 1, line + 1
    return row


@kernel
def group_by_field(
    ends: Pointer,
    rows: int,
    count: int,
    entries: tuple[Pointer, Pointer, Pointer],
    starts: Pointer,
    grouped: tuple[Pointer, Pointer],
) -> int:
    """A counting sort. `starts` is (count, rows + 1), and comes with its first column filled."""
    fields, keys, values = entries
    for row in range(rows):
        for at in range(row, count * (rows + 1), rows + 1):
            starts[at + 1] = starts[at]
        for item in range(ends[row], ends[row + 1]):
            at = fields[item] * (rows + 1) + row + 1
            grouped[0][starts[at]], grouped[1][starts[at]] = keys[item], values[item]
            starts[at] += 1
    return 0
