"""The one loop over epochs, as a state machine that can stop after any step.

`train`, `update` and the search's trials all run it, in this process or on a cluster.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fmstream.errors import DivergedError
from fmstream.progress import Progress
from fmstream.scoring.metrics import Figures, Metrics
from fmstream.state.parameters import Parameters
from fmstream.state.record import EpochRecord, Hyperparameters
from fmstream.training import heuristics
from fmstream.training.engine import Learning
from fmstream.training.epoch import Epoch, Learned
from fmstream.training.learner import Batching


@dataclass(frozen=True)
class Schedule:
    hyperparameters: Hyperparameters
    epochs: int  # At most.
    rows: int
    validation_rows: int = 0
    cutoff: float | None = None  # Training rows keyed at or above it are held out.
    # How those are learned at the end: by training again on all rows, or in one more epoch.
    held_out: Literal["refit", "top-up"] | None = None
    stops_early: bool = True
    shuffle: bool = True
    negatives_kept: tuple[float, float] = (1.0, 1.0)  # In the training and the validation rows.
    batching: Batching = field(default_factory=Batching)
    mean: float | None = None  # The label's, for the constant baseline.


@dataclass
class Best:
    """The best epoch so far, and how it did on the validation rows."""

    epoch: int = 0
    metrics: Figures = field(default_factory=dict)
    curve: dict[str, list[float]] = field(default_factory=dict)
    constant: float | None = None


@dataclass
class Position:
    phase: Literal["fit", "refit", "top-up", "done"] = "fit"
    epoch: int = 0
    step: int = 0
    learned: Learned = field(default_factory=Learned)
    history: list[EpochRecord] = field(default_factory=list)
    best: Best = field(default_factory=Best)

    @property
    def valid_losses(self) -> list[float]:
        return [epoch.valid_loss for epoch in self.history if epoch.valid_loss is not None]


class Hooks:
    """Where the trainer's callers differ."""

    def loaded(self) -> None:
        """The parameters are in the engine, and no step has been taken yet."""

    def after_step(self) -> None:
        """The position and the parameters agree, so this is when to save a checkpoint."""

    def epoch_done(self, record: EpochRecord, seconds: float) -> None:
        """The epoch is in the history."""

    def gives_up(self, position: Position) -> bool:
        """Whether to make no more epochs, though the schedule would."""
        return False

    def keep_best(self, epoch: int) -> None:
        """The parameters are the best so far, and more epochs follow."""

    def kept_best(self, epoch: int) -> Callable[[], Parameters] | None:
        """A way to load what `keep_best` kept. None leaves the last epoch's parameters."""
        return None


def has_stalled(losses: list[float]) -> bool:
    """Whether the last epochs brought nothing, or the last one did plain harm."""
    if len(losses) > 1 and losses[-1] > (1 + heuristics.PLAIN_HARM) * min(losses):
        return True
    earlier, recent = losses[: -heuristics.PATIENCE], losses[-heuristics.PATIENCE :]
    return bool(earlier) and min(recent) > min(earlier) * (1 - heuristics.LEAST_EPOCH_GAIN)


class Trainer:
    def __init__(
        self,
        engine: Learning,
        schedule: Schedule,
        first_parameters: Callable[[], Parameters],
        position: Position | None = None,
        hooks: Hooks | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.engine, self.schedule, self._first_parameters = engine, schedule, first_parameters
        self.position = position or Position()
        self._hooks, self._progress = hooks or Hooks(), progress or Progress()

    def run(self, resumed: Callable[[], Parameters] | None = None) -> Parameters:
        """Train to the end. `resumed` gives the parameters at the position, if it is not 0."""
        self._load(resumed or self._first_parameters)
        self._hooks.loaded()
        while self.position.phase != "done":
            started = time.perf_counter()
            self._learn_epoch()
            self._end_epoch(started)
            self._hooks.after_step()
        return self.engine.parameters()

    def _load(self, make: Callable[[], Parameters]) -> None:
        self.engine.unload()  # So that the next table has this one's memory.
        parameters = make()
        self._spec = parameters.spec
        self.engine.load(parameters, self.schedule.hyperparameters, self.schedule.batching)

    def _epoch(self) -> Epoch:
        at, schedule = self.position, self.schedule
        holds_out = at.phase == "fit" and schedule.cutoff is not None
        epoch = Epoch.of(
            at.epoch,
            schedule.hyperparameters.seed,
            schedule.shuffle,
            cutoff=schedule.cutoff if holds_out else math.inf,
            negatives_kept=schedule.negatives_kept[0],
            held=at.phase == "top-up",
        )
        if epoch.held and schedule.shuffle:
            return epoch._replace(rate_scale=(heuristics.TOP_UP_RATE_SCALE, epoch.rate_scale[1]))
        return epoch

    def _learn_epoch(self) -> None:
        at, schedule = self.position, self.schedule
        held = 0 if schedule.cutoff is None else schedule.validation_rows
        rows = {"fit": schedule.rows - held, "refit": schedule.rows, "top-up": held}[at.phase]
        name = "training" if at.phase == "fit" else "held-out rows"
        with self._progress.phase(name, rows - at.learned.rows):
            for learned in self.engine.steps(self._epoch(), at.step):
                at.step, at.learned = at.step + 1, at.learned.plus(learned)
                if at.learned.is_wild:
                    raise self._diverged(at.learned.mean_loss)
                self._progress.advance(learned.rows)
                self._hooks.after_step()

    def _diverged(self, loss: float) -> DivergedError:
        return DivergedError(
            f"Training diverged: the loss reached {loss:.3g} at learning rate "
            f"{self.schedule.hyperparameters.learning_rate:g}. Lower --learning-rate, or leave it "
            "to the search. Any earlier model is intact."
        )

    def _end_epoch(self, started: float) -> None:
        at = self.position
        learned, at.epoch, at.step, at.learned = at.learned, at.epoch + 1, 0, Learned()
        if at.phase != "fit":
            if at.phase == "top-up" or at.epoch == at.best.epoch:
                at.phase = "done"
            return
        unit = self._spec.label_scale**2 * self.schedule.hyperparameters.loss_unit
        loss = self._spec.objective.metric_of(max(learned.mean_loss, 0.0) * unit)
        record = EpochRecord(at.epoch, learned.rows, loss)
        at.history.append(record)
        is_last = at.epoch == self.schedule.epochs
        if self.schedule.validation_rows:
            self._validate(record)
            is_last = is_last or (self.schedule.stops_early and has_stalled(at.valid_losses))
        else:
            at.best = Best(at.epoch)
        self._hooks.epoch_done(record, time.perf_counter() - started)
        if self._hooks.gives_up(at) or is_last:
            self._end_fit()
        elif self.schedule.validation_rows and at.best.epoch == at.epoch:
            self._hooks.keep_best(at.epoch)

    def _validate(self, record: EpochRecord) -> None:
        with self._progress.phase("validation"):
            metrics: Metrics = self.engine.validate(self.schedule.negatives_kept[1])
        if not math.isfinite(metrics.value):
            raise self._diverged(metrics.value)
        at, figures = self.position, metrics.summary()
        is_best = metrics.value < min(at.valid_losses, default=math.inf)
        record.valid_loss, record.valid_auc = metrics.value, figures.get("auc")
        if is_best or not self.schedule.stops_early:
            constant = metrics.constant_value(self.schedule.mean)
            at.best = Best(at.epoch, figures, metrics.curve(), constant)

    def _end_fit(self) -> None:
        at = self.position
        if self.schedule.held_out == "refit":
            self._load(self._first_parameters)
        elif at.best.epoch < at.epoch and (best := self._hooks.kept_best(at.best.epoch)):
            self._load(best)
        at.phase, at.epoch = self.schedule.held_out or "done", 0
