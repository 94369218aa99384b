"""One optimizer step for each slot of a batch, for any family and optimizer.

A slot's step is one chain of slow operations (a sum across lanes, a root, a division), and a CPU
overlaps only a few such chains. So the sizes of four steps are worked out in one vector, and the
steps are then taken in a loop of their own.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64

from fmstream.kernels.gradients import GRADIENT, OCCURRENCES, Gathered, Gradients
from fmstream.kernels.optimizers import (
    COUNT,
    FACTOR_SUM,
    HEAD,
    LINEAR_SUM,
    Optimizer,
    linear_shrinker,
    soft_threshold,
    stand_ins,
)
from fmstream.kernels.rows import Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    fill_fours,
    four,
    join,
    lane,
    load,
    maximum,
    prefetch,
    prefetch_to_write,
    repeat_four,
    splat,
    store,
    totals,
)

if TYPE_CHECKING:
    from fmstream.models import Family

# Adding and taking away this rounds tiny factors to zero. Left to decay, they would become
# subnormal floats, on which many CPUs are a hundred times slower.
FLUSH = 2.0**-20
RUN = 16  # Slots whose steps are worked out together, while the next ones are fetched.
STEP_SCRATCH = 3 * RUN * HEAD


class StepParameters(NamedTuple):
    rate: float
    linear_rate: float
    l2: float
    linear_l2: float
    rare_l2: float
    l1: float
    group_lasso: float
    onset: float  # The share of the group lasso that applies at the first row,
    ramp: float  # and its rise with each row.
    rate_scale: float  # Multiplies the rates at the first row,
    decay: float  # and falls by this much with each row.
    damping: float  # The least inertia, as a share of the batch's bound on the curvature.
    factor_damping: float
    counting: float  # For Poly2's pairs, which were not counted before: one in the first epoch.
    peers: float  # The shards that learn at once.
    label_shift: float  # In two parts, like a label.
    label_shift_rest: float
    label_scale: float
    weight_scale: float
    score_offset: float  # The log odds that sampling negatives added.


def stepper(family: "Family", optimizer: Optimizer, lasso: bool) -> Callable[..., None]:
    stride, factored, counts_pairs = max(family.stride, 1), family.stride > 0, family.hashes_pairs
    inertia_of, shrink_linear = optimizer.inertia, linear_shrinker(optimizer)
    per_factor = f32(1 / stride)

    @inline
    def fetch(weights: Weights, gradients: Gradients, gathered: Gathered, item: int) -> None:
        slot, entry = i64(gathered.slots[item]), i64(gathered.entries[item])
        prefetch_to_write(weights.linear, slot * HEAD)
        prefetch(gradients.heads, entry * HEAD)
        for word in range(0, stride if factored else 0, APART):
            prefetch_to_write(weights.factors, slot * stride + word)
            prefetch(gradients.factors, entry * stride + word)

    @inline
    def read(
        weights: Weights, gradients: Gradients, gathered: Gathered, item: int, counting: Any
    ) -> tuple[Vector, Vector, Vector]:
        """A slot's head, its entry's head, and its squared factor gradients."""
        slot, entry = i64(gathered.slots[item]), i64(gathered.entries[item])
        head, sums = (
            load(weights.linear, slot * HEAD, HEAD),
            load(gradients.heads, entry * HEAD, HEAD),
        )
        if counts_pairs and slot >= weights.pairs.first:
            head += sums * four(0, 0, 0, counting)
        gradient = load(gradients.factors, entry * stride, stride) if factored else splat(0, stride)
        return head, sums, gradient * gradient

    @inline
    def step_slots(
        weights: Weights,
        carried: Pointer,
        step: StepParameters,
        position: int,
        gradients: Gradients,
        gathered: Gathered,
        count: int,
        scratch: Pointer,
    ) -> None:
        rate_scale = step.rate_scale - step.decay * f32(position)
        group_lasso = step.group_lasso * min(f32(1), step.onset + step.ramp * f32(position))
        slowness = repeat_four(1 / four(1, step.linear_rate, step.rate, 1))
        damping = repeat_four(four(0, step.damping, step.factor_damping, 0) * rate_scale)
        l2 = repeat_four(four(0, step.linear_l2, step.l2, 0) * rate_scale)
        inertias, sizes, final = RUN * HEAD, 2 * RUN * HEAD, count - 1
        for first in range(0, count, RUN):
            last = min(first + RUN, count)
            for item in range(first, last, 4):  # Past the last slot, that one is read again.
                a = read(weights, gradients, gathered, item, step.counting)
                b = read(weights, gradients, gathered, min(item + 1, final), step.counting)
                c = read(weights, gradients, gathered, min(item + 2, final), step.counting)
                d = read(weights, gradients, gathered, min(item + 3, final), step.counting)
                heads, sums = join(a[0], b[0], c[0], d[0]), join(a[1], b[1], c[1], d[1])
                linear = fill_fours(sums, GRADIENT)
                heads += linear * linear * repeat_four(four(0, 1, 0, 0))
                if factored:
                    heads += totals(a[2], b[2], c[2], d[2]) * repeat_four(four(0, 0, per_factor, 0))
                inertia, roots = inertia_of(heads)
                inertia, counts = inertia * slowness, maximum(fill_fours(heads, COUNT), 1)
                if step.peers > 1:
                    inertia = inertia / stand_ins(counts, step.peers)
                inertia = maximum(inertia, sums * damping)
                # 1 / (inertia + n (l2 / sqrt(count) + rare_l2 / count)), with one division.
                penalty = l2 * fill_fours(roots, COUNT) + step.rare_l2 * rate_scale
                penalty *= fill_fours(sums, OCCURRENCES)
                at = (item - first) * HEAD
                store(scratch, at, heads)
                store(scratch, inertias + at, inertia)
                store(scratch, sizes + at, counts / (inertia * counts + penalty))

            for item in range(first, last):
                fetch(weights, gradients, gathered, min(item + 2 * RUN, final))
                slot, entry = i64(gathered.slots[item]), i64(gathered.entries[item])
                at = (item - first) * HEAD
                # This step's part of an epoch's penalty.
                seen = max(scratch[at + COUNT], f32(1))
                share = rate_scale * gradients.heads[entry * HEAD + OCCURRENCES] / seen
                if factored:
                    factors = load(weights.factors, slot * stride, stride)
                    gradient = load(gradients.factors, entry * stride, stride)
                    aim = factors * scratch[inertias + at + FACTOR_SUM] - gradient * rate_scale
                    if lasso:
                        cut = group_lasso * share / math.sqrt(seen)
                        aim = soft_threshold(aim, cut)
                    factors = aim * scratch[sizes + at + FACTOR_SUM] + FLUSH
                    store(weights.factors, slot * stride, factors - FLUSH)
                aim = load(weights.linear, slot * HEAD, 1) * scratch[inertias + at + LINEAR_SUM]
                aim -= load(gradients.heads, entry * HEAD + GRADIENT, 1) * rate_scale
                if lasso:
                    aim = shrink_linear(aim, step.l1, share, carried, slot)
                weight, head = aim * scratch[sizes + at + LINEAR_SUM], load(scratch, at, HEAD)
                head = four(
                    lane(weight, 0),
                    lane(head, LINEAR_SUM),
                    lane(head, FACTOR_SUM),
                    lane(head, COUNT),
                )
                store(weights.linear, slot * HEAD, head)

    return step_slots
