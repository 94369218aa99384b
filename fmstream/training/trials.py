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
from fmstream.model.design import Design
from fmstream.model.metrics import Scored
from fmstream.parallel import in_order
from fmstream.sources.batch import Batch
from fmstream.training.census import Census
from fmstream.training.learner import Learner, Pass
from fmstream.training.recipe import Recipe, default_recipe, fresh_table
from fmstream.training.sizing import designed, outline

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
class Bench:
    """Rows to train on and rows to judge by."""

    design: Design
    train: Block
    valid: Block
    mean: float
    epochs: int
    stops_early: bool = True
    shuffle: bool = True
    negatives_kept: tuple[float, float] = (1.0, 1.0)  # In the two blocks.

    def trial(
        self, recipe: Recipe, hopeless: Callable[[list[float]], bool] = lambda _: False
    ) -> Outcome:
        learner = Learner(fresh_table(self.design, recipe, self.mean), recipe)
        binary = self.design.binary
        best = Outcome([], np.zeros(self.valid.rows), math.inf)
        for epoch in range(self.epochs):
            walk = Pass.of(epoch, recipe.seed, self.shuffle, negatives_kept=self.negatives_kept[0])
            learned = learner.learn(self.train, walk.order(self.train, 0), walk)
            if not learned.loss < UNSTEADY * learned.rows:
                return Outcome([*best.losses, math.inf], best.row_losses, math.inf)
            scores = learner.table.scorer.scores(self.valid)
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

    def compacted(self) -> "Bench":
        """The same trials in a table of only the slots that these rows use, which is quicker.

        Rows that collide in the full table collide here too.
        """
        design, whole = self.design, Block.join([self.train, self.valid])
        sizes, dense = list(design.sizes), design.schema.dense
        codes = np.ascontiguousarray(whole.records[:, HEADER:].T)
        order = whole.entries[:, FIELD].astype(np.uint16).argsort(kind="stable")
        bounds = whole.entries[order, FIELD].searchsorted(np.arange(len(sizes) + 1))

        def renumbered(field: int, codes: np.ndarray) -> np.ndarray:
            slots = design.slots_of(field, codes) - design.regions.starts[field]
            used = np.zeros(sizes[field], bool)
            used[slots] = True
            places = np.cumsum(used, dtype=np.int32)
            sizes[field] = max(int(places[-1]), 1)
            return ((places[slots] - 0.5) * (2.0**32 / sizes[field])).astype(np.uint32)

        for field in range(len(design.schema.fields)):
            if field < dense:
                codes[field] = renumbered(field, codes[field])
            else:
                items = order[bounds[field] : bounds[field + 1]]
                whole.entries[items, CODE] = renumbered(field, whole.entries[items, CODE])
        whole.records[:, HEADER:] = codes.T
        if design.shape.pairs:
            sizes[-1] = min(sizes[-1], 4 * whole.rows * whole.longest**2)
        return dataclasses.replace(
            self,
            design=dataclasses.replace(design, sizes=tuple(sizes)),
            train=whole.part(0, self.train.rows),
            valid=whole.part(self.train.rows, whole.rows),
        )


def beats(rival: Outcome, incumbent: Outcome, errors: float, gain: float) -> bool:
    """By `gain` of the loss, and by so many standard errors of the rows' paired differences."""
    if not rival.loss < incumbent.loss * (1 - gain):
        return False
    gains = incumbent.row_losses - rival.row_losses
    return math.isinf(incumbent.loss) or gains.mean() > errors * gains.std() / len(gains) ** 0.5


def referee(
    settings: Settings, threads: int
) -> Callable[[Schema, list[Batch], list[Schema]], list[bool]]:
    """Judge rival roles by small factorization machines, whatever the model will be."""
    plain = Settings(label=settings.label, loss=settings.loss)
    if settings.model == "linear":
        plain = dataclasses.replace(plain, model="linear")

    def judge(incumbent: Schema, batches: list[Batch], rivals: list[Schema]) -> list[bool]:
        def outcome(schema: Schema) -> Outcome | None:
            rows = Block.join(
                [encode(schema.with_target(time=None), b, True).usable for b in batches]
            )
            if rows.rows < 1000 or np.ptp(rows.column(LABEL)) == 0:
                return None
            census = Census(len(schema.fields))
            census.add(rows)
            design = designed(outline(schema, plain), census, plain)
            held = np.random.default_rng(0).random(rows.rows) < 0.25
            bench = Bench(design, rows.where(~held), rows.where(held), census.mean, ROLE_EPOCHS)
            return bench.compacted().trial(default_recipe(design, census, plain))

        first, *others = in_order(outcome, [incumbent, *rivals], threads)
        return [bool(first and other and beats(other, first, CLEARLY, 1e-3)) for other in others]

    return judge
