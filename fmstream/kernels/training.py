"""The training loop, composed at compile time from a family, an objective and an optimizer.

Each batch of rows takes one step for each of its slots, with the batch's exact gradient. Its
*partitions* share the work in one of two ways, which differ only in the order of their sums.
Nothing has two writers, so the result never depends on timing: one thread that runs all the
partitions in turn gives the same bytes as a thread for each.

By rows: each partition sums the gradients of its own rows. Then each gathers those of its own
slots from all, and steps. This suits every family and any number of cores.

By features: each partition sums its own features of every row, and reads the others' sums. Weights
and gradients then never leave their core, which is far quicker where a row's sums are small.
"""

import functools
from typing import TYPE_CHECKING

from numpy import float32 as f32

from fmstream.kernels.batch_parts import (
    SCORES,
    TILE_LISTS,
    Workspace,
    batch_parts,
    own_workspace,
    scratch_size,
    shared_size,
    tile_rows,
)
from fmstream.kernels.blocks import Block
from fmstream.kernels.gradients import Gradients, alone, clear, clear_gathered, part_of
from fmstream.kernels.optimizers import LINEAR
from fmstream.kernels.rows import LEAD, Share, Weights
from fmstream.kernels.runtime import simd
from fmstream.kernels.runtime.jit import Kernel, inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import Pointer, advance, load, prefetch, prefetch_to_write, store
from fmstream.kernels.updates import StepParameters

if TYPE_CHECKING:
    from fmstream.models import Family
    from fmstream.objectives import Objective

SPINS = 2000  # Before a waiting partition starts to yield its CPU.
TURN_ROWS, TURNS = 64, 4  # Partitions exchange the sums of so many rows, in a ring of so many.
RING = TURN_ROWS * TURNS


@inline
def _wait(published: Pointer, partitions: int, wanted: int) -> None:
    for partition in range(partitions):
        spins = 0
        while simd.observe(published, partition * APART) < wanted:
            spins += 1
            if spins > SPINS:
                simd.yield_cpu()


@inline
def _meet(published: Pointer, partitions: int, first: int, last: int, phases: int) -> None:
    for partition in range(first, last):
        simd.publish(published, partition * APART, phases)
    _wait(published, partitions, phases)


@functools.cache
def by_rows(family: "Family", objective: "Objective", optimizer: str, lasso: bool) -> Kernel:
    access, sum_features, learn_tile, step_own = batch_parts(
        family, objective, optimizer, lasso, False
    )
    expand, row_at, fetch = access.expand, access.row_at, access.fetch
    look_ahead = access.look_ahead
    tile, stride, row_size = (
        tile_rows(family),
        family.stride,
        family.sums_size + family.gradients_size,
    )
    scratch_floats, shared_floats = scratch_size(family), shared_size(family)

    def train_by_rows(
        weights: Weights,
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
                own = own_workspace(work, partition, scratch_floats, shared_floats)
                sums = part_of(gradients, partition, stride)
                low = start + (stop - start) * partition // partitions
                high = start + (stop - start) * (partition + 1) // partitions
                clear(sums, 0, stride)
                for at in range(shared_floats):
                    own.shared[at] = 0
                for done in range(0, high - low, tile):
                    count, tile_order = min(tile, high - low - done), advance(order, low + done)
                    for place in range(count):
                        position = low + done + place
                        look_ahead(block, order, position, high - 1)
                        fetch(weights, block, order[min(position + LEAD, high - 1)])
                        expand(weights, block, order[position], own.room)
                        row = row_at(block, order[position], own.room)
                        row_sums = advance(own.scratch, TILE_LISTS + place * row_size)
                        own.scratch[SCORES + place] = work.bias[LINEAR] + sum_features(
                            weights, row, row_sums
                        )
                    learn_tile(
                        weights, step, block, tile_order, count, sums, own, Share(0, 0, 0, 0)
                    )
            _meet(work.published, partitions, first, last, 2 * batch + 1)
            for partition in range(first, last):
                own = own_workspace(work, partition, scratch_floats, shared_floats)
                step_own(weights, step, start, gradients, partition, own, partition == 0)
            _meet(work.published, partitions, first, last, 2 * batch + 2)
        for partition in range(first, last):  # The next block may lay the entries out otherwise.
            clear(part_of(gradients, partition, stride), 0, stride)
        return 0

    return Kernel(train_by_rows, (family, type(objective), optimizer, lasso))


@functools.cache
def by_features(family: "Family", objective: "Objective", optimizer: str, lasso: bool) -> Kernel:
    access, sum_features, learn_tile, step_own = batch_parts(
        family, objective, optimizer, lasso, True
    )
    share_of_row, fetch_share = access.share_of_row, access.fetch_share
    look_ahead = access.look_ahead
    tile, stride, lanes = tile_rows(family), family.stride, max(family.stride, 1)
    sums_size, row_size = family.sums_size, family.sums_size + family.gradients_size
    scratch_floats, shared_floats = scratch_size(family), shared_size(family)

    @inline
    def share_of(work: Workspace, partition: int, partitions: int) -> Share:
        return Share(work.fields[partition], work.fields[partition + 1], partition, partitions)

    @inline
    def publish_sums(
        weights: Weights,
        block: Block,
        order: Pointer,
        count: int,
        left: int,
        work: Workspace,
        share: Share,
        place: int,
    ) -> None:
        """`left` rows may be looked at from `order` on. Partition 0 owns the bias."""
        room, place = (
            advance(work.room, share.partition * work.room_size),
            share.partition * RING + place,
        )
        bias = work.bias[LINEAR] if share.partition == 0 else f32(0)
        for row in range(count):
            look_ahead(block, order, row, left - 1)
            fetch_share(weights, block, order[min(row + LEAD, left - 1)], share)
            for word in range(0, sums_size, APART):
                prefetch_to_write(
                    work.sums, (place + min(row + LEAD, TURN_ROWS - 1)) * sums_size + word
                )
            sums = advance(work.sums, (place + row) * sums_size)
            own_row = share_of_row(block, order[row], room, share)
            work.terms[place + row] = bias + sum_features(weights, own_row, sums)

    @inline
    def add_up(work: Workspace, partitions: int, place: int, count: int, scratch: Pointer) -> None:
        """A tile's sums and terms from all partitions, always added in the same order."""
        for row in range(count):
            terms, sums = f32(0), advance(scratch, TILE_LISTS + row * row_size)
            for partition in range(partitions):
                terms += work.terms[partition * RING + place + row]
            scratch[SCORES + row] = terms
            for at in range(0, sums_size, lanes):
                summed = simd.splat(0, lanes)
                for partition in range(partitions):
                    theirs = (partition * RING + place + row) * sums_size + at
                    prefetch(work.sums, theirs + tile * sums_size)
                    summed += load(work.sums, theirs, lanes)
                store(sums, at, summed)

    def train_by_features(
        weights: Weights,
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
        """Each turn's sums are used a turn later, by when the others have published theirs."""
        partitions, batches, turn = gradients.partitions, -(-rows // batch_rows), 0
        for batch in range(batches):
            start, stop = rows * batch // batches, rows * (batch + 1) // batches
            for low in range(start, stop + TURN_ROWS, TURN_ROWS):
                for partition in range(first, last if low < stop else first):
                    share, count = share_of(work, partition, partitions), min(TURN_ROWS, stop - low)
                    place = turn % TURNS * TURN_ROWS
                    publish_sums(
                        weights, block, advance(order, low), count, rows - low, work, share, place
                    )
                    simd.publish(work.published, partition * APART, turn + 1)
                if low > start:
                    _wait(work.published, partitions, turn)
                    place, count = (
                        (turn - 1) % TURNS * TURN_ROWS,
                        min(TURN_ROWS, stop - low + TURN_ROWS),
                    )
                    for partition in range(first, last):
                        own = own_workspace(work, partition, scratch_floats, shared_floats)
                        sums, share = (
                            part_of(gradients, partition, stride),
                            share_of(work, partition, partitions),
                        )
                        for done in range(0, count, tile):
                            size, tile_order = (
                                min(tile, count - done),
                                advance(order, low - TURN_ROWS + done),
                            )
                            add_up(work, partitions, place + done, size, own.scratch)
                            learn_tile(weights, step, block, tile_order, size, sums, own, share)
                turn += low < stop
            for partition in range(first, last):
                own = own_workspace(work, partition, scratch_floats, shared_floats)
                sums = alone(part_of(gradients, partition, stride))
                count = step_own(weights, step, start, sums, 0, own, partition == 0)
                clear_gathered(sums, own.gathered, count, stride)
                for at in range(shared_floats):
                    own.shared[at] = 0
        for partition in range(max(first, 1), last):  # Each has added up the losses of all rows.
            work.losses[partition * APART] = 0
        return 0

    return Kernel(train_by_features, (family, type(objective), optimizer, lasso))
