"""What a shard changed in a round, and the rule that merges the changes of all shards.

Left alone, a weight moves the share 1 - exp(-h) of the way to its optimum, where its pull h is
the sum of its steps' sizes times their curvatures. One process that saw every shard's rows would
move it 1 - exp(-sum h). A shard takes steps m times the usual size, so the shards' changes are
added and scaled by

    (1 - exp(-sum h)) / sum (1 - exp(-m h))

For a rare feature m is 1 and this is their sum. For a frequent one m is the number of shards and
this is their mean, whatever h is. That matters: features that occur together pull on each other,
which no h of a single weight can show, and a scale that trusted h would diverge.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.changes import add_rows
from fmstream.kernels.optimizers import LINEAR

Floats32 = NDArray[np.float32]
LEAST_PULL, MOST_PULL = 1e-6, 50.0


@dataclass
class Changes:
    slots: NDArray[np.uint32]  # Distinct.
    values: list[Floats32]  # For each slot: its head, its factors and its carried remainder.
    pulls: Floats32 | None = None  # For each slot: h of its linear weight, and of its factors.
    boosts: Floats32 | None = None  # For each slot: m.

    def add_to(self, arrays: Sequence[Floats32]) -> None:
        for array, values in zip(arrays, self.values, strict=True):
            add_rows(array, array.shape[1], self.slots, len(self.slots), values)


def merge(*changes: Changes) -> Changes:
    """A pure function. Optimizer state adds up, as it would in one process."""
    every = np.concatenate([change.slots for change in changes])
    slots, places = np.unique(every, return_inverse=True)
    widths = [values.shape[1] for values in changes[0].values] + [2, 2]
    sums = [np.zeros((len(slots), width), np.float32) for width in widths]
    ends = np.cumsum([len(change.slots) for change in changes])
    for change, rows in zip(changes, np.split(places.astype(np.uint32), ends), strict=False):
        assert change.pulls is not None
        assert change.boosts is not None
        pulls = np.clip(change.pulls, LEAST_PULL, MOST_PULL)
        shares = -np.expm1(-pulls * change.boosts[:, None])
        Changes(rows, [*change.values, pulls, shares]).add_to(sums)
    heads, factors, carried, pull, moved = sums
    scales = -np.expm1(-pull) / moved
    heads[:, LINEAR] *= scales[:, 0]
    factors *= scales[:, 1:]
    return Changes(slots, [heads, factors, carried])
