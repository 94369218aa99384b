"""A block's rows as models see them: each a list of features (slot, value, field)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64

from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, FIELD, HEADER, ID, VALUE, Block
from fmstream.kernels.hashing import hash_pair
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.memory import APART, LINE
from fmstream.kernels.runtime.simd import Pointer, advance, as_bits, as_float, either, prefetch

LEAD = 6  # Rows between a prefetch and its use.
PREFETCHED_WORDS = 256  # Of a row's entries. The CPU follows a longer run by itself.


class Pairs(NamedTuple):
    """Poly2's pairs share `count` slots from `first` on, by the hash of their features' tokens."""

    tokens: Pointer  # One for each slot of the vocabulary.
    first: int
    slots: int
    field: int


class Weights(NamedTuple):
    """What scoring reads, of a model in training or of a saved one."""

    linear: Pointer  # In training, the heads.
    factors: Pointer
    groups: Pointer  # Each field's interaction group.
    meets: Pointer  # The weight of each pair of groups.
    scales: Pointer  # Saved models: per field, what a stored linear weight and factor are worth.
    pairs: Pairs


class Row(NamedTuple):
    slots: Pointer  # Of the single-valued fields, which come first,
    first_field: Any  # and the first of those.
    single_valued: Any
    entries: Pointer
    features: Any  # Of both kinds.


class Share(NamedTuple):
    """One partition's features: some single-valued fields, and some slots of the others."""

    first_field: Any
    last_field: Any
    partition: Any
    partitions: Any


class RowAccess(NamedTuple):
    # (weights, block, row, room): write what the block does not hold. Call it before `row_at`.
    expand: Callable[..., None]
    row_at: Callable[..., Row]  # (block, row, room)
    feature: Callable[..., tuple[Any, Any, Any]]  # (row, item) -> (slot, value, field)
    fetch: Callable[..., None]  # (weights, block, row): prefetch the row's weights.
    share_of_row: Callable[..., Row]  # (block, row, room, share)
    fetch_share: Callable[..., None]  # (weights, block, row, share)
    look_ahead: Callable[..., None]  # (block, order, position, last): prefetch the rows to come.


@inline
def spread(slot: Any, size: Any) -> Any:
    return i64((u64(u32(u32(slot) * u32(0x9E3779B1))) * u64(size)) >> u64(32))


@inline
def owner_of(slot: Any, partitions: Any) -> Any:
    """Four slots' heads share a cache line, so they share an owner."""
    return spread(u32(slot) >> u32(2), partitions)


def row_access(stride: int, head: int, sparse: bool, pairs: bool) -> RowAccess:
    """For slots of `stride` factors and `head` linear words, with only the steps needed."""
    has_entries = sparse or pairs

    @inline
    def fetch_slot(weights: Weights, slot: Any) -> None:
        prefetch(weights.linear, slot * head)
        for factor in range(0, stride, LINE // 4):
            prefetch(weights.factors, slot * stride + factor)

    @inline
    def stored_row(block: Block, row: int) -> Row:
        record, single_valued = advance(block.records, row * block.width), block.width - HEADER
        entries, count = block.entries, i64(record[ENTRY_COUNT]) if sparse else 0
        if count:
            entries = advance(entries, block.starts[row] * ENTRY)
        return Row(advance(record, HEADER), 0, single_valued, entries, single_valued + count)

    @inline
    def feature(row: Row, item: int) -> tuple[Any, Any, Any]:
        if has_entries and item >= row.single_valued:
            entry = advance(row.entries, (item - row.single_valued) * ENTRY)
            return i64(entry[ID]), as_float(entry[VALUE]), i64(entry[FIELD])
        return i64(row.slots[item]), f32(1), row.first_field + item

    @inline
    def prefetch_record(block: Block, row: int) -> None:
        for word in range(0, block.width + LINE // 4 - 1, LINE // 4):
            prefetch(block.records, row * block.width + word)

    @inline
    def prefetch_entries(block: Block, row: int) -> None:
        count = i64(block.records[row * block.width + ENTRY_COUNT]) if sparse else 0
        if count:
            first = block.starts[row] * ENTRY
            for word in range(0, min(count * ENTRY, PREFETCHED_WORDS) + LINE // 4 - 1, LINE // 4):
                prefetch(block.entries, first + word)

    @inline
    def look_ahead(block: Block, order: Pointer, position: int, last: int) -> None:
        prefetch_record(block, order[min(position + (3 if sparse else 2) * LEAD, last)])
        if sparse:  # The record and the start say where the entries are, so they come first.
            prefetch(block.starts, order[min(position + 3 * LEAD, last)])
            prefetch_entries(block, order[min(position + 2 * LEAD, last)])

    @inline
    def fetch(weights: Weights, block: Block, number: int) -> None:
        row = stored_row(block, number)
        for item in range(row.features):
            fetch_slot(weights, feature(row, item)[0])

    @inline
    def expand(weights: Weights, block: Block, number: int, room: Pointer) -> None:
        if not pairs:
            return
        row, tokens = stored_row(block, number), weights.pairs.tokens
        at = (row.features - row.single_valued) * ENTRY
        for word in range(at):
            room[word] = row.entries[word]
        for left in range(row.features):
            one, x, _ = feature(row, left)
            for right in range(left + 1, row.features):
                other, y, _ = feature(row, right)
                code = hash_pair(max(tokens[one], tokens[other]), min(tokens[one], tokens[other]))
                slot = weights.pairs.first + i64((u64(code) * u64(weights.pairs.slots)) >> u64(32))
                room[at + ID], room[at + VALUE] = slot, as_bits(x * y)
                room[at + FIELD] = weights.pairs.field
                fetch_slot(weights, slot)
                at += ENTRY

    @inline
    def row_at(block: Block, number: int, room: Pointer) -> Row:
        row = stored_row(block, number)
        if pairs:
            return Row(
                row.slots, 0, row.single_valued, room, row.features * (row.features + 1) // 2
            )
        return row

    @inline
    def share_of_row(block: Block, number: int, room: Pointer, share: Share) -> Row:
        row, at = stored_row(block, number), 0
        for word in range(0, (row.features - row.single_valued) * ENTRY if sparse else 0, ENTRY):
            room[at + ID], room[at + VALUE] = row.entries[word + ID], row.entries[word + VALUE]
            room[at + FIELD] = row.entries[word + FIELD]
            at += ENTRY * (owner_of(row.entries[word + ID], share.partitions) == share.partition)
        slots, count = advance(row.slots, share.first_field), share.last_field - share.first_field
        return Row(slots, share.first_field, count, room, count + at // ENTRY)

    @inline
    def fetch_share(weights: Weights, block: Block, number: int, share: Share) -> None:
        row = stored_row(block, number)
        for field in range(share.first_field, share.last_field):
            fetch_slot(weights, i64(row.slots[field]))
        for item in range(row.single_valued, row.features if sparse else 0):
            slot = feature(row, item)[0]
            is_own = owner_of(slot, share.partitions) == share.partition
            fetch_slot(weights, either(is_own, slot, -APART))  # Else a line that no core writes.

    return RowAccess(expand, row_at, feature, fetch, share_of_row, fetch_share, look_ahead)
