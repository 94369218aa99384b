"""Which hashed ids have a slot of their own. The others share their field's *rare* slot."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fmstream.features.cells import pooled
from fmstream.kernels.blocks import Block, Words
from fmstream.kernels.hashed_rows import Codes, HashedRows
from fmstream.kernels.hashing import CODE_BITS, LOW_BITS
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.vocabulary import (
    ABSENT,
    RARE_INDEX,
    KeyIndex,
    Region,
    fill_index,
    find_codes,
)

Keys = NDArray[np.uint64]


def keys_of(fields: NDArray[np.integer], indices: NDArray[np.integer] | int) -> Keys:
    keys: Keys = fields.astype(np.uint64) << np.uint64(CODE_BITS) | np.uint64(indices)
    return keys


def fields_of(keys: Keys) -> NDArray[np.uint16]:
    return np.ascontiguousarray(keys).view(np.uint16)[3::4]


def indices_of(keys: Keys) -> Keys:
    return keys & np.uint64(RARE_INDEX)


def rare_keys(fields: int) -> Keys:
    return keys_of(np.arange(fields), RARE_INDEX)


def within_regions(keys: Keys, sizes: Sequence[int]) -> Keys:
    """Keys that hold whole codes, as the keys that those codes have in regions of these sizes."""
    if not any(sizes):
        return keys
    codes, size = indices_of(keys), np.array(sizes, np.uint64)[fields_of(keys)]
    folded = (codes >> np.uint64(LOW_BITS)) * size >> np.uint64(32)
    return np.where((size == 0) | (codes == RARE_INDEX), keys, keys - codes + folded)


class KeyTable:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    @functools.cached_property
    def index(self) -> KeyIndex:
        """Raises ValueError if a key is there twice."""
        bits = max(10, (3 * len(self.keys)).bit_length())
        index = KeyIndex(self.keys, aligned_zeros(1 << bits, np.uint32), bits)
        if fill_index(index, len(self.keys)):
            raise ValueError("an id is there twice")
        return index

    def find(self, keys: Keys) -> Words:
        """Each key's place, or ABSENT."""
        places = np.empty(len(keys), np.uint32)
        find_codes(self.index, Region(0, 0, ABSENT), keys, len(keys), places)
        return places


class Vocabulary(KeyTable):
    def __init__(self, keys: Keys, sizes: Sequence[int]) -> None:
        """`keys` has each slot's, the rare ones too. `sizes` are those of the fields' regions."""
        super().__init__(keys)
        self.sizes, self.fields = tuple(sizes), fields_of(keys)

    @functools.cached_property
    def rare_slots(self) -> Words:
        slots = self.find(rare_keys(len(self.sizes)))
        if (slots == ABSENT).any():
            raise ValueError("a field has no slot for rare ids")
        return slots

    @functools.cached_property
    def regions(self) -> list[Region]:
        pairs = zip(self.sizes, self.rare_slots.tolist(), strict=True)
        return [Region(field, size, rare_slot) for field, (size, rare_slot) in enumerate(pairs)]

    def slots_of(self, keys: Keys) -> Words:
        """For keys that hold whole codes."""
        slots = self.find(within_regions(keys, self.sizes))
        return np.where(slots == ABSENT, self.rare_slots[fields_of(keys)], slots)

    def block_of(self, hashed: HashedRows, regions: Sequence[Region] | None = None) -> Block:
        """`regions` are those of the rows' fields, if they have only some."""
        index, regions = self.index, self.regions if regions is None else regions

        def find(field: int, codes: Codes, slots: Words) -> None:
            find_codes(index, regions[field], codes, len(codes), slots)

        return hashed.block(find, pooled)
