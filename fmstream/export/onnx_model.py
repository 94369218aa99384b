"""A whole model as one ONNX graph, from raw column values to the prediction."""

import contextlib
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from fmstream.export.graph import DOUBLE, INT64, MICROSOFT, Graph, Value
from fmstream.export.onnx_features import field_items, input_types
from fmstream.files import replacing
from fmstream.state.file import row_slices
from fmstream.state.saved import SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.version import __version__

OPSET, IR_VERSION = 20, 9
LARGEST_INLINE = 2_000_000_000  # Bytes. Protobuf stops at 2 GiB.


class _Lookup:
    """Finds slots among the stored ones. An absent slot gets a last row, of zeros."""

    def __init__(self, graph: Graph, model: SavedModel) -> None:
        self._graph, self._count = graph, len(model.slots)
        self.slots, self.linear, self.factors = graph.fresh(), graph.fresh(), graph.fresh()

    def rows(self, slots: Value) -> Value:
        graph, below = self._graph, self._graph.Mul(slots, 0)

        def stored_at(rows: Value) -> Value:
            return graph.Cast(graph.Gather(self.slots, graph.Min(rows, self._count)), to=INT64)

        for power in reversed(range(self._count.bit_length())):  # A binary search, unrolled.
            ahead = graph.Add(below, 1 << power)
            below = graph.Where(graph.Less(stored_at(graph.Sub(ahead, 1)), slots), ahead, below)
        return graph.Where(graph.Equal(stored_at(below), slots), below, self._count)

    def read(self, weights: Value, rows: Value) -> Value:
        return self._graph.Cast(self._graph.Gather(weights, rows), to=DOUBLE)


def _slots(graph: Graph, spec: ModelSpec, field: int, codes: Value) -> Value:
    within = graph.Div(graph.Mul(codes, spec.sizes[field]), 1 << 32)
    return graph.Add(within, int(spec.regions.starts[field]))


def _poly2_terms(graph: Graph, spec: ModelSpec, lookup: _Lookup, slots: Value, x: Value) -> Value:
    left, right = graph.Unsqueeze(slots, [2]), graph.Unsqueeze(slots, [1])
    codes = graph.hash_pair(graph.Max(left, right), graph.Min(left, right))
    weights = lookup.read(lookup.linear, lookup.rows(_slots(graph, spec, -1, codes)))
    products = graph.Mul(graph.Unsqueeze(x, [2]), graph.Unsqueeze(x, [1]))
    return graph.sum(graph.Trilu(graph.Mul(weights, products), 1), 1, 2)


def _prediction(graph: Graph, model: SavedModel, lookup: _Lookup) -> Value:
    spec, items = model.spec, field_items(graph, model.spec.schema)
    slots = graph.Concat(
        *(_slots(graph, spec, n, item.codes) for n, item in enumerate(items)), axis=1
    )
    x, rows = graph.Concat(*(item.values for item in items), axis=1), lookup.rows(slots)
    score = graph.Add(graph.sum(graph.Mul(lookup.read(lookup.linear, rows), x), 1), model.bias)
    if spec.family.hashes_pairs:
        score = graph.Add(score, _poly2_terms(graph, spec, lookup, slots, x))
    if spec.rank:
        groups = (
            graph.Expand(int(group), graph.Shape(item.codes, start=1))
            for group, item in zip(spec.group_of_field, items, strict=True)
        )
        u = graph.Mul(lookup.read(lookup.factors, rows), graph.Unsqueeze(x, [2]))
        pairs = spec.family.onnx_pairs(graph, u, graph.Concat(*groups, axis=0), model.meets)
        score = graph.Add(score, pairs)
    score = graph.Add(graph.Mul(score, spec.label_scale), spec.label_shift)
    return spec.objective.onnx_link(graph, score)


def _weights(model: SavedModel, lookup: _Lookup, path: Path) -> list[Any]:
    """The large tensors: inside the graph if they fit, and otherwise in a file beside it."""
    count, stride = len(model.slots), model.spec.family.stride

    def pieces(which: int) -> Any:
        return (model.weights_at(rows)[which] for rows in row_slices(count, 4 * (1 + stride)))

    tensors = [
        (lookup.slots, TensorProto.UINT32, [count + 1], [model.slots, np.array([2**32 - 1], "u4")]),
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
    external = 4 * sum(math.prod(proto.dims) for proto in protos) > LARGEST_INLINE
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
