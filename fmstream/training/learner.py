"""Run the training kernel over a block, on as many threads as are worth it."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Block, order_rows
from fmstream.kernels.memory import APART, aligned_zeros
from fmstream.kernels.optimizers import COUNT, OPTIMIZERS
from fmstream.kernels.training import Exchange, trainer
from fmstream.kernels.updates import NOISE, Extras, Pace, scratch_size
from fmstream.model.design import Design
from fmstream.model.table import Table
from fmstream.training.census import Census
from fmstream.training.recipe import Recipe

TEAM_BATCH, SOLO_BATCH = 16, 4
FEATURES_PER_LANE, ROWS_FOR_LANES, MOST_LANES = 8, 200_000, 16
STARVED = 0.7  # A lane that got less of a core than this held the others up.
LONGEST_REST = 32  # Windows.
COOLEST = 0.05
WILD_LOSS = 25  # A mean loss that only a diverging model has: a constant's is below 1.


class Pass(NamedTuple):
    """One pass over some rows."""

    seed: int | None  # None keeps their order.
    first_time: bool  # Whether the rows are new to the model, and so add to features' counts.
    cutoff: float = math.inf  # Rows tagged at or above it are left out.
    negatives_kept: float = 1.0
    warmth: tuple[float, float] = (1.0, COOLEST)  # Multiplies the rates at the start and the end.
    held: bool = False  # Pass over the validation rows instead.

    @staticmethod
    def of(epoch: int, seed: int, shuffle: bool, **rest: Any) -> "Pass":
        """Rates cool during a shuffled epoch. In time order the newest rows deserve no less."""
        drawn = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]) >> 1
        warmth = (1.0, COOLEST if shuffle else 1.0)
        return Pass(drawn if shuffle else None, epoch == 0, warmth=warmth, **rest)

    def warmth_at(self, share: float) -> float:
        return float(np.interp(share, (0, 1), self.warmth))

    def order(self, block: Block, window: int) -> NDArray[np.int64]:
        order = np.empty(block.rows, np.int64)
        seed = -1 if self.seed is None else self.seed + window
        return order[: order_rows(block, block.rows, self.cutoff, seed, order)]


class Learned(NamedTuple):
    rows: int = 0
    loss: float = 0.0  # Summed, in the units in which the model learns.

    @property
    def is_wild(self) -> bool:
        # The allowance is for the squared errors of a few outlying labels.
        return not self.loss <= WILD_LOSS * (self.rows + 100)

    def plus(self, other: "Learned") -> "Learned":
        return Learned(self.rows + other.rows, self.loss + other.loss)


def lanes_for(design: Design, recipe: Recipe, census: Census, threads: int) -> int:
    """Lanes learn from scores some dozens of rows old, which only adaptive rates take well."""
    if not (design.shape.splits and OPTIMIZERS[recipe.optimizer].adaptive):
        return 1
    features = design.schema.dense + census.entries / census.rows
    work = features * max(1, design.shape.stride / 16) if design.rank else features / 2
    most = min(threads, MOST_LANES, int(features), int(work // FEATURES_PER_LANE))
    return max(1, most) if census.rows >= ROWS_FOR_LANES else 1


class Learner:
    def __init__(
        self, table: Table, recipe: Recipe, lanes: int = 1, threads: int = 1, peers: int = 1
    ) -> None:
        design, shape = table.design, table.design.shape
        self.table, self.recipe, self.lanes, self.peers = table, recipe, lanes, peers
        self._kernel = trainer(shape, design.loss, recipe.optimizer, recipe.lasso)
        # Each factor is the sum of two of these.
        noise = np.random.default_rng(recipe.seed).random(NOISE + shape.stride, np.float32) - 0.5
        noise *= recipe.first_factors * math.sqrt(6)
        factor = np.arange(shape.stride)
        used = (factor % max(shape.rank, 1) < design.rank) & (factor < shape.rank * shape.groups)
        self._extras = Extras(table.bias, table.carried, noise, used.astype(np.float32))
        batch = TEAM_BATCH if lanes > 1 else SOLO_BATCH if shape.message <= 256 else 1
        ring = 4 * batch if lanes > 1 else batch
        self._exchange = Exchange(
            messages=aligned_zeros(lanes * ring * shape.message, np.float32),
            terms=aligned_zeros(lanes * ring, np.float32),
            pulls=aligned_zeros(lanes * (batch + APART) * shape.pulls, np.float32),
            slopes=aligned_zeros(lanes * ring, np.float32),
            published=aligned_zeros(lanes * APART, np.int64),
            losses=aligned_zeros(lanes * APART, np.float64),
            lanes=lanes,
            batch=batch,
            lag=int(lanes > 1),
            ring=ring,
        )
        self._team = ThreadPoolExecutor(lanes - 1) if threads >= lanes > 1 else None
        self._resting, self._next_rest = 0, 1

    def learn(
        self, block: Block, order: NDArray[np.int64], walk: Pass, span: tuple[float, float] = (0, 1)
    ) -> Learned:
        """Learn these rows of the block, which lie in this span of the pass."""
        design, recipe, exchange = self.table.design, self.recipe, self._exchange
        start, end = map(walk.warmth_at, span)
        pace = Pace(
            rate=recipe.learning_rate,
            linear_rate=recipe.linear_learning_rate,
            l2=recipe.l2,
            linear_l2=recipe.linear_l2,
            rare_l2=recipe.rare_l2,
            l1=recipe.l1,
            group_lasso=recipe.group_lasso,
            # Zero is a local minimum for the factors: in full from the start, none would leave it.
            onset=float(self.table.bias[COUNT]) / recipe.epoch_rows,
            ramp=1 / recipe.epoch_rows,
            warmth=start,
            cooling=(start - end) / max(len(order), 1),
            counting=float(walk.first_time),
            peers=float(self.peers),
            label_shift=design.label_shift,
            label_scale=1 / design.label_scale,
            weight_scale=1 / recipe.mean_weight,
            score_offset=-math.log(walk.negatives_kept),
        )
        exchange.published[:], exchange.losses[:] = 0, 0
        stages = design.stage_for(block, self.lanes)
        scratch = aligned_zeros(self.lanes * scratch_size(stages.capacity), np.float32)
        shared = (self.table.weights, self._extras, design.regions, pace, block, order, len(order))

        def lanes(first: int, last: int) -> Callable[[], int]:
            return self._kernel.bind(*shared, stages, scratch, exchange, first, last)

        if self._team and not self._resting:
            self._run_together(self._team, [lanes(lane, lane + 1) for lane in range(self.lanes)])
        else:
            lanes(0, self.lanes)()
            self._resting = max(0, self._resting - 1)
        self.table.bias[COUNT] += len(order)
        return Learned(len(order), float(exchange.losses.sum()))

    def _run_together(self, team: ThreadPoolExecutor, calls: list[Callable[[], int]]) -> None:
        """On a busy machine lanes wait for each other, so one thread takes over for a while.

        That changes the speed, and not one bit of the result.
        """

        def cpu_seconds(call: Callable[[], int]) -> float:
            started = time.thread_time()
            call()
            return time.thread_time() - started

        started = time.perf_counter()
        others = [team.submit(cpu_seconds, call) for call in calls[1:]]
        least = min([cpu_seconds(calls[0]), *(other.result() for other in others)])
        if least < STARVED * (time.perf_counter() - started):
            self._resting, self._next_rest = self._next_rest, min(2 * self._next_rest, LONGEST_REST)
        else:
            self._next_rest = max(1, self._next_rest // 2)

    def close(self) -> None:
        if self._team:
            self._team.shutdown()
