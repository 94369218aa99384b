"""The numbers of libsvm and libffm text."""

from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64

from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer

SPACE, NEWLINE, COLON, HASH = b" \n:#"
PLUS, MINUS, POINT, ZERO, NINE, LOWER_E, LOWER_Q = b"+-.09eq"
TWENTY_DIGITS = 10**19
HEAVIEST = 1e30  # Weights are stored as float32.


@inline
def _digits(text: Pointer, at: int) -> tuple[Any, int]:
    number = u64(0)  # Unsigned, so that it may wrap around.
    while ZERO <= text[at] <= NINE:
        number = number * u64(10) + u64(text[at] - ZERO)
        at += 1
    return i64(number), at


@inline
def _signed(text: Pointer, at: int) -> tuple[int, int]:
    return -1 if text[at] == MINUS else 1, at + (text[at] == MINUS or text[at] == PLUS)


@inline
def decimal(text: Pointer, at: int) -> tuple[float, int]:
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
def _key(text: Pointer, start: int) -> tuple[int, int, bool]:
    """A number of up to 64 bits and a colon: its bits, where it ends, and whether it is one."""
    key, at = _digits(text, start)
    fits = start < at < start + 20
    if at == start + 20:  # The first digit is 1, and the sum has not wrapped around.
        fits = text[start] == ZERO + 1 and bool(u64(key) >= u64(TWENTY_DIGITS))
    found = fits and text[at] == COLON
    return key, at + found, found


@kernel
def parse_sparse(
    text: Pointer,
    size: int,
    has_fields: int,
    always_labelled: int,
    rows: tuple[Pointer, Pointer, Pointer, Pointer, Pointer],
    entries: tuple[Pointer, Pointer, Pointer],
) -> int:
    """Parse `label[:weight] [field:]index:value ...` lines that end in a newline.

    Returns how many. A first `1:2` is an entry of libsvm, unless rows are `always_labelled`.
    """
    labels, weights, ends, lines, faults = rows
    fields, keys, values = entries
    row, count, line, at = 0, 0, 0, 0
    while at < size:
        tokens, first, label, weight, faulty = 0, count, np.nan, 1.0, False
        while text[at] != NEWLINE:
            if text[at] <= SPACE:
                at += 1
                continue
            if text[at] == HASH:
                while text[at] != NEWLINE:
                    at += 1
                break
            tokens += 1
            field = 0
            key, after, is_entry = _key(text, at)
            if is_entry and has_fields:
                field = key
                key, after, is_entry = _key(text, after)
            elif tokens == 1 and always_labelled:
                is_entry = False
            is_query_id = text[at] == LOWER_Q
            if is_entry:
                value, at = decimal(text, after)
                fields[count], keys[count], values[count] = field, key, value
                count += 1
                faulty |= field < 0 or value != value or text[at] > SPACE
            elif not is_query_id:
                label, at = decimal(text, at)
                if text[at] == COLON:
                    weight, at = decimal(text, at + 1)
                    faulty |= not 0 <= weight < HEAVIEST or abs(label) >= TWENTY_DIGITS
                faulty |= tokens > 1 or label != label or text[at] > SPACE
            while text[at] > SPACE:
                at += 1
        if tokens:
            count = first if faulty else count
            labels[row], weights[row] = label, 1.0 if faulty else weight
            ends[row + 1], lines[row], faults[row] = count, line, faulty
            row += 1
        at, line = at + 1, line + 1
    return row


@kernel
def mark_fields(text: Pointer, size: int, mentioned: Pointer, limit: int) -> int:
    """Mark the libffm fields below the limit, without reading the values."""
    at = 0
    while at < size:
        if text[at] == HASH:
            while text[at] != NEWLINE:
                at += 1
        field, at, is_entry = _key(text, at)
        if is_entry and 0 <= field < limit and not mentioned[field]:
            mentioned[field] = _key(text, at)[2]
        while text[at] > SPACE:
            at += 1
        at += 1
    return 0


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
