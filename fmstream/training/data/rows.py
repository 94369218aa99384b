"""Rows that can be passed over many times, a bounded window at a time."""

import contextlib
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DiskFullError, ReadError
from fmstream.features.schema import Schema
from fmstream.files import needing_room
from fmstream.kernels.blocks import HEADER, Block, Renumbering
from fmstream.training.data.spill import Spill

WINDOW_BYTES = 12 << 20  # Unpacked.
STRATA = 384  # Pages in a window.
FEWEST_PAGE_ROWS = 8  # Or the headers of a very wide page's columns would outweigh its rows.
RESERVE = 64 << 20  # Bytes of disk that a spill leaves free, besides room for checkpoints.

Window = Callable[[], Block]


def changed_input(rows: int) -> ReadError:
    return ReadError(
        f"An input has changed: it no longer gives the {rows:,} rows that the run "
        "began with. With no spill, inputs are read in every epoch."
    )


class Rows:
    """Replays a spill or, when there is no room for one, reads the source again."""

    def __init__(self, source: Callable[[], Iterator[Block]], schema: Schema, folder: Path) -> None:
        self._source, self.folder, self._width = source, folder, HEADER + schema.single_valued
        self.spill: Spill | None = None
        self.count = self.size = 0  # The size is in bytes, unpacked.

    def _open_spill(self) -> None:
        self.close()
        words = max(WINDOW_BYTES // 4 // STRATA, FEWEST_PAGE_ROWS * self._width)
        with contextlib.suppress(DiskFullError), needing_room(self.folder):
            self.spill = Spill(self.folder, self._width, words)

    def adopt(self, count: int, size: int, offsets: NDArray[np.int64], checksum: str) -> bool:
        """Take over an earlier run's spill, if it is there and whole."""
        self._open_spill()
        if self.spill and self.spill.adopt(offsets, checksum):
            self.count, self.size = count, size
            return True
        return False

    def fill(self, limit: float, observe: Callable[[Block], int]) -> None:
        """Read the source. `observe` sees each block, and returns the disk to leave free."""
        self._open_spill()
        self._spilling(Spill.clear, limit, 0)
        for block in self._source():
            needed = observe(block) + block.size
            self.count, self.size = self.count + block.rows, self.size + block.size
            self._spilling(functools.partial(Spill.append, block=block), limit, needed)
        self._spilling(Spill.flush, limit, 0)

    def _spilling(self, write: Callable[[Spill], None], limit: float, needed: int) -> None:
        if self.spill:
            with contextlib.suppress(DiskFullError), needing_room(self.folder):
                if needed + RESERVE < shutil.disk_usage(self.folder).free:
                    write(self.spill)
                    if self.spill.size <= limit:
                        return
            self.spill.remove()
            self.spill = None

    @property
    def window_count(self) -> int:
        count = -(-self.size // WINDOW_BYTES)
        return max(1, min(count, self.spill.pages) if self.spill else count)

    def windows(self, seed: int | None, ids: Renumbering, first: int = 0) -> Iterator[Window]:
        """Every row once, in `window_count` windows, in order if there is no seed.

        With a seed the pages are cut into strata, and each window takes one random page of each.
        A window is then a fair sample of the data, however the data is sorted.
        """
        count = self.window_count
        if not self.spill:
            for block in itertools.islice(self._recut(-(-self.count // count)), first, None):
                yield functools.partial(block.renumbered, ids)
            return
        pages = self.spill.pages
        if seed is None:
            for window in range(first, count):
                run = np.arange(window * pages // count, (window + 1) * pages // count)
                yield functools.partial(self.spill.read, run, ids)
            return
        strata = np.arange(-(-pages // count) * count, dtype=np.uint32).reshape(-1, count)
        np.random.default_rng(seed).permuted(strata, axis=1, out=strata)
        for chosen in strata.T[first:]:
            yield functools.partial(self.spill.read, chosen[chosen < pages], ids)

    def _read_again(self) -> Iterator[Block]:
        """The source's rows, which must be as many as `fill` counted."""
        seen = 0
        for block in self._source():
            seen += block.rows
            if seen > self.count:
                break
            yield block
        if seen != self.count:
            raise changed_input(self.count)

    def _recut(self, rows: int) -> Iterable[Block]:
        waiting: list[Block] = []
        for block in self._read_again():
            waiting.append(block)
            while 0 < rows <= sum(part.rows for part in waiting):
                joined = Block.join(waiting)
                yield joined.part(0, rows)
                waiting = [joined.part(rows, joined.rows)]
        if any(part.rows for part in waiting):
            yield Block.join(waiting)

    def blocks(self, ids: Renumbering) -> Iterator[Block]:
        return (window() for window in self.windows(None, ids))

    def sample(self, rows: int, seed: int, ids: Renumbering) -> Block:
        """About `rows` rows from all over, or every row if there are no more."""
        random, share = np.random.default_rng(seed), rows / max(self.count, 1)
        blocks = self.blocks(ids)
        if self.spill and share < 1:
            pages = self.spill.pages
            wanted = min(pages, max(STRATA, round(share * pages)))
            chosen = ((np.arange(wanted) + random.random()) * pages / wanted).astype(np.int64)
            share *= pages / wanted
            runs = np.array_split(chosen, -(-wanted // STRATA))
            blocks = map(functools.partial(self.spill.read, ids=ids), runs)
        thinned = [block.where(random.random(block.rows) < share) for block in blocks]
        return Block.join(thinned or [Block.of(np.empty((0, self._width), np.uint32))])

    def close(self) -> None:
        if self.spill:
            self.spill.close()
