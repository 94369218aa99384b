"""How each kind of model turns a row's factor vectors into a score.

    x        a feature's value                 message  a lane's sums over its features of a row
    v        a feature's factor vector         pulls    what the sums of all lanes ask of each v
    u = x v                                    stride   floats in v, padded to fill registers

Each family gives four steps, which `training` and `scoring` compose:

    collect  add the row's features to a message; return the score's terms that need no partner
    pair     from the whole row's message, write the pulls; return the pairwise terms
    pull     the derivative of the score in one feature's u
    adapt    learn whatever the family keeps outside the slots
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64

from fmstream.kernels.blocks import store_transposed
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    advance,
    between,
    load,
    splat,
    store,
    total,
)
from fmstream.kernels.staging import Stage, Weights, items_of

HALF = f32(0.5)


def padded(count: int) -> int:
    """The next size that fills vector registers and cache lines evenly."""
    return -(-count // 16) * 16 if count > 16 or not count else 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Shape:
    """All that the machine code of a model depends on."""

    family: str
    rank: int  # Padded.
    groups: int  # Interaction groups; for FwFM and FFM, the fields.
    sparse: bool  # Whether rows have entries besides their dense codes.

    @property
    def stride(self) -> int:
        return padded(self.rank * self.groups) if self.family == "ffm" else self.rank

    @property
    def pairs(self) -> bool:
        return self.family == "poly2"

    @property
    def tiled(self) -> bool:
        """Whether FFM's message is transposed in tiles of four fields by four."""
        return self.family == "ffm" and self.rank == 4 and self.groups > 2

    @property
    def message(self) -> int:
        return (self.stride // 4 if self.tiled else self.groups) * self.stride

    @property
    def pulls(self) -> int:
        """FwFM also keeps its message here, transposed."""
        return self.message + (self.rank * padded(self.groups) if self.family == "fwfm" else 0)

    @property
    def splits(self) -> bool:
        """Whether lanes can share a row for less than it costs to exchange their messages."""
        return self.family in ("linear", "fm", "grouped")


class Family(NamedTuple):
    collect: Callable[..., Any]
    pair: Callable[..., Any]
    pull: Callable[..., Any]
    adapt: Callable[..., None]


Reader = Callable[..., Any]


@inline
def _nothing_to_adapt(
    weights: Weights, sums: Pointer, pulls: Pointer, slope: float, rate: float
) -> None:
    return


def reader(shape: Shape, saved: bool) -> Reader:
    """Build `read`, which gives a staged item's linear term, and the x by which v counts."""
    valued, head = shape.sparse or saved, 1 if saved else HEAD

    @inline
    def read(weights: Weights, stage: Stage, item: int) -> tuple[Any, Any]:
        x = stage.values[item] if valued else f32(1)
        term = f32(weights.linear[i64(stage.slots[item]) * head]) * x
        if saved:
            scales = 2 * stage.fields[item]
            return term * weights.scales[scales], x * weights.scales[scales + 1]
        return term, x

    return read


def _linear(shape: Shape, read: Reader) -> Family:
    """y = sum w x. Poly2 is this too: its pairs are staged as features."""

    @inline
    def collect(weights: Weights, stage: Stage, position: int, message: Pointer) -> Any:
        first, last = items_of(stage, position)
        linear = f32(0)
        for item in range(first, last):
            linear += read(weights, stage, item)[0]
        return linear

    @inline
    def pair(weights: Weights, message: Pointer, pulls: Pointer) -> Any:
        return f32(0)

    return Family(collect, pair, pair, _nothing_to_adapt)


def _fm(shape: Shape, read: Reader) -> Family:
    """y = sum w x + (|sum u|^2 - sum |u|^2) / 2."""
    stride = shape.stride

    @inline
    def collect(weights: Weights, stage: Stage, position: int, message: Pointer) -> Any:
        first, last = items_of(stage, position)
        linear, sums = f32(0), splat(0, stride)
        squares, resting = sums, sums  # They take turns, as a multiply-add is slow to finish.
        for item in range(first, last):
            term, x = read(weights, stage, item)
            u = load(weights.factors, i64(stage.slots[item]) * stride, stride) * x
            linear += term
            sums += u
            squares, resting = resting, squares + u * u
        store(message, 0, sums)
        return linear - HALF * total(squares + resting)

    @inline
    def pair(weights: Weights, message: Pointer, pulls: Pointer) -> Any:
        sums = load(message, 0, stride)
        store(pulls, 0, sums)
        return HALF * total(sums * sums)

    @inline
    def pull(weights: Weights, pulls: Pointer, field: int, u: Vector) -> Vector:
        return load(pulls, 0, stride) - u

    return Family(collect, pair, pull, _nothing_to_adapt)


def _collector_by_group(shape: Shape, read: Reader, own: Callable[..., Any]) -> Callable[..., Any]:
    """Sum u per group. `own` is the part of a group's pull that comes from u itself."""
    stride, groups = shape.stride, shape.groups

    @inline
    def collect(weights: Weights, stage: Stage, position: int, message: Pointer) -> Any:
        for group in range(groups):
            store(message, group * stride, splat(0, stride))
        first, last = items_of(stage, position)
        linear, squares = f32(0), splat(0, stride)
        for item in range(first, last):
            term, x = read(weights, stage, item)
            group = weights.groups[stage.fields[item]]
            u = load(weights.factors, i64(stage.slots[item]) * stride, stride) * x
            linear += term
            store(message, group * stride, load(message, group * stride, stride) + u)
            squares += u * own(weights, group, u)
        return linear - HALF * total(squares)

    return collect


def _puller_by_group(shape: Shape, own: Callable[..., Any]) -> Callable[..., Any]:
    stride = shape.stride

    @inline
    def pull(weights: Weights, pulls: Pointer, field: int, u: Vector) -> Vector:
        group = weights.groups[field]
        return load(pulls, group * stride, stride) - own(weights, group, u)

    return pull


def _grouped(shape: Shape, read: Reader) -> Family:
    """y = sum w x + sum over pairs of meets[group_i, group_j] <u_i, u_j>."""
    stride, groups, row = shape.stride, shape.groups, padded(shape.groups)

    @inline
    def own(weights: Weights, group: int, u: Vector) -> Vector:
        return u * weights.meets[group * row + group]

    @inline
    def pair(weights: Weights, message: Pointer, pulls: Pointer) -> Any:
        products = splat(0, stride)
        for group in range(groups):
            a = b = c = d = splat(0, stride)  # They take turns, like `_fm`'s sums of squares.
            for other in range(groups):
                met = load(message, other * stride, stride) * weights.meets[group * row + other]
                a, b, c, d = b, c, d, a + met
            met = (a + b) + (c + d)
            store(pulls, group * stride, met)
            products += met * load(message, group * stride, stride)
        return HALF * total(products)

    collect = _collector_by_group(shape, read, own)
    return Family(collect, pair, _puller_by_group(shape, own), _nothing_to_adapt)


def _fwfm(shape: Shape, read: Reader) -> Family:
    """The grouped model with a group per field, and `meets` learned off its diagonal."""
    rank, groups, row = shape.rank, shape.groups, padded(shape.groups)
    transposed, accumulator = shape.message, groups * row
    per_pair = f32(1 / max(1, groups * (groups - 1)))

    @inline
    def adapt(weights: Weights, sums: Pointer, pulls: Pointer, slope: float, rate: float) -> None:
        for group in range(groups):
            for factor in range(rank):
                pulls[transposed + factor * row + group] = sums[group * rank + factor]
        # One AdaGrad accumulator, stored after the matrix, keeps the matrix symmetric.
        step = rate / (f32(1) + weights.meets[accumulator]) ** HALF
        squares = splat(0, row)
        for group in range(groups):
            meets = load(weights.meets, group * row, row)
            squares += meets * meets
        # Held to a mean square of one, or the matrix would grow to undo the factors' penalty.
        excess = f32(1) - max(f32(1), (total(squares) - f32(groups)) * per_pair) ** -HALF
        squares = splat(0, row)
        for group in range(groups):
            dots = splat(0, row)
            for factor in range(rank):
                dots += load(pulls, transposed + factor * row, row) * sums[group * rank + factor]
            gradient = (dots - between(dots, group, group + 1)) * slope
            squares += gradient * gradient
            meets = load(weights.meets, group * row, row)
            meets -= (meets - between(meets, group, group + 1)) * excess
            store(weights.meets, group * row, meets - gradient * step)
        weights.meets[accumulator] += total(squares) * per_pair

    return _grouped(shape, read)._replace(adapt=adapt)


def _ffm(shape: Shape, read: Reader) -> Family:
    """y = sum w x + sum over pairs of <u_i[field_j], u_j[field_i]>.

    A slot holds its vectors for all fields end to end, so the pulls are the message transposed
    and a feature's whole slot is updated at full vector width.
    """
    stride, rank, fields, size = shape.stride, shape.rank, shape.groups, shape.message
    tiled = shape.tiled

    @inline
    def own(weights: Weights, field: int, u: Vector) -> Vector:
        return between(u, field * rank, (field + 1) * rank)

    @inline
    def pair(weights: Weights, message: Pointer, pulls: Pointer) -> Any:
        if tiled:
            for top in range(0, stride, 16):
                for left in range(0, stride, 16):
                    tile = advance(message, left // 4 * stride + top)
                    a, b = load(tile, 0, 16), load(tile, stride, 16)
                    c, d = load(tile, 2 * stride, 16), load(tile, 3 * stride, 16)
                    store_transposed(advance(pulls, top // 4 * stride + left), stride, a, b, c, d)
        else:
            for field in range(fields):
                for other in range(fields):
                    met = load(message, other * stride + field * rank, rank)
                    store(pulls, field * stride + other * rank, met)
        products = splat(0, stride)
        for at in range(0, size, stride):
            products += load(pulls, at, stride) * load(message, at, stride)
        return HALF * total(products)

    if shape.sparse:
        collect = _collector_by_group(shape, read, own)
        return Family(collect, pair, _puller_by_group(shape, own), _nothing_to_adapt)

    # With one feature in each field there is nothing to sum, and no field meets itself.
    @inline
    def copy(weights: Weights, stage: Stage, position: int, message: Pointer) -> Any:
        first, last = items_of(stage, position)
        linear = f32(0)
        for item in range(first, last):
            term, x = read(weights, stage, item)
            field = weights.groups[stage.fields[item]]
            u = load(weights.factors, i64(stage.slots[item]) * stride, stride) * x
            linear += term
            store(message, field * stride, u)
            store(message, field * (stride + rank), splat(0, rank))
        return linear

    @inline
    def pull(weights: Weights, pulls: Pointer, field: int, u: Vector) -> Vector:
        return load(pulls, i64(field) * stride, stride)

    return Family(copy, pair, pull, _nothing_to_adapt)


FAMILIES: dict[str, Callable[[Shape, Reader], Family]] = {
    "linear": _linear,
    "poly2": _linear,
    "fm": _fm,
    "grouped": _grouped,
    "fwfm": _fwfm,
    "ffm": _ffm,
}
