"""A small builder for ONNX graphs: `graph.Add(a, 1)` adds a node and names its output."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fmstream.kernels.hashing import LOW_BITS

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
        numbered = (f"t{number}" for number in itertools.count())
        self._names = (name for name in numbered if name not in reserved)

    def fresh(self) -> Value:
        return Value(next(self._names))

    def constant(self, value: Any) -> Value:
        array = np.array(value, object) if isinstance(value, str) else np.asarray(value)
        name = self.fresh()
        self.constants.append(numpy_helper.from_array(array, name))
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

    def to_double(self, value: Value) -> Value:
        return self.Cast(value, to=DOUBLE)

    def to_int64(self, value: Value) -> Value:
        return self.Cast(value, to=INT64)

    def if_any(
        self, flags: Value, then: Callable[[], Value], otherwise: Value, whole: bool = False
    ) -> Value:
        """Doubles or int64s from the nodes that `then` adds, which run only if a flag is set."""
        kind = INT64 if whole else DOUBLE

        def branch(build: Callable[[], Value]) -> Any:
            outer, self.nodes = self.nodes, []
            result = helper.make_tensor_value_info(self.Identity(build()), kind, None)
            inner, self.nodes = self.nodes, outer
            return helper.make_graph(inner, self.fresh(), [], [result])

        count = self.ReduceSum(self.to_int64(flags), keepdims=0)
        return self.If(
            self.Greater(count, 0), then_branch=branch(then), else_branch=branch(lambda: otherwise)
        )

    def to_text(self, value: Value) -> Value:
        return self.Cast(value, to=STRING)

    def in_case(self, texts: Value, case: str, locale: str) -> Value:
        """`case` is LOWER or UPPER."""
        # StringNormalizer takes one dimension, which must not be empty.
        flat = self.Concat(self.Reshape(texts, [-1]), np.array(["x"], object), axis=0)
        changed = self.StringNormalizer(
            flat, case_change_action=case, is_case_sensitive=1, locale=locale
        )
        return self.Reshape(self.Slice(changed, [0], [-1]), self.Shape(texts), allowzero=1)

    def first_part(self, texts: Value, **split: Any) -> Value:
        """Of each text, the first part that StringSplit gives."""
        # The extra text keeps the result one column wide when all the others are empty.
        flat = self.Concat(self.Reshape(texts, [-1]), np.array(["x"], object), axis=0)
        firsts = self.Gather(self.StringSplit(flat, outputs=2, **split), 0, axis=1)
        return self.Reshape(self.Slice(firsts, [0], [-1]), self.Shape(texts), allowzero=1)

    def trimmed(self, texts: Value) -> Value:
        return self.first_part(texts, maxsplit=0)

    def murmur(self, value: Value, seed: int) -> Value:
        """onnxruntime's MurmurHash3 x86_32, as int64."""
        return self.to_int64(self.MurmurHash3(value, domain=MICROSOFT, seed=seed, positive=1))

    def hash_pair(self, high: Value, low: Value, seed: int = 0) -> Value:
        shifted = self.BitShift(self.Cast(high, to=UINT64), np.uint64(32), direction="LEFT")
        return self.murmur(self.BitwiseOr(shifted, self.Cast(low, to=UINT64)), seed)

    def code(self, first: Value, second: Value) -> Value:
        """Two hashes as one code."""
        return self.Add(self.Mul(first, 1 << LOW_BITS), self.Div(second, 1 << LOW_BITS))
