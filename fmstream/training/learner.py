"""Run the training kernel over a block, on as many threads as are worth it."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Block, order_rows
from fmstream.kernels.optimizers import COUNT, OPTIMIZERS
from fmstream.kernels.runtime.memory import APART, aligned_zeros
from fmstream.kernels.training import Exchange, trainer
from fmstream.kernels.updates import NOISE, Extras, StepParameters, scratch_size
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.data.stats import DatasetStats

TEAM_BATCH, SOLO_BATCH = 16, 4
FEATURES_PER_PARTITION, ROWS_FOR_PARTITIONS, MOST_PARTITIONS = 8, 200_000, 16
STARVED = 0.7  # A partition that got less of a core than this held the others up.
LONGEST_REST = 32  # Windows.


class Epoch(NamedTuple):
    """One pass over some rows."""

    seed: int | None  # None keeps their order.
    first_time: bool  # Whether the rows are new to the model, and so add to features' counts.
    cutoff: float = math.inf  # Rows keyed at or above it are left out.
    negatives_kept: float = 1.0
    rate_scale: tuple[float, float] = (
        1.0,
        heuristics.FINAL_RATE_SCALE,
    )  # Multiplies the rates at the start and the end.
    held: bool = False  # Pass over the validation rows instead.

    @staticmethod
    def of(number: int, seed: int, shuffle: bool, **rest: Any) -> "Epoch":
        """Rates decay during a shuffled epoch. In time order the newest rows deserve no less."""
        drawn = int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) >> 1
        rate_scale = (1.0, heuristics.FINAL_RATE_SCALE if shuffle else 1.0)
        return Epoch(drawn if shuffle else None, number == 0, rate_scale=rate_scale, **rest)

    def rate_scale_at(self, share: float) -> float:
        return float(np.interp(share, (0, 1), self.rate_scale))

    def order(self, block: Block, window: int) -> NDArray[np.int64]:
        order = np.empty(block.rows, np.int64)
        seed = -1 if self.seed is None else self.seed + window
        return order[: order_rows(block, block.rows, self.cutoff, seed, order)]


class Learned(NamedTuple):
    rows: int = 0
    loss: float = 0.0  # Summed, in the units in which the model learns.

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.rows, 1)

    @property
    def is_wild(self) -> bool:
        # The allowance is for the squared errors of a few outlying labels.
        return not self.loss <= heuristics.WILD_LOSS * (self.rows + 100)

    def plus(self, other: "Learned") -> "Learned":
        return Learned(self.rows + other.rows, self.loss + other.loss)


def partitions_for(
    spec: ModelSpec, hyperparameters: Hyperparameters, stats: DatasetStats, threads: int
) -> int:
    """Partitions learn from scores some dozens of rows old, which only adaptive rates take well."""
    if not (spec.family.splits and OPTIMIZERS[hyperparameters.optimizer].adaptive):
        return 1
    features = spec.schema.single_valued + stats.entries / stats.rows
    work = features * max(1, spec.family.stride / 16) if spec.rank else features / 2
    most = min(threads, MOST_PARTITIONS, int(features), int(work // FEATURES_PER_PARTITION))
    return max(1, most) if stats.rows >= ROWS_FOR_PARTITIONS else 1


class Learner:
    def __init__(
        self,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        partitions: int = 1,
        threads: int = 1,
        peers: int = 1,
    ) -> None:
        spec, family = parameters.spec, parameters.spec.family
        self.parameters, self.hyperparameters, self.partitions, self.peers = (
            parameters,
            hyperparameters,
            partitions,
            peers,
        )
        self._kernel = trainer(
            family, spec.objective, hyperparameters.optimizer, hyperparameters.lasso
        )
        # Each factor is the sum of two of these.
        noise = (
            np.random.default_rng(hyperparameters.seed).random(NOISE + family.stride, np.float32)
            - 0.5
        )
        noise *= hyperparameters.first_factors * math.sqrt(6)
        factor = np.arange(family.stride)
        used = (factor % max(family.width, 1) < spec.rank) & (factor < family.width * family.groups)
        self._extras = Extras(
            parameters.bias, parameters.buffers["carried"], noise, used.astype(np.float32)
        )
        batch = TEAM_BATCH if partitions > 1 else SOLO_BATCH if family.sums_size <= 256 else 1
        ring = 4 * batch if partitions > 1 else batch
        self._exchange = Exchange(
            sums=aligned_zeros(partitions * ring * family.sums_size, np.float32),
            terms=aligned_zeros(partitions * ring, np.float32),
            factor_gradients=aligned_zeros(
                partitions * (batch + APART) * family.gradients_size, np.float32
            ),
            batches=aligned_zeros(partitions * 4 * APART, np.float32),
            loss_gradients=aligned_zeros(partitions * ring, np.float32),
            published=aligned_zeros(partitions * APART, np.int64),
            losses=aligned_zeros(partitions * APART, np.float64),
            partitions=partitions,
            batch=batch,
            lag=int(partitions > 1),
            ring=ring,
        )
        self._team = ThreadPoolExecutor(partitions - 1) if threads >= partitions > 1 else None
        self._resting, self._next_rest = 0, 1

    def learn(
        self,
        block: Block,
        order: NDArray[np.int64],
        epoch: Epoch,
        span: tuple[float, float] = (0, 1),
    ) -> Learned:
        """Learn these rows of the block, which lie in this span of the pass."""
        spec, hyperparameters, exchange = self.parameters.spec, self.hyperparameters, self._exchange
        start, end = map(epoch.rate_scale_at, span)
        step_parameters = StepParameters(
            rate=hyperparameters.learning_rate,
            linear_rate=hyperparameters.linear_learning_rate,
            l2=hyperparameters.l2,
            linear_l2=hyperparameters.linear_l2,
            rare_l2=hyperparameters.rare_l2,
            l1=hyperparameters.l1,
            group_lasso=hyperparameters.group_lasso,
            # Zero is a local minimum for the factors: in full from the start, none would leave it.
            onset=float(self.parameters.bias[COUNT]) / hyperparameters.epoch_rows,
            ramp=1 / hyperparameters.epoch_rows,
            rate_scale=start,
            decay=(start - end) / max(len(order), 1),
            counting=float(epoch.first_time),
            peers=float(self.peers),
            label_shift=spec.label_shift,
            label_shift_rest=spec.label_shift - float(np.float32(spec.label_shift)),
            label_scale=1 / spec.label_scale,
            weight_scale=1 / (hyperparameters.mean_weight * hyperparameters.loss_unit),
            score_offset=-math.log(epoch.negatives_kept),
        )
        exchange.published[:], exchange.losses[:] = 0, 0
        stages = spec.stage_for(block, self.partitions)
        scratch = aligned_zeros(self.partitions * scratch_size(stages.capacity), np.float32)
        shared = (
            self.parameters.weights,
            self._extras,
            spec.regions,
            step_parameters,
            block,
            order,
            len(order),
        )

        def partitions(first: int, last: int) -> Callable[[], int]:
            return self._kernel.bind(*shared, stages, scratch, exchange, first, last)

        if self._team and not self._resting:
            self._run_together(
                self._team,
                [partitions(partition, partition + 1) for partition in range(self.partitions)],
            )
        else:
            partitions(0, self.partitions)()
            self._resting = max(0, self._resting - 1)
        self.parameters.bias[COUNT] += len(order)
        return Learned(len(order), float(exchange.losses.sum()))

    def _run_together(self, team: ThreadPoolExecutor, calls: list[Callable[[], int]]) -> None:
        """On a busy machine partitions wait for each other, so one thread takes over for a while.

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
