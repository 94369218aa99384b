"""score = sum w x + sum over pairs of meets[group_i, group_j] <u_i, u_j>: an FM with --group."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fmstream.kernels.rows import Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    load,
    splat,
    store,
    total,
)
from fmstream.kernels.steps import HALF, padded
from fmstream.models.by_group import ByGroup

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class GroupedFM(ByGroup):
    weighs_pairs = True

    def own_part(self) -> Callable[..., Vector]:
        row = padded(self.groups)

        @inline
        def own_part(weights: Weights, group: int, u: Vector) -> Vector:
            return u * weights.meets[group * row + group]

        return own_part

    def interaction(self) -> Callable[..., Any]:
        stride, groups, row = self.stride, self.groups, padded(self.groups)

        @inline
        def interact(weights: Weights, sums: Pointer, gradients: Pointer) -> Any:
            products = splat(0, stride)
            for group in range(groups):
                a = b = c = d = splat(0, stride)  # They take turns: an add is slow to finish.
                for other in range(groups):
                    met = load(sums, other * stride, stride) * weights.meets[group * row + other]
                    a, b, c, d = b, c, d, a + met
                met = (a + b) + (c + d)
                store(gradients, group * stride, met)
                products += met * load(sums, group * stride, stride)
            return HALF * total(products)

        return interact

    def pair_weights(self, v: np.ndarray, groups: np.ndarray, meets: np.ndarray) -> np.ndarray:
        weights: np.ndarray = v @ v.swapaxes(1, 2) * meets[groups[:, :, None], groups[:, None, :]]
        return weights

    def onnx_products(self, graph: "Graph", sums: "Value", meets: np.ndarray) -> "Value":
        return graph.sum(graph.Mul(sums, graph.MatMul(meets.astype(float), sums)), 1, 2)

    def own_weights(self, meets: np.ndarray) -> np.ndarray:
        return meets.diagonal()[:, None]


FAMILY = GroupedFM
