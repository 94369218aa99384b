"""The scoring loop, composed from the same steps as training."""

import functools
from typing import TYPE_CHECKING

from fmstream.kernels.blocks import Block
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.rows import LEAD, Weights, row_access
from fmstream.kernels.runtime.jit import Kernel
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, load, store
from fmstream.kernels.steps import reader

if TYPE_CHECKING:
    from fmstream.models import Family


def scratch_size(family: "Family") -> int:
    return 2 * family.sums_size + APART + family.gradients_size


@functools.cache
def scorer(family: "Family", saved: bool) -> Kernel:
    access = row_access(family.stride, 1 if saved else HEAD, family.sparse, family.hashes_pairs)
    expand, row_at, feature, fetch = access[:4]
    steps = family.steps(reader(feature, saved))
    sum_features, interact = steps.sum_features, steps.interact
    stride, sums_size = max(family.stride, 1), family.sums_size

    def score(
        weights: Weights,
        block: Block,
        rows: int,
        room: Pointer,
        scratch: Pointer,
        context: Pointer,
        has_context: int,
        scores: Pointer,
    ) -> int:
        """Score rows, without the bias.

        `scratch` is left with the last row's sums and terms. Passed to another call as its
        `context`, it adds that row's features to every row, with no need to look them up again.
        """
        joined = advance(scratch, sums_size + APART)
        whole, gradients = joined if has_context else scratch, advance(joined, sums_size)
        for row in range(rows):
            if row + LEAD < rows:
                fetch(weights, block, row + LEAD)
            expand(weights, block, row, room)
            terms = sum_features(weights, row_at(block, row, room), scratch)
            scratch[sums_size] = terms
            if has_context:
                terms += context[sums_size]
                for at in range(0, sums_size, stride):
                    store(joined, at, load(scratch, at, stride) + load(context, at, stride))
            scores[row] = terms + interact(weights, whole, gradients)
        return 0

    return Kernel(score, (family, saved))
