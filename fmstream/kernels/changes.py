"""Find the slots that some rows will change, and move those slots' values about."""

import functools
from typing import TYPE_CHECKING

from numpy import int64 as i64

from fmstream.kernels.blocks import Block
from fmstream.kernels.runtime.jit import Kernel, kernel
from fmstream.kernels.runtime.simd import Pointer, prefetch
from fmstream.kernels.staging import LEAD, Regions, Stage, Weights, items_of, stager

if TYPE_CHECKING:
    from fmstream.models import Family


MOST_VISITS = 255


@functools.cache
def visitor(family: "Family") -> Kernel:
    stage_row = stager(0, family.sparse, family.hashes_pairs, saved=False, fetches=False)

    def visit(
        weights: Weights,
        regions: Regions,
        block: Block,
        order: Pointer,
        rows: int,
        stage: Stage,
        visits: Pointer,
        fresh: Pointer,
    ) -> int:
        """Count each slot's visits in a byte. Lists those that had none; returns how many."""
        count = 0
        for position in range(rows):
            stage_row(weights, regions, block, order[position], stage, 0, 0, 1)
            first, last = items_of(stage, 0)
            for item in range(first, last):
                slot = stage.slots[item]
                seen, fresh[count] = visits[slot], slot
                count += seen == 0
                visits[slot] = seen + (seen < MOST_VISITS)
        return count

    return Kernel(visit, (family.sparse, family.hashes_pairs))


@kernel
def add_rows(table: Pointer, width: int, slots: Pointer, count: int, values: Pointer) -> int:
    for row in range(count):
        prefetch(table, i64(slots[min(row + LEAD, count - 1)]) * width)
        for column in range(width):
            table[i64(slots[row]) * width + column] += values[row * width + column]
    return 0


@kernel
def undo_rows(table: Pointer, width: int, slots: Pointer, count: int, values: Pointer) -> int:
    """Put these earlier values back, and leave in their place what had been added to them."""
    for row in range(count):
        prefetch(table, i64(slots[min(row + LEAD, count - 1)]) * width)
        for column in range(width):
            there, here = i64(slots[row]) * width + column, row * width + column
            table[there], values[here] = values[here], table[there] - values[here]
    return 0
