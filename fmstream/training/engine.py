"""What a run needs from whoever holds its rows, and the engine that does it all in this process."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from fmstream.kernels.blocks import Block
from fmstream.parallel import in_order, in_rounds
from fmstream.scoring.metrics import Metrics
from fmstream.state.parameters import Parameters
from fmstream.training.data.rows import Rows, Window
from fmstream.training.data.shard import Shard
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import Hyperparameters
from fmstream.training.learner import Epoch, Learned, Learner


class Engine(Protocol):
    threads: int  # Of each process that learns.

    def scan(self) -> DatasetStats:
        """Read, hash and count every row."""

    @property
    def spill_checksums(self) -> dict[str, Any]:
        """What `resume` needs to trust the spills."""

    def resume(self, spill_checksums: dict[str, Any]) -> None:
        """Take the place of `survey` in a resumed run."""

    def hold_out(self, cutoff: float) -> int:
        """Set apart the validation rows, and count them."""

    def sample(self, rows: int, held: bool = False) -> Block: ...

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, partitions: int
    ) -> None:
        """Train this table from now on."""

    def unload(self) -> None:
        """Let go of the table, so that the next one has its memory."""

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        """Make a pass from step `first` on. The table may be saved between steps."""

    def parameters(self) -> Parameters: ...

    def validate(self, negatives_kept: float) -> Metrics: ...

    def close(self) -> None: ...


def ordered_windows(
    rows: Rows, epoch: Epoch, first: int, partitions: int, threads: int
) -> Iterator[tuple[int, Block, np.ndarray]]:
    """From `first` on: each window's number, its rows, and the order to learn them in."""

    def prepared(numbered: tuple[int, Window]) -> tuple[int, Block, np.ndarray]:
        number, window = numbered
        block = window()
        return number, block, epoch.order(block, number)

    waiting = enumerate(rows.windows(epoch.seed, first), first)
    # Partitions wait for each other, so reading must not take a core from them while they run.
    ahead = in_order if threads > partitions else in_rounds
    return ahead(prepared, waiting, min(threads, rows.window_count, 4))


class LocalEngine:
    def __init__(self, shard: Shard, threads: int) -> None:
        self._shard, self.threads = shard, threads
        self._learner: Learner | None = None

    def scan(self) -> DatasetStats:
        stats = self._shard.scan()
        self._shard.audit.report()
        return stats

    @property
    def spill_checksums(self) -> dict[str, Any]:
        return {"spill": self._shard.checksum}

    def resume(self, spill_checksums: dict[str, Any]) -> None:
        self._shard.resume(spill_checksums["spill"])

    def hold_out(self, cutoff: float) -> int:
        return self._shard.hold_out(cutoff)

    def sample(self, rows: int, held: bool = False) -> Block:
        return self._shard.sample(rows, held)

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, partitions: int
    ) -> None:
        self.unload()
        self._learner = Learner(parameters, hyperparameters, partitions, self.threads)

    def unload(self) -> None:
        if self._learner:
            self._learner.close()
        self._learner = None

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        rows = self._shard.rows_of(epoch.held)
        assert self._learner
        count, windows = rows.window_count, (first, self._learner.partitions, self.threads)
        for number, block, order in ordered_windows(rows, epoch, *windows):
            yield self._learner.learn(block, order, epoch, (number / count, (number + 1) / count))

    def parameters(self) -> Parameters:
        assert self._learner
        return self._learner.parameters

    def validate(self, negatives_kept: float) -> Metrics:
        return self._shard.validate(self.parameters().scorer, negatives_kept)

    def close(self) -> None:
        self.unload()
        self._shard.close()
