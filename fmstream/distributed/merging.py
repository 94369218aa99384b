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

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.changes import add_rows
from fmstream.state.tensors import TENSORS

Floats32 = NDArray[np.float32]
LEAST_PULL, MOST_PULL = 1e-6, 50.0


@dataclass
class Changes:
    slots: NDArray[np.uint32]  # Distinct.
    values: dict[str, Floats32]  # For each slot, its row of each buffer.
    pulls: Floats32 | None = None  # For each slot: h of its linear weight, and of its factors.
    boosts: Floats32 | None = None  # For each slot: m.

    def add_to(self, buffers: Mapping[str, Floats32]) -> None:
        for name, values in self.values.items():
            add_rows(buffers[name], values.shape[1], self.slots, len(self.slots), values)


def merge(*changes: Changes) -> Changes:
    """A pure function. Optimizer state adds up, as it would in one process."""
    every = np.concatenate([change.slots for change in changes])
    slots, places = np.unique(every, return_inverse=True)
    widths = {name: values.shape[1] for name, values in changes[0].values.items()}
    widths |= {"pulls": 2, "moved": 2}
    sums = {name: np.zeros((len(slots), width), np.float32) for name, width in widths.items()}
    ends = np.cumsum([len(change.slots) for change in changes])
    for change, rows in zip(changes, np.split(places.astype(np.uint32), ends), strict=False):
        assert change.pulls is not None
        assert change.boosts is not None
        pulls = np.clip(change.pulls, LEAST_PULL, MOST_PULL)
        shares = -np.expm1(-pulls * change.boosts[:, None])
        Changes(rows, change.values | {"pulls": pulls, "moved": shares}).add_to(sums)
    linear, factors = (-np.expm1(-sums.pop("pulls")) / sums.pop("moved")).T
    scales = {"as linear": linear, "as factors": factors}
    for tensor in TENSORS:
        if tensor.buffer in sums and tensor.merges in scales:
            by_column = sums[tensor.buffer][:, tensor.columns].T
            by_column *= scales[tensor.merges]
    return Changes(slots, sums)
