"""Hash version 2 of text and bytes: every spelling of a flag, a whole number or a UUID is one.

docs/hashing.md is the contract. Ordinary text passes a few tests that are rarely true.
"""

from typing import Any

from numpy import int64 as i64
from numpy import uint32 as u32

from fmstream.kernels.hashing import (
    FALS,
    LOWER_CASE,
    LOWER_E,
    MINUS,
    NINE,
    POINT,
    SPACE,
    TRUE,
    ZERO,
    Seeds,
    _murmur,
    after_digits,
    without_zero_fraction,
)
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, load_word

PLUS, LOWER_A, LOWER_F = b"+af"
UUID_BYTES, UUID_LENGTH, MOST_EXPONENT = 16, 36, 14


@inline
def _write_expanded(text: Pointer, start: Any, stop: Any, out: Pointer) -> Any:
    """Write `1.2e+03` as `1200`. Returns the length, or 0 for any other kind of text."""
    sign = i64(text[start] == MINUS)
    first = start + sign
    fraction = first + 1 + i64(text[first + 1] == POINT)
    mark = after_digits(text, fraction, stop) if fraction > first + 1 else fraction
    if not ZERO <= text[first] <= NINE or mark + 1 >= stop or text[mark] | SPACE != LOWER_E:
        return 0
    power = mark + 1 + i64(text[mark + 1] == PLUS)
    if not 1 <= stop - power <= 2 or after_digits(text, power, stop) != stop:
        return 0
    exponent = i64(text[stop - 1]) - ZERO
    if stop - power == 2:
        exponent += 10 * (i64(text[power]) - ZERO)
    if exponent > MOST_EXPONENT or (text[first] == ZERO and exponent + sign > 0):
        return 0
    if mark == first + 2 or (mark == first + 1 and power == mark + 1):  # `1.e5`, or hex: `1e10`.
        return 0
    for at in range(fraction + exponent, mark):
        if text[at] != ZERO:
            return 0
    out[0] = MINUS
    out[sign] = text[first]
    for place in range(exponent):
        out[sign + 1 + place] = text[fraction + place] if fraction + place < mark else ZERO
    return sign + 1 + exponent


@inline
def _write_lowered_uuid(text: Pointer, start: int, out: Pointer) -> int:
    """Returns the length, or 0 unless these 36 bytes are a UUID with capitals."""
    lower = u32(LOWER_CASE)
    for word in range(UUID_LENGTH // 4):
        lower = u32(lower & load_word(text, start + 4 * word))
    if lower == LOWER_CASE:
        return 0
    for place in range(UUID_LENGTH):
        byte = text[start + place]
        if 8 <= place <= 23 and place % 5 == 3:
            fits = byte == MINUS
        else:
            fits = (ZERO <= byte <= NINE) | (LOWER_A <= byte | SPACE <= LOWER_F)
        if not fits:
            return 0
        out[place] = byte | SPACE
    return UUID_LENGTH


@inline
def _write_respelled(text: Pointer, start: Any, stop: Any, out: Pointer) -> Any:
    """The length of the canonical text in `out`, or 0 if these four bytes or more are it."""
    length, word = stop - start, load_word(text, start) | LOWER_CASE
    if word == TRUE and length == 4:
        out[0] = ZERO + 1
        return 1
    if word == FALS and length == 5 and text[start + 4] | SPACE == LOWER_E:
        out[0] = ZERO
        return 1
    if length == UUID_LENGTH and text[start + 8] == MINUS:
        return i64(_write_lowered_uuid(text, start, out))
    first = start + (text[start] == MINUS)
    if (text[first + 1] == POINT) | (text[first + 2] == PLUS):
        return i64(_write_expanded(text, start, stop, out))
    return 0


@inline
def _hash_canonical(text: Pointer, start: Any, stop: Any, seeds: Seeds, scratch: Pointer) -> Any:
    while start < stop and text[start] == SPACE:
        start += 1
    while start < stop and text[stop - 1] == SPACE:
        stop -= 1
    if stop - start >= 4:
        length = _write_respelled(text, start, stop, scratch)
        if length:
            return _murmur(scratch, 0, length, seeds)
    if stop - start >= 2:
        last, before = text[stop - 1], text[stop - 2]
        if (last == POINT) | ((last == ZERO) & ((before == ZERO) | (before == POINT))):
            stop = without_zero_fraction(text, start, stop)
    return _murmur(text, start, stop, seeds)


@kernel
def hash_spellings(
    text: Pointer, offsets: Pointer, count: int, seeds: Seeds, scratch: Pointer, codes: Pointer
) -> int:
    """`scratch` has room for a UUID's text."""
    for index in range(count):
        start, stop = i64(offsets[index]), i64(offsets[index + 1])
        codes[index] = _hash_canonical(text, start, stop, seeds, scratch)
    return 0


@inline
def _is_text(data: Pointer, start: Any, stop: Any) -> bool:
    """Whether the bytes have the shape of UTF-8, with no control character."""
    owed: Any = 0
    for at in range(start, stop):
        byte = i64(data[at])
        if byte < SPACE or (0x80 <= byte < 0xC0) != (owed > 0):
            return False
        owed = owed - 1 if owed else i64(byte >= 0xC0) + i64(byte >= 0xE0) + i64(byte >= 0xF0)
    return not owed


@kernel
def hash_uuid_bytes(
    data: Pointer,
    offsets: Pointer,
    count: int,
    certain: int,
    seeds: Seeds,
    scratch: Pointer,
    codes: Pointer,
) -> int:
    """Hash each cell of 16 bytes as a UUID's text. Unless `certain`, pass over any that is text."""
    for index in range(count):
        start, stop = i64(offsets[index]), i64(offsets[index + 1])
        if stop - start != UUID_BYTES or (certain == 0 and _is_text(data, start, stop)):
            continue
        length = 0
        for place in range(2 * UUID_BYTES):
            if 8 <= place <= 20 and place % 4 == 0:
                scratch[length] = MINUS
                length += 1
            digit = i64(data[start + place // 2]) >> (0 if place & 1 else 4) & 15
            scratch[length] = ZERO + digit if digit < 10 else LOWER_A + digit - 10
            length += 1
        codes[index] = _murmur(scratch, 0, UUID_LENGTH, seeds)
    return 0
