"""One shard's part in a round: learn some rows, report the changes, and undo them.

A round leaves the table as it was. It can so be repeated, on any worker, with the same result.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fmstream.kernels.blocks import Block
from fmstream.kernels.changes import undo_rows, visitor
from fmstream.kernels.memory import aligned_zeros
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
from fmstream.model.table import Table
from fmstream.training.cluster.merging import MOST_PULL, Changes, Floats32
from fmstream.training.engine import ordered_windows
from fmstream.training.learner import Learned, Learner, Pass
from fmstream.training.recipe import Recipe
from fmstream.training.rows import Rows

Span = tuple[float, float]  # Shares of a pass.

FIRST_ROUND, GROWTH, LONGEST_ROUND = 2000, 1.5, 5_000_000  # Rows of one shard.
FACTOR_CURVATURE = 4  # Along a vector's gradient, against the mean of its factors'.


def schedule(rows: int, shards: int, first_time: bool) -> list[Span]:
    """The rounds of a pass. They start short where rows are new and weights move fast."""
    each = max(rows / shards, 1)
    # More shards drift further apart in a round, and so need more of them.
    fewest = min(max(4, shards**2 // 2), 32) if shards > 1 else 1
    longest = min(LONGEST_ROUND / each, 1 / fewest)
    ends, length = [0.0], FIRST_ROUND / each if first_time and shards > 1 else longest
    while ends[-1] < 1:
        ends.append(ends[-1] + min(length, longest))
        length *= GROWTH
    return list(itertools.pairwise(end / ends[-1] for end in ends))


def per_slot(table: Table) -> list[Floats32]:
    return [table.heads, table.factors, table.carried]


def shared(table: Table) -> list[Floats32]:
    """The weights outside the slots, laid out as one more slot."""
    return [table.bias[None], table.meets[None], np.empty((1, 0), np.float32)]


class Cursor:
    """A place in a pass over a shard. Rounds end within windows, and go on from there."""

    def __init__(
        self, rows: Rows, walk: Pass, start: float, learner: Learner, threads: int
    ) -> None:
        self.walk, self.place, self._count = walk, start, rows.window_count
        first = math.floor(start * self._count)
        self._windows = ordered_windows(rows, walk, first, learner.lanes, threads)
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


def _pulls(heads: Floats32, gains: Floats32, visits: np.ndarray, recipe: Recipe) -> Floats32:
    """Step size times curvature. Squared gradients stand in for the curvature of the loss."""
    count, pulls = np.maximum(heads[:, COUNT] + gains[:, COUNT], 1), []
    for column, times, floor, rate, l2 in (
        (LINEAR_SUM, 1, LINEAR_FLOOR, recipe.linear_learning_rate, recipe.linear_l2),
        (FACTOR_SUM, FACTOR_CURVATURE, FACTOR_FLOOR, recipe.learning_rate, recipe.l2),
    ):
        penalty = l2 / np.sqrt(count) + recipe.rare_l2 / count
        curvature = times * gains[:, column] + visits * penalty
        if OPTIMIZERS[recipe.optimizer].adaptive:
            curvature /= np.sqrt(heads[:, column] + gains[:, column] + floor)
        pulls.append(rate * curvature)
    return np.stack(pulls, axis=1, dtype=np.float32)


class RoundLearner:
    def __init__(self, learner: Learner) -> None:
        self.learner, self._table = learner, learner.table
        self._visits = aligned_zeros(self._table.design.slots, np.uint8)

    def _first_visited(self, block: Block, order: np.ndarray) -> np.ndarray:
        design = self._table.design
        stage = design.stage_for(block)
        most = len(order) * stage.capacity if design.shape.pairs else block.size // 4
        fresh = np.empty(min(most, design.slots) + 1, np.uint32)
        rows = (block, order, len(order), stage, self._visits, fresh)
        return fresh[: visitor(design.shape)(self._table.weights, design.regions, *rows)]

    def _undone(self, arrays: list[Floats32], earlier: list[Changes], warmth: float) -> Changes:
        """Turn copies of the earlier values into the changes since, and put them back."""
        slots = np.concatenate([copy.slots for copy in earlier])
        values = [
            np.concatenate(copies) for copies in zip(*(c.values for c in earlier), strict=True)
        ]
        heads = values[0].copy()
        for array, copy in zip(arrays, values, strict=True):
            undo_rows(array, array.shape[1], slots, len(slots), copy)
        pulls = _pulls(heads, values[0], self._visits[slots], self.learner.recipe)
        pulls *= warmth
        if self.learner.recipe.lasso:  # What every shard sets to zero must stay zero.
            pulls[heads[:, LINEAR] == -values[0][:, LINEAR], 0] = MOST_PULL
            pulls[(arrays[1][slots] == -values[1]).all(axis=1), 1] = MOST_PULL
        self._visits[slots] = 0
        boosts = stand_ins(heads[:, COUNT] + values[0][:, COUNT] / 2, self.learner.peers)
        return Changes(slots, values, pulls, boosts)

    def learn(self, cursor: Cursor, stop: float, parts: int) -> Round:
        """Slots go to the parts in turn, which shares out the work of merging evenly."""
        arrays, total = per_slot(self._table), Learned()
        warmth = cursor.walk.warmth_at((cursor.place + stop) / 2)

        def copied(slots: np.ndarray, sources: list[Floats32]) -> Changes:
            return Changes(slots, [source.take(slots, axis=0) for source in sources])

        outside = copied(np.zeros(1, np.uint32), shared(self._table))
        earlier = [[copied(np.empty(0, np.uint32), arrays)] for _ in range(parts)]
        for block, order, span in cursor.up_to(stop):
            fresh = self._first_visited(block, order)
            owners = fresh % parts
            for part, copies in enumerate(earlier):
                copies.append(copied(fresh.compress(owners == part), arrays))
            total = total.plus(self.learner.learn(block, order, cursor.walk, span))
        changes = [self._undone(arrays, copies, warmth) for copies in earlier]
        outside = self._undone(shared(self._table), [outside], warmth)
        outside.pulls = np.full((1, 2), MOST_PULL, np.float32)  # Every row moves these.
        return Round(total, changes, outside)
