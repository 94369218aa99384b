"""Blocks: the one form in which rows reach a model, in memory and in the spill.

A block holds each id as a 32-bit number. A model's kernels take that for a slot.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64
from numpy.typing import NDArray

from fmstream.kernels.hashing import hash_word
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.memory import Allocate, unset
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    advance,
    as_float,
    load,
    prefetch,
    quarters,
    store,
)

# A record's words. The first four are float32; its single-valued fields' ids follow the header.
# The label is LABEL + LABEL_REST, since one float32 cannot tell 1.7e9 from 1.7e9 + 60.
LABEL, LABEL_REST, WEIGHT, SPLIT_KEY, ENTRY_COUNT, HEADER = range(6)
# A sparse entry's words. VALUE is a float32.
ID, VALUE, FIELD, ENTRY = range(4)
_TILE = 128  # Records of a tile stay in the first-level cache while its columns are filled.

Words = NDArray[np.uint32]


class Renumbering(NamedTuple):
    """Id n of field f becomes `table[starts[f] + n]`."""

    table: Words
    starts: NDArray[np.int64]

    @staticmethod
    def of(table: Words, fields: int) -> "Renumbering":
        """For ids that are numbered across all fields."""
        return Renumbering(table, np.zeros(fields, np.int64))


class Block(NamedTuple):
    """Rows with one id for each single-valued field, and any number of entries in the others.

    Rows whose split key is at or above a cutoff are held out for validation.
    """

    records: Words  # (rows, HEADER + single-valued fields)
    entries: Words  # (entries, ENTRY), in row order
    starts: NDArray[np.int64]  # (rows + 1,) each row's first entry; empty if there are none
    width: int

    @staticmethod
    def of(records: Words, entries: Words | None = None) -> "Block":
        """Kernels trust a block's lengths, so every block is made here."""
        entries = np.empty((0, ENTRY), u32) if entries is None else entries
        if records.dtype != u32 or records.ndim != 2 or records.shape[1] < HEADER:
            raise ValueError(f"{records.dtype} of shape {records.shape} are no records")
        if entries.dtype != u32 or entries.shape[1:] != (ENTRY,):
            raise ValueError(f"{entries.dtype} of shape {entries.shape} are no entries")
        starts = np.empty(0, np.int64)
        if len(entries) or records[:, ENTRY_COUNT].any():
            starts = np.zeros(len(records) + 1, np.int64)
            np.cumsum(records[:, ENTRY_COUNT], out=starts[1:])
            if starts[-1] != len(entries):
                raise ValueError(f"the records count {starts[-1]} entries, not {len(entries)}")
        return Block(records, entries, starts, records.shape[1])

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        return Block.of(
            np.concatenate([block.records for block in blocks]),
            np.concatenate([block.entries for block in blocks]),
        )

    @property
    def rows(self) -> int:
        return len(self.records)

    @property
    def size(self) -> int:
        """Bytes."""
        return self.records.nbytes + self.entries.nbytes

    @property
    def longest(self) -> int:
        """The most features in one row."""
        sparse = int(self.records[:, ENTRY_COUNT].max()) if len(self.entries) else 0
        return self.width - HEADER + sparse

    def column(self, word: int) -> NDArray[np.float32]:
        """A writable view of LABEL, WEIGHT or SPLIT_KEY."""
        return self.records[:, word].view(np.float32)

    @property
    def labels(self) -> NDArray[np.float64]:
        return np.add(self.column(LABEL), self.column(LABEL_REST), dtype=np.float64)

    def where(self, keep: NDArray[np.bool_]) -> "Block":
        if keep.all():
            return self
        entries = None
        if len(self.entries):
            entries = self.entries.compress(np.repeat(keep, self.records[:, ENTRY_COUNT]), axis=0)
        return Block.of(self.records.compress(keep, axis=0), entries)

    def take(
        self, order: NDArray[np.int64], ids: Renumbering, allocate: Allocate = unset
    ) -> "Block":
        """These rows, with their ids renumbered."""
        count = int(self.records[order, ENTRY_COUNT].sum()) if len(self.entries) else 0
        records, entries = allocate(len(order), self.width), allocate(count, ENTRY)
        _take_rows(self, order, len(order), ids, records, entries)
        return Block.of(records, entries)

    def renumbered(self, ids: Renumbering) -> "Block":
        return self.take(np.arange(self.rows), ids)

    def count_ids(self, counts: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Add each id's occurrences to `counts`, which must be long enough."""
        _count_ids(self, self.rows, len(self.entries), counts)
        return counts

    def part(self, start: int, stop: int) -> "Block":
        stop = min(stop, self.rows)
        entries = self.entries[self.starts[start] : self.starts[stop]] if len(self.starts) else None
        return Block.of(self.records[start:stop], entries)


@kernel
def interleave(columns: Pointer, rows: int, width: int, records: Pointer) -> int:
    """Transpose (width, rows) floats into (rows, width), four by four. Their bits are kept."""
    for tile in range(0, rows & ~3, _TILE):
        for first in range(0, width, 4):
            word = min(first, width - 4)  # The last four may overlap those before.
            for row in range(tile, min(tile + _TILE, rows & ~3), 4):
                column = advance(columns, word * rows + row)
                a, b = load(column, 0, 4), load(column, rows, 4)
                c, d = load(column, 2 * rows, 4), load(column, 3 * rows, 4)
                store_transposed(advance(records, row * width + word), width, a, b, c, d)
    for row in range(rows & ~3, rows):
        for word in range(width):
            records[row * width + word] = columns[word * rows + row]
    return 0


@inline
def store_transposed(
    target: Pointer, step: int, a: Vector, b: Vector, c: Vector, d: Vector
) -> None:
    store(target, 0, quarters(a, b, c, d, 0))
    store(target, step, quarters(a, b, c, d, 1))
    store(target, 2 * step, quarters(a, b, c, d, 2))
    store(target, 3 * step, quarters(a, b, c, d, 3))


@kernel
def merge_repeats(
    lengths: Pointer, rows: int, codes: Pointer, values: Pointer, places: Pointer, mask: int
) -> int:
    """In place, drop zeros and NaN and add up each row's equal codes. Returns how many stay.

    `places` is a hash table of `mask + 1` zeros, with room for twice the longest row.
    """
    read = kept = 0
    for row in range(rows):
        first = kept
        for item in range(read, read + lengths[row]):
            code, value, at = codes[item], values[item], i64(codes[item] >> u64(8)) & mask
            while places[at] > first and codes[places[at] - 1] != code:
                at = (at + 1) & mask
            if not abs(value) > 0:
                continue
            if places[at] > first:
                values[places[at] - 1] += value
            else:
                codes[kept], values[kept], places[at] = code, value, kept + 1
                kept += 1
        read, lengths[row] = read + lengths[row], kept - first
    return kept


@kernel
def share_out(lengths: Pointer, rows: int, codes: Pointer, missing: int, values: Pointer) -> int:
    """Give each item of a list the value 1 / sqrt(its items), and a missing one zero."""
    last = u64(0)
    for row in range(rows):
        first, last, count = last, last + u64(lengths[row]), 0
        for item in range(first, last):
            count += codes[item] != u64(missing)
        share = f32(1 / math.sqrt(max(count, 1)))
        for item in range(first, last):
            values[item] = share if codes[item] != u64(missing) else f32(0)
    return 0


@kernel
def place_entries(
    lengths: Pointer,
    ids: Pointer,
    values: Pointer,
    rows: int,
    field: int,
    cursors: Pointer,
    entries: Pointer,
) -> int:
    """Append one sparse field's entries to their rows, moving each row's cursor on."""
    item = 0
    for row in range(rows):
        at = cursors[row]
        for _ in range(lengths[row]):
            entries[at * ENTRY + ID] = ids[item]
            entries[at * ENTRY + VALUE] = values[item]
            entries[at * ENTRY + FIELD] = field
            at, item = at + 1, item + 1
        cursors[row] = at
    return 0


@inline
def renumber_entries(ids: Renumbering, entries: Pointer, entry_count: Any) -> None:
    for at in range(0, entry_count * ENTRY, ENTRY):
        entries[at + ID] = ids.table[ids.starts[entries[at + FIELD]] + entries[at + ID]]


@kernel
def _take_rows(
    block: Block, order: Pointer, rows: int, ids: Renumbering, records: Pointer, entries: Pointer
) -> int:
    width = block.width
    for position in range(rows):
        for word in range(0, width + 15, 16):
            prefetch(block.records, order[min(position + 8, rows - 1)] * width + word)
        record = advance(block.records, order[position] * width)
        for word in range(HEADER):
            records[word] = record[word]
        for word in range(HEADER, width):
            records[word] = ids.table[ids.starts[word - HEADER] + record[word]]
        count = i64(records[ENTRY_COUNT])
        for word in range(count * ENTRY):
            entries[word] = block.entries[block.starts[order[position]] * ENTRY + word]
        renumber_entries(ids, entries, count)
        records, entries = advance(records, width), advance(entries, count * ENTRY)
    return 0


@kernel
def _count_ids(block: Block, rows: int, entry_count: int, counts: Pointer) -> int:
    for row in range(rows):
        for word in range(row * block.width + HEADER, (row + 1) * block.width):
            counts[block.records[word]] += 1
    for at in range(0, entry_count * ENTRY, ENTRY):
        counts[block.entries[at + ID]] += 1
    return 0


@kernel
def draw_uniform(first_row: int, rows: int, seed: int, draws: Pointer) -> int:
    """A number in [0, 1) for each row that depends on the seed and the row's position alone."""
    for index in range(rows):
        row = first_row + index
        draws[index] = (hash_word(u32(row), u32(seed + (row >> 32))) >> u32(8)) * 2.0**-24
    return 0


@kernel
def order_rows(block: Block, rows: int, cutoff: float, seed: int, order: Pointer) -> int:
    """List the rows keyed below `cutoff`, shuffled unless `seed` is negative. Returns how many."""
    count = 0
    for row in range(rows):
        order[count] = row
        count += cutoff == np.inf or as_float(block.records[row * block.width + SPLIT_KEY]) < cutoff
    if seed >= 0:
        for last in range(count - 1, 0, -1):
            other = (u64(hash_word(u32(last), u32(seed))) * u64(last + 1)) >> u64(32)
            order[last], order[other] = order[other], order[last]
    return count
