"""The engine whose rows and table are on a cluster's workers."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from fmstream.config import Settings
from fmstream.distributed.connection import cluster_errors, threads_per_worker
from fmstream.distributed.merging import Changes, merge
from fmstream.distributed.pool import WorkerPool
from fmstream.distributed.repartition import repartition
from fmstream.distributed.replica import Job, Replica, Snapshot
from fmstream.distributed.rounds import Round, Span, schedule
from fmstream.errors import ClusterError
from fmstream.features.encoder import Audit
from fmstream.progress import Progress, log
from fmstream.scoring.metrics import Metrics
from fmstream.sources.dataset import Dataset
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training.data.ids import IdCounts, KeyedRows
from fmstream.training.data.stats import DatasetStats
from fmstream.training.epoch import Epoch, Learned
from fmstream.training.learner import Batching

Result = TypeVar("Result")
PART_FEATURES = 1e6  # A smaller round is merged sooner than its parts could be sent about.
SKEWED = 0.1  # Standard deviations of the label between two shards' means.


def _merged(rule: Callable[..., Changes], *rounds: Round) -> Round:
    learned = functools.reduce(Learned.plus, (done.learned for done in rounds))
    part, outside = zip(*((done.parts[0], done.outside) for done in rounds), strict=True)
    return Round(learned, [rule(*part)], rule(*outside))


def _are_skewed(shard_stats: list[DatasetStats]) -> bool:
    """Whether shards differ by more than noise in their labels, or widely in their size."""
    rows = [stats.rows for stats in shard_stats]
    if 2 * min(rows) < max(rows) or not min(rows):
        return True
    means, deviation = [c.mean for c in shard_stats], max(c.variance for c in shard_stats) ** 0.5
    return bool(max(means) - min(means) > deviation * (SKEWED + 6 / min(rows) ** 0.5))


class ClusterEngine:
    def __init__(
        self,
        client: Any,
        progress: Progress,
        dataset: Dataset,
        valid: Dataset | None,
        spec: ModelSpec,
        settings: Settings,
        folder: Path,
    ) -> None:
        self._client, self._progress, self._data = client, progress, (dataset, valid)
        with cluster_errors():
            self.threads = threads_per_worker(client, settings)
        home = folder if settings.workers else None
        self._job = Job("", [], [], spec, settings, self.threads, home)
        self._pool = WorkerPool(client, self._job)
        self._rows = {False: 0, True: 0}  # By whether they are held out.
        self._by_rows = False
        self._parameters: Parameters | None
        self.unload()

    def _repartition(self, shards: int, by_rows: bool) -> None:
        dataset, valid = (
            repartition(d, shards, by_rows, self.threads) if d else [] for d in self._data
        )
        key = f"fmstream-{uuid.uuid4().hex}"
        self._job = dataclasses.replace(self._job, key=key, datasets=dataset, valid=valid)
        self._pool.dismiss()
        self._pool, self._by_rows = WorkerPool(self._client, self._job), by_rows

    def _note(self, **changes: Any) -> None:
        self._pool.job_state = dataclasses.replace(self._pool.job_state, **changes)

    def _each_shard(self, method: Callable[..., Any], **named: Any) -> list[Any]:
        pool, stop = self._pool, self._progress.stop_if_asked
        return pool.attempt(lambda: pool.gather(pool.ask_shards(method, **named), stop))

    def scan(self) -> DatasetStats:
        with cluster_errors():
            shards = self._job.settings.workers or max(1, len(self._client.nthreads()))
        # A worker that saw only clicks would learn nonsense, so skewed shards are dealt again.
        for by_rows in (False, True):
            self._repartition(shards, by_rows)
            shard_stats, audits, spill_checksums = zip(*self._each_shard(Replica.scan), strict=True)
            if self._job.datasets[0].pieces[0].turn or not _are_skewed(list(shard_stats)):
                break
            log.info("The files differ too much to give each to one worker: sharing out rows.")
        functools.reduce(Audit.merge, audits).report()
        stats: DatasetStats = functools.reduce(DatasetStats.merge, shard_stats)
        self._note(spill_checksums=spill_checksums)
        self._rows[False] = stats.rows
        return stats

    @property
    def spill_checksums(self) -> dict[str, Any]:
        spills = list(self._pool.job_state.spill_checksums)
        return {"spills": spills, "by_rows": self._by_rows, "rows": self._rows[False]}

    def resume(self, spill_checksums: dict[str, Any]) -> None:
        self._repartition(len(spill_checksums["spills"]), spill_checksums["by_rows"])
        self._note(spill_checksums=tuple(spill_checksums["spills"]))
        self._rows[False] = spill_checksums["rows"]

    def hold_out(self, cutoff: float) -> int:
        self._rows[True] = sum(self._each_shard(Replica.hold_out, cutoff=cutoff))
        self._note(cutoff=cutoff)
        return self._rows[True]

    def sample(self, rows: int, held: bool = False) -> KeyedRows:
        each = -(-rows // len(self._job.datasets)) if rows < self._rows[held] else rows
        return KeyedRows.join(self._each_shard(Replica.sample, rows=each, held=held))

    def id_counts(self) -> IdCounts:
        return IdCounts.merged(self._each_shard(Replica.id_counts))

    def load(
        self, parameters: Parameters, hyperparameters: Hyperparameters, batching: Batching
    ) -> None:
        self.unload()
        self._parameters, self._learning = (
            parameters,
            {
                "hyperparameters": hyperparameters,
                "batching": batching.shared_by(len(self._job.datasets)),
            },
        )
        self._note(version=self._pool.job_state.version + 2)  # Past any merge that is staged.

    def unload(self) -> None:
        self._parameters = None
        self._parameters_are_current = True
        self._loaded: set[str] = set()  # The workers that have the table.

    def _with_parameters(self, step: Callable[[], Result]) -> Result:
        """Do a step once every worker has the table: from another, or else from the driver."""
        pool = self._pool

        def loaded_step() -> Result:
            assert self._parameters
            self._loaded &= set(pool.members)
            if lacking := sorted(set(pool.members) - self._loaded):
                if self._loaded:
                    source = pool.ask(min(self._loaded), Replica.snapshot)
                elif self._parameters_are_current:
                    source = pool.send(lacking[0], Snapshot.of(self._parameters))
                else:
                    raise ClusterError(
                        "Every worker that held the model is lost. "
                        "The same command goes on from the last checkpoint."
                    )
                learning = self._learning | {"spec": self._parameters.spec}
                pool.gather([pool.ask(w, Replica.load, source, **learning) for w in lacking])
                self._loaded.update(lacking)
            return step()

        return pool.attempt(loaded_step)

    def _round(self, epoch: Epoch, span: Span) -> Learned:
        """Each worker merges a part of the slots, and then fetches the other merged parts."""
        pool, members = self._pool, self._pool.members
        features = self._rows[epoch.held] * (span[1] - span[0]) * len(self._job.spec.sizes)
        owners = members[: math.ceil(features / PART_FEATURES) or 1]
        rounds = pool.ask_shards(Replica.learn, epoch=epoch, span=span, parts=len(owners))

        def part(number: int) -> list[Any]:
            if len(owners) == 1:
                return rounds
            done = zip(pool.holders, rounds, strict=True)
            return [pool.run(worker, Round.only, whole, number) for worker, whole in done]

        merged = [pool.run(owner, _merged, merge, *part(n)) for n, owner in enumerate(owners)]
        learned: Learned = pool.gather([pool.ask(w, Replica.stage, *merged) for w in members])[0]
        return learned

    def steps(self, epoch: Epoch, first: int = 0) -> Iterator[Learned]:
        is_new = epoch.first_time and not epoch.held
        for span in schedule(self._rows[epoch.held], len(self._job.datasets), is_new)[first:]:
            learned = self._with_parameters(functools.partial(self._round, epoch, span))
            self._note(version=self._pool.job_state.version + 1)
            self._parameters_are_current = False
            yield learned

    def parameters(self) -> Parameters:
        assert self._parameters
        if not self._parameters_are_current:
            pool = self._pool
            (snapshot,) = self._with_parameters(
                lambda: pool.gather([pool.ask(pool.members[0], Replica.snapshot)])
            )
            snapshot.write_to(self._parameters)
            self._parameters_are_current = True
        return self._parameters

    def validate(self, negatives_kept: float) -> Metrics:
        pool = self._pool
        parts = self._with_parameters(
            lambda: pool.gather(pool.ask_shards(Replica.validate, negatives_kept=negatives_kept))
        )
        metrics: Metrics = functools.reduce(Metrics.merge, parts)
        return metrics

    def close(self) -> None:
        self._pool.dismiss()
