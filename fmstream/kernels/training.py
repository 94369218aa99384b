"""The training loop, composed at compile time from a family, a loss and an optimizer.

Every slot belongs to one *partition*. For each batch of rows a partition sums its own features,
publishes the sums, and then updates its slots for the batch before, from the sums of all. No slot
has two writers, so the result depends on the number of partitions and never on timing: one thread
that runs them all in turn gives the same bytes as a thread for each.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.blocks import LABEL, LABEL_REST, WEIGHT, Block
from fmstream.kernels.optimizers import HEAD, LINEAR, LINEAR_SUM, OPTIMIZERS
from fmstream.kernels.runtime import simd
from fmstream.kernels.runtime.jit import Kernel, inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, as_float, load, store
from fmstream.kernels.staging import (
    LEAD,
    Regions,
    Stage,
    Weights,
    prefetch_record,
    stage_of,
    stager,
)
from fmstream.kernels.steps import reader
from fmstream.kernels.updates import Extras, StepParameters, scratch_size, updater

if TYPE_CHECKING:
    from fmstream.models import Family
    from fmstream.objectives import Objective


SPINS = 2000  # Before a waiting partition starts to yield its CPU.


class Exchange(NamedTuple):
    """Where partitions meet. Per-row arrays are (partitions, ring, ...)."""

    sums: Pointer
    terms: Pointer
    factor_gradients: Pointer  # Private: a batch of them, and one whole sum.
    loss_gradients: Pointer  # Private.
    batches: Pointer  # Private: per partition, the scores, labels and weights of a batch.
    published: Pointer  # How many batches each partition has summed.
    losses: Pointer
    partitions: int
    batch: int
    lag: int  # Batches between summing and updating.
    ring: int  # Rows, a power of two.


@inline
def _wait(exchange: Exchange, batches: int) -> None:
    for partition in range(exchange.partitions):
        spins = 0
        while simd.observe(exchange.published, partition * APART) < batches:
            spins += 1
            if spins > SPINS:
                simd.yield_cpu()


@functools.cache
def trainer(family: "Family", objective: "Objective", optimizer_name: str, lasso: bool) -> Kernel:
    steps = family.steps(reader(family.sparse, saved=False))
    sum_features, interact, learn_shared = steps.sum_features, steps.interact, steps.learn_shared
    gradients_of = objective.batch_gradients()
    optimizer = OPTIMIZERS[optimizer_name]
    inertia_of = optimizer.inertia
    stage_row = stager(family.stride, family.sparse, family.hashes_pairs, saved=False)
    update_row = updater(family, steps, optimizer, lasso)
    stride, sums_size, gradients_size = (
        max(family.stride, 1),
        family.sums_size,
        family.gradients_size,
    )

    @inline
    def place(exchange: Exchange, partition: int, position: int) -> int:
        return partition * exchange.ring + (position & (exchange.ring - 1))

    @inline
    def factor_gradients_of(exchange: Exchange, partition: int, row: int) -> Pointer:
        return advance(
            exchange.factor_gradients, (partition * (exchange.batch + APART) + row) * gradients_size
        )

    @inline
    def whole_row(exchange: Exchange, partition: int, position: int) -> tuple[Pointer, Any]:
        """The sum of all partitions' partial sums and terms, always added in the same order."""
        at = place(exchange, 0, position)
        sums, terms = advance(exchange.sums, at * sums_size), exchange.terms[at]
        for other in range(1, exchange.partitions):
            at = place(exchange, other, position)
            summed = factor_gradients_of(exchange, partition, exchange.batch)
            for part in range(0, sums_size, stride):
                theirs = load(exchange.sums, at * sums_size + part, stride)
                store(summed, part, load(sums, part, stride) + theirs)
            sums, terms = summed, terms + exchange.terms[at]
        return sums, terms

    @inline
    def weigh_batch(
        weights: Weights,
        bias: Pointer,
        step_parameters: StepParameters,
        block: Block,
        order: Pointer,
        exchange: Exchange,
        partition: int,
        first: int,
        last: int,
        keeps_books: bool,
    ) -> None:
        """Work out each row's factor gradients and loss gradient. Lane 0 also owns the bias."""
        rate_scale = step_parameters.rate_scale - step_parameters.decay * f32(first)
        scores = advance(exchange.batches, partition * 4 * APART)
        labels, row_weights = advance(scores, APART), advance(scores, 2 * APART)
        for position in range(first, last):
            sums, terms = whole_row(exchange, partition, position)
            row = position - first
            terms += interact(weights, sums, factor_gradients_of(exchange, partition, row))
            scores[row] = terms + step_parameters.score_offset
            record = advance(block.records, order[position] * block.width)
            label = as_float(record[LABEL]) - step_parameters.label_shift
            label += as_float(record[LABEL_REST]) - step_parameters.label_shift_rest
            labels[row] = label * step_parameters.label_scale
            row_weights[row] = as_float(record[WEIGHT]) * step_parameters.weight_scale
        gradients = advance(exchange.loss_gradients, place(exchange, partition, first))
        losses = gradients_of(scores, labels, row_weights, last - first, gradients)
        loss_gradients, squares = f32(0), f32(0)
        for row in range(last - first):
            sums = advance(exchange.sums, place(exchange, 0, first + row) * sums_size)
            scratch = factor_gradients_of(exchange, partition, row)
            rate = step_parameters.linear_rate * rate_scale
            learn_shared(weights, sums, scratch, gradients[row], rate)
            loss_gradients += gradients[row]
            squares += gradients[row] * gradients[row]
        if keeps_books:
            exchange.losses[partition * APART] += losses
        if partition == 0:
            bias[LINEAR_SUM] += squares
            inertia, _ = inertia_of(simd.repeat_four(load(bias, 0, HEAD)))
            bias[LINEAR] -= (
                loss_gradients
                * step_parameters.linear_rate
                * rate_scale
                / simd.lane(inertia, LINEAR_SUM)
            )

    def train(
        weights: Weights,
        extras: Extras,
        regions: Regions,
        step_parameters: StepParameters,
        block: Block,
        order: Pointer,
        rows: int,
        stages: Stage,
        scratches: Pointer,
        exchange: Exchange,
        first_partition: int,
        last_partition: int,
    ) -> int:
        """Learn the rows `order[:rows]` in these partitions."""
        batch, partitions = exchange.batch, exchange.partitions
        ahead = (exchange.lag + 1) * batch + LEAD
        # The turns before 0 only fill the stage.
        for turn in range(exchange.lag - ahead // batch - 1, -(-rows // batch) + exchange.lag):
            for partition in range(first_partition, last_partition):
                stage = stage_of(stages, partition)
                bias = extras.bias[LINEAR] if partition == 0 else f32(0)
                for position in range(max(turn, 0) * batch, min((turn + 1) * batch, rows)):
                    at = place(exchange, partition, position)
                    sums = advance(exchange.sums, at * sums_size)
                    exchange.terms[at] = bias + sum_features(weights, stage, position, sums)
                simd.publish(exchange.published, partition * APART, turn + 1)
            due = turn - exchange.lag
            first, last = due * batch, min((due + 1) * batch, rows)
            for partition in range(first_partition, last_partition):
                stage = stage_of(stages, partition)
                scratch = advance(scratches, partition * scratch_size(stages.capacity))
                if due >= 0:
                    _wait(exchange, due + 1)
                    keeps_books = partitions == 1 or due % partitions == partition
                    weigh_batch(
                        weights,
                        extras.bias,
                        step_parameters,
                        block,
                        order,
                        exchange,
                        partition,
                        first,
                        last,
                        keeps_books,
                    )
                for position in range(first, last):
                    coming = position + ahead
                    if 0 <= coming < rows:
                        prefetch_record(block, order[min(coming + LEAD, rows - 1)])
                        stage_row(
                            weights,
                            regions,
                            block,
                            order[coming],
                            stage,
                            coming,
                            partition,
                            partitions,
                        )
                    if position >= 0:
                        factor_gradients = factor_gradients_of(
                            exchange, partition, position - first
                        )
                        loss_gradient = exchange.loss_gradients[
                            place(exchange, partition, position)
                        ]
                        update_row(
                            weights,
                            extras,
                            step_parameters,
                            stage,
                            position,
                            factor_gradients,
                            loss_gradient,
                            scratch,
                        )
        return 0

    return Kernel(train, (family, type(objective), optimizer_name, lasso))
