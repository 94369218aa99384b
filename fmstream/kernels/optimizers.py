"""The optimizer step. All three optimizers are one proximal step,

    new = shrink(inertia * old - gradient) / (inertia + l2 / sqrt(count) + rare_l2 / count)

and differ in their inertia, the inverse of the learning rate, and in what they do with the part
of a linear weight that L1 cuts off. FTRL-Proximal carries it to the next step: it is McMahan's z
with the current weight taken out. docs/models.md has the algebra.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    four,
    load,
    repeat_four,
    splat,
    sqrt,
    store,
    total,
)

# A slot's head: its linear weight, the sums of squared gradients of that weight and of its
# factors, and how often it occurs. One vector operation serves all four.
LINEAR, LINEAR_SUM, FACTOR_SUM, COUNT, HEAD = range(5)
WIDE = 4 * HEAD
LINEAR_FLOOR, FACTOR_FLOOR = 1.0, 1e-3  # Added to the sums, so that first steps are bounded.
RARE = 128  # Occurrences in one shard, below which magnified steps would be too noisy.


class Optimizer(NamedTuple):
    # From four heads to their inertias at a learning rate of one, and the roots of their counts.
    inertia: Callable[[Vector], tuple[Vector, Vector]]
    adaptive: bool
    carries: bool


@inline
def _adagrad(heads: Vector) -> tuple[Vector, Vector]:
    roots = sqrt(heads + repeat_four(four(0, LINEAR_FLOOR, FACTOR_FLOOR, 0)))
    return roots, roots


@inline
def _sgd(heads: Vector) -> tuple[Vector, Vector]:
    return splat(1, WIDE), sqrt(heads)


@inline
def _ftrl(heads: Vector) -> tuple[Vector, Vector]:
    roots = sqrt(heads)
    return roots + repeat_four(four(0, LINEAR_FLOOR**0.5, FACTOR_FLOOR**0.5, 0)), roots


OPTIMIZERS = {
    "adagrad": Optimizer(_adagrad, adaptive=True, carries=False),
    "sgd": Optimizer(_sgd, adaptive=False, carries=False),
    "ftrl": Optimizer(_ftrl, adaptive=True, carries=True),
}


@inline
def stand_ins(count: Any, peers: Any) -> Any:
    """On a cluster: for how many of the `peers` shards one shard's step on a feature stands."""
    return (count + RARE) * peers / (count + RARE * peers)


@inline
def soft_threshold(target: Vector, threshold: Any) -> Vector:
    """Shorten a vector by `threshold`, or to zero. On one lane the group lasso is L1."""
    norm = math.sqrt(total(target * target))
    return target * (f32(0) if norm <= threshold else f32(1) - threshold / norm)


def linear_shrinker(optimizer: Optimizer) -> Callable[..., Vector]:
    carries = optimizer.carries

    @inline
    def shrink(target: Vector, l1: Any, share: Any, carried: Pointer, slot: Any) -> Vector:
        """`share` is this step's part of an epoch's penalty."""
        if not carries:
            return soft_threshold(target, l1 * share)
        target += load(carried, slot, 1)
        kept = soft_threshold(target, l1)
        store(carried, slot, target - kept)
        return kept

    return shrink
