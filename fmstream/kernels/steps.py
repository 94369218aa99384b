"""The steps that a model family gives, and that the training and scoring loops compose.

x        a feature's value
v        a feature's factor vector, padded to `stride` floats that fill registers
u        x v
sums     a row's partial sums of u: one, or one for each group of fields
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64

from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import Pointer
from fmstream.kernels.staging import Stage, Weights

HALF = f32(0.5)
Reader = Callable[..., Any]


@inline
def _nothing_shared(
    weights: Weights, sums: Pointer, gradients: Pointer, loss_gradient: float, rate: float
) -> None:
    return


class Steps(NamedTuple):
    # (weights, stage, position, sums): write the sums; return the terms that need no partner.
    sum_features: Callable[..., Any]
    # (weights, sums, gradients): write the factor gradients; return the pairwise terms.
    interact: Callable[..., Any]
    # (weights, gradients, field, u): the derivative of the score in one feature's u.
    factor_gradient: Callable[..., Any]
    # Learn whatever the family keeps outside the slots.
    learn_shared: Callable[..., None] = _nothing_shared


def padded(count: int) -> int:
    """The next size that fills vector registers and cache lines evenly."""
    if count > 16 or not count:
        return -(-count // 16) * 16
    return 1 << (count - 1).bit_length()


def reader(sparse: bool, saved: bool) -> Reader:
    """Build `read`, which gives a staged item's linear term, and the x by which v counts."""
    valued, head = sparse or saved, 1 if saved else HEAD

    @inline
    def read(weights: Weights, stage: Stage, item: int) -> tuple[Any, Any]:
        x = stage.values[item] if valued else f32(1)
        term = f32(weights.linear[i64(stage.slots[item]) * head]) * x
        if saved:
            scales = 2 * stage.fields[item]
            return term * weights.scales[scales], x * weights.scales[scales + 1]
        return term, x

    return read
