"""Find the slots of hashed ids. A *key* is a field's number and, below it, a 48-bit index."""

from typing import Any, NamedTuple

from numpy import int64 as i64
from numpy import uint32 as u32
from numpy import uint64 as u64

from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, FIELD, HEADER, ID, Block
from fmstream.kernels.hashing import CODE_BITS, LOW_BITS, hash_pair
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.simd import Pointer, load, prefetch, store

RARE_INDEX = (1 << CODE_BITS) - 1  # That of the slot which a field's rare and new ids share.
ABSENT = 0xFFFFFFFF
NOISE = 1 << 12  # Places at which a slot's first factors can start in the table of noise.
_AHEAD = 16  # Keys between the steps of a look-up, each of which may miss the cache.


class KeyIndex(NamedTuple):
    """An open-addressed hash table of slots, at most half full."""

    keys: Pointer  # Each slot's.
    places: Pointer  # A slot plus one, or zero.
    bits: int


class Region(NamedTuple):
    """How one field's codes become keys."""

    field: int
    size: int  # Zero if it is the whole space of codes.
    rare_slot: int


@inline
def _home(index: KeyIndex, key: Any) -> Any:
    return i64((key * u64(0x9E3779B97F4A7C15)) >> u64(64 - index.bits))


@inline
def _key(field: Any, size: Any, code: Any) -> Any:
    within = (code >> u64(LOW_BITS)) * u64(size) >> u64(32) if size else code
    return u64(field) << u64(CODE_BITS) | within


@inline
def _place(index: KeyIndex, key: Any) -> Any:
    """Where the key is, or would be."""
    at = _home(index, key)
    while index.places[at] and index.keys[index.places[at] - 1] != key:
        at = (at + 1) & ((1 << index.bits) - 1)
    return at


@inline
def _slot(index: KeyIndex, key: Any, otherwise: Any) -> Any:
    found = index.places[_place(index, key)]
    return u32(found - 1) if found else u32(otherwise)


@kernel
def fill_index(index: KeyIndex, count: int) -> int:
    """Returns 1 if a key is there twice. The first slots, the frequent ones, are found soonest."""
    for slot in range(count):
        prefetch(index.places, _home(index, index.keys[min(slot + _AHEAD, count - 1)]))
        at = _place(index, index.keys[slot])
        if index.places[at]:
            return 1
        index.places[at] = slot + 1
    return 0


@kernel
def find_codes(index: KeyIndex, region: Region, codes: Pointer, count: int, slots: Pointer) -> int:
    """With a region of field 0 and size 0, the codes may be whole keys."""
    field, size, last = region.field, region.size, count - 1
    for item in range(count):
        far, near = min(item + 2 * _AHEAD, last), min(item + _AHEAD, last)
        prefetch(index.places, _home(index, _key(field, size, codes[far])))
        prefetch(index.keys, i64(index.places[_home(index, _key(field, size, codes[near]))]) - 1)
        slots[item] = _slot(index, _key(field, size, codes[item]), region.rare_slot)
    return 0


@kernel
def find_row(index: KeyIndex, regions: Pointer, codes: Pointer, block: Block) -> int:
    """Fill in the slots of a block of one row. `regions` has a Region for each of its fields."""
    single_valued = block.width - HEADER
    for item in range(single_valued + block.records[ENTRY_COUNT]):
        at = (item - single_valued) * ENTRY
        region = 3 * (item if item < single_valued else i64(block.entries[at + FIELD]))
        key = _key(regions[region], regions[region + 1], codes[item])
        slot = _slot(index, key, regions[region + 2])
        if item < single_valued:
            block.records[HEADER + item] = slot
        else:
            block.entries[at + ID] = slot
    return 0


@kernel
def add_noise(
    keys: Pointer,
    count: int,
    is_new: Pointer,
    noise: Pointer,
    used: Pointer,
    stride: int,
    factors: Pointer,
) -> int:
    """Give new slots first factors that depend on the noise and their keys alone."""
    for slot in range(count):
        if is_new[slot]:
            code = hash_pair(u32(keys[slot] >> u64(32)), u32(keys[slot]))
            one, other, first = (
                i64(code & (NOISE - 1)),
                i64((code >> 16) & (NOISE - 1)),
                slot * stride,
            )
            for at in range(0, stride - 15, 16):
                drawn = load(noise, one + at, 16) + load(noise, other + at, 16)
                store(
                    factors, first + at, load(factors, first + at, 16) + drawn * load(used, at, 16)
                )
            for at in range(stride & ~15, stride):
                factors[first + at] += (noise[one + at] + noise[other + at]) * used[at]
    return 0
