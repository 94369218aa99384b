"""What identifies a set of rows, whatever files and order they come in."""

import numpy as np

from fmstream.kernels.hashed_rows import HashedRows

KEPT = 1 << 14


class RowDigest:
    def __init__(self) -> None:
        self.total = 0  # The sum of the rows' hashes, so that the digests of parts add up.
        self.least = np.empty(0, np.uint64)  # The least hashes: a sample that subsets agree on.

    def add(self, rows: HashedRows) -> None:
        hashes = rows.hashes()
        self._absorb(int(hashes.sum()), hashes)

    def merge(self, other: "RowDigest") -> None:
        self._absorb(other.total, other.least)

    def _absorb(self, total: int, hashes: np.ndarray) -> None:
        self.total, self.least = (self.total + total) % 2**64, np.append(self.least, hashes)
        if len(self.least) > KEPT:
            self.least = np.partition(self.least, KEPT)[:KEPT]
