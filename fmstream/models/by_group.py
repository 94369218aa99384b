"""What the families share that sum u for each group of fields."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32

from fmstream.kernels.rows import Row, Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
    load,
    splat,
    store,
    total,
)
from fmstream.kernels.steps import HALF, Reader, Steps
from fmstream.models.base import Family

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class ByGroup(Family):
    """The pairwise terms are half of: every group's sum times its gradient, less each feature's
    part in that with itself."""

    @abstractmethod
    def own_part(self) -> Callable[..., Vector]:
        """Build (weights, group, u) -> the part of a group's gradient that comes from u itself."""

    @abstractmethod
    def interaction(self) -> Callable[..., Any]:
        """Build `Steps.interact`."""

    @abstractmethod
    def onnx_products(self, graph: "Graph", sums: "Value", meets: np.ndarray) -> "Value":
        """Each row's (groups, stride) sums times their gradients."""

    @abstractmethod
    def own_weights(self, meets: np.ndarray) -> np.ndarray:
        """For each group, what `own_part` multiplies u by."""

    def steps(self, read: Reader) -> Steps:
        stride, groups, own_part = self.stride, self.groups, self.own_part()

        @inline
        def sum_features(weights: Weights, row: Row, sums: Pointer) -> Any:
            for group in range(groups):
                store(sums, group * stride, splat(0, stride))
            linear, squares = f32(0), splat(0, stride)
            for item in range(row.features):
                term, slot, field, x = read(weights, row, item)
                group = weights.groups[field]
                u = load(weights.factors, slot * stride, stride) * x
                linear += term
                store(sums, group * stride, load(sums, group * stride, stride) + u)
                squares += u * own_part(weights, group, u)
            return linear - HALF * total(squares)

        @inline
        def factor_gradient(weights: Weights, gradients: Pointer, field: int, u: Vector) -> Vector:
            group = weights.groups[field]
            return load(gradients, group * stride, stride) - own_part(weights, group, u)

        return Steps(sum_features, self.interaction(), factor_gradient)

    def onnx_pairs(self, graph: "Graph", u: "Value", groups: "Value", meets: np.ndarray) -> "Value":
        membership = graph.Gather(np.eye(self.groups), groups)
        products = self.onnx_products(graph, graph.MatMul(graph.Transpose(membership), u), meets)
        own = graph.Gather(self.own_weights(meets).astype(float), groups)
        return graph.Mul(graph.Sub(products, graph.sum(graph.Mul(graph.Mul(u, u), own), 1, 2)), 0.5)
