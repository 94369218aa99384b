"""The ids that some rows hold, with their counts, and rows that carry their ids' keys along."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import HEADER, Block, Renumbering
from fmstream.kernels.vocabulary import RARE_INDEX
from fmstream.state.vocabulary import Keys, Vocabulary, fields_of, indices_of, within_regions

Counts = NDArray[np.float32]


@dataclass(frozen=True)
class IdCounts:
    """A field's rare key stands for the ids that were not told apart, and may be there often."""

    keys: Keys
    counts: Counts
    held: Counts  # The part of each count that is in held-out rows.
    unlisted: NDArray[np.int64]  # For each field, about how many ids its rare key stands for.

    @staticmethod
    def merged(parts: Sequence["IdCounts"]) -> "IdCounts":
        keys, places = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)

        def summed(arrays: list[Counts]) -> Counts:
            return np.bincount(places, np.concatenate(arrays), len(keys)).astype(np.float32)

        counts, held = (
            summed([part.counts for part in parts]),
            summed([part.held for part in parts]),
        )
        return IdCounts(keys, counts, held, np.sum([part.unlisted for part in parts], axis=0))

    def within(self, sizes: Sequence[int]) -> "IdCounts":
        """Ids that share an index in these regions are one."""
        if not any(sizes):
            return self
        keys = within_regions(self.keys, sizes)
        return IdCounts.merged([IdCounts(keys, self.counts, self.held, self.unlisted)])

    def without_held(self) -> "IdCounts":
        return IdCounts(self.keys, self.counts - self.held, np.zeros_like(self.held), self.unlisted)

    @functools.cached_property
    def distinct(self) -> NDArray[np.float64]:
        """For each field."""
        is_id = (indices_of(self.keys) != RARE_INDEX) & (self.counts > 0)
        listed = np.bincount(fields_of(self.keys), is_id, len(self.unlisted))
        return (listed + self.unlisted).astype(np.float64)


@dataclass(frozen=True)
class KeyedRows:
    """A block whose ids are places in `keys`. Any model of its fields can take it."""

    block: Block
    keys: Keys
    fields: int

    @staticmethod
    def of(block: Block, keys: Keys, fields: int) -> "KeyedRows":
        """With only the keys that the block uses."""
        is_used = block.count_ids(np.zeros(len(keys), np.uint32)) > 0
        places = np.cumsum(is_used, dtype=np.uint32) - np.uint32(1)
        return KeyedRows(block.renumbered(Renumbering.of(places, fields)), keys[is_used], fields)

    @staticmethod
    def join(parts: Sequence["KeyedRows"]) -> "KeyedRows":
        keys, fields = np.unique(np.concatenate([part.keys for part in parts])), parts[0].fields
        blocks = [
            part.block.renumbered(
                Renumbering.of(keys.searchsorted(part.keys).astype(np.uint32), fields)
            )
            for part in parts
        ]
        return KeyedRows(Block.join(blocks), keys, fields)

    @property
    def rows(self) -> int:
        return self.block.rows

    @property
    def features_per_row(self) -> float:
        return self.block.width - HEADER + len(self.block.entries) / max(self.rows, 1)

    def where(self, keep: NDArray[np.bool_]) -> "KeyedRows":
        return KeyedRows(self.block.where(keep), self.keys, self.fields)

    def id_counts(self) -> IdCounts:
        counts = self.block.count_ids(np.zeros(len(self.keys), np.uint32)).astype(np.float32)
        return IdCounts(self.keys, counts, np.zeros_like(counts), np.zeros(self.fields, np.int64))

    def under(self, vocabulary: Vocabulary) -> Block:
        """With a model's slots."""
        return self.block.renumbered(Renumbering.of(vocabulary.slots_of(self.keys), self.fields))
