"""What a worker holds: a copy of the table, and the shards that it has been asked about."""

import shutil
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from fmstream.config import Settings
from fmstream.distributed.rounds import Cursor, Round, RoundLearner, Span, per_slot, shared
from fmstream.errors import ClusterError
from fmstream.features.encoder import Audit
from fmstream.progress import Progress
from fmstream.scoring.metrics import Metrics
from fmstream.sources.dataset import Dataset
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.state.tensors import OPTIONAL_BUFFERS
from fmstream.state.vocabulary import Vocabulary
from fmstream.training.data.ids import IdCounts, KeyedRows
from fmstream.training.data.shard import Shard, SpillChecksum
from fmstream.training.data.stats import DatasetStats
from fmstream.training.epoch import Epoch, Learned
from fmstream.training.learner import Batching, Learner


@dataclass(frozen=True)
class Job:
    key: str
    datasets: list[Dataset]  # One for each shard.
    valid: list[Dataset]
    spec: ModelSpec
    settings: Settings
    threads: int
    folder: Path | None  # For spills that outlive the workers, if these share the driver's disk.


@dataclass(frozen=True)
class JobState:
    """Where the job stands. Every call brings it, so that any worker can take any shard over."""

    version: int = 0  # Of the table.
    spill_checksums: tuple[SpillChecksum, ...] = ()
    cutoff: float | None = None


@dataclass
class Snapshot:
    """All of a table that learning reads or changes."""

    vocabulary: Vocabulary
    buffers: dict[str, np.ndarray]

    @staticmethod
    def of(parameters: Parameters) -> "Snapshot":
        buffers = {name: buffer.copy() for name, buffer in parameters.buffers.items()}
        return Snapshot(parameters.vocabulary, buffers)

    def write_to(self, parameters: Parameters) -> Parameters:
        for name, values in self.buffers.items():
            if name in OPTIONAL_BUFFERS:
                parameters.optional(name)
            parameters.buffers[name][:] = values
        return parameters


class Replica:
    def __init__(self, job: Job) -> None:
        self._job, self.lock, self._job_state = job, threading.Lock(), JobState()
        home = job.settings.spill_dir or distributed.get_worker().local_directory
        self._folder = job.folder or Path(home, job.key)
        self._shards: dict[int, Shard] = {}
        self._cursors: dict[int, Cursor] = {}
        self._rounds: RoundLearner | None = None
        self._staged: tuple[int, tuple[Round, ...]] = (-1, ())

    def catch_up(self, job_state: JobState) -> None:
        """A merge takes effect only when the driver, by its next call, says that all have it."""
        if job_state.version < self._job_state.version:
            raise ClusterError("This task is of a round that was given up.")
        if job_state.version == self._staged[0]:
            for merged in self._staged[1]:
                merged.parts[0].add_to(per_slot(self._parameters))
            merged.outside.add_to(shared(self._parameters))
            self._staged = (-1, ())
        self._job_state = job_state

    @property
    def _parameters(self) -> Parameters:
        assert self._rounds
        return self._rounds.learner.parameters

    def _open(self, number: int) -> Shard:
        job, folder = self._job, self._folder / f"shard-{number}"
        self.release(number)
        valid = job.valid[number] if job.valid else None
        self._shards[number] = Shard(
            job.datasets[number], valid, job.spec, job.settings, folder, Progress(), number
        )
        return self._shards[number]

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            self._open(number).resume(self._job_state.spill_checksums[number])
            if self._job_state.cutoff is not None:
                self.hold_out(number, self._job_state.cutoff)
        return self._shards[number]

    def release(self, number: int) -> None:
        self._cursors.pop(number, None)
        if shard := self._shards.pop(number, None):
            shard.close()

    def scan(self, number: int) -> tuple[DatasetStats, Audit, SpillChecksum]:
        shard = self._open(number)
        return shard.scan(), shard.audit, shard.checksum()

    def hold_out(self, number: int, cutoff: float) -> int:
        return self._shard(number).hold_out(cutoff)

    def sample(self, number: int, rows: int, held: bool) -> KeyedRows:
        return self._shard(number).sample(rows, held)

    def id_counts(self, number: int) -> IdCounts:
        return self._shard(number).id_counts()

    def validate(self, number: int, negatives_kept: float) -> Metrics:
        return self._shard(number).validate(self._parameters, negatives_kept)

    def load(
        self,
        snapshot: Snapshot,
        spec: ModelSpec,
        hyperparameters: Hyperparameters,
        batching: Batching,
    ) -> None:
        self._unload()
        parameters = snapshot.write_to(
            Parameters(spec, snapshot.vocabulary, hyperparameters.carries)
        )
        learner = Learner(
            parameters,
            hyperparameters,
            batching,
            self._job.threads,
            peers=len(self._job.datasets),
        )
        self._rounds = RoundLearner(learner)

    def _unload(self) -> None:
        if self._rounds:
            self._rounds.learner.close()
        self._rounds, self._cursors, self._staged = None, {}, (-1, ())

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._parameters)

    def learn(self, number: int, epoch: Epoch, span: Span, parts: int) -> Round:
        assert self._rounds
        cursor = self._cursors.get(number)
        if not cursor or (cursor.epoch, cursor.place) != (epoch, span[0]):
            learner = self._rounds.learner
            rows, ids = self._shard(number).rows_for(learner.parameters, epoch)
            cursor = self._cursors[number] = Cursor(
                rows, ids, epoch, span[0], learner, self._job.threads
            )
        return self._rounds.learn(cursor, span[1], parts)

    def stage(self, *merged: Round) -> Learned:
        self._staged = (self._job_state.version + 1, merged)
        return merged[0].learned

    def close(self) -> None:
        with self.lock:
            self._unload()
            for number in list(self._shards):
                self.release(number)
            if not self._job.folder:
                shutil.rmtree(self._folder, ignore_errors=True)


_replicas: dict[str, Replica] = {}


class Lease:
    """A Dask actor that keeps a replica alive. Dask drops it when its driver goes, however."""

    def __init__(self, job: Job) -> None:
        _replicas[job.key] = Replica(job)
        # On a thread, since Dask drops actors in its event loop and a task may hold the lock.
        weakref.finalize(self, lambda: threading.Thread(target=end, args=[job.key]).start())


def end(key: str) -> None:
    if replica := _replicas.pop(key, None):
        replica.close()


def call(
    key: str, job_state: JobState, method: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    replica = _replicas[key]
    with replica.lock:
        replica.catch_up(job_state)
        return method(replica, *args, **named)
