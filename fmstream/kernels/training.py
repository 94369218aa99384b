"""The training loop, composed at compile time from a family, an objective and an optimizer.

Each batch of rows takes two phases, and all *partitions* end one before any starts the next:

1. Each scores its share of the rows, and sums their gradients. Weights are only read.
2. Each owns some of the slots, gathers their gradients from all, and takes one step for each.

That is the exact gradient of the batch, however many partitions there are, up to the order of
its sums. Nothing has two writers, so the result never depends on timing: one thread that runs all
the partitions in turn gives the same bytes as a thread for each.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.blocks import LABEL, LABEL_REST, WEIGHT, Block
from fmstream.kernels.gradients import Gathered, Gradients, clear, gatherer, part_of
from fmstream.kernels.optimizers import HEAD, LINEAR, LINEAR_SUM, OPTIMIZERS
from fmstream.kernels.rows import LEAD, Row, Weights, prefetch_record, row_access
from fmstream.kernels.runtime import simd
from fmstream.kernels.runtime.jit import Kernel, inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, as_float, four, load, splat, store
from fmstream.kernels.steps import reader
from fmstream.kernels.updates import STEP_SCRATCH, StepParameters, stepper

if TYPE_CHECKING:
    from fmstream.models import Family
    from fmstream.objectives import Objective

SPINS = 2000  # Before a waiting partition starts to yield its CPU.
# A partition's `shared` sums start with these, and the family's own follow from APART on.
BIAS_GRADIENT, BIAS_CURVATURE = range(2)
# A tile's scratch starts with these lists, each APART long.
SCORES, LABELS, ROW_WEIGHTS, LOSS_GRADIENTS, CURVATURES, TILE_LISTS = range(0, 6 * APART, APART)


class Workspace(NamedTuple):
    """Every array has a part for each partition."""

    scratch: Pointer
    room: Pointer  # For a row's pairs.
    room_size: int
    shared: Pointer  # The gradients of the weights outside the slots.
    gathered: Gathered
    gathered_size: int
    published: Pointer  # How many phases each has ended.
    losses: Pointer


def tile_rows(family: "Family") -> int:
    """Rows that are scored together, so that the CPU can overlap their losses."""
    return 8 if family.sums_size <= 128 and not family.hashes_pairs else 1


def _whole_lines(floats: int) -> int:
    return -(-floats // APART) * APART


def scratch_size(family: "Family") -> int:
    rows = tile_rows(family) * (family.sums_size + family.gradients_size)
    return _whole_lines(TILE_LISTS + max(rows, STEP_SCRATCH))


def shared_size(family: "Family") -> int:
    return APART + _whole_lines(family.shared_size)


@inline
def _meet(published: Pointer, partitions: int, first: int, last: int, phases: int) -> None:
    for partition in range(first, last):
        simd.publish(published, partition * APART, phases)
    for partition in range(partitions):
        spins = 0
        while simd.observe(published, partition * APART) < phases:
            spins += 1
            if spins > SPINS:
                simd.yield_cpu()


@functools.cache
def trainer(family: "Family", objective: "Objective", optimizer_name: str, lasso: bool) -> Kernel:
    access = row_access(family.stride, HEAD, family.sparse, family.hashes_pairs)
    expand, row_at, feature, fetch = access
    sum_features, interact, factor_gradient, add_shared, step_shared = family.steps(
        reader(feature, saved=False)
    )
    gradients_of, optimizer = objective.batch_gradients(), OPTIMIZERS[optimizer_name]
    inertia_of, step_slots = optimizer.inertia, stepper(family, optimizer, lasso)
    gather, tile = gatherer(family.stride), tile_rows(family)
    stride, lanes, factored = family.stride, max(family.stride, 1), family.stride > 0
    sums_size, row_size = family.sums_size, family.sums_size + family.gradients_size
    scratch_floats, shared_floats = scratch_size(family), shared_size(family)
    valued, per_group = family.sparse, f32(1 / family.groups)

    @inline
    def add_gradients(
        weights: Weights,
        row: Row,
        factor_gradients: Pointer,
        loss_gradient: Any,
        curvature: Any,
        own: Gradients,
        end: int,
    ) -> tuple[int, Any]:
        """Returns the entries now in use, and the row's bound on the curvature.

        A step moves all of a row's features at once, so each must allow for the others.
        """
        norm = f32(1 + row.features)
        if valued:
            norm = f32(1 + row.single_valued)
            for item in range(row.single_valued, row.features):
                norm += abs(feature(row, item)[1])
        curvature, squares = curvature * norm, splat(0, lanes)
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
        return end, curvature

    @inline
    def sum_gradients(
        weights: Weights,
        bias: Any,
        step: StepParameters,
        block: Block,
        order: Pointer,
        rows: int,
        own: Gradients,
        shared: Pointer,
        scratch: Pointer,
        room: Pointer,
    ) -> Any:
        """The first phase, for the rows `order[:rows]`. Returns their summed loss."""
        clear(own, stride)
        for at in range(shared_floats):
            shared[at] = 0
        end, losses = own.hot, f32(0)
        for first in range(0, rows, tile):
            count = min(tile, rows - first)
            for place in range(count):
                position, sums = first + place, advance(scratch, TILE_LISTS + place * row_size)
                prefetch_record(block, order[min(position + 2 * LEAD, rows - 1)])
                fetch(weights, block, order[min(position + LEAD, rows - 1)])
                expand(weights, block, order[position], room)
                terms = sum_features(weights, row_at(block, order[position], room), sums)
                terms += interact(weights, sums, advance(sums, sums_size))
                record = advance(block.records, order[position] * block.width)
                label = as_float(record[LABEL]) - step.label_shift
                label += as_float(record[LABEL_REST]) - step.label_shift_rest
                scratch[SCORES + place] = bias + terms
                scratch[LABELS + place] = label * step.label_scale
                scratch[ROW_WEIGHTS + place] = as_float(record[WEIGHT]) * step.weight_scale
            losses += gradients_of(
                advance(scratch, SCORES),
                advance(scratch, LABELS),
                advance(scratch, ROW_WEIGHTS),
                count,
                advance(scratch, LOSS_GRADIENTS),
                advance(scratch, CURVATURES),
            )
            for place in range(count):
                row = row_at(block, order[first + place], room)
                sums = advance(scratch, TILE_LISTS + place * row_size)
                factor_gradients, gradient = (
                    advance(sums, sums_size),
                    scratch[LOSS_GRADIENTS + place],
                )
                end, curvature = add_gradients(
                    weights, row, factor_gradients, gradient, scratch[CURVATURES + place], own, end
                )
                add_shared(sums, factor_gradients, gradient, advance(shared, APART))
                shared[BIAS_GRADIENT] += gradient
                shared[BIAS_CURVATURE] += curvature
        own.ends[0] = end
        return losses

    @inline
    def step_outside_slots(
        weights: Weights,
        bias: Pointer,
        step: StepParameters,
        position: int,
        shared: Pointer,
        partitions: int,
    ) -> None:
        for partition in range(1, partitions):
            for at in range(shared_floats):
                shared[at] += shared[partition * shared_floats + at]
        rate_scale = step.rate_scale - step.decay * f32(position)
        bias[LINEAR_SUM] += shared[BIAS_GRADIENT] * shared[BIAS_GRADIENT]
        inertias, _ = inertia_of(simd.repeat_four(load(bias, 0, HEAD)))
        inertia = simd.lane(inertias, LINEAR_SUM) / (step.linear_rate * rate_scale)
        bias[LINEAR] -= shared[BIAS_GRADIENT] / max(inertia, step.damping * shared[BIAS_CURVATURE])
        step_shared(weights, advance(shared, APART), step.linear_rate * rate_scale)

    def train(
        weights: Weights,
        bias: Pointer,
        carried: Pointer,
        step: StepParameters,
        block: Block,
        order: Pointer,
        rows: int,
        batch_rows: int,
        gradients: Gradients,
        work: Workspace,
        first: int,
        last: int,
    ) -> int:
        """Learn the rows `order[:rows]`, in the partitions from `first` up to `last`."""
        partitions, batches = gradients.partitions, -(-rows // batch_rows)
        for batch in range(batches):
            start, stop = rows * batch // batches, rows * (batch + 1) // batches
            for partition in range(first, last):
                low = start + (stop - start) * partition // partitions
                high = start + (stop - start) * (partition + 1) // partitions
                work.losses[partition * APART] += sum_gradients(
                    weights,
                    bias[LINEAR] + step.score_offset,
                    step,
                    block,
                    advance(order, low),
                    high - low,
                    part_of(gradients, partition, stride),
                    advance(work.shared, partition * shared_floats),
                    advance(work.scratch, partition * scratch_floats),
                    advance(work.room, partition * work.room_size),
                )
            _meet(work.published, partitions, first, last, 2 * batch + 1)
            for partition in range(first, last):
                skipped = partition * work.gathered_size
                gathered = Gathered(
                    advance(work.gathered.slots, skipped),
                    advance(work.gathered.entries, skipped),
                    advance(work.gathered.places, 5 * skipped),
                )
                count = gather(gradients, partition, gathered)
                scratch = advance(work.scratch, partition * scratch_floats)
                step_slots(weights, carried, step, start, gradients, gathered, count, scratch)
                if partition == 0:
                    step_outside_slots(weights, bias, step, start, work.shared, partitions)
            _meet(work.published, partitions, first, last, 2 * batch + 2)
        for partition in range(first, last):  # The next block may lay the entries out otherwise.
            clear(part_of(gradients, partition, stride), stride)
        return 0

    return Kernel(train, (family, type(objective), optimizer_name, lasso))
