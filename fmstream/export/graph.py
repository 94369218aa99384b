"""A small builder for ONNX graphs: `graph.Add(a, 1)` adds a node and names its output."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

DOUBLE, INT64, UINT64 = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.UINT64
STRING = TensorProto.STRING
MICROSOFT = "com.microsoft"


class Value(str):
    """The name of a tensor in the graph. A plain `str` is a constant."""


class Graph:
    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        reserved = set(taken)
        self._names = (name for n in itertools.count() if (name := f"t{n}") not in reserved)

    def fresh(self) -> Value:
        return Value(next(self._names))

    def constant(self, value: Any) -> Value:
        array = np.array(value, object) if isinstance(value, str) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, name := self.fresh()))
        return name

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Value:
        """Returns the node's first output."""
        names = [item if isinstance(item, Value) else self.constant(item) for item in inputs]
        results = [self.fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results[0]

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return functools.partial(self.node, operator)

    def sum(self, value: Value, *axes: int) -> Value:
        return self.ReduceSum(value, list(axes), keepdims=0)

    def murmur(self, value: Value, seed: int) -> Value:
        """onnxruntime's MurmurHash3 x86_32, as int64."""
        return self.Cast(self.MurmurHash3(value, domain=MICROSOFT, seed=seed, positive=1), to=INT64)

    def hash_pair(self, high: Value, low: Value) -> Value:
        shifted = self.BitShift(self.Cast(high, to=UINT64), np.uint64(32), direction="LEFT")
        return self.murmur(self.BitwiseOr(shifted, self.Cast(low, to=UINT64)), 0)
