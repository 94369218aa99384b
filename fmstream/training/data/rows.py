"""Rows that can be passed over many times, a bounded window at a time."""

import contextlib
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from fmstream.errors import DiskFullError, ReadError
from fmstream.features.schema import Schema
from fmstream.files import needing_room
from fmstream.kernels.blocks import HEADER, Block
from fmstream.training.data.spill import Spill

WINDOW_BYTES = 12 << 20
STRATA = 256
RESERVE = 64 << 20  # Bytes of disk that a spill leaves free, besides room for checkpoints.

Window = Callable[[], Block]


class Rows:
    """Replays a spill or, when there is no room for one, reads the source again."""

    def __init__(self, source: Callable[[], Iterator[Block]], schema: Schema, folder: Path) -> None:
        self._source, self._sparse = source, schema.single_valued < len(schema.fields)
        self._folder, self._width = folder, HEADER + schema.single_valued
        self.spill: Spill | None = None
        self.count = self.size = 0
        self._whole: Block | None = None

    def reuse(self, checksum: list[str] | None) -> bool:
        """Whether an earlier run's spill is there, and whole. If not, an empty one is made."""
        with contextlib.suppress(DiskFullError), needing_room(self._folder):
            self.spill = Spill(self._folder, self._width)
            if self.spill.adopt(checksum):
                self.count = self.spill.rows
                self.size = 4 * (self.count * self._width + 3 * self.spill.entries)
                return True
        return False

    def fill(self, limit: float, observe: Callable[[Block], int]) -> None:
        """Read the source. `observe` sees each block, and returns the disk to leave free."""
        for block in self._source():
            needed = observe(block) + RESERVE + block.size
            self.count, self.size = self.count + block.rows, self.size + block.size
            if self.spill:
                with contextlib.suppress(DiskFullError), needing_room(self._folder):
                    if self.size <= limit and needed < shutil.disk_usage(self._folder).free:
                        self.spill.append(block, self._sparse)
                        continue
                self.spill.remove()
                self.spill = None

    @property
    def window_count(self) -> int:
        return max(1, -(-self.size // WINDOW_BYTES))

    def windows(self, seed: int | None, first: int = 0) -> Iterator[Window]:
        """Every row once, in `window_count` windows, in order if there is no seed.

        With a seed the rows are cut into strata, and each window takes one random chunk of each.
        A window is then a fair sample of the data, however the data is sorted.
        """
        count = self.window_count
        if count == 1:
            yield from [self._read_whole][first:]
        elif not self.spill:
            for block in itertools.islice(self._recut(-(-self.count // count)), first, None):
                yield functools.partial(Block.join, [block])
        else:
            if seed is None:
                chunks = np.arange(count)[None, :]
            else:
                chunks = np.arange(STRATA * count).reshape(STRATA, count)
                chunks = np.random.default_rng(seed).permuted(chunks, axis=1)
            for window in range(first, count):
                bounds = (
                    np.stack([chunks[:, window], chunks[:, window] + 1]) * self.count
                ) // chunks.size
                yield functools.partial(self.spill.read, *bounds)

    def _read_whole(self) -> Block:
        if self._whole is None:
            if self.spill:
                self._whole = self.spill.read(np.array([0]), np.array([self.count]))
            else:
                self._whole = Block.join(
                    [Block.of(np.empty((0, self._width), np.uint32)), *self._read_again()]
                )
        return self._whole

    def _read_again(self) -> Iterator[Block]:
        """The source's rows, which must be as many as `fill` counted."""
        seen = 0
        for block in self._source():
            seen += block.rows
            if seen > self.count:
                break
            yield block
        if seen != self.count:
            raise ReadError(
                f"An input has changed: it no longer gives the {self.count:,} rows that the run "
                "began with. With no spill, inputs are read in every epoch."
            )

    def _recut(self, rows: int) -> Iterable[Block]:
        waiting: list[Block] = []
        for block in self._read_again():
            waiting.append(block)
            while sum(part.rows for part in waiting) >= rows:
                joined = Block.join(waiting)
                yield joined.part(0, rows)
                waiting = [joined.part(rows, joined.rows)]
        if any(part.rows for part in waiting):
            yield Block.join(waiting)

    def blocks(self) -> Iterator[Block]:
        return (window() for window in self.windows(None))

    def sample(self, rows: int, seed: int) -> Block:
        """About `rows` rows from all over, or every row if there are no more."""
        if rows >= self.count:
            return Block.join(list(self.blocks()))
        random = np.random.default_rng(seed)
        if not self.spill:
            share = rows / self.count
            return Block.join([b.where(random.random(b.rows) < share) for b in self.blocks()])
        chunks = min(rows, 16 * STRATA)
        starts = np.arange(chunks) * self.count // chunks
        starts += random.integers(0, self.count // chunks - rows // chunks + 1, chunks)
        return self.spill.read(starts, starts + rows // chunks)

    def close(self) -> None:
        if self.spill:
            self.spill.close()
