"""score = sum w x + sum over pairs of <u_i[field_j], u_j[field_i]>.

A slot holds its vectors for all fields end to end, so the factor gradients are the sums
transposed, and a feature's whole slot is updated at full vector width.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32
from numpy import int64 as i64

from fmstream.kernels.blocks import store_transposed
from fmstream.kernels.rows import Row, Weights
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
from fmstream.kernels.steps import HALF, Reader, Steps, padded
from fmstream.models.by_group import ByGroup

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class FFM(ByGroup):
    groups_by_field = True
    most_fields = 200

    @staticmethod
    def default_rank(fields: int) -> int:
        return 4 if fields > 8 else 16

    @property
    def stride(self) -> int:
        return padded(self.width * self.groups)

    @property
    def tiled(self) -> bool:
        """Whether the sums are transposed in tiles of four fields by four."""
        return self.width == 4 and self.groups > 2

    @property
    def sums_size(self) -> int:
        return (self.stride // 4 if self.tiled else self.groups) * self.stride

    def work_per_row(self, features: float) -> float:
        return super().work_per_row(features) + self.groups**2 * self.width / 64

    def own_part(self) -> Callable[..., Vector]:
        width = self.width

        @inline
        def own_part(weights: Weights, field: int, u: Vector) -> Vector:
            return between(u, field * width, (field + 1) * width)

        return own_part

    def interaction(self) -> Callable[..., Any]:
        stride, width, fields = self.stride, self.width, self.groups
        size, tiled = self.sums_size, self.tiled

        @inline
        def interact(weights: Weights, sums: Pointer, gradients: Pointer) -> Any:
            if tiled:
                for top in range(0, stride, 16):
                    for left in range(0, stride, 16):
                        tile = advance(sums, left // 4 * stride + top)
                        a, b = load(tile, 0, 16), load(tile, stride, 16)
                        c, d = load(tile, 2 * stride, 16), load(tile, 3 * stride, 16)
                        target = advance(gradients, top // 4 * stride + left)
                        store_transposed(target, stride, a, b, c, d)
            else:
                for field in range(fields):
                    for other in range(fields):
                        met = load(sums, other * stride + field * width, width)
                        store(gradients, field * stride + other * width, met)
            products = splat(0, stride)
            for at in range(0, size, stride):
                products += load(gradients, at, stride) * load(sums, at, stride)
            return HALF * total(products)

        return interact

    def steps(self, read: Reader) -> Steps:
        if self.sparse:
            return super().steps(read)
        stride, width = self.stride, self.width

        # With one feature in each field there is nothing to sum, and no field meets itself.
        @inline
        def copy_features(weights: Weights, row: Row, sums: Pointer) -> Any:
            linear = f32(0)
            for item in range(row.features):
                term, slot, field, x = read(weights, row, item)
                group = weights.groups[field]
                u = load(weights.factors, slot * stride, stride) * x
                linear += term
                store(sums, group * stride, u)
                store(sums, group * (stride + width), splat(0, width))
            return linear

        @inline
        def factor_gradient(weights: Weights, gradients: Pointer, field: int, u: Vector) -> Vector:
            return load(gradients, i64(field) * stride, stride)

        return Steps(copy_features, self.interaction(), factor_gradient)

    def pair_weights(self, v: np.ndarray, groups: np.ndarray, meets: np.ndarray) -> np.ndarray:
        v = v[..., : self.groups * self.width].reshape(*groups.shape, self.groups, self.width)
        facing = np.take_along_axis(v, groups[:, None, :, None], axis=2)
        weights: np.ndarray = (facing * facing.swapaxes(1, 2)).sum(axis=3)
        return weights

    def onnx_products(self, graph: "Graph", sums: "Value", meets: np.ndarray) -> "Value":
        sums = graph.Slice(sums, [0], [self.groups * self.width], [2])
        sums = graph.Reshape(sums, [-1, self.groups, self.groups, self.width])
        return graph.sum(graph.Mul(sums, graph.Transpose(sums, perm=[0, 2, 1, 3])), 1, 2, 3)

    def own_weights(self, meets: np.ndarray) -> np.ndarray:
        is_own: np.ndarray = np.arange(self.stride) // self.width == np.arange(self.groups)[:, None]
        return is_own


FAMILY = FFM
