"""The scoring loop, composed from the same families and staging as training."""

import functools
from typing import TYPE_CHECKING

from fmstream.kernels.blocks import Block
from fmstream.kernels.runtime.jit import Kernel, kernel
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, load, store
from fmstream.kernels.staging import LEAD, Regions, Stage, Weights, stager
from fmstream.kernels.steps import reader

if TYPE_CHECKING:
    from fmstream.models import Family


def scratch_size(family: "Family") -> int:
    return 2 * family.sums_size + APART + family.gradients_size


@functools.cache
def scorer(family: "Family", saved: bool) -> Kernel:
    steps = family.steps(reader(family.sparse, saved))
    sum_features, interact = steps.sum_features, steps.interact
    stage_row = stager(family.stride, family.sparse, family.hashes_pairs, saved)
    stride, sums_size = max(family.stride, 1), family.sums_size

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

        `scratch` is left with the last row's partial sums and terms. Passed to another call as its
        `context`, it adds that row's features to every row, with no need to look them up again.
        """
        joined = advance(scratch, sums_size + APART)
        whole, factor_gradients = joined if has_context else scratch, advance(joined, sums_size)
        for row in range(-LEAD, rows):
            if row + LEAD < rows:
                stage_row(weights, regions, block, row + LEAD, stage, row + LEAD, 0, 1)
            if row >= 0:
                terms = sum_features(weights, stage, row, scratch)
                scratch[sums_size] = terms
                if has_context:
                    terms += context[sums_size]
                    for at in range(0, sums_size, stride):
                        store(joined, at, load(scratch, at, stride) + load(context, at, stride))
                scores[row] = terms + interact(weights, whole, factor_gradients)
        return 0

    return Kernel(score, (family, saved))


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
