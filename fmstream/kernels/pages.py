"""The spill's pages: a few rows each, packed column by column, with a checksum.

A page is CHECKSUM, SIZE, ROWS and ENTRIES, then the columns of its records and those of its
entries. A column is its first word, its width and shift, and then in `width` bytes for each row
the bits in which that row's word differs from the first. A constant so takes no room, and a
field's ids take one to four bytes.
"""

from typing import Any

from numpy import int64 as i64
from numpy import uint32 as u32

from fmstream.kernels.blocks import ENTRY, HEADER, Block, Renumbering, renumber_entries
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import (
    Pointer,
    advance,
    count_ones,
    load_word,
    prefetch_to_write,
    read_at,
    store_word,
)

CHECKSUM, SIZE, ROWS, ENTRIES, PAGE_HEADER = range(0, 20, 4)  # Bytes.
COLUMN_HEADER = 8
SLACK = 8  # Bytes after a buffer's last page, which reading and writing whole words may touch.


def most_bytes(block: Block, pages: int) -> int:
    return block.size + pages * (PAGE_HEADER + (block.width + ENTRY) * COLUMN_HEADER + 4) + SLACK


@inline
def _checksum(page: Pointer, size: int, offset: int) -> Any:
    """Odd multipliers, so that any change within one word shows."""
    summed = u32(offset >> 2)
    for word in range(1, size >> 2):
        summed = u32(summed + load_word(page, 4 * word) * u32(2 * word + 1))
    return summed


@inline
def _pack(words: Pointer, rows: int, width: int, changes: Pointer, page: Pointer, at: int) -> int:
    """A record's ids are small already, and are kept as they are."""
    if not rows:
        return at
    for column in range(width):
        changes[column] = 0
    for row in range(rows):
        for column in range(width):
            changes[column] |= words[row * width + column] ^ words[column]
    for column in range(width):
        first, changed = words[column], i64(changes[column])
        shift = count_ones((changed - 1) & ~changed) & 31
        if column >= HEADER:
            first, changed, shift = u32(0), changed | i64(first), 0
        changed >>= shift
        size = (changed > 0) + (changed > 0xFF) + (changed > 0xFFFF) + (changed > 0xFFFFFF)
        store_word(page, at, first)
        store_word(page, at + 4, size | shift << 8)
        at += COLUMN_HEADER
        for row in range(rows if size else 0):
            store_word(page, at + row * size, (words[row * width + column] ^ first) >> u32(shift))
        at += rows * size
    return at


@kernel
def pack_pages(
    block: Block,
    entry_count: int,
    bounds: Pointer,
    pages: int,
    offset: int,
    changes: Pointer,
    out: Pointer,
    ends: Pointer,
) -> int:
    """Pack the rows between each two `bounds`, for a file at `offset`. Returns the bytes."""
    done = 0
    for number in range(pages):
        first, last, page = bounds[number], bounds[number + 1], advance(out, done)
        start = block.starts[first] if entry_count else 0
        entries = block.starts[last] - start if entry_count else 0
        records = advance(block.records, first * block.width)
        size = _pack(records, last - first, block.width, changes, page, PAGE_HEADER)
        size = _pack(advance(block.entries, start * ENTRY), entries, ENTRY, changes, page, size)
        store_word(page, size, 0)
        size = (size + 3) & ~3
        store_word(page, SIZE, size)
        store_word(page, ROWS, last - first)
        store_word(page, ENTRIES, entries)
        store_word(page, CHECKSUM, _checksum(page, size, offset + done))
        done += size
        ends[number] = offset + done
    return done


@kernel
def read_pages(
    descriptor: int, offsets: Pointer, chosen: Pointer, pages: int, out: Pointer, totals: Pointer
) -> int:
    """Read pages end to end, and add up their rows and entries. Returns 1 if one is damaged."""
    for number in range(pages):
        offset = offsets[chosen[number]]
        size = offsets[chosen[number] + 1] - offset
        if read_at(out, 0, size, descriptor, offset) != size or load_word(out, SIZE) != size:
            return 1
        if load_word(out, CHECKSUM) != _checksum(out, size, offset):
            return 1
        totals[0] += load_word(out, ROWS)
        totals[1] += load_word(out, ENTRIES)
        out = advance(out, size)
    return 0


@inline
def _unpack(page: Pointer, at: Any, rows: Any, words: Pointer, width: int) -> Any:
    """One column, into every `width`th word. Returns where the next starts."""
    first, layout = i64(load_word(page, at)), i64(load_word(page, at + 4))
    size, shift, values = layout & 0xFF, (layout >> 8) & 31, advance(page, at + COLUMN_HEADER)
    for row in range(rows):
        words[row * width] = (
            (i64(load_word(values, row * size)) & ((1 << 8 * size) - 1)) << shift
        ) ^ first
    return at + COLUMN_HEADER + rows * size


@inline
def _unpack_ids(
    page: Pointer, at: Any, rows: Any, table: Pointer, words: Pointer, width: int
) -> Any:
    size, values = i64(load_word(page, at + 4)), advance(page, at + COLUMN_HEADER)
    if size == 1:
        for row in range(rows):
            words[row * width] = table[values[row]]
    else:
        for row in range(rows):
            words[row * width] = table[i64(load_word(values, row * size)) & ((1 << 8 * size) - 1)]
    return at + COLUMN_HEADER + rows * size


@kernel
def unpack_pages(
    page: Pointer, pages: int, ids: Renumbering, records: Pointer, width: int, entries: Pointer
) -> int:
    for _ in range(pages):
        rows, entry_count = i64(load_word(page, ROWS)), i64(load_word(page, ENTRIES))
        at = PAGE_HEADER
        for word in range(HEADER):
            at = _unpack(page, at, rows, advance(records, word), width)
        for word in range(HEADER, width):
            for ahead in range(0, rows, APART):  # The next page's records, a share in each turn.
                prefetch_to_write(records, (width + word) * rows + ahead)
            table = advance(ids.table, ids.starts[word - HEADER])
            at = _unpack_ids(page, at, rows, table, advance(records, word), width)
        for word in range(ENTRY if entry_count else 0):
            at = _unpack(page, at, entry_count, advance(entries, word), ENTRY)
        renumber_entries(ids, entries, entry_count)
        records, entries = advance(records, rows * width), advance(entries, entry_count * ENTRY)
        page = advance(page, i64(load_word(page, SIZE)))
    return 0
