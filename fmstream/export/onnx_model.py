"""A whole model as one ONNX graph, from raw column values to the prediction."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from fmstream.export.graph import DOUBLE, MICROSOFT, UINT64, Graph, Value
from fmstream.export.onnx_features import field_items, input_types
from fmstream.files import replacing
from fmstream.kernels.hashing import CODE_BITS, LOW_BITS
from fmstream.state.file import row_slices
from fmstream.state.saved import SavedModel
from fmstream.state.vocabulary import fields_of, indices_of, rare_keys
from fmstream.version import __version__

OPSET, IR_VERSION = 20, 9
LARGEST_INLINE = 2_000_000_000  # Bytes. Protobuf stops at 2 GiB.


class _Lookup:
    """The graph holds the keys in rising order, with their weights. A last row is of zeros."""

    def __init__(self, graph: Graph, model: SavedModel) -> None:
        self._graph, stored = graph, model.stored.keys
        pair_keys = stored[fields_of(stored) == len(model.spec.schema.fields)]
        pair_slots = len(model.vocabulary) + indices_of(pair_keys).astype(np.int64)
        keys = np.append(model.vocabulary.keys, pair_keys).view(np.int64)
        order = keys.argsort()
        self.sorted_keys = keys[order]
        self.slots = np.append(np.arange(len(model.vocabulary)), pair_slots)[order]
        self.keys, self.linear, self.factors = graph.fresh(), graph.fresh(), graph.fresh()
        self.none = len(keys)

    def row_of(self, key: int) -> int:
        return int(self.sorted_keys.searchsorted(key))

    def rows(self, keys: Value, otherwise: Any) -> Value:
        graph, below = self._graph, self._graph.Mul(keys, 0)

        def key_at(rows: Value) -> Value:
            return graph.Gather(self.keys, graph.Min(rows, self.none))

        for power in reversed(range(self.none.bit_length())):  # A binary search, unrolled.
            ahead = graph.Add(below, 1 << power)
            below = graph.Where(graph.Less(key_at(graph.Sub(ahead, 1)), keys), ahead, below)
        return graph.Where(graph.Equal(key_at(below), keys), below, otherwise)

    def read(self, weights: Value, rows: Value) -> Value:
        return self._graph.to_double(self._graph.Gather(weights, rows))


def _key(graph: Graph, field: int, size: int, codes: Value) -> Value:
    if size:
        product = graph.Mul(graph.Cast(graph.Div(codes, 1 << LOW_BITS), to=UINT64), np.uint64(size))
        codes = graph.to_int64(graph.BitShift(product, np.uint64(32), direction="RIGHT"))
    return graph.Add(codes, field << CODE_BITS)


def _poly2_terms(graph: Graph, model: SavedModel, lookup: _Lookup, rows: Value, x: Value) -> Value:
    pairs = model.spec.pairs(model.vocabulary)
    own = lookup.slots[: len(model.vocabulary)]  # The pairs' keys sort last.
    tokens = graph.to_int64(graph.Gather(pairs.tokens[own], rows))
    left, right = graph.Unsqueeze(tokens, [2]), graph.Unsqueeze(tokens, [1])
    codes = graph.Mul(
        graph.hash_pair(graph.Max(left, right), graph.Min(left, right)), 1 << LOW_BITS
    )
    found = lookup.rows(_key(graph, pairs.field, pairs.slots, codes), lookup.none)
    products = graph.Mul(graph.Unsqueeze(x, [2]), graph.Unsqueeze(x, [1]))
    return graph.sum(graph.Trilu(graph.Mul(lookup.read(lookup.linear, found), products), 1), 1, 2)


def _prediction(graph: Graph, model: SavedModel, lookup: _Lookup) -> Value:
    spec, items = model.spec, field_items(graph, model.spec.schema)

    def for_each_feature(numbers: Iterable[int]) -> Value:
        """From a number for each field."""
        spread = (
            graph.Expand(int(number), graph.Shape(item.codes, start=1))
            for number, item in zip(numbers, items, strict=True)
        )
        return graph.Concat(*spread, axis=0)

    keys = (_key(graph, n, spec.sizes[n], item.codes) for n, item in enumerate(items))
    rare_rows = for_each_feature(map(lookup.row_of, rare_keys(len(items)).tolist()))
    rows = lookup.rows(graph.Concat(*keys, axis=1), rare_rows)
    x = graph.Concat(*(item.values for item in items), axis=1)
    score = graph.Add(graph.sum(graph.Mul(lookup.read(lookup.linear, rows), x), 1), model.bias)
    if spec.family.hashes_pairs:
        score = graph.Add(score, _poly2_terms(graph, model, lookup, rows, x))
    if spec.rank:
        u = graph.Mul(lookup.read(lookup.factors, rows), graph.Unsqueeze(x, [2]))
        pairs = spec.family.onnx_pairs(graph, u, for_each_feature(spec.group_of_field), model.meets)
        score = graph.Add(score, pairs)
    score = graph.Add(graph.Mul(score, spec.label_scale), spec.label_shift)
    return spec.objective.onnx_link(graph, score)


def _weights(model: SavedModel, lookup: _Lookup, path: Path) -> list[Any]:
    """The large tensors: inside the graph if they fit, and otherwise in a file beside it."""
    count, stride = lookup.none, model.spec.family.stride

    def pieces(which: int) -> Any:
        return (
            model.weights_at(lookup.slots[rows])[which]
            for rows in row_slices(count, 4 * (1 + stride))
        )

    tensors = [
        (lookup.keys, TensorProto.INT64, [count + 1], [lookup.sorted_keys, np.array([2**63 - 1])]),
        (
            lookup.linear,
            TensorProto.FLOAT,
            [count + 1],
            itertools.chain(pieces(0), [np.zeros(1, "f4")]),
        ),
        (
            lookup.factors,
            TensorProto.FLOAT,
            [count + 1, stride],
            itertools.chain(pieces(1), [np.zeros(stride, "f4")]),
        ),
    ][: 3 if stride else 2]
    protos = [TensorProto(name=name, data_type=kind, dims=dims) for name, kind, dims, _ in tensors]
    # Named by content, so that a running service never reads new weights with an old graph.
    data = path.with_name(f"{path.name}.{model.file.checksum[:8]}.data")
    external = (count + 1) * (12 + 4 * stride) > LARGEST_INLINE
    with replacing(data) if external else contextlib.nullcontext() as file:
        for proto, (*_, parts) in zip(protos, tensors, strict=True):
            if file is None:
                proto.raw_data = b"".join(part.tobytes() for part in parts)
                continue
            offset, length = file.tell(), sum(file.write(part.tobytes()) for part in parts)
            proto.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": offset, "length": length}.items():
                proto.external_data.add(key=key, value=str(value))
    return protos


def write_onnx(model: SavedModel, path: Path) -> int:
    """Returns the size of the graph's file."""
    types = input_types(model.spec.schema)
    output = next(name for n in itertools.count() if (name := "prediction" + "_" * n) not in types)
    graph = Graph(types)
    lookup = _Lookup(graph, model)
    graph.nodes.append(helper.make_node("Identity", [_prediction(graph, model, lookup)], [output]))
    body = helper.make_graph(
        graph.nodes,
        "fmstream",
        [helper.make_tensor_value_info(name, kind, ["rows"]) for name, kind in types.items()],
        [helper.make_tensor_value_info(output, DOUBLE, ["rows"])],
        graph.constants + _weights(model, lookup, path),
    )
    proto = helper.make_model(
        body,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT, 1)],
        producer_name="fmstream",
        producer_version=__version__,
    )
    with replacing(path) as file:
        return file.write(proto.SerializeToString())
