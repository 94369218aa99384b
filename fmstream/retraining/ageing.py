"""Keep a model able to learn for years: old gradients fade, and unused ids leave."""

from typing import Any

import numpy as np

from fmstream.kernels.memory import aligned_zeros
from fmstream.kernels.optimizers import COUNT, LINEAR_SUM
from fmstream.model.table import Table

LONGEST_GAP = 3  # Half-lives. After a long pause the rates are not those of a new model.
COUNTS_STOP_AT = 2.0**24  # float32 can no longer add one.


def fade(table: Table, days: int, half_life: float) -> None:
    """Shrink the sums of squared gradients, so that rates level off instead of dying away."""
    factor = 0.5 ** min(days / half_life, LONGEST_GAP)
    table.heads[table.touched(), LINEAR_SUM:COUNT] *= factor
    table.bias[LINEAR_SUM] *= factor
    table.meets[-1] *= factor


def expire(table: Table, day: int, after: int) -> None:
    """Note which slots were used since the last call, and clear those of ids long unused."""
    if table.last_seen is None:
        table.last_seen = aligned_zeros(2 * len(table.heads), np.int32).reshape(-1, 2)
    slots = table.touched()
    counts = table.heads[slots, COUNT]
    used = (counts.view(np.int32) != table.last_seen[slots, 1]) | (counts >= COUNTS_STOP_AT)
    table.last_seen[slots[used], 0], table.last_seen[slots, 1] = day, counts.view(np.int32)
    hashed = np.array([field.hashed for field in table.design.schema.fields] + [True])
    old = slots[(table.last_seen[slots, 0] < day - after) & hashed[table.design.fields_of(slots)]]
    for array in (table.heads, table.factors, table.carried, table.last_seen):
        array[old] = 0


def occupancy(table: Table) -> tuple[np.ndarray, dict[str, Any]]:
    """The features that each region seems to hold, and how full the table is."""
    design, sizes = table.design, np.array(table.design.sizes)
    used = np.diff(table.touched().searchsorted(np.cumsum([0, *sizes])))
    names = [field.name for field in design.schema.fields] + ["(pairs)"]
    hashed = np.array([field.hashed for field in design.schema.fields] + [True])[: len(sizes)]
    shares = used / sizes * (hashed & (sizes > 1))
    features = np.where(hashed, -sizes * np.log1p(-np.minimum(used, sizes - 0.5) / sizes), used)
    fullest = int(shares.argmax())
    return features, {
        "overall": float(used.sum() / sizes.sum()),
        "field": names[fullest],
        "fullest": float(shares[fullest]),
    }
