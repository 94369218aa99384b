"""A batch's gradients, as each partition sums them and as each slot's owner gathers them.

A partition has an *entry* for each of the first `hot` slots, the frequent ones, and takes a new
entry for each occurrence of any other. An entry is a vector of factor gradients and a head of
four sums, laid out like a slot's so that one vector operation serves all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int64 as i64

from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.rows import owner_of, spread
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.memory import APART
from fmstream.kernels.runtime.simd import (
    Pointer,
    advance,
    load,
    prefetch,
    prefetch_to_write,
    splat,
    store,
)

# An entry's head: the linear gradient, bounds on the curvature along the linear weight and along
# the factors, and the occurrences.
GRADIENT, LINEAR_CURVATURE, FACTOR_CURVATURE, OCCURRENCES = range(HEAD)


class Gradients(NamedTuple):
    """The first three arrays have `capacity` entries for each partition."""

    heads: Pointer
    factors: Pointer
    slots: Pointer  # Of the entries past the hot ones.
    ends: Pointer  # How many entries each partition has used.
    capacity: int
    hot: int  # A multiple of APART.
    partitions: int


class Gathered(NamedTuple):
    """One owner's slots in a batch, and the entry that holds the whole gradient of each."""

    slots: Pointer
    entries: Pointer
    places: Pointer  # A hash table of the slots, five times as long as these lists.


@inline
def part_of(gradients: Gradients, partition: int, stride: int) -> Gradients:
    first = partition * gradients.capacity
    return Gradients(
        advance(gradients.heads, first * HEAD),
        advance(gradients.factors, first * stride),
        advance(gradients.slots, first),
        advance(gradients.ends, partition * APART),
        gradients.capacity,
        gradients.hot,
        gradients.partitions,
    )


@inline
def _clear(floats: Pointer, count: int) -> None:
    """Whole cache lines, which other cores have read and must give up."""
    for at in range(0, count, APART):
        prefetch_to_write(floats, min(at + 48 * APART, count - 1))
        store(floats, at, splat(0, APART))


@inline
def clear(own: Gradients, first: Any, stride: int) -> None:
    """Zero the entries that one partition has used, from `first` on."""
    _clear(advance(own.heads, first * HEAD), (own.ends[0] - first) * HEAD)
    _clear(advance(own.factors, first * stride), (own.ends[0] - first) * stride)
    own.ends[0] = 0


@inline
def clear_gathered(own: Gradients, gathered: Gathered, count: int, stride: int) -> None:
    """As `clear`, where only the gathered hot entries can be in use."""
    for item in range(count):
        entry = i64(gathered.entries[item])
        if entry >= own.hot:
            break
        store(own.heads, entry * HEAD, splat(0, HEAD))
        for at in range(stride):
            own.factors[entry * stride + at] = 0
    clear(own, own.hot, stride)


@inline
def alone(own: Gradients) -> Gradients:
    return Gradients(own.heads, own.factors, own.slots, own.ends, own.capacity, own.hot, 1)


def gatherer(stride: int) -> Callable[..., int]:
    factored, lanes = stride > 0, max(stride, 1)

    @inline
    def add_entry(gradients: Gradients, source: Any, target: Any) -> None:
        heads, factors = gradients.heads, gradients.factors
        summed = load(heads, target * HEAD, HEAD) + load(heads, source * HEAD, HEAD)
        store(heads, target * HEAD, summed)
        if factored:
            vector = load(factors, target * stride, lanes) + load(factors, source * stride, lanes)
            store(factors, target * stride, vector)

    @inline
    def gather_hot(gradients: Gradients, owner: int, gathered: Gathered) -> int:
        """Owners take runs of slots in turn, since the first slots are the likeliest to occur."""
        partitions, capacity, count = gradients.partitions, gradients.capacity, 0
        for turn in range((gradients.hot // APART - owner + partitions - 1) // partitions):
            first = (turn * partitions + owner) * APART
            for other in range(partitions):
                if other != owner:
                    coming = other * capacity + first + partitions * APART
                    for word in range(0, APART * HEAD, APART):
                        prefetch(gradients.heads, coming * HEAD + word)
                    for word in range(0, APART * stride, APART):
                        prefetch(gradients.factors, coming * stride + word)
                    for slot in range(first, first + APART):
                        add_entry(gradients, other * capacity + slot, owner * capacity + slot)
            for slot in range(first, first + APART):
                entry = owner * capacity + slot
                gathered.slots[count], gathered.entries[count] = slot, entry
                count += gradients.heads[entry * HEAD + OCCURRENCES] > 0
        return count

    @inline
    def gather(gradients: Gradients, owner: int, gathered: Gathered) -> int:
        """List each slot of this owner that the batch has once, and return how many there are."""
        first = last = gather_hot(gradients, owner, gathered)
        slots, entries, places = gathered
        for partition in range(gradients.partitions):
            start = partition * gradients.capacity
            for entry in range(start + gradients.hot, start + gradients.ends[partition * APART]):
                slots[last], entries[last] = gradients.slots[entry], entry
                last += owner_of(gradients.slots[entry], gradients.partitions) == owner
        size, count = 4 * (last - first), first
        for at in range(size + last - first):  # A probe may run past the end, but not wrap.
            places[at] = 0
        for item in range(first, last):
            slot, entry, at = slots[item], entries[item], spread(slots[item], size)
            while places[at] and slots[places[at] - 1] != slot:
                at += 1
            if places[at]:
                add_entry(gradients, i64(entry), i64(entries[places[at] - 1]))
            else:
                slots[count], entries[count], places[at] = slot, entry, count + 1
                count += 1
        return count

    return gather
