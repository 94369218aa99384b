"""Hashed rows on disk, written once and replayed in any order."""

import os
import shutil
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.features.cells import pooled
from fmstream.kernels.blocks import ENTRY, Block

PARTS = ("records", "entries", "starts")


class Spill:
    """Three flat files: a block's records, its entries, and each row's first entry."""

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
            records, entries, _ = (os.fstat(file.fileno()).st_size for file in self._files.values())
            self.rows, self.entries = records // (4 * self.width), entries // (4 * ENTRY)
            return True
        for part, file in self._files.items():
            file.truncate(0)
            self._digests[part].reset()
        return False

    def append(self, block: Block, sparse: bool) -> None:
        starts = block.starts[:-1] if len(block.starts) else np.zeros(block.rows * sparse, np.int64)
        arrays: list[np.ndarray] = [block.records, block.entries, starts + self.entries]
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
        if not self.entries:
            return Block.of(records)
        entries = self._gather("entries", self._entry_at(starts), self._entry_at(stops), ENTRY)
        return Block.of(records, entries)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)
