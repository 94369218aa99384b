"""What one full pass learns about the rows, in a fixed amount of memory."""

import numpy as np

from fmstream.features.schema import Schema
from fmstream.kernels.blocks import SPLIT_KEY, VALUE, WEIGHT, Block
from fmstream.training.data.digest import RowDigest

MOST_SPLIT_KEYS = 1 << 17
RUN = 2000  # Rows. Sorting by label shows as runs this long with far-apart means.


class DatasetStats:
    def __init__(self) -> None:
        self.rows = self.entries = self.skipped = 0
        self.weight = self.mean = self.spread = 0.0
        self.mass = self.energy = 0.0  # The sums of the entries' sizes, and of their squares.
        self.split_keys = np.empty(0, np.float32)  # Of every `tag_step`th row.
        self.key_step = 1
        self.digest = RowDigest()  # Only `update` has it filled.
        self.run_means = (np.inf, -np.inf)  # The least and greatest mean label of a run.

    def add(self, block: Block) -> None:
        if not block.rows:
            return
        part = DatasetStats()
        labels, weights = block.labels, block.column(WEIGHT).astype(np.float64)
        part.rows, part.entries, part.weight = block.rows, len(block.entries), float(weights.sum())
        part.mean = float((labels * weights).sum()) / part.weight
        part.spread = float((weights * (labels - part.mean) ** 2).sum())
        sizes = np.abs(block.entries[:, VALUE].view(np.float32))
        part.mass, part.energy = float(sizes.sum()), float(np.square(sizes, out=sizes).sum())
        part.split_keys = block.column(SPLIT_KEY)[-self.rows % self.key_step :: self.key_step]
        part.key_step = self.key_step
        if block.rows >= RUN:
            means = labels[: block.rows // RUN * RUN].reshape(-1, RUN).mean(axis=1)
            part.run_means = (means.min(), means.max())
        self._absorb(part)

    def merge(self, other: "DatasetStats") -> "DatasetStats":
        self._absorb(other)
        self.digest.merge(other.digest)
        return self

    def _absorb(self, other: "DatasetStats") -> None:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        if weight:
            self.spread += other.spread + gap**2 * self.weight * other.weight / weight
            self.mean += gap * other.weight / weight
        self.rows, self.entries = self.rows + other.rows, self.entries + other.entries
        self.weight, self.energy = weight, self.energy + other.energy
        self.mass, self.skipped = self.mass + other.mass, self.skipped + other.skipped
        step = max(self.key_step, other.key_step)
        self.split_keys = np.concatenate(
            [c.split_keys[:: step // c.key_step] for c in (self, other)]
        )
        self.key_step = step
        while len(self.split_keys) > MOST_SPLIT_KEYS:
            self.split_keys, self.key_step = self.split_keys[::2], self.key_step * 2
        lows, highs = zip(self.run_means, other.run_means, strict=True)
        self.run_means = (min(lows), max(highs))

    def features_per_row(self, schema: Schema) -> float:
        return schema.single_valued + self.entries / self.rows

    @property
    def mean_weight(self) -> float:
        return float(f"{self.weight / self.rows:.3g}")

    @property
    def variance(self) -> float:
        return self.spread / self.weight

    @property
    def is_sorted_by_label(self) -> bool:
        return self.run_means[1] - self.run_means[0] > 1.5 * self.variance**0.5

    def cutoff(self, share: float) -> float:
        """The split key from which on `share` of the rows lie."""
        count = round(len(self.split_keys) * share)
        return float(np.sort(self.split_keys)[-count]) if count else np.inf
