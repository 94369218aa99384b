"""Vowpal Wabbit's text: `[label [importance [base]]] [tag]|namespace[:scale] name[:value] ...`.

The text is whole lines, and is followed by PADDING bytes, as it is read eight bytes at a time.
"""

from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64

from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, count_ones, load_word, store_word
from fmstream.kernels.sparse_text import COLON, HEAVIEST, NEWLINE, SPACE, ZERO, decimal

BAR, APOSTROPHE, RETURN = b"|'\r"
NAN = int.from_bytes(b"nan", "little")
PADDING = 16
ONES, HIGH_BITS = 0x0101010101010101, 0x8080808080808080
SLOT_BITS = 15  # Of the hash table of namespaces.
MOST_NAMESPACES = 1 << (SLOT_BITS - 1)

# What is written for each namespace, and for each row.
DIGEST, NAME_START, NAME_STOP, FEATURES, BYTES, LAST_LINE, CROWDED, NAMESPACE_FACTS = range(8)
END, LINE, FAULT, TAG_START, TAG_STOP, ROW_FACTS = range(6)
SOUND, NO_BAR, BAD_LABEL, BAD_IMPORTANCE, HAS_BASE, BAD_SCALE, BAD_VALUE = range(7)

# Each slot holds a namespace's number, from 1. The facts of "namespace 0" begin with the count.
Namespaces = tuple[Pointer, Pointer]  # Slots and facts.
# Each feature's namespace, where its name starts, the name's length, and its value. A feature
# without a name is named by its place, and has -1 - place for a start.
Features = tuple[Pointer, Pointer, Pointer, Pointer]


@inline
def _eight(text: Pointer, at: int) -> Any:
    return u64(load_word(text, at)) | u64(load_word(text, at + 4)) << u64(32)


@inline
def _below(word: Any, limit: int) -> Any:
    """Marks the first byte that is below the limit with its high bit, and maybe later ones."""
    return (word - u64(ONES) * u64(limit)) & ~word & u64(HIGH_BITS)


@inline
def _equal(word: Any, byte: int) -> Any:
    return _below(word ^ u64(ONES) * u64(byte), 1)


@inline
def _first_marked(marks: Any) -> Any:
    return i64(count_ones((marks - u64(1)) & ~marks)) >> 3


@inline
def _name_end(text: Pointer, at: int) -> Any:
    """The next space, bar or colon. A loop over bytes would be mispredicted at every name."""
    while True:
        word = _eight(text, at)
        marks = _below(word, SPACE + 1) | _equal(word, BAR) | _equal(word, COLON)
        if marks:
            return at + _first_marked(marks)
        at += 8


@inline
def _ends_word(byte: Any) -> Any:
    return byte <= SPACE or byte == BAR


@inline
def _ends_line(byte: Any) -> Any:
    return (byte == NEWLINE) | (byte == RETURN)


@inline
def _word_end(text: Pointer, at: int) -> int:
    while not _ends_word(text[at]):
        at += 1
    return at


@inline
def _namespace(text: Pointer, start: int, stop: int, slots: Pointer, facts: Pointer) -> Any:
    """The number of a namespace, which is added if it is new. 0 if there are too many."""
    mixed, at = u64(0), start
    while stop - at >= 8:
        mixed = (mixed ^ _eight(text, at)) * u64(0x9E3779B97F4A7C15)
        mixed, at = mixed ^ mixed >> u64(29), at + 8
    mixed ^= _eight(text, at) & (u64(1) << u64(8 * (stop - at))) - u64(1)
    slot = i64(mixed * u64(0x9E3779B97F4A7C15) >> u64(64 - SLOT_BITS))
    while slots[slot]:
        if facts[slots[slot] * NAMESPACE_FACTS + DIGEST] == i64(mixed):
            return i64(slots[slot])
        slot = (slot + 1) & ((1 << SLOT_BITS) - 1)
    if facts[0] == MOST_NAMESPACES:
        return 0
    facts[0] += 1
    slots[slot], own = facts[0], facts[0] * NAMESPACE_FACTS
    facts[own + DIGEST], facts[own + NAME_START], facts[own + NAME_STOP] = i64(mixed), start, stop
    return facts[0]


@inline
def _every(word: Any, byte: int) -> Any:
    """Unlike `_equal`, this marks each such byte and no other."""
    word ^= u64(ONES) * u64(byte)
    return ~(((word & ~u64(HIGH_BITS)) + ~u64(HIGH_BITS)) | word) & u64(HIGH_BITS)


@inline
def _has_more_than_a_name(text: Pointer, at: int) -> Any:
    """Whether the namespace whose own name ends here has a colon or a second word."""
    at = _name_end(text, at + (text[at] == SPACE))
    after = text[at + (text[at] == SPACE)]
    return (after != BAR) & (after != NEWLINE) & (after != RETURN)


@kernel
def find_namespaces(text: Pointer, size: int, namespaces: Namespaces) -> int:
    """List the namespaces, and mark those that ever hold more than one feature of value 1."""
    slots, facts = namespaces
    line = 1
    for start in range(0, size, 8):
        word = _eight(text, start)
        marks = _every(word, BAR) | _every(word, NEWLINE) | _every(word, RETURN)
        while marks:
            at = start + _first_marked(marks) + 1
            marks &= marks - u64(1)
            if text[at - 1] != BAR:
                line += 1
                continue
            stop = _name_end(text, at)
            own = _namespace(text, at, stop, slots, facts) * NAMESPACE_FACTS
            if (facts[own + LAST_LINE] == line) | _has_more_than_a_name(text, stop):
                facts[own + CROWDED] = 1
            facts[own + LAST_LINE] = line
    return 0


@inline
def _header(text: Pointer, at: int, numbers: Pointer, rows: Pointer, row: int) -> tuple[int, int]:
    """Read up to the first bar. Returns where that is, and the fault: -1 for a blank line."""
    label, importance, base = np.nan, 1.0, 0.0
    words, tag_start, tag_stop, fault = 0, 0, 0, SOUND
    while text[at] != BAR and not _ends_line(text[at]):
        if text[at] <= SPACE:
            at += 1
            continue
        stop = _word_end(text, at)
        if tag_stop:
            fault = BAD_LABEL
        elif text[at] == APOSTROPHE or text[stop] == BAR:
            tag_start, tag_stop = at + (text[at] == APOSTROPHE), stop
        else:
            number, after = decimal(text, at)
            if after != stop or not abs(number) < np.inf or words > 2:
                fault = BAD_LABEL
            label = number if words == 0 else label
            importance = number if words == 1 else importance
            base = number if words == 2 else base
            words += 1
        at = stop
    if text[at] != BAR:
        fault = NO_BAR if words or tag_stop else -1
    elif fault == SOUND and not 0 <= importance < HEAVIEST:
        fault = BAD_IMPORTANCE
    elif fault == SOUND and base != 0:
        fault = HAS_BASE
    numbers[2 * row], numbers[2 * row + 1] = label, importance
    rows[row * ROW_FACTS + TAG_START], rows[row * ROW_FACTS + TAG_STOP] = tag_start, tag_stop
    return at, fault


@inline
def _value(text: Pointer, colon: int) -> tuple[float, int, int]:
    """What follows a colon: the value (infinite if it is bad), and the ends of name and word."""
    value, at = decimal(text, colon + 1)
    if value == value:
        return value if _ends_word(text[at]) else np.inf, colon, _word_end(text, at)
    stop = _word_end(text, at)
    if stop == colon + 1:
        return np.inf, colon, stop
    if stop == colon + 4 and (load_word(text, colon + 1) | 0x202020) & 0xFFFFFF == NAN:
        return 0.0, colon, stop
    return 1.0, stop, stop  # Text, as in city:paris, is part of the name.


@kernel
def parse_examples(
    text: Pointer,
    size: int,
    namespaces: Namespaces,
    numbers: Pointer,
    rows: Pointer,
    features: Features,
) -> int:
    """Returns the number of rows. `numbers` gets each row's label and importance.

    A faulty row has no features, though the namespaces' totals may count them.
    """
    slots, facts = namespaces
    owners, starts, lengths, values = features
    row, count, line, at = 0, 0, 0, 0
    while at < size:
        first = count
        at, fault = _header(text, at, numbers, rows, row)
        while text[at] == BAR:
            stop = _name_end(text, at + 1)
            owner, scale, at = _namespace(text, at + 1, stop, slots, facts), 1.0, stop
            if text[at] == COLON:
                scale, after = decimal(text, at + 1)
                at = _word_end(text, after)
                if fault == SOUND and (at != after or not abs(scale) < np.inf):
                    fault = BAD_SCALE
            before, name_bytes, unnamed = count, 0, 0
            while True:
                at += text[at] == SPACE
                start, stop, value = at, _name_end(text, at), 1.0
                at = stop
                if text[at] == COLON:
                    value, stop, at = _value(text, at)
                    if fault == SOUND and not abs(value) < np.inf:
                        fault = BAD_VALUE
                    if stop == start:
                        start, digits, rest = -1 - unnamed, 1, unnamed
                        while rest >= 10:
                            digits, rest = digits + 1, rest // 10
                        stop, unnamed = start + digits, unnamed + 1
                elif stop == start:
                    if text[at] == BAR or _ends_line(text[at]):
                        break
                    at += 1
                    continue
                owners[count], starts[count], lengths[count] = owner, start, stop - start
                values[count] = value * scale
                count, name_bytes = count + 1, name_bytes + stop - start
                if text[at + (text[at] == SPACE)] == BAR:
                    at += text[at] == SPACE
                    break
            facts[owner * NAMESPACE_FACTS + FEATURES] += count - before
            facts[owner * NAMESPACE_FACTS + BYTES] += name_bytes
        if fault >= 0:
            count = count if fault == SOUND else first
            own = row * ROW_FACTS
            rows[own + END], rows[own + LINE], rows[own + FAULT] = count, line, fault
            row += 1
        at += 2 if text[at] == RETURN and text[at + 1] == NEWLINE else 1
        line += 1
    return row


@kernel
def group_by_column(
    text: Pointer,
    rows: Pointer,
    count: int,
    features: Features,
    column_of: Pointer,
    columns: int,
    cursors: Pointer,
    grouped: tuple[Pointer, Pointer, Pointer, Pointer],
) -> int:
    """A counting sort into Arrow's buffers. A namespace whose column is -1 is left out.

    `cursors` has each column's first feature and first byte. A column has room for one offset
    and eight bytes more than it holds. `ends` is (columns, count + 1).
    """
    owners, starts, lengths, values = features
    ends, offsets, names, grouped_values = grouped
    for column in range(columns):
        ends[column * (count + 1)] = cursors[2 * column]
        offsets[cursors[2 * column]] = cursors[2 * column + 1]
    first = 0
    for row in range(count):
        last = rows[row * ROW_FACTS + END]
        for item in range(first, last):
            column = column_of[owners[item]]
            if column < 0:
                continue
            place, to = cursors[2 * column], cursors[2 * column + 1]
            start, length = starts[item], lengths[item]
            if start >= 0:
                store_word(names, to, load_word(text, start))
                store_word(names, to + 4, load_word(text, start + 4))
                done = 8
                while done < length:
                    store_word(names, to + done, load_word(text, start + done))
                    done += 4
            else:
                rest = u32(-1 - start)
                for digit in range(length):
                    names[to + length - 1 - digit] = ZERO + rest % u32(10)
                    rest = u32(rest // u32(10))
            grouped_values[place], offsets[place + 1] = values[item], to + length
            cursors[2 * column], cursors[2 * column + 1] = place + 1, to + length
        first = last
        for column in range(columns):
            ends[column * (count + 1) + row + 1] = cursors[2 * column]
    return 0
