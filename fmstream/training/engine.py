"""What a run needs from whoever holds its rows, and the engine that does it all in this process."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from fmstream.kernels.blocks import Block
from fmstream.model.metrics import Metrics
from fmstream.model.table import Table
from fmstream.parallel import in_order, in_rounds
from fmstream.training.census import Census
from fmstream.training.learner import Learned, Learner, Pass
from fmstream.training.recipe import Recipe
from fmstream.training.rows import Rows, Window
from fmstream.training.shard import Shard


class Engine(Protocol):
    threads: int  # Of each process that learns.

    def survey(self) -> Census:
        """Read, hash and count every row."""

    @property
    def seals(self) -> dict[str, Any]:
        """What `resume` needs to trust the spills."""

    def resume(self, seals: dict[str, Any]) -> None:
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


def ordered_windows(
    rows: Rows, walk: Pass, first: int, lanes: int, threads: int
) -> Iterator[tuple[int, Block, np.ndarray]]:
    """From `first` on: each window's number, its rows, and the order to learn them in."""

    def prepared(numbered: tuple[int, Window]) -> tuple[int, Block, np.ndarray]:
        number, window = numbered
        block = window()
        return number, block, walk.order(block, number)

    waiting = enumerate(rows.windows(walk.seed, first), first)
    # Lanes wait for each other, so reading must not take a core from them while they run.
    ahead = in_order if threads > lanes else in_rounds
    return ahead(prepared, waiting, min(threads, rows.window_count, 4))


class LocalEngine:
    def __init__(self, shard: Shard, threads: int) -> None:
        self._shard, self.threads = shard, threads
        self._learner: Learner | None = None

    def survey(self) -> Census:
        census = self._shard.survey()
        self._shard.audit.report()
        return census

    @property
    def seals(self) -> dict[str, Any]:
        return {"spill": self._shard.seal}

    def resume(self, seals: dict[str, Any]) -> None:
        self._shard.resume(seals["spill"])

    def hold_out(self, cutoff: float) -> int:
        return self._shard.hold_out(cutoff)

    def sample(self, rows: int, held: bool = False) -> Block:
        return self._shard.sample(rows, held)

    def load(self, table: Table, recipe: Recipe, lanes: int) -> None:
        self.unload()
        self._learner = Learner(table, recipe, lanes, self.threads)

    def unload(self) -> None:
        if self._learner:
            self._learner.close()
        self._learner = None

    def steps(self, walk: Pass, first: int = 0) -> Iterator[Learned]:
        rows = self._shard.rows_of(walk.held)
        assert self._learner
        count, windows = rows.window_count, (first, self._learner.lanes, self.threads)
        for number, block, order in ordered_windows(rows, walk, *windows):
            yield self._learner.learn(block, order, walk, (number / count, (number + 1) / count))

    def table(self) -> Table:
        assert self._learner
        return self._learner.table

    def validate(self, negatives_kept: float) -> Metrics:
        return self._shard.validate(self.table().scorer, negatives_kept)

    def close(self) -> None:
        self.unload()
        self._shard.close()
