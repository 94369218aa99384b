"""Run the training kernel over a block, on as many threads as are worth it."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.batch_parts import Workspace, scratch_size, shared_size
from fmstream.kernels.blocks import ENTRY, HEADER, ID, Block
from fmstream.kernels.gradients import Gathered, Gradients
from fmstream.kernels.optimizers import COUNT, HEAD
from fmstream.kernels.runtime.memory import APART, aligned_zeros
from fmstream.kernels.training import RING, by_features, by_rows
from fmstream.kernels.updates import StepParameters
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.epoch import Epoch, Learned

# Work is counted in updates of one feature's 16 factors.
LEAST_PARTITION_WORK = 1200  # In a batch. Less would not pay for meeting the other partitions.
MOST_BATCH_WORK = 400_000  # More would not stay in the cache.
LISTED_FEATURES = 16  # A guess at those in a row's lists.
COLD_COST = 4  # Of a feature that is not hot, against one that is.
HOT_SAMPLE = 256  # Rows.
HOT_BAR = 0.5  # A hot slot occurs so often in a batch, for each copy of its entry.
STARVED = 0.7  # A partition that got less of a core than this held the others up.
LONGEST_REST = 32  # Windows.


class Batching(NamedTuple):
    rows: int = 1
    partitions: int = 1

    @staticmethod
    def of(spec: ModelSpec, rows: int, features: float, threads: int = 1) -> "Batching":
        """For an epoch of so many rows, each of so many features."""
        work = heuristics.ROW_WORK + spec.family.work_per_row(features)
        batch = min(
            rows // heuristics.BATCHES_IN_EPOCH, heuristics.MOST_BATCH_ROWS, MOST_BATCH_WORK / work
        )
        batch = int(max(batch, min(heuristics.FEWEST_BATCH_ROWS, 1 + rows // 100)))
        return Batching(
            batch, int(max(1, min(threads, batch, batch * work // LEAST_PARTITION_WORK)))
        )

    def shared_by(self, shards: int) -> "Batching":
        """Each shard's epoch is shorter, and needs as many steps."""
        rows = max(self.rows // shards, min(self.rows, heuristics.FEWEST_BATCH_ROWS))
        return Batching(rows, min(self.partitions, rows))


def _hot_slots(block: Block, batch_rows: int, copies: int) -> int:
    """How many of the first slots occur so often that it pays to sum them as they come."""
    step = max(1, block.rows // HOT_SAMPLE)
    slots = np.append(block.records[::step, HEADER:], block.entries[::step, ID])
    # Level n holds the slots from APART << (n - 1) up to APART << n.
    occurrences = np.bincount(np.frexp(slots // APART)[1], minlength=1)
    lengths = APART << np.maximum(np.arange(len(occurrences)) - 1, 0)
    in_batch = occurrences / lengths * batch_rows * step / max(block.rows, 1)
    paying = np.flatnonzero(in_batch >= HOT_BAR * copies)
    return APART << int(paying[-1]) if len(paying) else 0


def _field_shares(block: Block, hot: int, partitions: int) -> NDArray[np.int64]:
    """Where each partition's single-valued fields start, so that all have about equal work."""
    slots = block.records[:: max(1, block.rows // HOT_SAMPLE), HEADER:]
    costs = len(slots) + (COLD_COST - 1) * (slots >= hot).sum(axis=0)
    middles = np.cumsum(costs) - costs / 2
    return middles.searchsorted(np.linspace(0, costs.sum(), partitions + 1)).astype(np.int64)


class Learner:
    def __init__(
        self,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        batching: Batching,
        threads: int = 1,
        peers: int = 1,
    ) -> None:
        spec, partitions = parameters.spec, batching.partitions
        self.parameters, self.hyperparameters = parameters, hyperparameters
        self.batching, self.peers = batching, peers
        # Each partition reads the sums of all the others, so it must have more features than that.
        features = spec.schema.single_valued + LISTED_FEATURES * spec.family.sparse
        self._by_features = spec.family.has_small_sums and 1 < partitions**2 <= features
        self._kernel = (by_features if self._by_features else by_rows)(
            spec.family, spec.objective, hyperparameters.optimizer, hyperparameters.lasso
        )
        self._threads = min(threads, partitions)
        self._team = ThreadPoolExecutor(self._threads - 1) if self._threads > 1 else None
        self._resting, self._next_rest = 0, 1
        self._arrays: dict[str, NDArray[Any]] = {}

    def _each(self, name: str, size: int, dtype: Any = np.float32) -> NDArray[Any]:
        """Room for `size` items for each partition, kept from block to block."""
        size *= self.batching.partitions
        if name not in self._arrays or len(self._arrays[name]) < size:
            self._arrays[name] = aligned_zeros(size + size // 4, dtype)
        return self._arrays[name]

    def _buffers(self, block: Block) -> tuple[Gradients, Workspace]:
        spec, (batch, partitions) = self.parameters.spec, self.batching
        family, copies = spec.family, 1 if self._by_features else partitions
        rows = -(-batch // copies)
        cold = rows * int(family.steps_per_row(block.longest))
        if not family.hashes_pairs:  # One long row does not make all rows long.
            cold = min(cold, rows * (block.width - HEADER) + len(block.entries))
        hot = _hot_slots(block, batch, copies)
        capacity = (hot + cold + APART) // APART * APART
        ends = self._each("ends", APART, np.int64)
        heads, factors = (
            self._each("heads", capacity * HEAD),
            self._each("factors", capacity * family.stride),
        )
        gradients = Gradients(
            heads,
            factors,
            self._each("slots", capacity, np.uint32),
            ends,
            capacity,
            hot,
            partitions,
        )
        listed = copies * capacity
        room = (spec.room_for_pairs(block) + ENTRY * block.longest) // APART * APART + 2 * APART
        gathered = Gathered(
            self._each("listed slots", listed, np.uint32),
            self._each("listed entries", listed, np.uint32),
            self._each("places", 5 * listed, np.uint32),
        )
        return gradients, Workspace(
            scratch=self._each("scratch", scratch_size(family)),
            room=self._each("room", room, np.uint32),
            room_size=room,
            shared=self._each("shared", shared_size(family)),
            gathered=gathered,
            gathered_size=listed,
            published=aligned_zeros(partitions * APART, np.int64),
            losses=aligned_zeros(partitions * APART, np.float64),
            bias=self.parameters.bias,
            carried=self.parameters.buffers["carried"],
            fields=_field_shares(block, hot, partitions),
            sums=self._each("sums", RING * family.sums_size * self._by_features),
            terms=self._each("terms", RING),
        )

    def _step_parameters(
        self, epoch: Epoch, span: tuple[float, float], rows: int
    ) -> StepParameters:
        spec, used = self.parameters.spec, self.hyperparameters
        start, end = map(epoch.rate_scale_at, span)
        return StepParameters(
            rate=used.learning_rate,
            linear_rate=used.linear_learning_rate,
            l2=used.l2,
            linear_l2=used.linear_l2,
            rare_l2=used.rare_l2,
            l1=used.l1,
            group_lasso=used.group_lasso,
            # Zero is a local minimum for the factors: in full from the start, none would leave it.
            onset=float(self.parameters.bias[COUNT]) / used.epoch_rows,
            ramp=1 / used.epoch_rows,
            rate_scale=start,
            decay=(start - end) / max(rows, 1),
            damping=heuristics.DAMPING,
            factor_damping=heuristics.FACTOR_DAMPING,
            counting=float(epoch.first_time),
            peers=float(self.peers),
            label_shift=spec.label_shift,
            label_shift_rest=spec.label_shift - float(np.float32(spec.label_shift)),
            label_scale=1 / spec.label_scale,
            weight_scale=1 / (used.mean_weight * used.loss_unit),
            score_offset=-math.log(epoch.negatives_kept),
        )

    def learn(
        self,
        block: Block,
        order: NDArray[np.int64],
        epoch: Epoch,
        span: tuple[float, float] = (0, 1),
    ) -> Learned:
        """Learn these rows of the block, which lie in this span of the epoch."""
        parameters, (batch, partitions) = self.parameters, self.batching
        gradients, work = self._buffers(block)
        step = self._step_parameters(epoch, span, len(order))
        threads = 1 if self._resting else self._threads
        bounds = [partitions * thread // threads for thread in range(threads + 1)]
        calls = [
            self._kernel.bind(
                parameters.weights,
                step,
                block,
                order,
                len(order),
                batch,
                gradients,
                work,
                first,
                last,
            )
            for first, last in itertools.pairwise(bounds)
        ]
        if self._team and threads > 1:
            self._run_together(self._team, calls)
        else:
            calls[0]()
            self._resting = max(0, self._resting - 1)
        parameters.bias[COUNT] += len(order)
        return Learned(len(order), float(work.losses.sum()))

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
