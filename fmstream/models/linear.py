"""score = sum w x."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32

from fmstream.kernels.rows import Row, Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import (
    Pointer,
    Vector,
)
from fmstream.kernels.steps import Reader, Steps
from fmstream.models.base import Family

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


class Linear(Family):
    has_factors = False

    @staticmethod
    def default_rank(fields: int) -> int:
        return 0

    def steps(self, read: Reader) -> Steps:
        @inline
        def sum_features(weights: Weights, row: Row, sums: Pointer) -> Any:
            linear = f32(0)
            for item in range(row.features):
                linear += read(weights, row, item)[0]
            return linear

        @inline
        def interact(weights: Weights, sums: Pointer, gradients: Pointer) -> Any:
            return f32(0)

        @inline
        def factor_gradient(weights: Weights, gradients: Pointer, field: int, u: Vector) -> Vector:
            return u * f32(0)

        return Steps(sum_features, interact, factor_gradient)

    def pair_weights(self, v: np.ndarray, groups: np.ndarray, meets: np.ndarray) -> np.ndarray:
        return np.zeros((*groups.shape, groups.shape[1]))

    def onnx_pairs(self, graph: "Graph", u: "Value", groups: "Value", meets: np.ndarray) -> None:
        return None


FAMILY = Linear
