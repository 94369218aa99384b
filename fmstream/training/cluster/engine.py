"""The engine whose rows and table are on a cluster's workers."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from fmstream.config import Settings
from fmstream.errors import ClusterError
from fmstream.features.encoder import Audit
from fmstream.kernels.blocks import Block
from fmstream.model.design import Design
from fmstream.model.metrics import Metrics
from fmstream.model.table import Table
from fmstream.progress import Progress, log
from fmstream.sources.dataset import Dataset
from fmstream.training.census import Census
from fmstream.training.cluster.connection import cluster_errors, threads_per_worker
from fmstream.training.cluster.crew import Crew
from fmstream.training.cluster.dealing import deal
from fmstream.training.cluster.merging import Changes, merge
from fmstream.training.cluster.replica import Job, Replica, Snapshot
from fmstream.training.cluster.rounds import Round, Span, schedule
from fmstream.training.learner import Learned, Pass
from fmstream.training.recipe import Recipe

Result = TypeVar("Result")
PART_FEATURES = 1e6  # A smaller round is merged sooner than its parts could be sent about.
SKEWED = 0.1  # Standard deviations of the label between two shards' means.


def _merged(rule: Callable[..., Changes], *rounds: Round) -> Round:
    learned = functools.reduce(Learned.plus, (done.learned for done in rounds))
    part, outside = zip(*((done.parts[0], done.outside) for done in rounds), strict=True)
    return Round(learned, [rule(*part)], rule(*outside))


def _are_skewed(censuses: list[Census]) -> bool:
    """Whether shards differ by more than noise in their labels, or widely in their size."""
    rows = [census.rows for census in censuses]
    if 2 * min(rows) < max(rows) or not min(rows):
        return True
    means, deviation = [c.mean for c in censuses], max(c.variance for c in censuses) ** 0.5
    return bool(max(means) - min(means) > deviation * (SKEWED + 6 / min(rows) ** 0.5))


class ClusterEngine:
    def __init__(
        self,
        client: Any,
        progress: Progress,
        dataset: Dataset,
        valid: Dataset | None,
        design: Design,
        settings: Settings,
        folder: Path,
    ) -> None:
        self._client, self._progress, self._data = client, progress, (dataset, valid)
        with cluster_errors():
            self.threads = threads_per_worker(client, settings)
        home = folder if settings.workers else None
        self._job = Job("", [], [], design, settings, self.threads, home)
        self._crew = Crew(client, self._job)
        self._rows = {False: 0, True: 0}  # By whether they are held out.
        self._by_rows = False
        self._table: Table | None
        self.unload()

    def _deal(self, shards: int, by_rows: bool) -> None:
        dataset, valid = (deal(d, shards, by_rows, self.threads) if d else [] for d in self._data)
        key = f"fmstream-{uuid.uuid4().hex}"
        self._job = dataclasses.replace(self._job, key=key, datasets=dataset, valid=valid)
        self._crew.dismiss()
        self._crew, self._by_rows = Crew(self._client, self._job), by_rows

    def _note(self, **changes: Any) -> None:
        self._crew.standing = dataclasses.replace(self._crew.standing, **changes)

    def _each_shard(self, method: Callable[..., Any], **named: Any) -> list[Any]:
        crew, stop = self._crew, self._progress.stop_if_asked
        return crew.attempt(lambda: crew.gather(crew.ask_shards(method, **named), stop))

    def survey(self) -> Census:
        with cluster_errors():
            shards = self._job.settings.workers or max(1, len(self._client.nthreads()))
        # A worker that saw only clicks would learn nonsense, so skewed shards are dealt again.
        for by_rows in (False, True):
            self._deal(shards, by_rows)
            censuses, audits, seals = zip(*self._each_shard(Replica.survey), strict=True)
            if self._job.datasets[0].pieces[0].turn or not _are_skewed(list(censuses)):
                break
            log.info("The files differ too much to give each to one worker: sharing out rows.")
        functools.reduce(Audit.merge, audits).report()
        census: Census = functools.reduce(Census.merge, censuses)
        self._note(seals=seals)
        self._rows[False] = census.rows
        return census

    @property
    def seals(self) -> dict[str, Any]:
        spills = list(self._crew.standing.seals)
        return {"spills": spills, "by_rows": self._by_rows, "rows": self._rows[False]}

    def resume(self, seals: dict[str, Any]) -> None:
        self._deal(len(seals["spills"]), seals["by_rows"])
        self._note(seals=tuple(seals["spills"]))
        self._rows[False] = seals["rows"]

    def hold_out(self, cutoff: float) -> int:
        self._rows[True] = sum(self._each_shard(Replica.hold_out, cutoff=cutoff))
        self._note(cutoff=cutoff)
        return self._rows[True]

    def sample(self, rows: int, held: bool = False) -> Block:
        each = -(-rows // len(self._job.datasets)) if rows < self._rows[held] else rows
        return Block.join(self._each_shard(Replica.sample, rows=each, held=held))

    def load(self, table: Table, recipe: Recipe, lanes: int) -> None:
        self.unload()
        self._table, self._learning = table, {"recipe": recipe, "lanes": lanes}
        self._note(version=self._crew.standing.version + 2)  # Past any merge that is staged.

    def unload(self) -> None:
        self._table = None
        self._table_is_current = True
        self._loaded: set[str] = set()  # The workers that have the table.

    def _with_table(self, step: Callable[[], Result]) -> Result:
        """Do a step once every worker has the table: from another, or else from the driver."""
        crew = self._crew

        def loaded_step() -> Result:
            assert self._table
            self._loaded &= set(crew.members)
            if lacking := sorted(set(crew.members) - self._loaded):
                if self._loaded:
                    source = crew.ask(min(self._loaded), Replica.snapshot)
                elif self._table_is_current:
                    source = crew.send(lacking[0], Snapshot.of(self._table))
                else:
                    raise ClusterError(
                        "Every worker that held the model is lost. "
                        "The same command goes on from the last checkpoint."
                    )
                learning = self._learning | {"design": self._table.design}
                crew.gather([crew.ask(w, Replica.load, source, **learning) for w in lacking])
                self._loaded.update(lacking)
            return step()

        return crew.attempt(loaded_step)

    def _round(self, walk: Pass, span: Span) -> Learned:
        """Each worker merges a part of the slots, and then fetches the other merged parts."""
        crew, members = self._crew, self._crew.members
        features = self._rows[walk.held] * (span[1] - span[0]) * len(self._job.design.sizes)
        owners = members[: math.ceil(features / PART_FEATURES) or 1]
        rounds = crew.ask_shards(Replica.learn, walk=walk, span=span, parts=len(owners))

        def part(number: int) -> list[Any]:
            if len(owners) == 1:
                return rounds
            done = zip(crew.holders, rounds, strict=True)
            return [crew.run(worker, Round.only, whole, number) for worker, whole in done]

        merged = [crew.run(owner, _merged, merge, *part(n)) for n, owner in enumerate(owners)]
        learned: Learned = crew.gather([crew.ask(w, Replica.stage, *merged) for w in members])[0]
        return learned

    def steps(self, walk: Pass, first: int = 0) -> Iterator[Learned]:
        is_new = walk.first_time and not walk.held
        for span in schedule(self._rows[walk.held], len(self._job.datasets), is_new)[first:]:
            learned = self._with_table(functools.partial(self._round, walk, span))
            self._note(version=self._crew.standing.version + 1)
            self._table_is_current = False
            yield learned

    def table(self) -> Table:
        assert self._table
        if not self._table_is_current:
            crew = self._crew
            (snapshot,) = self._with_table(
                lambda: crew.gather([crew.ask(crew.members[0], Replica.snapshot)])
            )
            snapshot.write_to(self._table)
            self._table_is_current = True
        return self._table

    def validate(self, negatives_kept: float) -> Metrics:
        crew = self._crew
        parts = self._with_table(
            lambda: crew.gather(crew.ask_shards(Replica.validate, negatives_kept=negatives_kept))
        )
        metrics: Metrics = functools.reduce(Metrics.merge, parts)
        return metrics

    def close(self) -> None:
        self._crew.dismiss()
