"""Values to 48-bit codes: MurmurHash3 x86_32 of canonical text under two seeds, and bin numbers.

docs/hashing.md is the contract. Numba widens integer arithmetic to 64 bits, so every step is
narrowed again with `u32`.
"""

from typing import Any

from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64

from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, count_ones, load_word

SPACE, MINUS, POINT, ZERO, NINE = b" -.09"
TRUE, FALS = (int.from_bytes(word, "little") for word in (b"true", b"fals"))
LOWER_E, LOWER_CASE = ord("e"), 0x20202020
MOST_EDGES, KNOWN_COUNTS = 63, 4096
CODE_BITS, LOW_BITS = 48, 16  # The first hash gives a code's top 32 bits, and the second the rest.
BIN_SHIFT = 41  # Bins sit in a code's top bits, so a small region merges neighbours.

Seeds = tuple[int, int]


@inline
def _rotate(word: Any, bits: int) -> Any:
    return u32(u32(word << u32(bits)) | u32(word >> u32(32 - bits)))


@inline
def _scramble(word: Any) -> Any:
    return u32(_rotate(u32(u32(word) * u32(0xCC9E2D51)), 15) * u32(0x1B873593))


@inline
def _absorb(state: Any, word: Any) -> Any:
    return u32(_rotate(u32(state ^ _scramble(word)), 13) * u32(5) + u32(0xE6546B64))


@inline
def _finish(state: Any, length: int) -> Any:
    state = u32(state ^ u32(length))
    state = u32(u32(state ^ (state >> u32(16))) * u32(0x85EBCA6B))
    state = u32(u32(state ^ (state >> u32(13))) * u32(0xC2B2AE35))
    return u32(state ^ (state >> u32(16)))


@inline
def hash_word(word: Any, seed: Any) -> Any:
    """MurmurHash3 of one little-endian uint32."""
    return _finish(_absorb(u32(seed), word), 4)


@inline
def hash_pair(high: Any, low: Any) -> Any:
    """MurmurHash3, with seed 0, of the little-endian uint64 `high << 32 | low`."""
    return _finish(_absorb(_absorb(u32(0), low), high), 8)


@inline
def _code(first: Any, second: Any, length: int) -> Any:
    high, low = u64(_finish(first, length)), u64(_finish(second, length))
    return high << u64(LOW_BITS) | low >> u64(32 - LOW_BITS)


@inline
def _murmur(text: Pointer, start: int, stop: int, seeds: Seeds) -> Any:
    first, second, at = u32(seeds[0]), u32(seeds[1]), start
    while at + 4 <= stop:
        first, second = _absorb(first, load_word(text, at)), _absorb(second, load_word(text, at))
        at += 4
    tail, last = u32(0), stop
    while last > at:
        last -= 1
        tail = u32(u32(tail << u32(8)) | text[last])
    return _code(u32(first ^ _scramble(tail)), u32(second ^ _scramble(tail)), stop - start)


@inline
def after_digits(text: Pointer, at: Any, stop: Any) -> Any:
    while at < stop and ZERO <= text[at] <= NINE:
        at += 1
    return at


@inline
def without_zero_fraction(text: Pointer, start: int, stop: int) -> int:
    """Where `123.00` or `123.` ends once it is `123`. Any other text keeps its end."""
    point = stop - 1
    while point > start and text[point] == ZERO:
        point -= 1
    first = start + (text[start] == MINUS)
    if text[point] != POINT or point <= first:
        return stop
    return point if after_digits(text, first, point) == point else stop


@inline
def _hash_canonical(text: Pointer, start: Any, stop: Any, seeds: Seeds) -> Any:
    while start < stop and text[start] == SPACE:
        start += 1
    while start < stop and text[stop - 1] == SPACE:
        stop -= 1
    if stop - start >= 3:
        # One rarely true test, as a branch on a final 0 alone would often be mispredicted.
        before = text[stop - 2]
        if (text[stop - 1] == ZERO) & ((before == ZERO) | (before == POINT)):
            stop = without_zero_fraction(text, start, stop)
        elif stop - start >= 4:
            word = load_word(text, start) | LOWER_CASE
            if word == TRUE and stop - start == 4:
                return _code(_absorb(u32(seeds[0]), TRUE), _absorb(u32(seeds[1]), TRUE), 4)
            if word == FALS and stop - start == 5 and text[start + 4] | SPACE == LOWER_E:
                first, second = _absorb(u32(seeds[0]), FALS), _absorb(u32(seeds[1]), FALS)
                return _code(u32(first ^ _scramble(LOWER_E)), u32(second ^ _scramble(LOWER_E)), 5)
    return _murmur(text, start, stop, seeds)


@kernel
def hash_texts(text: Pointer, offsets: Pointer, count: int, seeds: Seeds, codes: Pointer) -> int:
    for index in range(count):
        codes[index] = _hash_canonical(text, i64(offsets[index]), i64(offsets[index + 1]), seeds)
    return 0


@inline
def _either(choice: Any, one: Any, other: Any) -> Any:
    return u32(u32(other) + (u32(one) - u32(other)) * u32(choice))


@inline
def _short_state(text: Any, length: int, seed: Any) -> Any:
    first, second = u32(text), u32(text >> u64(32))
    state = _either(length >= 4, _absorb(seed, first), seed)
    tail = _either(length >= 4, second, first)
    return _either(length == 8, _absorb(state, tail), state ^ _scramble(tail))


@inline
def _hash_short(value: Any, seeds: Seeds) -> Any:
    """Hash up to eight digits with no branch, since their number is unpredictable."""
    high = value // u64(10_000)
    word = high | (value - high * u64(10_000)) << u64(32)
    high = (word * u64(10486) >> u64(20)) & u64(0x7F0000007F)
    word = high | (word - high * u64(100)) << u64(16)
    high = (word * u64(103) >> u64(10)) & u64(0x000F000F000F000F)
    word = high | (word - high * u64(10)) << u64(8)  # A digit in each byte, the first lowest.
    marked = word | u64(1 << 56)
    zeros = count_ones((marked - u64(1)) & ~marked) >> 3
    text, length = (word | u64(0x3030303030303030)) >> u64(8 * zeros), 8 - zeros
    return _code(_short_state(text, length, seeds[0]), _short_state(text, length, seeds[1]), length)


@kernel
def hash_integers(
    values: Pointer, count: int, seeds: Seeds, digits: Pointer, codes: Pointer
) -> int:
    """Hash each int64 as its decimal text. `digits` is 20 bytes of scratch."""
    for index in range(count):
        value, start = values[index], 20
        if 0 <= value < 100_000_000:
            codes[index] = _hash_short(u64(value), seeds)
            continue
        rest = u64(-value) if value < 0 else u64(value)
        while rest:
            start -= 1
            digits[start] = u64(ZERO) + rest % u64(10)
            rest //= u64(10)
        if value < 0:
            start -= 1
            digits[start] = MINUS
        codes[index] = _murmur(digits, start, 20, seeds)
    return 0


@inline
def _bin_code(value: float, edges: Pointer) -> Any:
    """Bin 0 is NaN; bin 1 + n has n edges at or below the value. `edges` is padded with NaN."""
    below = 0
    for halving in range(6):
        step = 32 >> halving
        below += step * (edges[below + step - 1] <= value)
    return u64((below + (value == value)) << BIN_SHIFT)


@kernel
def bin_numbers(values: Pointer, count: int, edges: Pointer, codes: Pointer) -> int:
    for index in range(count):
        codes[index] = _bin_code(values[index], edges)
    return 0


@kernel
def bin_counts(values: Pointer, count: int, edges: Pointer, known: Pointer, codes: Pointer) -> int:
    """Bin integers, of which the usual ones have their codes in `known`."""
    for index in range(count):
        value = values[index]
        codes[index] = known[value] if u64(value) < u64(KNOWN_COUNTS) else _bin_code(value, edges)
    return 0


@kernel
def cross_codes(codes: Pointer, others: Pointer, count: int) -> int:
    """Hash the top 32 bits of both codes with seed 0, and their low 32 bits with seed 1."""
    for index in range(count):
        one, other = codes[index], others[index]
        first = _absorb(_absorb(u32(0), other >> u64(LOW_BITS)), one >> u64(LOW_BITS))
        codes[index] = _code(first, _absorb(_absorb(u32(1), other), one), 8)
    return 0


@kernel
def look_up(codes_of: Pointer, size: int, indices: Pointer, count: int, codes: Pointer) -> int:
    """Expand a dictionary's codes. An index under a null may be anything, so it is clamped."""
    for index in range(count):
        codes[index] = codes_of[min(u32(indices[index]), u32(size - 1))]
    return 0


@kernel
def mark_missing(valid: Pointer, offset: int, count: int, missing: int, codes: Pointer) -> int:
    """Write `missing` wherever the bitmap `valid` has a zero."""
    whole = 0 if offset & 7 else count >> 5
    for word in range(whole):  # From zero to zero, as a test of each bit would be mispredicted.
        nulls = i64(load_word(valid, (offset >> 3) + 4 * word)) ^ 0xFFFFFFFF
        while nulls:
            codes[32 * word + count_ones((nulls - 1) & ~nulls)] = missing
            nulls &= nulls - 1
    for index in range(32 * whole, count):
        if not valid[(offset + index) >> 3] >> ((offset + index) & 7) & 1:
            codes[index] = missing
    return 0
