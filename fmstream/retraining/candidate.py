"""Build the next model: check each partition, learn it, and be able to stop at any step."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmstream.config import UpdateSettings
from fmstream.errors import DataError, StoppedError
from fmstream.kernels.blocks import Block
from fmstream.progress import Progress
from fmstream.retraining import ageing, checks, ledger
from fmstream.retraining.ledger import Task, outcome
from fmstream.retraining.partitions import marks_of
from fmstream.retraining.store import Entry, Quarantine, Store
from fmstream.sources.dataset import Dataset, Piece
from fmstream.state.parameters import Parameters
from fmstream.training.checkpoints import CHECKPOINT_FILE, Checkpointer
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import Engine
from fmstream.training.engines import Engines
from fmstream.training.hyperparameters import Hyperparameters
from fmstream.training.learner import Epoch, Learned, Learner, partitions_for
from fmstream.training.preparation import holdout_cutoff, scanned
from fmstream.training.trainer import check_loss

REWIND = (
    "To learn it as it is now, run `fmstream rollback STORE --before {0}`; "
    "to ignore it, give --exclude {1}."
)
MANY_VALUES = 50  # Fewer may be new each day by nature, as the hours of a day are.
MEND = "Mend it, or if the change is real give --accept {0}."


@dataclass
class Held:
    """Rows that the gate judges by. The next partition's turn begins by learning them."""

    rows: Block
    negatives_kept: float


@dataclass
class Journal:
    """What the run has done so far. With the table, it is the checkpoint."""

    hyperparameters: Hyperparameters
    day: int | None  # Of the newest data learned, counted from 1970.
    trained: bool
    task: int = -1  # The one being learned,
    epoch: int = 0  # and the place in it.
    step: int = 0
    entries: list[Entry] = field(default_factory=list)
    aside: dict[str, Quarantine] = field(default_factory=dict)
    outcomes: list[dict[str, Any]] = field(default_factory=list)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Journal":
        parts: dict[str, Any] = {
            "hyperparameters": Hyperparameters(**stored["hyperparameters"]),
            "entries": [Entry(**entry) for entry in stored["entries"]],
            "aside": {key: Quarantine(**aside) for key, aside in stored["aside"].items()},
        }
        return Journal(**stored | parts)


@dataclass
class Candidate:
    parameters: Parameters
    journal: Journal
    held: Held | None
    store: Store
    dataset: Dataset
    engines: Engines
    settings: UpdateSettings
    scratch: Path
    progress: Progress

    def learn(self, tasks: list[Task], plan: list[str]) -> None:
        """`plan` has a digest for the run and then one for each task, to recognise it by."""

        def save() -> None:
            about = {"plan": plan[: reached + 2], "journal": dataclasses.asdict(self.journal)}
            self.parameters.save(self.store.folder / CHECKPOINT_FILE, about)

        def save_from_engine() -> None:
            self.parameters = self._engine.parameters()
            save()

        checkpointer = Checkpointer(save_from_engine, self.settings.checkpoint_every, self.progress)
        resumed = self.journal.task
        for reached, task in list(enumerate(tasks))[max(resumed, 0) :]:
            with self._reading(task) as self._engine:
                try:
                    admitted = self._admit(task, reached == resumed)
                except StoppedError:
                    if self.journal.task > resumed:  # The table stands at the end of that task.
                        save()
                    raise
                if admitted:
                    self._learn(reached, task, *admitted, checkpointer)

    def _dataset_of(self, task: Task) -> Dataset:
        return self.dataset.with_pieces([*map(Piece, task.files)])

    @contextlib.contextmanager
    def _reading(self, task: Task) -> Iterator[Engine]:
        engine = self.engines(
            self._dataset_of(task), None, self.parameters.spec, self.settings, self.scratch
        )
        with contextlib.closing(engine):
            yield engine

    def _set_aside(self, task: Task, reason: str, cause: Any) -> None:
        partition, journal = task.partition, self.journal
        aside = Quarantine(partition.name, partition.marks, reason, cause)
        known = self.store.aside.get(partition.key)
        if not (
            cause == "unreadable" and known and known.files == aside.files and not task.accepted
        ):
            journal.aside[partition.key] = aside
            journal.outcomes.append(outcome(partition, "refused", reason))

    def _entry(self, task: Task, version: int, **facts: Any) -> Entry:
        partition = task.partition
        return Entry(
            partition.key, partition.name, marks_of(task.files), version, partition.period, **facts
        )

    def _admit(self, task: Task, resumed: bool) -> tuple[DatasetStats, float] | None:
        """Read the files and decide on them. If they are to be learned: their census and rate."""
        partition, journal, settings = task.partition, self.journal, self.settings
        if not resumed and any(done["partition"] == partition.name for done in journal.outcomes):
            return None  # Decided before the checkpoint.
        try:
            kept = settings.keep_negatives * partition.sampled_negatives(settings.sampled_negatives)
            stats = scanned(self._engine, self._dataset_of(task), self.progress)
        except DataError as error:
            if resumed:
                raise
            self._set_aside(task, str(error), "unreadable")
            return None
        if resumed:
            return stats, kept
        learned = self.store.ledger + journal.entries
        if same := ledger.repeated_entries(task, stats.digest, learned):
            journal.entries.append(self._entry(task, max(entry.version for entry in same)))
            reason = f"the same rows as {same[0].name}{' and on' * (len(same) > 1)}"
            journal.outcomes.append(outcome(partition, "known", reason))
            return None
        if old := ledger.overlapped_entries(task, stats.digest, learned):
            how = (
                "it was rewritten after it was learned"
                if task.replaces
                else f"it holds rows of {old[0].name}, which were learned"
            )
            self._set_aside(task, f"{how}. {REWIND.format(old[0].name, partition.name)}", "learned")
            return None
        with self.progress.phase("checking"):
            profile = checks.profile_of(
                self.parameters,
                stats,
                self._engine.sample(checks.SAMPLE_ROWS),
                kept,
                journal.trained,
            )
        history = checks.recent([entry.profile for entry in learned if entry.profile])
        faults = checks.faults(profile, history, task.status == "new", partition.period is not None)
        if faults and not task.accepted:
            self._set_aside(task, f"{'; '.join(faults)}. {MEND.format(partition.name)}", "checks")
            return None
        profile |= {"late": task.status == "late", "accepted": bool(faults)}
        facts = {"digest": stats.digest.total, "sketch": ledger.sketch_of(stats.digest)}
        version = self.store.last_version + 1
        journal.entries.append(
            self._entry(
                task, version, rows=stats.rows, negatives_kept=kept, profile=profile, **facts
            )
        )
        journal.outcomes.append(
            outcome(partition, "learned", "late files" * (task.status == "late"), stats.rows)
        )
        return stats, kept

    def _pass(self, epoch: int, negatives_kept: float) -> Epoch:
        seed, shuffle = self.settings.seed, not self.settings.no_shuffle
        return Epoch.of(epoch, seed, shuffle, negatives_kept=negatives_kept)

    def _begin(self, number: int, task: Task) -> None:
        """Learn the rows that the last gate used, and move the clock to this partition."""
        journal, period = self.journal, task.partition.period
        if self.held:
            rows, epoch = self.held.rows, self._pass(0, self.held.negatives_kept)
            learned = Learner(self.parameters, journal.hyperparameters).learn(
                rows, epoch.order(rows, 0), epoch
            )
            check_loss(learned, journal.hyperparameters)
        # Without dates in the paths, each run that learns something counts as a day.
        day = int(period[0] // 86400) if period else (journal.day or 0) + (journal.task < 0)
        if journal.day is not None and day > journal.day:
            if self.settings.expire_after:
                ageing.expire(self.parameters, journal.day, self.settings.expire_after)
            ageing.fade(self.parameters, day - journal.day, self.settings.half_life)
        journal.day = max(day, journal.day or 0)
        journal.task, journal.epoch, journal.step = number, 0, 0

    def _learn(
        self, number: int, task: Task, stats: DatasetStats, kept: float, checkpointer: Checkpointer
    ) -> None:
        journal, settings, engine = self.journal, self.settings, self._engine
        if journal.task != number:
            self._begin(number, task)
        cutoff = holdout_cutoff(stats, settings.holdout)
        partitions = partitions_for(
            self.parameters.spec, journal.hyperparameters, stats, engine.threads
        )
        engine.load(self.parameters, journal.hyperparameters, partitions)
        while journal.epoch < (settings.epochs or 1):
            epoch, total = self._pass(journal.epoch, kept), Learned()
            epoch = epoch if cutoff is None else epoch._replace(cutoff=cutoff)
            with self.progress.phase("training", stats.rows):
                for learned in engine.steps(epoch, journal.step):
                    journal.step, total = journal.step + 1, total.plus(learned)
                    check_loss(total, journal.hyperparameters)
                    self.progress.advance(learned.rows)
                    checkpointer.if_due()
            journal.epoch, journal.step = journal.epoch + 1, 0
        self.parameters, self.held = engine.parameters(), None
        if cutoff is not None:
            self.held = Held(engine.sample(engine.hold_out(cutoff), held=True), kept)
        if not journal.trained and self.held:
            # The first partition met no model, so its held rows start the history of the checks.
            view = checks.model_view(self.parameters, self.held.rows, kept)
            fields = self.parameters.spec.schema.fields
            for few in itertools.compress(fields, stats.distinct <= MANY_VALUES):
                view["unseen"].pop(few.name, None)
            journal.entries[-1].profile = (journal.entries[-1].profile or {}) | view
        journal.trained = True
