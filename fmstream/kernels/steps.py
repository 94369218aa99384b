"""The steps that a model family gives, and that the training and scoring loops compose.

x        a feature's value
v        a feature's factor vector, padded to `stride` floats that fill registers
u        x v
sums     a row's partial sums of u: one, or one for each group of fields
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32 as f32

from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.rows import Row, Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import Pointer

HALF = f32(0.5)
Reader = Callable[..., Any]


@inline
def _add_nothing(sums: Pointer, gradients: Pointer, loss_gradient: float, shared: Pointer) -> None:
    return


@inline
def _step_nothing(weights: Weights, shared: Pointer, rate: float) -> None:
    return


class Steps(NamedTuple):
    # (weights, row, sums): write the sums; return the terms that need no partner.
    sum_features: Callable[..., Any]
    # (weights, sums, gradients): write the factor gradients; return the pairwise terms.
    interact: Callable[..., Any]
    # (weights, gradients, field, u): the derivative of the score in one feature's u.
    factor_gradient: Callable[..., Any]
    # For weights that the family keeps outside the slots: add a row's gradient to `shared`,
    add_shared: Callable[..., None] = _add_nothing
    step_shared: Callable[..., None] = _step_nothing  # and take the batch's step.


def padded(count: int) -> int:
    """The next size that fills vector registers and cache lines evenly."""
    if count > 16 or not count:
        return -(-count // 16) * 16
    return 1 << (count - 1).bit_length()


def reader(feature: Callable[..., Any], saved: bool) -> Reader:
    """Build `read`, for a feature's linear term, slot and field, and the x that scales v."""
    head = 1 if saved else HEAD

    @inline
    def read(weights: Weights, row: Row, item: int) -> tuple[Any, Any, Any, Any]:
        slot, x, field = feature(row, item)
        term = f32(weights.linear[slot * head]) * x
        if saved:
            return term * weights.scales[2 * field], slot, field, x * weights.scales[2 * field + 1]
        return term, slot, field, x

    return read
