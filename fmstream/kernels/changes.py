"""Find the slots that some rows will change, and move those slots' values about."""

import functools
from typing import TYPE_CHECKING

from numpy import int64 as i64

from fmstream.kernels.blocks import Block
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.rows import LEAD, Weights, row_access
from fmstream.kernels.runtime.jit import Kernel, kernel
from fmstream.kernels.runtime.simd import Pointer, prefetch

if TYPE_CHECKING:
    from fmstream.models import Family


MOST_VISITS = 255


@functools.cache
def visitor(family: "Family") -> Kernel:
    expand, row_at, feature, *_ = row_access(0, HEAD, family.sparse, family.hashes_pairs)

    def visit(
        weights: Weights,
        block: Block,
        order: Pointer,
        rows: int,
        room: Pointer,
        visits: Pointer,
        fresh: Pointer,
    ) -> int:
        """Count each slot's visits in a byte. Lists those that had none; returns how many."""
        count = 0
        for position in range(rows):
            expand(weights, block, order[position], room)
            row = row_at(block, order[position], room)
            for item in range(row.features):
                slot = feature(row, item)[0]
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
