"""The training loop, composed at compile time from a family, a loss and an optimizer.

Every slot belongs to one *partition*. For each batch of rows a partition sums its own features, publishes
the sums, and then updates its slots for the batch before, from the sums of all partitions. No slot
has two writers, so the result depends on the number of partitions and never on timing: one thread
that runs all the partitions in turn gives the same bytes as a thread for each.
"""

import functools
from typing import Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.blocks import LABEL, WEIGHT, Block
from fmstream.kernels.families import FAMILIES, Shape, reader
from fmstream.kernels.losses import LOSSES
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
from fmstream.kernels.updates import Extras, StepParameters, scratch_size, updater

SPINS = 2000  # Before a waiting partition starts to yield its CPU.


class Exchange(NamedTuple):
    """Where partitions meet. Per-row arrays are (partitions, ring, ...)."""

    messages: Pointer
    terms: Pointer
    pulls: Pointer  # Private: per partition, a batch of pulls and then one summed message.
    slopes: Pointer  # Private.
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
def trainer(shape: Shape, loss_name: str, optimizer_name: str, lasso: bool) -> Kernel:
    family = FAMILIES[shape.family](shape, reader(shape, saved=False))
    collect, pair, adapt = family.collect, family.pair, family.adapt
    loss_of, slope_of = LOSSES[loss_name].value, LOSSES[loss_name].slope
    optimizer = OPTIMIZERS[optimizer_name]
    inertia_of = optimizer.inertia
    stage_row = stager(shape.stride, shape.sparse, shape.pairs, saved=False)
    update_row = updater(shape, family, optimizer, lasso)
    stride, message_size, pull_size = max(shape.stride, 1), shape.message, shape.pulls

    @inline
    def place(exchange: Exchange, partition: int, position: int) -> int:
        return partition * exchange.ring + (position & (exchange.ring - 1))

    @inline
    def pulls_of(exchange: Exchange, partition: int, row: int) -> Pointer:
        return advance(exchange.pulls, (partition * (exchange.batch + APART) + row) * pull_size)

    @inline
    def whole_row(exchange: Exchange, partition: int, position: int) -> tuple[Pointer, Any]:
        """The sum of all partitions' messages and terms, always added in the same order."""
        at = place(exchange, 0, position)
        message, terms = advance(exchange.messages, at * message_size), exchange.terms[at]
        for other in range(1, exchange.partitions):
            at = place(exchange, other, position)
            summed = pulls_of(exchange, partition, exchange.batch)
            for part in range(0, message_size, stride):
                theirs = load(exchange.messages, at * message_size + part, stride)
                store(summed, part, load(message, part, stride) + theirs)
            message, terms = summed, terms + exchange.terms[at]
        return message, terms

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
        """Work out each row's pulls and slope. Lane 0 also owns the bias."""
        losses, slopes, squares = f32(0), f32(0), f32(0)
        rate_scale = step_parameters.rate_scale - step_parameters.decay * f32(first)
        for position in range(first, last):
            message, terms = whole_row(exchange, partition, position)
            pulls = pulls_of(exchange, partition, position - first)
            score = terms + pair(weights, message, pulls) + step_parameters.score_offset
            record = advance(block.records, order[position] * block.width)
            label = (
                as_float(record[LABEL]) - step_parameters.label_shift
            ) * step_parameters.label_scale
            weight = as_float(record[WEIGHT]) * step_parameters.weight_scale
            slope = slope_of(score, label) * weight
            exchange.slopes[place(exchange, partition, position)] = slope
            adapt(weights, message, pulls, slope, step_parameters.linear_rate * rate_scale)
            slopes += slope
            squares += slope * slope
            if keeps_books:
                losses += loss_of(score, label) * weight
        exchange.losses[partition * APART] += losses
        if partition == 0:
            bias[LINEAR_SUM] += squares
            inertia, _ = inertia_of(simd.repeat_four(load(bias, 0, HEAD)))
            bias[LINEAR] -= (
                slopes * step_parameters.linear_rate * rate_scale / simd.lane(inertia, LINEAR_SUM)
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
        """Learn the rows `order[:rows]` in the partitions from `first_partition` up to `last_partition`."""
        batch, partitions = exchange.batch, exchange.partitions
        ahead = (exchange.lag + 1) * batch + LEAD
        # The turns before 0 only fill the stage.
        for turn in range(exchange.lag - ahead // batch - 1, -(-rows // batch) + exchange.lag):
            for partition in range(first_partition, last_partition):
                stage = stage_of(stages, partition)
                bias = extras.bias[LINEAR] if partition == 0 else f32(0)
                for position in range(max(turn, 0) * batch, min((turn + 1) * batch, rows)):
                    at = place(exchange, partition, position)
                    message = advance(exchange.messages, at * message_size)
                    exchange.terms[at] = bias + collect(weights, stage, position, message)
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
                        weights, extras.bias, step_parameters, block, order, exchange, partition, first, last,
                        keeps_books,
                    )  # fmt: skip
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
                        pulls = pulls_of(exchange, partition, position - first)
                        slope = exchange.slopes[place(exchange, partition, position)]
                        update_row(
                            weights, extras, step_parameters, stage, position, pulls, slope, scratch
                        )
        return 0

    return Kernel(train, (shape, loss_name, optimizer_name, lasso))
