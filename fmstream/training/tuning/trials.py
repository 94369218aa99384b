"""Small models trained in memory, to compare one choice with another."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmstream.config import Settings
from fmstream.features.encoder import encode
from fmstream.features.schema import Schema
from fmstream.kernels.blocks import CODE, FIELD, HEADER, LABEL, Block
from fmstream.parallel import in_order
from fmstream.scoring.metrics import Scored
from fmstream.sources.batch import Batch
from fmstream.state.spec import ModelSpec
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import (
    Hyperparameters,
    default_hyperparameters,
    fresh_parameters,
)
from fmstream.training.learner import Epoch, Learner
from fmstream.training.sizing import outline, with_regions

PATIENCE = 2
LEAST_GAIN = 5e-5  # Of the loss, for an epoch to count as progress.
UNSTEADY = 1.5  # A mean training loss well above any constant's: too near to divergence to choose.
ROLE_EPOCHS = 8
CLEARLY = 3.0  # Standard errors.


def has_stalled(losses: list[float]) -> bool:
    """Whether the last epochs brought nothing, or the last one did plain harm."""
    if len(losses) > 1 and losses[-1] > 1.01 * min(losses):
        return True
    earlier, recent = losses[:-PATIENCE], losses[-PATIENCE:]
    return bool(earlier) and min(recent) > min(earlier) * (1 - LEAST_GAIN)


class Outcome(NamedTuple):
    losses: list[float]  # After each epoch.
    row_losses: np.ndarray  # Of the best epoch, weighted.
    loss: float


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

    def trial(
        self,
        hyperparameters: Hyperparameters,
        hopeless: Callable[[list[float]], bool] = lambda _: False,
    ) -> Outcome:
        learner = Learner(fresh_parameters(self.spec, hyperparameters, self.mean), hyperparameters)
        binary = self.spec.binary
        best = Outcome([], np.zeros(self.valid.rows), math.inf)
        for number in range(self.epochs):
            epoch = Epoch.of(
                number, hyperparameters.seed, self.shuffle, negatives_kept=self.negatives_kept[0]
            )
            learned = learner.learn(self.train, epoch.order(self.train, 0), epoch)
            if not learned.loss < UNSTEADY * learned.rows:
                return Outcome([*best.losses, math.inf], best.row_losses, math.inf)
            scores = learner.parameters.scorer.scores(self.valid)
            with np.errstate(all="ignore"):
                scored = Scored.of(self.valid, scores, self.negatives_kept[1])
                row_losses = scored.losses(binary) * (scored.weights / scored.weights.mean())
                loss = float(row_losses.mean() ** (1 if binary else 0.5))
            best.losses.append(loss if math.isfinite(loss) else math.inf)
            if best.losses[-1] < best.loss or not self.stops_early:
                best = Outcome(best.losses, row_losses, best.losses[-1])
            if (self.stops_early and has_stalled(best.losses)) or not math.isfinite(loss):
                break
            if hopeless(best.losses):
                break
        return best

    def compacted(self) -> "TuningSet":
        """The same trials in a table of only the slots that these rows use, which is quicker.

        Rows that collide in the full table collide here too.
        """
        spec, whole = self.spec, Block.join([self.train, self.valid])
        sizes, dense = list(spec.sizes), spec.schema.dense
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
            if field < dense:
                codes[field] = renumbered(field, codes[field])
            else:
                items = order[bounds[field] : bounds[field + 1]]
                whole.entries[items, CODE] = renumbered(field, whole.entries[items, CODE])
        whole.records[:, HEADER:] = codes.T
        if spec.shape.pairs:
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
    """Judge rival roles by small factorization machines, whatever the model will be."""
    plain = Settings(label=settings.label, loss=settings.loss)
    if settings.model == "linear":
        plain = dataclasses.replace(plain, model="linear")

    def judge(incumbent: Schema, batches: list[Batch], candidates: list[Schema]) -> list[bool]:
        def outcome(schema: Schema) -> Outcome | None:
            rows = Block.join(
                [encode(schema.with_target(time=None), b, True).usable for b in batches]
            )
            if rows.rows < 1000 or np.ptp(rows.column(LABEL)) == 0:
                return None
            stats = DatasetStats(len(schema.fields))
            stats.add(rows)
            spec = with_regions(outline(schema, plain), stats, plain)
            held = np.random.default_rng(0).random(rows.rows) < 0.25
            tuning_set = TuningSet(
                spec, rows.where(~held), rows.where(held), stats.mean, ROLE_EPOCHS
            )
            return tuning_set.compacted().trial(default_hyperparameters(spec, stats, plain))

        first, *others = in_order(outcome, [incumbent, *candidates], threads)
        return [bool(first and other and beats(other, first, CLEARLY, 1e-3)) for other in others]

    return judge
