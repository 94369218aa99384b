"""Keep a model able to learn for years: old gradients fade, and unused ids leave."""

from typing import Any

import numpy as np

from fmstream.kernels.optimizers import COUNT
from fmstream.state.parameters import Parameters

LONGEST_GAP = 3  # Half-lives. After a long pause the rates are not those of a new model.
COUNTS_STOP_AT = 2.0**24  # float32 can no longer add one.


def fade(parameters: Parameters, days: int, half_life: float) -> None:
    """Shrink the sums of squared gradients, so that rates level off instead of dying away."""
    factor = 0.5 ** min(days / half_life, LONGEST_GAP)
    slots = parameters.touched()
    for tensor, view in parameters.tensors():
        if tensor.fades:
            view[slots if tensor.per_slot else slice(None)] *= factor


def expire(parameters: Parameters, day: int, after: int) -> None:
    """Note which slots were used since the last call, and clear those of ids long unused."""
    last_seen, slots, spec = parameters.track_use(), parameters.touched(), parameters.spec
    counts = parameters.heads[slots, COUNT]
    used = (counts.view(np.int32) != last_seen[slots, 1]) | (counts >= COUNTS_STOP_AT)
    last_seen[slots[used], 0], last_seen[slots, 1] = day, counts.view(np.int32)
    hashed = np.array([field.hashed for field in spec.schema.fields] + [True])
    old = slots[(last_seen[slots, 0] < day - after) & hashed[spec.fields_of(slots)]]
    for tensor, view in parameters.tensors():
        if tensor.per_slot:
            view[old] = 0


def occupancy(parameters: Parameters) -> tuple[np.ndarray, dict[str, Any]]:
    """The features that each region seems to hold, and how full the table is."""
    spec, sizes = parameters.spec, np.array(parameters.spec.sizes)
    used = np.diff(parameters.touched().searchsorted(np.cumsum([0, *sizes])))
    names = [field.name for field in spec.schema.fields] + ["(pairs)"]
    hashed = np.array([field.hashed for field in spec.schema.fields] + [True])[: len(sizes)]
    shares = used / sizes * (hashed & (sizes > 1))
    features = np.where(hashed, -sizes * np.log1p(-np.minimum(used, sizes - 0.5) / sizes), used)
    fullest = int(shares.argmax())
    return features, {
        "overall": float(used.sum() / sizes.sum()),
        "field": names[fullest],
        "fullest": float(shares[fullest]),
    }
