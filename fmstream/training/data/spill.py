"""Numbered rows on disk, written once and replayed in any order."""

import shutil
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.features.cells import pooled
from fmstream.kernels import pages
from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, Block, Renumbering


class Spill:
    """One file of pages. Where they end depends on the rows alone, and not on their batches."""

    def __init__(self, folder: Path, width: int, page_words: int) -> None:
        self.folder, self._width, self._page_words = folder, width, page_words
        folder.mkdir(parents=True, exist_ok=True)
        self._file = open(folder / "pages", "a+b", buffering=0)  # noqa: SIM115
        self._digest, self._words = xxhash.xxh3_128(), 0
        self._waiting: list[Block] = []  # The rows of a page that is not full yet.
        self._ends = [np.zeros(1, np.int64)]
        self.size = 0  # Bytes.

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each page starts, and the last ends."""
        if len(self._ends) > 1:
            self._ends = [np.concatenate(self._ends)]
        return self._ends[0]

    @property
    def pages(self) -> int:
        return len(self.offsets) - 1

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()

    def clear(self) -> None:
        self._file.truncate(0)
        self._digest.reset()

    def adopt(self, offsets: NDArray[np.int64], checksum: str) -> bool:
        """Take over the file that is there, if it is the one described."""
        self._file.seek(0)
        while piece := self._file.read(1 << 22):
            self._digest.update(piece)
        if self.checksum == checksum:
            self._ends, self.size = [offsets], int(offsets[-1])
        return self.checksum == checksum

    def append(self, block: Block) -> None:
        """A page ends with the row that takes the words past a multiple of the page's size."""
        words = np.cumsum(self._width + ENTRY * block.records[:, ENTRY_COUNT].astype(np.int64))
        filled = (self._words + words) // self._page_words
        ends = np.flatnonzero(np.diff(filled, prepend=self._words // self._page_words)) + 1
        self._words += int(words[-1]) if block.rows else 0
        if len(ends):
            self._waiting.append(block.part(0, ends[0]))
            self.flush()
            self._write(block, ends)
            block = block.part(ends[-1], block.rows)
        if block.rows:
            self._waiting.append(Block.of(block.records.copy(), block.entries.copy()))

    def flush(self) -> None:
        if self._waiting:
            block, self._waiting = Block.join(self._waiting), []
            self._write(block, np.array([0, block.rows]))

    def _write(self, block: Block, bounds: NDArray[np.int64]) -> None:
        count = len(bounds) - 1
        packed = pooled(1, pages.most_bytes(block, count) // 4 + 1)[0].view(np.uint8)
        changes, ends = np.empty(self._width, np.uint32), np.empty(count, np.int64)
        size = pages.pack_pages(
            block, len(block.entries), bounds, count, self.size, changes, packed, ends
        )
        content = packed[:size].data
        self._digest.update(content)
        while content:
            content = content[self._file.write(content) :]
        self._ends.append(ends)
        self.size += size

    def read(self, chosen: NDArray[np.integer], ids: Renumbering) -> Block:
        """The rows of these pages."""
        chosen, offsets, totals = chosen.astype(np.int64), self.offsets, np.zeros(2, np.int64)
        size = int((offsets[chosen + 1] - offsets[chosen]).sum())
        packed = pooled(1, (size + pages.SLACK) // 4)[0].view(np.uint8)
        if pages.read_pages(self._file.fileno(), offsets, chosen, len(chosen), packed, totals):
            raise DamagedError(f"The spill in {self.folder} is damaged. Run again.")
        records, entries = pooled(int(totals[0]), self._width), pooled(int(totals[1]), ENTRY)
        pages.unpack_pages(packed, len(chosen), ids, records, self._width, entries)
        return Block.of(records, entries)

    def close(self) -> None:
        self._file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)
