"""One pass over some rows, and what came of it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Block, order_rows
from fmstream.training import heuristics


class Epoch(NamedTuple):
    seed: int = 0
    shuffle: bool = False
    first_time: bool = True  # Whether the rows are new to the model.
    cutoff: float = math.inf  # Rows keyed at or above it are left out.
    negatives_kept: float = 1.0
    rate_scale: tuple[float, float] = (1.0, 1.0)  # Multiplies the rates at the start and the end.
    held: bool = False  # Pass over the validation rows instead.

    @staticmethod
    def of(number: int, seed: int, shuffle: bool, **rest: Any) -> "Epoch":
        """Rates decay during a shuffled epoch. In time order the newest rows deserve no less."""
        drawn = int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) >> 1
        rate_scale = (1.0, heuristics.FINAL_RATE_SCALE if shuffle else 1.0)
        return Epoch(drawn, shuffle, number == 0, rate_scale=rate_scale, **rest)

    def rate_scale_at(self, share: float) -> float:
        start, end = self.rate_scale
        return start + (end - start) * share

    def order(self, block: Block, window: int) -> NDArray[np.int64]:
        order = np.empty(block.rows, np.int64)
        seed = self.seed + window if self.shuffle else -1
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
