"""What a run needs from whoever holds its rows, and the engine that does it all in this process."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from fmstream.features.cells import pooled
from fmstream.kernels.blocks import Block, Renumbering
from fmstream.parallel import in_order, in_rounds
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.training.admission import slots_in_epoch
from fmstream.training.data.ids import IdCounts, KeyedRows
from fmstream.training.data.rows import Rows, Window
from fmstream.training.data.shard import Shard
from fmstream.training.data.stats import DatasetStats
from fmstream.training.epoch import Epoch, Learned
from fmstream.training.learner import Batching, Learner

STEP_BYTES = 4 << 20


class Learning(Protocol):
    """What the trainer needs."""

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, batching: Batching
    ) -> None:
        """Train these parameters from now on."""

    def unload(self) -> None:
        """Let go of them."""

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        """Make an epoch from step `first` on. The parameters may be saved between steps."""

    def parameters(self) -> Parameters: ...

    def validate(self, negatives_kept: float) -> Metrics: ...


class Engine(Learning, Protocol):
    """What a job needs besides, to get its rows ready."""

    threads: int  # Of each process that learns.

    def scan(self) -> DatasetStats:
        """Read, hash and count every row."""

    @property
    def spill_checksums(self) -> dict[str, Any]:
        """What `resume` needs to trust the spills."""

    def resume(self, spill_checksums: dict[str, Any]) -> None:
        """Take the place of `scan` in a resumed run."""

    def hold_out(self, cutoff: float) -> int:
        """Set apart the validation rows, and count them."""

    def sample(self, rows: int, held: bool = False) -> KeyedRows: ...

    def id_counts(self) -> IdCounts:
        """Of the scanned rows, and of those among them that are held out."""

    def close(self) -> None: ...


def ordered_windows(
    rows: Rows, ids: Renumbering, epoch: Epoch, first: int, batching: Batching, threads: int
) -> Iterator[tuple[int, Block, np.ndarray]]:
    """From `first` on: each window's number, its rows, and the order to learn them in."""

    def prepared(numbered: tuple[int, Window]) -> tuple[int, Block, np.ndarray]:
        number, window = numbered
        block = window()
        return number, block, epoch.order(block, number)

    waiting = enumerate(rows.windows(epoch.seed if epoch.shuffle else None, ids, first), first)
    # Partitions wait for each other, so reading must not take a core from them while they run.
    ahead = in_order if threads > batching.partitions else in_rounds
    return ahead(prepared, waiting, min(threads, rows.window_count, 4))


class _InProcess:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._learner: Learner | None = None

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, batching: Batching
    ) -> None:
        self.unload()
        self._learner = Learner(parameters, hyperparameters, batching, self.threads)

    def unload(self) -> None:
        if self._learner:
            self._learner.close()
        self._learner = None

    def parameters(self) -> Parameters:
        assert self._learner
        return self._learner.parameters


class MemoryEngine(_InProcess):
    """For rows that fit one block."""

    def __init__(self, train: KeyedRows, valid: KeyedRows | None = None) -> None:
        super().__init__(threads=1)
        self._train, self._valid = train, valid
        self.row_losses = np.empty(0)  # Of the last validation, weighted.

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, batching: Batching
    ) -> None:
        super().load(parameters, hyperparameters, batching)
        self._train_slots = parameters.vocabulary.slots_of(self._train.keys)
        self._valid_block = self._valid.under(parameters.vocabulary) if self._valid else None

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        """Each step copies its own rows only, so that trials side by side share the block."""
        assert self._learner
        block, parameters = self._train.block, self.parameters()
        slots = slots_in_epoch(parameters, self._train_slots, epoch)
        ids, count = Renumbering.of(slots, self._train.fields), 1 + block.size // STEP_BYTES
        for number, order in list(enumerate(np.array_split(epoch.order(block, 0), count)))[first:]:
            span = (number / count, (number + 1) / count)
            yield self._learner.learn(
                block.take(order, ids, pooled), np.arange(len(order)), epoch, span
            )

    def validate(self, negatives_kept: float) -> Metrics:
        scorer, valid = self.parameters().scorer, self._valid_block
        assert valid
        metrics = Metrics(scorer.spec.objective, buckets=0)
        with np.errstate(all="ignore"):  # The trainer refuses a loss that is not finite.
            scored = Scored.of(valid, scorer.scores(valid), negatives_kept)
            self.row_losses = metrics.add(scored) * (scored.weights / scored.weights.mean())
        return metrics


class LocalEngine(_InProcess):
    def __init__(self, shard: Shard, threads: int) -> None:
        super().__init__(threads)
        self._shard = shard

    def scan(self) -> DatasetStats:
        stats = self._shard.scan()
        self._shard.audit.report()
        return stats

    @property
    def spill_checksums(self) -> dict[str, Any]:
        return {"spill": self._shard.checksum()}

    def resume(self, spill_checksums: dict[str, Any]) -> None:
        self._shard.resume(spill_checksums["spill"])

    def hold_out(self, cutoff: float) -> int:
        return self._shard.hold_out(cutoff)

    def sample(self, rows: int, held: bool = False) -> KeyedRows:
        return self._shard.sample(rows, held)

    def id_counts(self) -> IdCounts:
        return self._shard.id_counts()

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        rows, ids = self._shard.rows_for(self.parameters(), epoch)
        assert self._learner
        count, windows = rows.window_count, (first, self._learner.batching, self.threads)
        for number, block, order in ordered_windows(rows, ids, epoch, *windows):
            yield self._learner.learn(block, order, epoch, (number / count, (number + 1) / count))

    def validate(self, negatives_kept: float) -> Metrics:
        return self._shard.validate(self.parameters(), negatives_kept)

    def close(self) -> None:
        self.unload()
        self._shard.close()
