"""The epochs of one `train` run: its checkpoints, its best epoch and its record."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmstream.config import Settings
from fmstream.progress import Progress, log
from fmstream.records import from_stored, to_stored
from fmstream.state.file import TensorFile
from fmstream.state.parameters import Parameters
from fmstream.state.record import ColumnProfile, EpochRecord, TableNotes, TrainingRecord
from fmstream.training import heuristics
from fmstream.training.checkpoints import CHECKPOINT_FILE, Checkpointer, Fingerprint
from fmstream.training.engine import Engine
from fmstream.training.output_folder import best_file, best_files
from fmstream.training.trainer import Hooks, Position, Schedule, Trainer

WORTH_KEEPING = 10  # Seconds. If reading and the search took longer, they are saved at once.
HELD_OUT_LEARNED = {
    "refit": "by training again on all rows",
    "top-up": "in one more pass over them",
    None: None,
}


@dataclass(frozen=True)
class Findings:
    """What was learned before the first epoch, for the model's record."""

    validation_rows_are: str
    linear_baseline: float | None
    skipped_rows: int
    trials: int
    table: TableNotes
    warnings: list[str]
    profile: list[ColumnProfile] = field(default_factory=list)


@dataclass
class RunState:
    """With the parameters, it is the checkpoint."""

    fingerprint: Fingerprint
    schedule: Schedule
    findings: Findings
    # The engine's own. None if its rows must be read anew.
    spill_checksums: dict[str, Any] | None = None
    position: Position = field(default_factory=Position)

    @staticmethod
    def of(checkpoint: TensorFile) -> "RunState":
        stored = checkpoint.about.get("run")
        if "plan" in checkpoint.about:
            stored = _from_release_0_1(checkpoint.about)
        return from_stored(RunState, stored, checkpoint.path)


def _from_release_0_1(about: dict[str, Any]) -> dict[str, Any]:
    """Its spill had another layout, so its epoch starts over, from the weights that it reached."""
    plan, at, settings = about["plan"], about["position"], about["fingerprint"]["settings"]
    kept = settings["keep_negatives"] * settings["sampled_negatives"]
    held_out = "refit" if plan["epoch_work"] <= 2e7 else "top-up"
    schedule = plan | {
        "hyperparameters": plan["recipe"],
        "held_out": None if plan["cutoff"] is None else held_out,
        "shuffle": not settings["no_shuffle"],
        "negatives_kept": [kept, settings["sampled_negatives"] if settings["valid"] else kept],
        "batching": [1, 1],  # Chosen once the rows are read again.
    }
    best = at["best"] | {"epoch": at["best_epoch"]}
    return {
        "fingerprint": about["fingerprint"],
        "schedule": schedule,
        "findings": plan["notes"],
        "spill_checksums": None,
        "position": at | {"step": 0, "learned": [0, 0.0], "best": best},
    }


class Run(Hooks):
    def __init__(
        self, engine: Engine, state: RunState, settings: Settings, folder: Path, progress: Progress
    ) -> None:
        self._engine, self._state, self._folder, self._progress = engine, state, folder, progress
        self._checkpointer = Checkpointer(self._save, settings.checkpoint_every, progress)
        self._best_in_checkpoint = state.position.best.epoch
        is_large = sum(progress.seconds.values()) >= WORTH_KEEPING
        self._saves_at_once = is_large or settings.checkpoint_every is not None

    def finish(self, first: Callable[[], Parameters], checkpoint: TensorFile | None) -> Parameters:
        state, self._saves_at_once = self._state, self._saves_at_once and not checkpoint
        trainer = Trainer(self._engine, state.schedule, first, state.position, self, self._progress)
        return trainer.run(self._loader(checkpoint) if checkpoint else None)

    def _loader(self, file: TensorFile) -> Callable[[], Parameters]:
        carries = self._state.schedule.hyperparameters.carries
        return functools.partial(Parameters.load, file, carries)

    def _save(self) -> None:
        self._state.spill_checksums = self._engine.spill_checksums
        self._engine.parameters().save(self._folder / CHECKPOINT_FILE, {"run": self._state})
        self._best_in_checkpoint = self._state.position.best.epoch
        self._prune()

    def _prune(self) -> None:
        needed = (self._best_in_checkpoint, self._state.position.best.epoch)
        for path in set(best_files(self._folder)) - {best_file(self._folder, n) for n in needed}:
            path.unlink()

    def loaded(self) -> None:
        if self._saves_at_once:
            self._checkpointer.now()

    def after_step(self) -> None:
        self._checkpointer.if_due()

    def epoch_done(self, record: EpochRecord, seconds: float) -> None:
        self._progress.epoch_done(to_stored(record), seconds)

    def keep_best(self, epoch: int) -> None:
        if self._state.schedule.held_out != "refit":
            with self._progress.phase("checkpoints"):
                self._engine.parameters().save(best_file(self._folder, epoch), {})
                self._prune()

    def kept_best(self, epoch: int) -> Callable[[], Parameters]:
        return self._loader(TensorFile(best_file(self._folder, epoch)))

    def _verdict(self) -> list[str]:
        """A warning if the model has learned nothing."""
        at, rows = self._state.position, self._state.schedule.validation_rows
        if not rows or at.best.constant is None:
            return []
        loss, least_gain = min(at.valid_losses), heuristics.LEAST_GAIN + heuristics.LUCK / rows
        if loss < at.best.constant * (1 - least_gain):
            return []
        warning = (
            f"The model is no better than a constant: its validation loss is {loss:.5g}, and a "
            f"constant's {at.best.constant:.5g}. Check the label and the columns' roles."
        )
        log.warning(warning)
        return [warning]

    def record(self, settings: Settings) -> TrainingRecord:
        schedule, findings, at = self._state.schedule, self._state.findings, self._state.position
        validation: dict[str, float | int | str | None] | None = None
        if schedule.validation_rows:
            validation = {
                **at.best.metrics,
                "rows_are": findings.validation_rows_are,
                "learned_afterwards": HELD_OUT_LEARNED[schedule.held_out],
                "constant_baseline": at.best.constant,
                "linear_baseline": findings.linear_baseline,
            }
        return TrainingRecord(
            rows=schedule.rows,
            hyperparameters=schedule.hyperparameters,
            table=findings.table,
            validation=validation,
            curve=at.best.curve,
            epochs=at.history,
            warnings=findings.warnings + self._verdict(),
            profile=findings.profile,
            settings=settings.kept_by("model") | settings.kept_by("command"),
            skipped_rows=findings.skipped_rows,
            negatives_kept=schedule.negatives_kept[0],
            trials=findings.trials,
            best_epoch=at.best.epoch,
        )
