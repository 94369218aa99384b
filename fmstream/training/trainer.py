"""The epochs of one `train` run, as a state machine that can stop after any step."""

import dataclasses
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmstream.config import Settings
from fmstream.errors import DivergedError
from fmstream.progress import Progress
from fmstream.scoring.metrics import loss_name
from fmstream.state.file import TensorFile
from fmstream.state.parameters import Parameters
from fmstream.state.saved import model_file
from fmstream.state.spec import ModelSpec
from fmstream.training.checkpoints import CHECKPOINT_FILE, Checkpointer
from fmstream.training.engine import Engine
from fmstream.training.hyperparameters import Hyperparameters, fresh_parameters
from fmstream.training.learner import FINAL_RATE_SCALE, Epoch, Learned
from fmstream.training.tuning.trials import has_stalled

REFIT_WORK = 2e7  # Up to this much an epoch, held-out rows are learned by training again on all.


@dataclass
class Plan:
    """What was decided before the first epoch."""

    hyperparameters: Hyperparameters
    epochs: int
    rows: int
    validation_rows: int
    cutoff: float | None  # None if no training rows are held out.
    mean: float
    partitions: int
    epoch_work: float
    spill_checksums: dict[str, Any]
    notes: dict[str, Any]  # For the model's record.

    @property
    def refits(self) -> bool:
        return self.cutoff is not None and self.epoch_work <= REFIT_WORK


@dataclass
class Position:
    phase: str = "fit"  # Then "refit" or "top-up", and "done".
    epoch: int = 0
    step: int = 0
    learned: Learned = field(default_factory=Learned)
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best: dict[str, Any] = field(default_factory=dict)  # Its metrics, curve and constant baseline.
    held_out_learned: str | None = None


def check_loss(learned: Learned, hyperparameters: Hyperparameters) -> None:
    if learned.is_wild:
        loss = learned.loss / max(learned.rows, 1)
        raise DivergedError(
            f"Training diverged: the loss reached {loss:.3g} at learning rate "
            f"{hyperparameters.learning_rate:g}. Lower --learning-rate, or leave it to the search. "
            "Any earlier model is intact."
        )


def negatives_kept(settings: Settings) -> tuple[float, float]:
    """The share of negatives that the training rows have, and that the validation rows have."""
    kept = settings.keep_negatives * settings.sampled_negatives
    return kept, settings.sampled_negatives if settings.valid else kept


class Run:
    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        plan: Plan,
        settings: Settings,
        folder: Path,
        fingerprint: dict[str, Any],
        progress: Progress,
    ) -> None:
        self.engine, self.spec, self.plan, self.settings = engine, spec, plan, settings
        self.folder, self.fingerprint, self.progress = folder, fingerprint, progress
        self.position = Position()
        self._checkpointer = Checkpointer(self._save, settings.checkpoint_every, progress)
        self._best_in_checkpoint = 0

    @staticmethod
    def plan_in(checkpoint: TensorFile) -> Plan:
        stored = checkpoint.about["plan"]
        return Plan(**stored | {"hyperparameters": Hyperparameters(**stored["hyperparameters"])})

    def _load(self, file: TensorFile | None) -> None:
        """Train from this file; without one, from the start."""
        self.engine.unload()
        if file is None and self.settings.warm_start:
            file = TensorFile(model_file(self.settings.warm_start))
        hyperparameters = self.plan.hyperparameters
        parameters = (
            Parameters.load(file, hyperparameters.carries)
            if file
            else fresh_parameters(self.spec, hyperparameters, self.plan.mean)
        )
        self.engine.load(parameters, hyperparameters, self.plan.partitions)

    def _best_file(self, epoch: int) -> Path:
        return self.folder / f"best-{epoch}.safetensors"

    def _save(self) -> None:
        about = {
            "fingerprint": self.fingerprint,
            "plan": dataclasses.asdict(self.plan),
            "position": dataclasses.asdict(self.position),
        }
        self.engine.parameters().save(self.folder / CHECKPOINT_FILE, about)
        self._best_in_checkpoint = self.position.best_epoch
        self._prune()

    def _prune(self) -> None:
        needed = map(self._best_file, (self._best_in_checkpoint, self.position.best_epoch))
        for path in set(self.folder.glob("best-*.safetensors")).difference(needed):
            path.unlink()

    def finish(self, checkpoint: TensorFile | None) -> Parameters:
        """Train to the end, from the checkpoint if there is one."""
        self._load(checkpoint)
        if checkpoint:
            stored = checkpoint.about["position"]
            self.position = Position(**stored | {"learned": Learned(*stored["learned"])})
            self._best_in_checkpoint = self.position.best_epoch
        elif self.plan.epoch_work > 1e7 or self.settings.checkpoint_every is not None:
            self._checkpointer.now()  # Keeps the reading and the search.
        while self.position.phase != "done":
            started = time.perf_counter()
            self._make_pass()
            self._end_pass(started)
            self._checkpointer.if_due()
        return self.engine.parameters()

    def _walk(self) -> Epoch:
        at, settings, cutoff = self.position, self.settings, self.plan.cutoff
        epoch = Epoch.of(
            at.epoch,
            settings.seed,
            not settings.no_shuffle,
            cutoff=cutoff if at.phase == "fit" and cutoff is not None else math.inf,
            negatives_kept=negatives_kept(settings)[0],
        )
        if at.phase == "top-up":
            # A short pass after a cooled one, which it must not undo.
            rate_scale = epoch.rate_scale if settings.no_shuffle else (0.5, FINAL_RATE_SCALE)
            return epoch._replace(held=True, rate_scale=rate_scale)
        return epoch

    def _make_pass(self) -> None:
        at, plan = self.position, self.plan
        held = plan.validation_rows * (plan.cutoff is not None)
        rows = {"fit": plan.rows - held, "refit": plan.rows, "top-up": held}[at.phase]
        name = "training" if at.phase == "fit" else "held-out rows"
        with self.progress.phase(name, rows - at.learned.rows):
            for learned in self.engine.steps(self._walk(), at.step):
                at.step, at.learned = at.step + 1, at.learned.plus(learned)
                check_loss(at.learned, plan.hyperparameters)
                self.progress.advance(learned.rows)
                self._checkpointer.if_due()

    def _end_pass(self, started: float) -> None:
        at = self.position
        learned, at.epoch, at.step, at.learned = at.learned, at.epoch + 1, 0, Learned()
        if at.phase == "fit":
            self._end_epoch(learned, started)
        elif at.phase == "top-up" or at.epoch == at.best_epoch:
            at.phase = "done"

    def _end_epoch(self, learned: Learned, started: float) -> None:
        at, plan, spec = self.position, self.plan, self.spec
        mean = learned.loss / max(learned.rows, 1)
        loss = mean if spec.binary else spec.label_scale * math.sqrt(2 * mean)
        record = {"epoch": at.epoch, "rows": learned.rows, "train_loss": loss}
        at.history.append(record)
        last = at.epoch == plan.epochs
        if plan.validation_rows:
            with self.progress.phase("validation"):
                metrics = self.engine.validate(negatives_kept(self.settings)[1])
            summary = metrics.summary()
            record["valid_loss"] = summary[loss_name(spec.binary)]
            check_loss(Learned(1, 0 * record["valid_loss"]), plan.hyperparameters)
            record |= {"valid_auc": summary["auc"]} if spec.binary else {}
            losses = [epoch["valid_loss"] for epoch in at.history]
            last = last or has_stalled(losses)
            if losses[-1] < min(losses[:-1], default=math.inf):
                at.best_epoch = at.epoch
                constant = metrics.constant_loss(plan.mean)
                at.best = {"metrics": summary, "curve": metrics.curve(), "constant": constant}
                if not last and not plan.refits:
                    with self.progress.phase("checkpoints"):
                        self.engine.parameters().save(self._best_file(at.epoch), {})
                        self._prune()
        else:
            at.best_epoch = at.epoch
        self.progress.epoch_done(record, time.perf_counter() - started)
        if last:
            self._end_fit()

    def _end_fit(self) -> None:
        at = self.position
        if self.plan.refits:
            self._load(None)
            at.phase, at.held_out_learned = "refit", "by training again on all rows"
        else:
            if at.best_epoch < at.epoch:
                self._load(TensorFile(self._best_file(at.best_epoch)))
            at.phase = "done"
            if self.plan.cutoff is not None:
                at.phase, at.held_out_learned = "top-up", "in one more pass over them"
        at.epoch = 0

    def record(self) -> dict[str, Any]:
        """How the model was trained. It holds no times or paths, so equal runs give equal bytes."""
        at, plan = self.position, self.plan
        validation = None
        if plan.validation_rows:
            validation = {
                **at.best["metrics"],
                "rows_are": plan.notes["validation_rows_are"],
                "learned_afterwards": at.held_out_learned,
                "constant_baseline": at.best["constant"],
                "linear_baseline": plan.notes["linear_baseline"],
            }
        return {
            "rows": plan.rows,
            "skipped_rows": plan.notes["skipped_rows"],
            "negatives_kept": negatives_kept(self.settings)[0],
            "recipe": dataclasses.asdict(plan.hyperparameters),
            "trials": plan.notes["trials"],
            "epochs": at.history,
            "best_epoch": at.best_epoch,
            "validation": validation,
            "curve": at.best.get("curve", {}),
            "table": plan.notes["table"],
            "warnings": plan.notes["warnings"],
        }
