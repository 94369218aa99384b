"""Count one field's codes in an open-addressed table, and number them as they earn it.

An entry is two uint64: the code with FILLED set, and its count above its number. Number 0 means
that it has none. A code's top bits choose its place, so that a table is copied in order.
"""

from typing import Any, NamedTuple

from numpy import int64 as i64
from numpy import uint64 as u64

from fmstream.kernels.hashing import CODE_BITS
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, prefetch

NUMBER_BITS = 28
FILLED, NUMBER_MASK = u64(1 << 63), u64((1 << NUMBER_BITS) - 1)
# What a table's tallies hold: its entries, the numbers given out, and the entries ever made.
USED, NUMBERED, INSERTED, TALLIES = range(4)
LEVELS = 64 - NUMBER_BITS
_AHEAD = 16
_FREQUENT = 8


class CountTable(NamedTuple):
    entries: Pointer
    bits: int


@inline
def _home(table: CountTable, code: Any) -> Any:
    return i64((code & ~FILLED) >> u64(CODE_BITS - table.bits))


@inline
def _place(table: CountTable, marked: Any) -> Any:
    at = _home(table, marked)
    while table.entries[2 * at] != marked and table.entries[2 * at] != 0:
        at = (at + 1) & ((1 << table.bits) - 1)
    return 2 * at


@kernel
def count_codes(
    table: CountTable,
    tallies: Pointer,
    room: int,
    numbered_from: int,
    codes: Pointer,
    count: int,
    numbers: Pointer,
) -> int:
    """Returns how many codes were counted before the table held `room` entries.

    A code gets its number when its count reaches `numbered_from`.
    """
    for item in range(count):
        prefetch(table.entries, 2 * _home(table, codes[min(item + _AHEAD, count - 1)]))
        at = _place(table, codes[item] | FILLED)
        word = table.entries[at + 1] + (u64(1) << u64(NUMBER_BITS))
        if word & NUMBER_MASK == 0:
            if table.entries[at] == 0:
                if tallies[USED] >= room:
                    return item
                table.entries[at] = codes[item] | FILLED
                tallies[USED] += 1
                tallies[INSERTED] += 1
            if i64(word >> u64(NUMBER_BITS)) >= numbered_from and tallies[NUMBERED] < NUMBER_MASK:
                tallies[NUMBERED] += 1
                word |= u64(tallies[NUMBERED])
        table.entries[at + 1], numbers[item] = word, word & NUMBER_MASK
    return count


@kernel
def count_levels(table: CountTable, levels: Pointer) -> int:
    """Add to `levels[n]` the entries whose count is at least 2^n."""
    for at in range(1, 2 << table.bits, 2):
        count = i64(table.entries[at] >> u64(NUMBER_BITS))
        levels[0] += count > 0
        level = 1
        while count >> level:
            levels[level] += 1
            level += 1
    return 0


@kernel
def copy_counts(table: CountTable, least: int, target: CountTable) -> int:
    """Copy the entries of at least this count, frequent ones first. Returns how many."""
    copied = 0
    for turn in range(2):
        for at in range(0, 2 << table.bits, 2):
            count = i64(table.entries[at + 1] >> u64(NUMBER_BITS))
            if (count >= least) & ((count < _FREQUENT) == turn):
                place = _place(target, table.entries[at])
                target.entries[place] = table.entries[at]
                target.entries[place + 1] = table.entries[at + 1]
                copied += 1
    return copied


@kernel
def list_counts(table: CountTable, field: int, keys: Pointer, counts: Pointer) -> int:
    """Write each numbered entry's key and count at its number. Place 0 is left as rubbish."""
    for at in range(0, 2 << table.bits, 2):
        number = i64(table.entries[at + 1] & NUMBER_MASK)
        keys[number] = u64(field) << u64(CODE_BITS) | table.entries[at] & ~FILLED
        counts[number] = table.entries[at + 1] >> u64(NUMBER_BITS)
    return 0
