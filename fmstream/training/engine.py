"""What a run needs from whoever holds its rows, and the engine that does it all in this process."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fmstream.kernels.blocks import Block
from fmstream.model.metrics import Metrics
from fmstream.model.table import Table
from fmstream.parallel import in_order, in_rounds
from fmstream.training.census import Census
from fmstream.training.learner import Learned, Learner, Pass
from fmstream.training.recipe import Recipe
from fmstream.training.rows import Rows, Window
from fmstream.training.shard import Seal, Shard


class Engine(Protocol):
    def survey(self) -> Census:
        """Read, hash and count every row."""

    @property
    def seals(self) -> list[Seal]:
        """What `resume` needs to trust the spills."""

    def resume(self, seals: list[Seal]) -> None:
        """Take the place of `survey` in a resumed run."""

    def hold_out(self, cutoff: float) -> int:
        """Set apart the validation rows, and count them."""

    def sample(self, rows: int, held: bool = False) -> Block: ...

    def load(self, table: Table, recipe: Recipe, lanes: int) -> None:
        """Train this table from now on."""

    def unload(self) -> None:
        """Let go of the table, so that the next one has its memory."""

    def steps(self, walk: Pass, first: int = 0) -> Iterator[Learned]:
        """Make a pass from step `first` on. The table may be saved between steps."""

    def table(self) -> Table: ...

    def validate(self, negatives_kept: float) -> Metrics: ...

    def close(self) -> None: ...


def learn_windows(
    learner: Learner, rows: Rows, walk: Pass, windows: range, threads: int
) -> Iterator[Learned]:
    def prepared(numbered: tuple[int, Window]) -> tuple[int, Block, np.ndarray]:
        number, window = numbered
        block = window()
        return number, block, walk.order(block, number)

    count = rows.window_count
    waiting = zip(windows, rows.windows(walk.seed, windows.start), strict=False)
    # Lanes wait for each other, so reading must not take a core from them while they run.
    ahead = in_order if threads > learner.lanes else in_rounds
    for number, block, order in ahead(prepared, waiting, min(threads, count, 4)):
        yield learner.learn(block, order, walk, (number / count, (number + 1) / count))


class LocalEngine:
    def __init__(self, shard: Shard, threads: int) -> None:
        self._shard, self._threads = shard, threads
        self._learner: Learner | None = None
        self.survey, self.hold_out = shard.survey, shard.hold_out

    @property
    def seals(self) -> list[Seal]:
        return [self._shard.seal]

    def resume(self, seals: list[Seal]) -> None:
        self._shard.resume(seals[0])

    def sample(self, rows: int, held: bool = False) -> Block:
        return self._shard.sample(rows, held)

    def load(self, table: Table, recipe: Recipe, lanes: int) -> None:
        self.unload()
        self._learner = Learner(table, recipe, lanes, self._threads)

    def unload(self) -> None:
        if self._learner:
            self._learner.close()
        self._learner = None

    def steps(self, walk: Pass, first: int = 0) -> Iterator[Learned]:
        rows = self._shard.rows_of(walk.held)
        assert self._learner
        return learn_windows(
            self._learner, rows, walk, range(first, rows.window_count), self._threads
        )

    def table(self) -> Table:
        assert self._learner
        return self._learner.table

    def validate(self, negatives_kept: float) -> Metrics:
        return self._shard.validate(self.table().scorer, negatives_kept)

    def close(self) -> None:
        self.unload()
        self._shard.close()
