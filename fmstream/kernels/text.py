"""Byte scans of text files: their lines and quotes, and cells that are counts."""

from numpy import int64 as i64
from numpy import uint8 as u8

from fmstream.kernels.runtime.jit import kernel
from fmstream.kernels.runtime.simd import Pointer, load_word

QUOTE, SPACE, TAB, RETURN, NEWLINE, COLON, HASH = b'" \t\r\n:#'
PLUS, MINUS, POINT, ZERO, NINE, LOWER_E, LOWER_Q = b"+-.09eq"
SLASH = ord("\\")


@kernel
def count_marks(text: Pointer, size: int, counts: Pointer) -> int:
    """Count line ends, quotes, quotes after a space, and quotes after a backslash.

    Byte-wide sums keep this vectorised.
    As for Arrow, a line ends in LF, CR or CR LF, and one text may mix them.
    """
    if size == 0:
        return 0
    counts[0], counts[1] = text[0] == NEWLINE or text[0] == RETURN, text[0] == QUOTE
    for start in range(1, size, 192):
        lines, quotes, padded, escaped = u8(0), u8(0), u8(0), u8(0)
        for at in range(start, min(start + 192, size)):
            ends = (text[at] == RETURN) | ((text[at] == NEWLINE) & (text[at - 1] != RETURN))
            lines = u8(lines + u8(ends))
            quotes = u8(quotes + u8(text[at] == QUOTE))
            padded = u8(padded + u8((text[at] == QUOTE) & (text[at - 1] == SPACE)))
            escaped = u8(escaped + u8((text[at] == QUOTE) & (text[at - 1] == SLASH)))
        counts[0] += lines
        counts[1] += quotes
        counts[2] += padded
        counts[3] += escaped
    return 0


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
