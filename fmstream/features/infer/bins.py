"""Where to cut a column of numbers."""

import numpy as np
from numpy.typing import NDArray

from fmstream.features.numbers import Floats
from fmstream.kernels.hashing import MOST_EDGES

FEWEST_BINS, MOST_BINS = 8, 48
TAIL_ROWS = 40  # The fewest rows of the sample that get a tail bin of their own.


class Distribution:
    """A sample's finite values, with the labels' residuals summed for each distinct one."""

    def __init__(self, numbers: Floats, residuals: Floats) -> None:
        finite = np.flatnonzero(np.isfinite(numbers))
        order = finite[numbers[finite].argsort()]
        self.sorted = numbers[order]
        starts = np.flatnonzero(np.diff(self.sorted, prepend=-np.inf) > 0)
        self.values, self.counts = self.sorted[starts], np.diff(starts, append=len(order))
        self.sums = np.add.reduceat(residuals[order], starts) if len(order) else np.zeros(0)
        self.variance = max(float(residuals[order].var()) if len(order) else 0.0, 1e-300)

    def quantile(self, share: float) -> float:
        return float(self.sorted[int(share * (len(self.sorted) - 1))])

    def starts(self, bins: int) -> NDArray[np.int64]:
        """The first distinct value of each bin.

        Bins hold equal numbers of rows, except that a frequent value stands alone and that
        the top bin is halved again and again, which keeps rare large values apart.
        """
        if len(self.values) <= bins:
            return np.arange(len(self.values))
        share = self.counts.sum() / bins
        for _ in range(8):  # A frequent value takes one bin, however frequent it is.
            share = np.minimum(self.counts, share).sum() / bins
        mass = np.cumsum(np.minimum(self.counts, share))
        tails = share / 2.0 ** np.arange(1, 6)
        marks = np.append(np.arange(1, bins) * share, mass[-1] - tails[tails >= TAIL_ROWS])
        frequent = np.flatnonzero(self.counts >= share)
        starts = np.concatenate([[0], frequent, frequent + 1, mass.searchsorted(marks, "right")])
        starts = np.unique(starts[starts < len(self.values)])
        return starts if len(starts) <= MOST_EDGES + 1 else self.starts(bins * 3 // 4)

    def explained(self, starts: NDArray[np.int64]) -> float:
        """The chi-square of the label against these groups of values."""
        sums, counts = np.add.reduceat(self.sums, starts), np.add.reduceat(self.counts, starts)
        return float(((sums**2 / counts).sum() - sums.sum() ** 2 / counts.sum()) / self.variance)

    def edges(self, rows: int) -> tuple[float, ...]:
        """As many bins as `rows` rows can fill; more where the label shows finer structure."""
        if len(self.values) < 2:
            return ()
        bins = int(np.clip(2 ** round(np.log2(rows ** (1 / 3) / 3)), FEWEST_BINS, MOST_BINS))
        choices = [self.starts(n) for n in sorted({min(bins << k, MOST_BINS) for k in range(4)})]
        # Akaike's criterion, a little stricter.
        starts = max(choices, key=lambda starts: self.explained(starts) - 2.5 * len(starts))[1:]
        # Midway between two values, so that float32 and text copies of each fall on one side.
        return tuple((self.values[starts - 1] / 2 + self.values[starts] / 2).tolist())
