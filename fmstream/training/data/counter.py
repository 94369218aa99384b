"""Count and number every field's ids in one pass, in bounded memory.

The spill holds an id's number, which is small, instead of its code. Most ids of a real log occur
once, so two things keep them from filling the memory. Once many numbers are given out, an id must
recur to get one, and is rare until then. And a full table grows only if its ids recur: otherwise
it forgets those with the lowest counts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Renumbering, Words
from fmstream.kernels.counting import (
    INSERTED,
    LEVELS,
    NUMBERED,
    TALLIES,
    USED,
    CountTable,
    copy_counts,
    count_codes,
    count_levels,
    list_counts,
)
from fmstream.kernels.hashed_rows import Codes
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.state.vocabulary import Keys, rare_keys
from fmstream.training.data.ids import Counts

ENTRY_SIZE, FIRST_BITS = 16, 8
SMALL_BITS = 16  # A table up to this size stays a quarter full, as it costs little and is quicker.
FREE_TABLES = 160 << 20  # Bytes that tables may take even if their ids do not recur.
FREE_NUMBERS = 3 << 20  # Given out at first sight,
FEW_NUMBERS = 1 << 14  # as are so many in each field,
FEW_SHARE = 1 / 16  # unless all fields together would take more than this share of the numbers.
# Shares of --memory: tables take a third, and a number 24 bytes of a quarter while training lasts.
TABLES_SHARE, NUMBERS_PER_BYTE = 1 / 3, 1 / 96
FEWEST_BYTES = 32 << 20


class NumberedIds(NamedTuple):
    """By number, field after field. A field's number 0, and a forgotten one, has its rare key."""

    keys: Keys
    counts: Counts
    starts: NDArray[np.int64]  # Of each field, and the end of the last.
    unlisted: NDArray[np.int64]

    def renumbering(self, table: Words | None = None) -> Renumbering:
        """To `table`, which is laid out like the keys; by default, to places in them."""
        table = np.arange(len(self.keys), dtype=np.uint32) if table is None else table
        return Renumbering(table, self.starts)

    def unchanged(self) -> Renumbering:
        longest = int(np.diff(self.starts).max())
        return Renumbering.of(np.arange(longest, dtype=np.uint32), len(self.unlisted))


class IdCounter:
    def __init__(self, fields: int, memory: int, keeps_one_offs: bool = False) -> None:
        memory = max(memory, FEWEST_BYTES)
        self._most_bytes, self._most_numbers = memory * TABLES_SHARE, memory * NUMBERS_PER_BYTE
        self._free_numbers = (
            self._most_numbers / 2 if keeps_one_offs else min(FREE_NUMBERS, self._most_numbers / 4)
        )
        self._few_numbers = min(FEW_NUMBERS, self._most_numbers * FEW_SHARE / fields)
        self._free_bytes = (
            self._most_bytes if keeps_one_offs else min(FREE_TABLES, self._most_bytes / 2)
        )
        self._tables = [_empty_table(FIRST_BITS) for _ in range(fields)]
        self._tallies = np.zeros((fields, TALLIES), np.int64)
        self._occurrences = [0] * fields
        self._bytes, self._numbers = fields * (ENTRY_SIZE << FIRST_BITS), 0

    @property
    def numbered(self) -> NDArray[np.int64]:
        """For each field."""
        return self._tallies[:, NUMBERED]

    def _numbered_from(self, field: int) -> int:
        """The count that earns a number. It doubles whenever the numbers that are left halve."""
        if self._numbers < self._free_numbers or self.numbered[field] < self._few_numbers:
            return 1
        left = max(self._most_numbers - self._numbers, 1)
        return 2 * int(max(self._most_numbers / left, 1))

    def number(self, field: int, codes: Codes, numbers: Words) -> None:
        """Count the codes, and write each one's number, or 0."""
        tallies, done = self._tallies[field], 0
        self._occurrences[field] += len(codes)
        while True:
            table, before = self._tables[field], int(tallies[NUMBERED])
            rules = (_room(table), self._numbered_from(field))
            done += count_codes(
                table, tallies, *rules, codes[done:], len(codes) - done, numbers[done:]
            )
            self._numbers += int(tallies[NUMBERED]) - before
            if done == len(codes):
                return
            self._make_room(field)

    def _make_room(self, field: int) -> None:
        table = self._tables[field]
        bits, least = table.bits + (2 if table.bits < SMALL_BITS else 1), 1
        grown = self._bytes + (ENTRY_SIZE << bits) - (ENTRY_SIZE << table.bits)
        if grown > self._free_bytes:
            levels = np.zeros(LEVELS + 1, np.int64)
            count_levels(table, levels)
            ids_recur = levels[1] > _room(table) / 4 or bits <= SMALL_BITS
            if not ids_recur or (grown > self._most_bytes and bits > SMALL_BITS - 4):
                bits, grown = table.bits, self._bytes
                least = 1 << int(np.argmax(levels <= _room(table) / 2))
        self._tables[field], self._bytes = _empty_table(bits), grown
        self._tallies[field, USED] = copy_counts(table, least, self._tables[field])

    def finish(self) -> NumberedIds:
        """Each table is let go once it is listed."""
        lengths, fields = self.numbered + 1, len(self._tables)
        starts, rare = np.append(0, np.cumsum(lengths)), rare_keys(fields)
        keys, counts = np.repeat(rare, lengths), np.zeros(starts[-1], np.float32)
        unlisted = self._tallies[:, INSERTED].copy()
        for field in reversed(range(fields)):
            own_keys, own_counts = (a[starts[field] : starts[field + 1]] for a in (keys, counts))
            list_counts(self._tables.pop(), field, own_keys, own_counts)
            listed = own_counts[1:].sum(dtype=np.float64)
            own_keys[0], own_counts[0] = rare[field], max(self._occurrences[field] - listed, 0)
            unlisted[field] -= np.count_nonzero(own_counts[1:])
        return NumberedIds(keys, counts, starts, unlisted)


def _empty_table(bits: int) -> CountTable:
    return CountTable(aligned_zeros(2 << bits, np.uint64), bits)


def _room(table: CountTable) -> int:
    return (1 << table.bits) // 4 if table.bits <= SMALL_BITS else (5 << table.bits) // 8
