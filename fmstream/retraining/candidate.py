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
from fmstream.features.infer.planning import Columns
from fmstream.features.schema import Schema
from fmstream.progress import Progress
from fmstream.retraining import ageing, checks, ledger, recognition
from fmstream.retraining.ledger import Task, outcome
from fmstream.retraining.partitions import marks_of, padded
from fmstream.retraining.store import Entry, Quarantine, Store
from fmstream.sources.dataset import Dataset, Piece
from fmstream.state.parameters import Parameters
from fmstream.state.record import ColumnProfile, Hyperparameters, TableNotes
from fmstream.training import heuristics
from fmstream.training.admission import Admission, Layout, lay_out
from fmstream.training.checkpoints import CHECKPOINT_FILE, Checkpointer, Fingerprint
from fmstream.training.data.ids import IdCounts, KeyedRows
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import Engine, MemoryEngine
from fmstream.training.engines import Engines
from fmstream.training.first_weights import continued_parameters
from fmstream.training.learner import Batching
from fmstream.training.preparation import holdout_cutoff, scanned
from fmstream.training.profiling import column_profiles
from fmstream.training.sizing import table_notes
from fmstream.training.trainer import Hooks, Position, Schedule, Trainer

REWIND = (
    "To learn it as it is now, run `fmstream rollback STORE --before {0}`; "
    "to ignore it, give --exclude {1}."
)
MANY_VALUES = 50  # Fewer may be new each day by nature, as the hours of a day are.
MEND = "Mend it, or if the change is real give --accept {0}."


@dataclass
class Held:
    """Rows that the gate judges by. The next partition's turn begins by learning them."""

    rows: KeyedRows
    negatives_kept: float


@dataclass
class Journal:
    """What the run has done so far. With the table, it is the checkpoint."""

    hyperparameters: Hyperparameters
    day: int | None  # Of the newest data learned, counted from 1970.
    trained: bool
    task: int = -1  # The one being learned,
    position: Position = field(default_factory=Position)  # and the place in it.
    entries: list[Entry] = field(default_factory=list)
    aside: dict[str, Quarantine] = field(default_factory=dict)
    outcomes: list[dict[str, Any]] = field(default_factory=list)
    batching: Batching = field(default_factory=Batching)
    table: TableNotes | None = None  # As the last partition left it.
    has_new_weights: bool = False  # Their unit is then taken from the next partition.
    profile: list[ColumnProfile] = field(default_factory=list)


@dataclass
class Candidate(Hooks):
    parameters: Parameters
    journal: Journal
    held: Held | None
    store: Store
    dataset: Dataset
    engines: Engines
    settings: UpdateSettings
    scratch: Path
    progress: Progress
    live_schema: Schema

    def learn(self, tasks: list[Task], fingerprint: Fingerprint) -> None:
        """The fingerprint has an input for the store, and then one for each task."""

        def save() -> None:
            about = {"fingerprint": fingerprint.first(reached + 2), "journal": self.journal}
            self.parameters.save(self.store.folder / CHECKPOINT_FILE, about)

        def save_from_engine() -> None:
            self.parameters = self._engine.parameters()
            save()

        every = self.settings.checkpoint_every
        self._checkpointer = Checkpointer(save_from_engine, every, self.progress)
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
                    self._learn(reached, task, *admitted)

    def after_step(self) -> None:
        self._checkpointer.if_due()

    def _eras(self) -> list[recognition.Era]:
        schema = self.parameters.spec.schema
        return recognition.eras_of(self.store, self.live_schema, schema, self.journal.entries)

    def _dataset_of(self, task: Task) -> Dataset:
        """A column that the task is too early for is empty in the files that lack it."""
        empty = recognition.columns_not_due(task, self._eras())
        return self.dataset.with_pieces([Piece(padded(file, empty)) for file in task.files])

    def _lacked(self, task: Task) -> list[str]:
        keys = recognition.columns_not_due(task, self._eras())
        if not keys:
            return []
        columns = Columns(self.dataset.with_pieces([Piece(task.files[0])]))
        return sorted(key for key in keys if not columns.has(key))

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

    def _enter_known(self, task: Task, same: list[Entry]) -> None:
        self.journal.entries.append(self._entry(task, max(entry.version for entry in same)))
        reason = f"the same rows as {same[0].name}" + (" and on" if len(same) > 1 else "")
        self.journal.outcomes.append(outcome(task.partition, "known", reason))

    def _admit(self, task: Task, resumed: bool) -> tuple[DatasetStats, float] | None:
        """Read the files and decide on them. If they are to be learned: their stats and rate."""
        partition, journal, settings = task.partition, self.journal, self.settings
        if not resumed and any(done["partition"] == partition.name for done in journal.outcomes):
            return None  # Decided before the checkpoint.
        try:
            kept = settings.keep_negatives * partition.sampled_negatives(settings.sampled_negatives)
            stats = scanned(self._engine, self._dataset_of(task), self.progress)
        except DataError as error:
            if resumed:
                raise
            # Rows that were learned before a column was added need not have it.
            digests = recognition.earlier_digests(task, self._dataset_of(task), self._eras())
            if same := recognition.repeated(task, digests, rows=None):
                self._enter_known(task, same)
            else:
                self._set_aside(task, str(error), "unreadable")
            return None
        if resumed:
            return stats, kept
        eras = self._eras()
        digests = [(eras[-1], stats.digest)]
        digests += recognition.earlier_digests(task, self._dataset_of(task), eras)
        if same := recognition.repeated(task, digests, stats.rows):
            self._enter_known(task, same)
            return None
        if old := recognition.overlapped(task, digests):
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
        lacked, history = self._lacked(task), recognition.history_of(eras)
        for absent in self.parameters.spec.schema.fields:
            if absent.key in lacked:
                profile["missing"].pop(absent.name, None)
        faults = checks.faults(profile, history, task.status == "new", partition.period is not None)
        if faults and not task.accepted:
            self._set_aside(task, f"{'; '.join(faults)}. {MEND.format(partition.name)}", "checks")
            return None
        profile |= {"late": task.status == "late", "accepted": bool(faults)}
        facts: dict[str, Any] = {
            "digest": stats.digest.total,
            "sketch": ledger.sketch_of(stats.digest),
        }
        facts |= {"lacked": lacked}
        version = self.store.last_version + 1
        journal.entries.append(
            self._entry(
                task, version, rows=stats.rows, negatives_kept=kept, profile=profile, **facts
            )
        )
        reason = "late files" if task.status == "late" else ""
        journal.outcomes.append(outcome(partition, "learned", reason, stats.rows))
        return stats, kept

    def _schedule(self, rows: int, features: float, negatives_kept: float) -> Schedule:
        return Schedule(
            self.journal.hyperparameters,
            epochs=1,
            rows=rows,
            shuffle=not self.settings.no_shuffle,
            negatives_kept=(negatives_kept, negatives_kept),
            batching=Batching.of(self.parameters.spec, rows, features),
        )

    def _make_slots(self, ids: IdCounts) -> Layout:
        """Admit the ids that these counts make frequent enough, and drop the stale ones."""
        used = self.journal.hyperparameters
        admission = dataclasses.replace(
            Admission.of(self.settings, used.min_count),
            day=self.journal.day or 0,
            expire_after=self.settings.expire_after,
        )
        layout = lay_out(self.parameters.spec, ids, admission, self.parameters)
        self.parameters = continued_parameters(self.parameters, layout, used)
        return layout

    def _follows_far_behind(self, task: Task, day: int) -> bool:
        """Whether a day has passed, though a misdated partition has put the clock far ahead."""
        if task.status != "new" or (self.journal.day or 0) - day <= heuristics.LONGEST_PAUSE:
            return False
        entries = [*self.store.ledger, *self.journal.entries[:-1]]
        period = entries[-1].period if entries else None
        return period is not None and period[0] // 86400 < day

    def _begin(self, number: int, task: Task, ids: IdCounts, rows: int, batching: Batching) -> None:
        """Learn the rows that the last gate used, and move the clock to this partition."""
        journal, period = self.journal, task.partition.period
        if self.held:
            held = self.held.rows
            self._make_slots(held.id_counts())
            schedule = self._schedule(held.rows, held.features_per_row, self.held.negatives_kept)
            Trainer(MemoryEngine(self.held.rows), schedule, lambda: self.parameters).run()
        # Without dates in the paths, each run that learns something counts as a day.
        day = int(period[0] // 86400) if period else (journal.day or 0) + (journal.task < 0)
        if journal.day is not None and day > journal.day:
            ageing.bridge_pause(self.parameters, day - journal.day)
            ageing.fade(self.parameters, day - journal.day, self.settings.half_life)
        elif self._follows_far_behind(task, day):
            ageing.shift_last_seen(self.parameters, -1)
            ageing.fade(self.parameters, 1, self.settings.half_life)
        journal.day = max(day, journal.day or 0)
        journal.task, journal.position = number, Position()
        schema, known = self.parameters.spec.schema, self.parameters.vocabulary
        journal.profile = column_profiles(schema, ids, rows, journal.profile, known)
        layout = self._make_slots(ids.without_held())
        journal.table = table_notes(
            self.parameters.spec, layout.vocabulary, ids.distinct, layout.rare_shares
        )
        journal.batching = batching

    def _learn(self, number: int, task: Task, stats: DatasetStats, kept: float) -> None:
        journal, settings, engine = self.journal, self.settings, self._engine
        cutoff, spec = holdout_cutoff(stats, settings.holdout), self.parameters.spec
        held = 0 if cutoff is None else engine.hold_out(cutoff)
        ids, features = engine.id_counts(), stats.features_per_row(spec.schema)
        if journal.task != number:
            batching = Batching.of(spec, stats.rows, features, engine.threads)
            self._begin(number, task, ids, stats.rows, batching)
        if journal.has_new_weights:
            journal.hyperparameters = dataclasses.replace(
                journal.hyperparameters, mean_weight=stats.mean_weight
            )
            journal.has_new_weights = False
        schedule = dataclasses.replace(
            self._schedule(stats.rows, features, kept),
            epochs=settings.epochs or 1,
            cutoff=cutoff,
            batching=journal.batching,
        )
        trainer = Trainer(
            engine, schedule, lambda: self.parameters, journal.position, self, self.progress
        )
        self.parameters, self.held = trainer.run(), None
        if cutoff is not None:
            self.held = Held(engine.sample(held, held=True), kept)
        if not journal.trained and self.held:
            # The first partition met no model, so its held rows start the history of the checks.
            view = checks.model_view(self.parameters, self.held.rows, kept)
            fields = self.parameters.spec.schema.fields
            for few in itertools.compress(fields, ids.distinct <= MANY_VALUES):
                view["unseen"].pop(few.name, None)
            journal.entries[-1].profile = (journal.entries[-1].profile or {}) | view
        journal.trained = True
