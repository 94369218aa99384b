"""Look a row's features up, some rows before they are needed, and prefetch their weights.

Models never see a block. They see the stage: a ring of rows, each a list of (slot, value, field)
that one partition owns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64

from fmstream.kernels.blocks import CODE, ENTRY, ENTRY_COUNT, FIELD, HEADER, VALUE, Block
from fmstream.kernels.hashing import hash_pair
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.memory import LINE, aligned_zeros
from fmstream.kernels.runtime.simd import Pointer, advance, as_float, count_ones, prefetch

RING = 128
SPARE = 4  # Items after a row's last, which updates read but do not use.
LEAD = 8  # Rows between a prefetch and its use.


class Regions(NamedTuple):
    """Field f owns the slots from `starts[f]` up to `starts[f] + sizes[f]`."""

    starts: Pointer
    sizes: Pointer
    pair_field: int  # The region of Poly2's pairs.


class Weights(NamedTuple):
    """What scoring reads: a training table, or the touched slots of a saved model."""

    linear: Pointer  # A table's heads, or a saved model's weights.
    factors: Pointer
    groups: Pointer  # Each field's interaction group.
    meets: Pointer  # The weight of each pair of groups.
    index: Pointer  # Saved models: per 32 slots, a mask of the stored ones and the count before.
    scales: Pointer  # Saved models: per field, what a stored linear weight and factor are worth.


class Stage(NamedTuple):
    slots: Pointer
    values: Pointer
    fields: Pointer
    ends: Pointer
    capacity: int  # Items per row.

    @staticmethod
    def empty(longest: int, pairs: bool, partitions: int = 1) -> "Stage":
        capacity = SPARE + (longest * (longest + 1) // 2 if pairs else longest)
        items = partitions * RING * capacity
        return Stage(
            aligned_zeros(items, np.uint32),
            aligned_zeros(items, np.float32),
            aligned_zeros(items, np.uint32),
            aligned_zeros(partitions * RING, np.int64),
            capacity,
        )


@inline
def stage_of(stages: Stage, partition: int) -> Stage:
    items = partition * RING * stages.capacity
    return Stage(
        advance(stages.slots, items),
        advance(stages.values, items),
        advance(stages.fields, items),
        advance(stages.ends, partition * RING),
        stages.capacity,
    )


@inline
def items_of(stage: Stage, position: int) -> tuple[int, int]:
    place = position & (RING - 1)
    return place * stage.capacity, stage.ends[place]


@inline
def prefetch_record(block: Block, row: int) -> None:
    for word in range(0, block.width + LINE // 4 - 1, LINE // 4):
        prefetch(block.records, row * block.width + word)


@inline
def _slot(regions: Regions, field: int, code: Any) -> Any:
    return u32(regions.starts[field] + ((u64(code) * u64(regions.sizes[field])) >> u64(32)))


@inline
def _owner(slot: Any, partitions: int) -> Any:
    # Four slots can share a cache line, so they share an owner.
    return i64((u64(u32((slot >> u32(2)) * u32(0x9E3779B1))) * u64(partitions)) >> u64(32))


def stager(
    stride: int, sparse: bool, pairs: bool, saved: bool, fetches: bool = True
) -> Callable[..., None]:
    """Build `stage_row` for slots of `stride` factors, with only the steps that are needed."""
    valued, head = sparse or saved, 1 if saved else HEAD

    @inline
    def fetch(weights: Weights, slot: Any) -> None:
        prefetch(weights.linear, i64(slot) * head)
        for factor in range(0, stride, LINE // 4):
            prefetch(weights.factors, i64(slot) * stride + factor)

    @inline
    def put(weights: Weights, stage: Stage, at: int, slot: Any, value: Any, field: int) -> None:
        stage.slots[at] = slot
        stage.fields[at] = field
        if valued:
            stage.values[at] = value
        if fetches and not saved:
            fetch(weights, slot)

    @inline
    def find_stored(weights: Weights, stage: Stage, at: int) -> None:
        """Replace a slot by its place in a saved model. An absent slot gets the value zero."""
        slot = i64(stage.slots[at])
        mask = i64(weights.index[(slot >> 5) * 2])
        found = (mask >> (slot & 31)) & 1
        place = weights.index[(slot >> 5) * 2 + 1] + count_ones(mask & ((1 << (slot & 31)) - 1))
        stage.slots[at] = place * found
        stage.values[at] *= f32(found)
        fetch(weights, place * found)

    @inline
    def stage_row(
        weights: Weights,
        regions: Regions,
        block: Block,
        row: int,
        stage: Stage,
        position: int,
        partition: int,
        partitions: int,
    ) -> None:
        """Partitions own dense fields in turn, and share out the slots of sparse ones."""
        first = at = (position & (RING - 1)) * stage.capacity
        record = advance(block.records, row * block.width)
        field = partition
        while field < block.width - HEADER:
            put(weights, stage, at, _slot(regions, field, record[HEADER + field]), f32(1), field)
            at += 1
            field += partitions
        if sparse:
            for item in range(record[ENTRY_COUNT]):
                entry = advance(block.entries, (block.starts[row] + item) * ENTRY)
                slot = _slot(regions, entry[FIELD], entry[CODE])
                put(weights, stage, at, slot, as_float(entry[VALUE]), entry[FIELD])
                at += _owner(slot, partitions) == partition
        if pairs:
            singles = at
            for left in range(first, singles):
                for right in range(left + 1, singles):
                    one, other = stage.slots[left], stage.slots[right]
                    code = hash_pair(max(one, other), min(one, other))
                    value = stage.values[left] * stage.values[right]
                    slot = _slot(regions, regions.pair_field, code)
                    put(weights, stage, at, slot, value, regions.pair_field)
                    at += 1
        if saved:
            for item in range(first, at):
                find_stored(weights, stage, item)
        stage.ends[position & (RING - 1)] = at

    return stage_row
