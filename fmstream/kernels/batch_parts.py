"""The parts of a batch's work, from which `training` builds its loops."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.blocks import LABEL, LABEL_REST, WEIGHT, Block
from fmstream.kernels.gradients import Gathered, Gradients, gatherer
from fmstream.kernels.optimizers import HEAD, LINEAR, LINEAR_SUM, OPTIMIZERS
from fmstream.kernels.rows import Row, RowAccess, Share, Weights, row_access
from fmstream.kernels.runtime import simd
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, as_float, four, load, splat, store
from fmstream.kernels.steps import reader
from fmstream.kernels.updates import STEP_SCRATCH, StepParameters, stepper

if TYPE_CHECKING:
    from fmstream.models import Family
    from fmstream.objectives import Objective

# A partition's `shared` sums start with these, and the family's own follow from APART on.
BIAS_GRADIENT, BIAS_CURVATURE = range(2)
# A tile's scratch starts with these lists, each APART long.
SCORES, LABELS, ROW_WEIGHTS, LOSS_GRADIENTS, CURVATURES, TILE_LISTS = range(0, 6 * APART, APART)


class Workspace(NamedTuple):
    """The first five have a part for each partition."""

    scratch: Pointer
    room: Pointer  # For a row's pairs, or its share of a row's entries.
    shared: Pointer  # The gradients of the weights outside the slots.
    gathered: Gathered
    losses: Pointer
    room_size: int
    gathered_size: int
    bias: Pointer  # A head.
    carried: Pointer  # FTRL with L1: a float for each slot.
    published: Pointer  # How far each partition has come.
    fields: Pointer  # By features: each one's first single-valued field,
    sums: Pointer  # its sums of some rows,
    terms: Pointer  # and its terms of those.


class BatchParts(NamedTuple):
    access: RowAccess
    sum_features: Callable[..., Any]
    learn_tile: Callable[..., None]
    step_own: Callable[..., int]


@inline
def own_workspace(
    work: Workspace, partition: int, scratch_floats: int, shared_floats: int
) -> Workspace:
    skipped = partition * work.gathered_size
    slots, entries, places = work.gathered
    return Workspace(
        advance(work.scratch, partition * scratch_floats),
        advance(work.room, partition * work.room_size),
        advance(work.shared, partition * shared_floats),
        Gathered(advance(slots, skipped), advance(entries, skipped), advance(places, 5 * skipped)),
        advance(work.losses, partition * APART),
        work.room_size,
        work.gathered_size,
        work.bias,
        work.carried,
        work.published,
        work.fields,
        work.sums,
        work.terms,
    )


def tile_rows(family: "Family") -> int:
    """Rows that are scored together, so that the CPU can overlap their losses."""
    return 8 if family.sums_size <= 128 and not family.hashes_pairs else 1


def _whole_lines(floats: int) -> int:
    return -(-floats // APART) * APART


def scratch_size(family: "Family") -> int:
    """The step has the end to itself, as the tiles rely on their padding staying zero."""
    rows = tile_rows(family) * (family.sums_size + family.gradients_size)
    return _whole_lines(TILE_LISTS + rows) + STEP_SCRATCH


def shared_size(family: "Family") -> int:
    return APART + _whole_lines(family.shared_size)


def batch_parts(
    family: "Family", objective: "Objective", optimizer_name: str, lasso: bool, by_features: bool
) -> BatchParts:
    access = row_access(family.stride, HEAD, family.sparse, family.hashes_pairs)
    row_at, feature, share_of_row = access.row_at, access.feature, access.share_of_row
    sum_features, interact, factor_gradient, add_shared, step_shared = family.steps(
        reader(feature, saved=False)
    )
    gradients_of, optimizer = objective.batch_gradients(), OPTIMIZERS[optimizer_name]
    inertia_of, step_slots = optimizer.inertia, stepper(family, optimizer, lasso)
    gather = gatherer(family.stride)
    stride, lanes, factored = family.stride, max(family.stride, 1), family.stride > 0
    sums_size, row_size = family.sums_size, family.sums_size + family.gradients_size
    shared_floats, step_scratch = shared_size(family), scratch_size(family) - STEP_SCRATCH
    valued, per_group = family.sparse, f32(1 / family.groups)

    @inline
    def norm_of(row: Row) -> Any:
        """A step moves all of a row's features and the bias, so each must allow for the others."""
        if not valued:
            return f32(1 + row.features)
        norm = f32(1 + row.single_valued)
        for item in range(row.single_valued, row.features):
            norm += abs(feature(row, item)[1])
        return norm

    @inline
    def add_gradients(
        weights: Weights,
        row: Row,
        factor_gradients: Pointer,
        loss_gradient: Any,
        curvature: Any,
        own: Gradients,
        end: Any,
    ) -> Any:
        """Returns how many entries are now in use."""
        squares = splat(0, lanes)
        for at in range(0, sums_size, lanes):
            squares += load(factor_gradients, at, lanes) * load(factor_gradients, at, lanes)
        head = four(loss_gradient, curvature, curvature * simd.total(squares) * per_group, 1)
        for item in range(row.features):
            slot, x, field = feature(row, item)
            own.slots[end] = slot
            is_cold = slot >= own.hot
            entry = simd.either(is_cold, end, slot)
            end += is_cold
            added = head * four(x, abs(x), abs(x), 1) if valued else head
            store(own.heads, entry * HEAD, load(own.heads, entry * HEAD, HEAD) + added)
            if factored:
                u = load(weights.factors, slot * stride, lanes) * x
                gradient = factor_gradient(weights, factor_gradients, field, u) * (
                    loss_gradient * x
                )
                store(
                    own.factors, entry * stride, load(own.factors, entry * stride, lanes) + gradient
                )
        return end

    @inline
    def learn_tile(
        weights: Weights,
        step: StepParameters,
        block: Block,
        order: Pointer,
        count: int,
        own: Gradients,
        work: Workspace,
        share: Share,
    ) -> None:
        """Add up the gradients of some rows, whose sums and terms are in the scratch."""
        scratch, end = work.scratch, max(own.ends[0], own.hot)
        for place in range(count):
            sums = advance(scratch, TILE_LISTS + place * row_size)
            scratch[SCORES + place] += step.score_offset + interact(
                weights, sums, advance(sums, sums_size)
            )
            record = advance(block.records, order[place] * block.width)
            label = as_float(record[LABEL]) - step.label_shift
            label += as_float(record[LABEL_REST]) - step.label_shift_rest
            scratch[LABELS + place] = label * step.label_scale
            scratch[ROW_WEIGHTS + place] = as_float(record[WEIGHT]) * step.weight_scale
        work.losses[0] += gradients_of(
            advance(scratch, SCORES),
            advance(scratch, LABELS),
            advance(scratch, ROW_WEIGHTS),
            count,
            advance(scratch, LOSS_GRADIENTS),
            advance(scratch, CURVATURES),
        )
        for place in range(count):
            row = row_at(block, order[place], work.room)
            gradient, curvature = (
                scratch[LOSS_GRADIENTS + place],
                scratch[CURVATURES + place] * norm_of(row),
            )
            if by_features:
                row = share_of_row(block, order[place], work.room, share)
            sums = advance(scratch, TILE_LISTS + place * row_size)
            end = add_gradients(
                weights, row, advance(sums, sums_size), gradient, curvature, own, end
            )
            add_shared(sums, advance(sums, sums_size), gradient, advance(work.shared, APART))
            work.shared[BIAS_GRADIENT] += gradient
            work.shared[BIAS_CURVATURE] += curvature
        own.ends[0] = end

    @inline
    def step_outside_slots(
        weights: Weights, step: StepParameters, position: int, partitions: int, work: Workspace
    ) -> None:
        bias, shared = work.bias, work.shared
        for partition in range(1, partitions):
            for at in range(shared_floats):
                shared[at] += shared[partition * shared_floats + at]
        rate_scale = step.rate_scale - step.decay * f32(position)
        bias[LINEAR_SUM] += shared[BIAS_GRADIENT] * shared[BIAS_GRADIENT]
        inertias, _ = inertia_of(simd.repeat_four(load(bias, 0, HEAD)))
        inertia = simd.lane(inertias, LINEAR_SUM) / (step.linear_rate * rate_scale)
        bias[LINEAR] -= shared[BIAS_GRADIENT] / max(inertia, step.damping * shared[BIAS_CURVATURE])
        step_shared(weights, advance(shared, APART), step.linear_rate * rate_scale)

    @inline
    def step_own(
        weights: Weights,
        step: StepParameters,
        position: int,
        gradients: Gradients,
        owner: int,
        work: Workspace,
        owns_bias: bool,
    ) -> int:
        """Take the batch's step for this owner's slots, and return how many they are."""
        count = gather(gradients, owner, work.gathered)
        scratch = advance(work.scratch, step_scratch)
        step_slots(weights, work.carried, step, position, gradients, work.gathered, count, scratch)
        if owns_bias:
            step_outside_slots(weights, step, position, gradients.partitions, work)
        return count

    return BatchParts(access, sum_features, learn_tile, step_own)
