"""score = sum w x + (|sum u|^2 - sum |u|^2) / 2, in which each pair has <u_i, u_j>."""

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


class FM(Family):
    def steps(self, read: Reader) -> Steps:
        stride = self.stride

        @inline
        def sum_features(weights: Weights, row: Row, sums: Pointer) -> Any:
            linear, summed = f32(0), splat(0, stride)
            squares, resting = summed, summed  # They take turns: a multiply-add is slow to finish.
            for item in range(row.features):
                term, slot, _, x = read(weights, row, item)
                u = load(weights.factors, slot * stride, stride) * x
                linear += term
                summed += u
                squares, resting = resting, squares + u * u
            store(sums, 0, summed)
            return linear - HALF * total(squares + resting)

        @inline
        def interact(weights: Weights, sums: Pointer, gradients: Pointer) -> Any:
            summed = load(sums, 0, stride)
            store(gradients, 0, summed)
            return HALF * total(summed * summed)

        @inline
        def factor_gradient(weights: Weights, gradients: Pointer, field: int, u: Vector) -> Vector:
            return load(gradients, 0, stride) - u

        return Steps(sum_features, interact, factor_gradient)

    def pair_weights(self, v: np.ndarray, groups: np.ndarray, meets: np.ndarray) -> np.ndarray:
        products: np.ndarray = v @ v.swapaxes(1, 2)
        return products

    def onnx_pairs(self, graph: "Graph", u: "Value", groups: "Value", meets: np.ndarray) -> "Value":
        sums = graph.sum(u, 1)
        squares = graph.sum(graph.Mul(u, u), 1, 2)
        return graph.Mul(graph.Sub(graph.sum(graph.Mul(sums, sums), 1), squares), 0.5)


FAMILY = FM
