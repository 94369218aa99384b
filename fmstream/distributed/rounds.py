"""One shard's part in a round: learn some rows, report the changes, and undo them.

A round leaves the table as it was. It can so be repeated, on any worker, with the same result.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fmstream.distributed.merging import MOST_PULL, Changes, Floats32
from fmstream.kernels.blocks import Block, Renumbering
from fmstream.kernels.changes import undo_rows, visitor
from fmstream.kernels.optimizers import (
    COUNT,
    FACTOR_FLOOR,
    FACTOR_SUM,
    LINEAR,
    LINEAR_FLOOR,
    LINEAR_SUM,
    OPTIMIZERS,
    stand_ins,
)
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.tensors import SHARED_BUFFERS, SLOT_BUFFERS
from fmstream.training.data.rows import Rows
from fmstream.training.engine import ordered_windows
from fmstream.training.epoch import Epoch, Learned
from fmstream.training.learner import Learner

Buffers = dict[str, Floats32]
Span = tuple[float, float]  # Shares of a pass.

FIRST_ROUND, GROWTH, LONGEST_ROUND = 500, 1.5, 5_000_000  # Rows of one shard.
FACTOR_CURVATURE = 4  # Along a vector's gradient, against the mean of its factors'.


def schedule(rows: int, shards: int, first_time: bool) -> list[Span]:
    """The rounds of a pass. They start short where rows are new and weights move fast."""
    each = max(rows / shards, 1)
    # More shards drift further apart in a round, and so need more of them.
    fewest = min(shards**2, 32) if shards > 1 else 1
    longest = min(LONGEST_ROUND / each, 1 / fewest)
    ends, length = [0.0], FIRST_ROUND / each if first_time and shards > 1 else longest
    while ends[-1] < 1:
        ends.append(ends[-1] + min(length, longest))
        length *= GROWTH
    return list(itertools.pairwise(end / ends[-1] for end in ends))


def per_slot(parameters: Parameters) -> Buffers:
    return {name: parameters.buffers[name] for name in SLOT_BUFFERS}


def shared(parameters: Parameters) -> Buffers:
    """The weights outside the slots, laid out as one more slot."""
    return {name: parameters.buffers[name] for name in SHARED_BUFFERS}


class Cursor:
    """A place in a pass over a shard. Rounds end within windows, and go on from there."""

    def __init__(
        self,
        rows: Rows,
        ids: Renumbering,
        epoch: Epoch,
        start: float,
        learner: Learner,
        threads: int,
    ) -> None:
        self.epoch, self.place, self._count = epoch, start, rows.window_count
        first = math.floor(start * self._count)
        self._windows = ordered_windows(rows, ids, epoch, first, learner.batching, threads)
        self._window = next(self._windows, None)

    def up_to(self, stop: float) -> Iterator[tuple[Block, np.ndarray, Span]]:
        start, self.place = self.place, stop
        while self._window:
            number, block, order = self._window
            low, high = (min(max(end * self._count - number, 0), 1) for end in (start, stop))
            span = ((number + low) / self._count, (number + high) / self._count)
            yield block, order[int(low * len(order)) : int(high * len(order))], span
            if high < 1:
                return
            self._window = next(self._windows, None)


@dataclass
class Round:
    learned: Learned
    parts: list[Changes]  # One for each merging worker.
    outside: Changes  # Of the weights outside the slots.

    def only(self, part: int) -> "Round":
        return Round(self.learned, [self.parts[part]], self.outside)


def _pulls(
    heads: Floats32, gains: Floats32, visits: np.ndarray, hyperparameters: Hyperparameters
) -> Floats32:
    """Step size times curvature. Squared gradients stand in for the curvature of the loss."""
    count, pulls = np.maximum(heads[:, COUNT] + gains[:, COUNT], 1), []
    for column, times, floor, rate, l2 in (
        (
            LINEAR_SUM,
            1,
            LINEAR_FLOOR,
            hyperparameters.linear_learning_rate,
            hyperparameters.linear_l2,
        ),
        (
            FACTOR_SUM,
            FACTOR_CURVATURE,
            FACTOR_FLOOR,
            hyperparameters.learning_rate,
            hyperparameters.l2,
        ),
    ):
        penalty = l2 / np.sqrt(count) + hyperparameters.rare_l2 / count
        curvature = times * gains[:, column] + visits * penalty
        if OPTIMIZERS[hyperparameters.optimizer].adaptive:
            curvature /= np.sqrt(heads[:, column] + gains[:, column] + floor)
        pulls.append(rate * curvature)
    return np.stack(pulls, axis=1, dtype=np.float32)


class RoundLearner:
    def __init__(self, learner: Learner) -> None:
        self.learner, self._parameters = learner, learner.parameters
        self._visits = aligned_zeros(self._parameters.slots, np.uint8)

    def _first_visited(self, block: Block, order: np.ndarray) -> np.ndarray:
        spec = self._parameters.spec
        room = np.empty(spec.room_for_pairs(block), np.uint32)
        most = block.size // 4 + len(order) * len(room)
        fresh = np.empty(min(most, self._parameters.slots) + 1, np.uint32)
        rows = (block, order, len(order), room, self._visits, fresh)
        return fresh[: visitor(spec.family)(self._parameters.weights, *rows)]

    def _undone(self, buffers: Buffers, earlier: list[Changes]) -> Changes:
        """Turn copies of the earlier values into the changes since, and put them back."""
        slots = np.concatenate([copy.slots for copy in earlier])
        values = {name: np.concatenate([copy.values[name] for copy in earlier]) for name in buffers}
        for name, buffer in buffers.items():
            undo_rows(buffer, buffer.shape[1], slots, len(slots), values[name])
        return Changes(slots, values)

    def _weighed(self, changes: Changes, rate_scale: float) -> Changes:
        """With the pulls and boosts that the merge goes by."""
        slots, values, used = changes.slots, changes.values, self.learner.hyperparameters
        heads, gains = self._parameters.heads.take(slots, axis=0), values["heads"]
        # At worst a row's fields repeat each other, and all pull its score the same way.
        together = np.float32(rate_scale * len(self._parameters.spec.schema.fields))
        pulls = _pulls(heads, gains, self._visits[slots], used) * together
        if used.lasso:  # What every shard sets to zero must stay zero.
            pulls[heads[:, LINEAR] == -gains[:, LINEAR], 0] = MOST_PULL
            are_zeroed = self._parameters.factors[slots] == -values["factors"]
            pulls[are_zeroed.all(axis=1), 1] = MOST_PULL
        self._visits[slots] = 0
        boosts = stand_ins(heads[:, COUNT] + gains[:, COUNT], self.learner.peers)
        return Changes(slots, values, pulls, boosts)

    def learn(self, cursor: Cursor, stop: float, parts: int) -> Round:
        """Slots go to the parts in turn, which shares out the work of merging evenly."""
        arrays, total = per_slot(self._parameters), Learned()
        rate_scale = cursor.epoch.rate_scale_at((cursor.place + stop) / 2)

        def copied(slots: np.ndarray, sources: Buffers) -> Changes:
            return Changes(
                slots, {name: source.take(slots, axis=0) for name, source in sources.items()}
            )

        outside = copied(np.zeros(1, np.uint32), shared(self._parameters))
        earlier = [[copied(np.empty(0, np.uint32), arrays)] for _ in range(parts)]
        for block, order, span in cursor.up_to(stop):
            fresh = self._first_visited(block, order)
            owners = fresh % parts
            for part, copies in enumerate(earlier):
                copies.append(copied(fresh.compress(owners == part), arrays))
            total = total.plus(self.learner.learn(block, order, cursor.epoch, span))
        changes = [self._weighed(self._undone(arrays, copies), rate_scale) for copies in earlier]
        outside = self._undone(shared(self._parameters), [outside])
        outside.pulls = np.full((1, 2), MOST_PULL, np.float32)  # Every row moves these.
        outside.boosts = np.ones(1, np.float32)
        return Round(total, changes, outside)
