"""The scoring loop, composed from the same families and staging as training."""

import functools

from fmstream.kernels.blocks import Block
from fmstream.kernels.families import FAMILIES, Shape, reader
from fmstream.kernels.runtime.jit import Kernel, kernel
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, load, store
from fmstream.kernels.staging import LEAD, Regions, Stage, Weights, stager


def scratch_size(shape: Shape) -> int:
    return 2 * shape.message + APART + shape.pulls


@functools.cache
def scorer(shape: Shape, saved: bool) -> Kernel:
    family = FAMILIES[shape.family](shape, reader(shape, saved))
    collect, pair = family.collect, family.pair
    stage_row = stager(shape.stride, shape.sparse, shape.pairs, saved)
    stride, message_size = max(shape.stride, 1), shape.message

    def score(
        weights: Weights,
        regions: Regions,
        block: Block,
        rows: int,
        stage: Stage,
        scratch: Pointer,
        context: Pointer,
        has_context: int,
        scores: Pointer,
    ) -> int:
        """Score rows, without the bias.

        `scratch` is left with the last row's message and terms. Passed to another call as its
        `context`, it adds that row's features to every row, with no need to look them up again.
        """
        joined = advance(scratch, message_size + APART)
        whole, pulls = joined if has_context else scratch, advance(joined, message_size)
        for row in range(-LEAD, rows):
            if row + LEAD < rows:
                stage_row(weights, regions, block, row + LEAD, stage, row + LEAD, 0, 1)
            if row >= 0:
                terms = collect(weights, stage, row, scratch)
                scratch[message_size] = terms
                if has_context:
                    terms += context[message_size]
                    for at in range(0, message_size, stride):
                        store(joined, at, load(scratch, at, stride) + load(context, at, stride))
                scores[row] = terms + pair(weights, whole, pulls)
        return 0

    return Kernel(score, (shape, saved))


@kernel
def index_slots(slots: Pointer, count: int, size: int, index: Pointer) -> int:
    """Fill `Weights.index` from sorted slots. Returns 1 if they are unsorted or out of range."""
    for place in range(count):
        slot = slots[place]
        if slot >= size or (place > 0 and slot <= slots[place - 1]):
            return 1
        at = (slot >> 5) * 2
        if index[at] == 0:
            index[at + 1] = place
        index[at] |= 1 << (slot & 31)
    return 0
