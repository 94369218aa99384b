"""Hashed rows on disk, written once and replayed in any order."""

import os
import shutil
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.features.cells import pooled
from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, Block

PARTS = ("records", "entries", "starts", "sums")


def _row_sums(block: Block) -> NDArray[np.uint32]:
    """They wrap, and any one flipped bit changes them."""
    sums = np.einsum("ij->i", block.records)
    if len(block.entries):
        running = np.zeros(len(block.entries) + 1, np.uint32)
        np.cumsum(np.einsum("ij->i", block.entries), dtype=np.uint32, out=running[1:])
        sums += np.diff(running[block.starts])
    return sums


class Spill:
    """Flat files: records, entries, each row's first entry, and the sum of its words."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.width, self.rows, self.entries = folder, width, 0, 0
        folder.mkdir(parents=True, exist_ok=True)
        self._files = {part: open(folder / part, "a+b", buffering=0) for part in PARTS}  # noqa: SIM115
        self._digests = {part: xxhash.xxh3_128() for part in PARTS}

    @property
    def checksum(self) -> list[str]:
        """The checksums of what has been written."""
        return [digest.hexdigest() for digest in self._digests.values()]

    def adopt(self, checksum: list[str] | None) -> bool:
        """Take over the files that are there if they match the seal, and empty them if not."""
        for part, file in self._files.items() if checksum else ():
            file.seek(0)
            while piece := file.read(1 << 22):
                self._digests[part].update(piece)
        if checksum == self.checksum:
            records, entries, *_ = (
                os.fstat(file.fileno()).st_size for file in self._files.values()
            )
            self.rows, self.entries = records // (4 * self.width), entries // (4 * ENTRY)
            return True
        for part, file in self._files.items():
            file.truncate(0)
            self._digests[part].reset()
        return False

    def append(self, block: Block, sparse: bool) -> None:
        starts = block.starts[:-1] if len(block.starts) else np.zeros(block.rows * sparse, np.int64)
        arrays: list[np.ndarray] = [block.records, block.entries, starts + self.entries]
        arrays.append(_row_sums(block))
        for part, array in zip(PARTS, arrays, strict=True):
            content = array.reshape(-1).view(np.uint8).data
            self._digests[part].update(content)
            while content:
                content = content[self._files[part].write(content) :]
        self.rows, self.entries = self.rows + block.rows, self.entries + len(block.entries)

    def _gather(
        self, part: str, starts: NDArray[np.int64], stops: NDArray[np.int64], words: int
    ) -> NDArray[np.uint32]:
        """The items in these ranges of a file whose items are `words` long."""
        items = pooled(int((stops - starts).sum()), words)
        target, descriptor = items.reshape(-1).view(np.uint8).data, self._files[part].fileno()
        for start, size in zip(
            (starts * 4 * words).tolist(), ((stops - starts) * 4 * words).tolist(), strict=True
        ):
            if os.preadv(descriptor, [target[:size]], start) != size:
                raise DamagedError(f"The spill in {self.folder} was cut short. Run again.")
            target = target[size:]
        return items

    def _entry_at(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        inside = np.minimum(rows, self.rows - 1)
        found = self._gather("starts", inside, inside + 1, 2).view(np.int64)[:, 0]
        return np.where(rows < self.rows, found, self.entries)

    def read(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Block:
        """The rows in these ranges."""
        records = self._gather("records", starts, stops, self.width)
        entries = np.empty((0, ENTRY), np.uint32)
        if self.entries:
            first, last = self._entry_at(starts), self._entry_at(stops)
            self._require(((first >= 0) & (first <= last) & (last <= self.entries)).all())
            self._require((last - first).sum() == records[:, ENTRY_COUNT].sum(dtype=np.int64))
            entries = self._gather("entries", first, last, ENTRY)
        found = int(records.sum(dtype=np.uint32)) + int(entries.sum(dtype=np.uint32))
        self._require(found % 2**32 == self._gather("sums", starts, stops, 1).sum(dtype=np.uint32))
        return Block.of(records, entries)

    def _require(self, sound: bool | np.bool_) -> None:
        if not sound:
            raise DamagedError(f"The spill in {self.folder} is damaged. Run again.")

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)
