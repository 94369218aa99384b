"""The update of one row's features, for any family and optimizer.

It makes three short passes rather than one long one. A feature's update is one chain of slow
steps (a sum across lanes, a root, a division), and a CPU overlaps only a few such chains; split
up, the roots and divisions of four features also fit one instruction.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64
from numpy import uint32 as u32

from fmstream.kernels.hashing import hash_word
from fmstream.kernels.optimizers import (
    COUNT,
    FACTOR_SUM,
    HEAD,
    LINEAR_SUM,
    WIDE,
    Optimizer,
    linear_shrinker,
    soft_threshold,
    stand_ins,
)
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    fill_fours,
    four,
    join,
    lane,
    load,
    repeat_four,
    splat,
    store,
    totals,
)
from fmstream.kernels.staging import Stage, Weights, items_of
from fmstream.kernels.steps import Steps

if TYPE_CHECKING:
    from fmstream.models import Family


NOISE = 1 << 12  # Places at which a slot's first factors can start in the table of noise.
# Adding and taking away this rounds tiny factors to zero. Left to decay, they would become
# subnormal floats, on which many CPUs are a hundred times slower.
FLUSH = 2.0**-20
NEVER_ZERO = f32(2.0**-30)  # Lost in any real count, it marks a slot as touched in every pass.


class Extras(NamedTuple):
    """What training needs of a table besides its `Weights`."""

    bias: Pointer  # A head.
    carried: Pointer  # FTRL with L1: a float for each slot.
    noise: Pointer  # NOISE + stride random floats.
    used: Pointer  # Ones where a factor is real, zeros where it is padding.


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
    counting: float  # One on a row's first pass, zero after.
    peers: float  # The shards that learn at once.
    label_shift: float  # In two parts, like a label.
    label_shift_rest: float
    label_scale: float
    weight_scale: float
    score_offset: float  # The log odds that sampling negatives added.


@inline
def scratch_size(capacity: int) -> int:
    """Floats that `update_row` needs, for rows of this many items: three arrays of heads."""
    return 3 * _room(capacity)


@inline
def _room(capacity: int) -> int:
    return (capacity * HEAD // WIDE + 2) * WIDE


def updater(
    family: "Family", steps: Steps, optimizer: Optimizer, lasso: bool
) -> Callable[..., Any]:
    stride, sparse, factor_gradient = max(family.stride, 1), family.sparse, steps.factor_gradient
    factored, inertia_of = family.stride > 0, optimizer.inertia
    shrink_linear = linear_shrinker(optimizer)
    per_factor = f32(1 / stride)

    @inline
    def first_factors(extras: Extras, slot: Any) -> Vector:
        code = hash_word(u32(slot), 0)
        one, other = code & (NOISE - 1), (code >> 16) & (NOISE - 1)
        noise = load(extras.noise, one, stride) + load(extras.noise, other, stride)
        return noise * load(extras.used, 0, stride)

    @inline
    def gradients(
        weights: Weights, stage: Stage, item: int, factor_gradients: Pointer, loss_gradient: Any
    ) -> tuple[Vector, Vector]:
        """An item's head with its squared linear gradient added, and its factors' squares."""
        slot, x = i64(stage.slots[item]), stage.values[item] if sparse else f32(1)
        head = load(weights.linear, slot * HEAD, HEAD) + four(
            0, loss_gradient * loss_gradient * x * x, 0, 0
        )
        met = splat(0, stride)
        if factored:
            u = load(weights.factors, slot * stride, stride) * x
            met = factor_gradient(weights, factor_gradients, stage.fields[item], u) * x
        return head, met * met

    @inline
    def update_row(
        weights: Weights,
        extras: Extras,
        step_parameters: StepParameters,
        stage: Stage,
        position: int,
        factor_gradients: Pointer,
        loss_gradient: Any,
        scratch: Pointer,
    ) -> None:
        rate_scale = step_parameters.rate_scale - step_parameters.decay * f32(position)
        group_lasso = step_parameters.group_lasso * min(
            f32(1), step_parameters.onset + step_parameters.ramp * f32(position)
        )
        first, last = items_of(stage, position)
        inertias, sizes = _room(stage.capacity), 2 * _room(stage.capacity)

        for item in range(first, last, 4):  # Add the squared gradients to copies of the heads.
            # Up to three items past the row's end are read too, and their results ignored.
            a, a_squares = gradients(weights, stage, item, factor_gradients, loss_gradient)
            b, b_squares = gradients(weights, stage, item + 1, factor_gradients, loss_gradient)
            c, c_squares = gradients(weights, stage, item + 2, factor_gradients, loss_gradient)
            d, d_squares = gradients(weights, stage, item + 3, factor_gradients, loss_gradient)
            heads = join(a, b, c, d) + repeat_four(
                four(0, 0, 0, step_parameters.counting + NEVER_ZERO)
            )
            if factored:
                scale = repeat_four(four(0, 0, loss_gradient * loss_gradient * per_factor, 0))
                heads += totals(a_squares, b_squares, c_squares, d_squares) * scale
            store(scratch, (item - first) * HEAD, heads)

        slowness = repeat_four(1 / four(1, step_parameters.linear_rate, step_parameters.rate, 1))
        l2 = repeat_four(four(0, step_parameters.linear_l2, step_parameters.l2, 0) * rate_scale)
        for at in range(0, (last - first) * HEAD, WIDE):  # Work out the steps.
            heads = load(scratch, at, WIDE)
            inertia, roots = inertia_of(heads)
            inertia, count = inertia * slowness, fill_fours(heads, COUNT)
            if step_parameters.peers > 1:
                inertia = inertia / stand_ins(count, step_parameters.peers)
            # 1 / (inertia + l2 / sqrt(count) + rare_l2 / count), with one division.
            penalty = l2 * fill_fours(roots, COUNT) + step_parameters.rare_l2 * rate_scale
            store(scratch, inertias + at, inertia)
            store(scratch, sizes + at, count / (inertia * count + penalty))

        for item in range(first, last):  # Take them.
            slot, x = i64(stage.slots[item]), stage.values[item] if sparse else f32(1)
            at = (item - first) * HEAD
            gradient, share = loss_gradient * rate_scale * x, rate_scale / scratch[at + COUNT]
            if factored:
                factors = load(weights.factors, slot * stride, stride)
                met = factor_gradient(weights, factor_gradients, stage.fields[item], factors * x)
                if weights.linear[slot * HEAD + COUNT] == 0:
                    factors += first_factors(extras, slot)
                aim = factors * scratch[inertias + at + FACTOR_SUM] - met * gradient
                if lasso:
                    aim = soft_threshold(aim, group_lasso * share / math.sqrt(scratch[at + COUNT]))
                factors = aim * scratch[sizes + at + FACTOR_SUM] + FLUSH
                store(weights.factors, slot * stride, factors - FLUSH)
            weight = load(weights.linear, slot * HEAD, 1)
            aim = weight * scratch[inertias + at + LINEAR_SUM] - splat(gradient, 1)
            if lasso:
                aim = shrink_linear(aim, step_parameters.l1, share, extras.carried, slot)
            weight, head = aim * scratch[sizes + at + LINEAR_SUM], load(scratch, at, HEAD)
            head = four(
                lane(weight, 0), lane(head, LINEAR_SUM), lane(head, FACTOR_SUM), lane(head, COUNT)
            )
            store(weights.linear, slot * HEAD, head)

    return update_row
