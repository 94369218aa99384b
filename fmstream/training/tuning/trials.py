"""Small models trained in memory, to compare one choice with another."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmstream.config import Settings
from fmstream.errors import DivergedError
from fmstream.features.encoder import encode
from fmstream.features.schema import Schema
from fmstream.kernels.blocks import CODE, FIELD, HEADER, Block
from fmstream.models import family_named
from fmstream.parallel import in_order
from fmstream.scoring.metrics import Scored
from fmstream.sources.batch import Batch
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import MemoryEngine
from fmstream.training.hyperparameters import default_hyperparameters, fresh_parameters
from fmstream.training.sizing import outline, with_regions
from fmstream.training.trainer import Hooks, Position, Schedule, Trainer

IsHopeless = Callable[[list[float]], bool]


class Outcome(NamedTuple):
    losses: list[float]  # After each epoch.
    row_losses: np.ndarray  # Of the best epoch, weighted.
    loss: float


class _TrialHooks(Hooks):
    def __init__(self, engine: MemoryEngine, constant: float, is_hopeless: IsHopeless) -> None:
        self._engine, self._constant, self._is_hopeless = engine, constant, is_hopeless
        self.row_losses = np.empty(0)

    def gives_up(self, position: Position) -> bool:
        if position.history[-1].train_loss > self._constant:
            raise DivergedError
        if position.best.epoch == position.epoch:
            self.row_losses = self._engine.row_losses
        return self._is_hopeless(position.valid_losses)


@dataclasses.dataclass(frozen=True)
class TuningSet:
    """Rows to train on and rows to judge by."""

    spec: ModelSpec
    train: Block
    valid: Block
    mean: float
    epochs: int
    stops_early: bool = True
    shuffle: bool = True
    negatives_kept: tuple[float, float] = (1.0, 1.0)  # In the two blocks.

    def _unsteady_loss(self) -> float:
        objective, labels = self.spec.objective, self.train.labels
        scores = np.full(len(labels), objective.score_of(float(labels.mean())))
        scored = Scored.of(self.train, scores)
        mean = float(np.average(scored.losses(objective), weights=scored.weights))
        return objective.metric_of(heuristics.UNSTEADY * mean) or math.inf

    def trial(
        self, candidate: Hyperparameters, is_hopeless: IsHopeless = lambda _: False
    ) -> Outcome:
        engine = MemoryEngine(self.train, self.valid)
        hooks = _TrialHooks(engine, self._unsteady_loss(), is_hopeless)
        schedule = Schedule(
            candidate,
            self.epochs,
            self.train.rows,
            self.valid.rows,
            stops_early=self.stops_early,
            shuffle=self.shuffle,
            negatives_kept=self.negatives_kept,
        )
        trainer = Trainer(
            engine, schedule, lambda: fresh_parameters(self.spec, candidate, self.mean), hooks=hooks
        )
        try:
            trainer.run()
        except DivergedError:
            losses = [*trainer.position.valid_losses, math.inf]
            return Outcome(losses, np.zeros(self.valid.rows), math.inf)
        losses = trainer.position.valid_losses
        return Outcome(losses, hooks.row_losses, losses[trainer.position.best.epoch - 1])

    def compacted(self) -> "TuningSet":
        """The same trials in a table of only the slots that these rows use, which is quicker.

        Rows that collide in the full table collide here too.
        """
        spec, whole = self.spec, Block.join([self.train, self.valid])
        sizes, single_valued = list(spec.sizes), spec.schema.single_valued
        codes = np.ascontiguousarray(whole.records[:, HEADER:].T)
        order = whole.entries[:, FIELD].astype(np.uint16).argsort(kind="stable")
        bounds = whole.entries[order, FIELD].searchsorted(np.arange(len(sizes) + 1))

        def renumbered(field: int, codes: np.ndarray) -> np.ndarray:
            slots = spec.slots_of(field, codes) - spec.regions.starts[field]
            used = np.zeros(sizes[field], bool)
            used[slots] = True
            places = np.cumsum(used, dtype=np.int32)
            sizes[field] = max(int(places[-1]), 1)
            return ((places[slots] - 0.5) * (2.0**32 / sizes[field])).astype(np.uint32)

        for field in range(len(spec.schema.fields)):
            if field < single_valued:
                codes[field] = renumbered(field, codes[field])
            else:
                items = order[bounds[field] : bounds[field + 1]]
                whole.entries[items, CODE] = renumbered(field, whole.entries[items, CODE])
        whole.records[:, HEADER:] = codes.T
        if spec.family.hashes_pairs:
            sizes[-1] = min(sizes[-1], 4 * whole.rows * whole.longest**2)
        return dataclasses.replace(
            self,
            spec=dataclasses.replace(spec, sizes=tuple(sizes)),
            train=whole.part(0, self.train.rows),
            valid=whole.part(self.train.rows, whole.rows),
        )


def beats(candidate: Outcome, incumbent: Outcome, errors: float, gain: float) -> bool:
    """By `gain` of the loss, and by so many standard errors of the rows' paired differences."""
    if not candidate.loss < incumbent.loss * (1 - gain):
        return False
    gains = incumbent.row_losses - candidate.row_losses
    return math.isinf(incumbent.loss) or gains.mean() > errors * gains.std() / len(gains) ** 0.5


def role_selector(
    settings: Settings, threads: int
) -> Callable[[Schema, list[Batch], list[Schema]], list[bool]]:
    """Judge candidate roles by small factorization machines, whatever the model will be."""
    plain = Settings(label=settings.label, loss=settings.loss)
    family = family_named(settings.model)
    if not (family.has_factors or family.hashes_pairs):  # Nothing interacts in the model.
        plain = dataclasses.replace(plain, model=settings.model)

    def judge(incumbent: Schema, batches: list[Batch], candidates: list[Schema]) -> list[bool]:
        def outcome(schema: Schema) -> Outcome | None:
            rows = Block.join(
                [encode(schema.with_target(time=None), b, True).usable for b in batches]
            )
            if rows.rows < 1000 or np.ptp(rows.labels) == 0:
                return None
            stats = DatasetStats(len(schema.fields))
            stats.add(rows)
            spec = with_regions(outline(schema, plain), stats, plain)
            held = np.random.default_rng(0).random(rows.rows) < 0.25
            tuning_set = TuningSet(
                spec, rows.where(~held), rows.where(held), stats.mean, heuristics.ROLE_EPOCHS
            )
            return tuning_set.compacted().trial(default_hyperparameters(spec, stats, plain))

        first, *others = in_order(outcome, [incumbent, *candidates], threads)
        return [
            bool(
                first
                and other
                and beats(other, first, heuristics.LEAST_ROLE_ERRORS, heuristics.LEAST_ROLE_GAIN)
            )
            for other in others
        ]

    return judge
