"""Small models trained in memory, to compare one choice with another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmstream.config import Settings
from fmstream.errors import DivergedError
from fmstream.features.encoder import encode
from fmstream.features.schema import Schema
from fmstream.kernels.blocks import Block
from fmstream.models import family_named
from fmstream.parallel import in_order
from fmstream.scoring.metrics import Scored
from fmstream.sources.batch import Batch
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.admission import Admission, Layout, lay_out, memory_for
from fmstream.training.data.counter import IdCounter
from fmstream.training.data.ids import KeyedRows
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import MemoryEngine
from fmstream.training.first_weights import fresh_parameters
from fmstream.training.hyperparameters import default_hyperparameters
from fmstream.training.learner import Batching
from fmstream.training.sizing import completed, outline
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
    train: KeyedRows
    valid: KeyedRows
    memory: int
    mean: float
    epochs: int
    stops_early: bool = True
    shuffle: bool = True
    negatives_kept: tuple[float, float] = (1.0, 1.0)  # In the two blocks.

    _layouts: dict[int, Layout] = dataclasses.field(default_factory=dict, init=False)

    def _first_parameters(self, candidate: Hyperparameters) -> Parameters:
        """Ids are rare by their counts in these rows, as they will be by those in all."""
        least, spec = candidate.min_count, self.spec
        if spec.pair_slots:  # A smaller table, as empty for these rows, is quicker.
            pairs = 4 * self.train.rows * self.train.block.longest**2
            spec = dataclasses.replace(spec, sizes=(*spec.sizes[:-1], min(spec.pair_slots, pairs)))
        if least not in self._layouts:
            admission = Admission(least, self.memory)
            self._layouts[least] = lay_out(spec, self.train.id_counts(), admission)
        return fresh_parameters(spec, self._layouts[least], candidate, self.mean)

    @functools.cached_property
    def _unsteady_loss(self) -> float:
        objective, labels = self.spec.objective, self.train.block.labels
        scores = np.full(len(labels), objective.score_of(float(labels.mean())))
        scored = Scored.of(self.train.block, scores)
        mean = float(np.average(scored.losses(objective), weights=scored.weights))
        return objective.metric_of(heuristics.UNSTEADY * mean) or math.inf

    def trial(
        self, candidate: Hyperparameters, is_hopeless: IsHopeless = lambda _: False
    ) -> Outcome:
        engine = MemoryEngine(self.train, self.valid)
        hooks = _TrialHooks(engine, self._unsteady_loss, is_hopeless)
        schedule = Schedule(
            candidate,
            self.epochs,
            self.train.rows,
            self.valid.rows,
            stops_early=self.stops_early,
            shuffle=self.shuffle,
            negatives_kept=self.negatives_kept,
            batching=Batching.of(self.spec, self.train.rows, self.train.features_per_row),
        )
        trainer = Trainer(engine, schedule, lambda: self._first_parameters(candidate), hooks=hooks)
        try:
            trainer.run()
        except DivergedError:
            losses = [*trainer.position.valid_losses, math.inf]
            return Outcome(losses, np.zeros(self.valid.rows), math.inf)
        losses = trainer.position.valid_losses
        return Outcome(losses, hooks.row_losses, losses[trainer.position.best.epoch - 1])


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
    family, memory = family_named(settings.model), memory_for(plain)
    if not (family.has_factors or family.hashes_pairs):  # Nothing interacts in the model.
        plain = dataclasses.replace(plain, model=settings.model)

    def judge(incumbent: Schema, batches: list[Batch], candidates: list[Schema]) -> list[bool]:
        def outcome(schema: Schema) -> Outcome | None:
            counter = IdCounter(len(schema.fields), memory, keeps_one_offs=True)
            timeless = schema.with_target(time=None)
            block = Block.join(
                [encode(timeless, b, True).usable.block(counter.number) for b in batches]
            )
            if block.rows < 1000 or np.ptp(block.labels) == 0:
                return None
            ids, stats = counter.finish(), DatasetStats()
            rows = KeyedRows(block.renumbered(ids.renumbering()), ids.keys, len(schema.fields))
            stats.add(block)
            spec = completed(outline(schema, plain), stats, np.diff(ids.starts) - 1.0, plain)
            held = np.random.default_rng(0).random(rows.rows) < 0.25
            tuning_set = TuningSet(
                spec,
                rows.where(~held),
                rows.where(held),
                memory,
                stats.mean,
                heuristics.ROLE_EPOCHS,
            )
            return tuning_set.trial(default_hyperparameters(spec, stats, len(ids.keys), plain))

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
