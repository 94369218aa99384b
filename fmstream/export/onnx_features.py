"""The hash contract as ONNX nodes: from raw columns to each field's codes and values."""

from typing import NamedTuple

import mmh3
import numpy as np

from fmstream.errors import UsageError
from fmstream.export.graph import DOUBLE, INT64, STRING, Graph, Value
from fmstream.features.ids import WHOLE_WITH_ZEROS
from fmstream.features.kinds import CLOCK_EDGES, VALUE_LIMIT
from fmstream.features.schema import Field, Schema
from fmstream.kernels.hashing import BIN_SHIFT

_NUMBER = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?|inf|infinity)"


class Items(NamedTuple):
    """Tensors of shape (rows, items)."""

    codes: Value
    values: Value


def input_types(schema: Schema) -> dict[str, int]:
    """A column that is hashed comes as text, even if it is binned too."""
    types = dict.fromkeys(schema.columns, DOUBLE)
    for field in schema.fields:
        if field.kind == "sparse" or (field.kind == "tags" and not field.separator):
            raise UsageError(
                f"Column '{field.name}' holds lists or maps, which a one-dimensional ONNX input "
                "cannot carry. Train on tags joined in one text cell, or use the compact export."
            )
        if field.kind in ("id", "tags"):
            types[field.columns[0]] = STRING
    return types


def _first_part(graph: Graph, texts: Value, **split: object) -> Value:
    # The extra text keeps the result one column wide when all the others are empty.
    flat = graph.Concat(graph.Reshape(texts, [-1]), np.array(["x"], object), axis=0)
    firsts = graph.Gather(graph.StringSplit(flat, outputs=2, **split), 0, axis=1)
    return graph.Reshape(graph.Slice(firsts, [0], [-1]), graph.Shape(texts), allowzero=1)


def _trimmed(graph: Graph, texts: Value) -> Value:
    return _first_part(graph, texts, maxsplit=0)


def _id_codes(graph: Graph, texts: Value, seed: int) -> Value:
    texts = _trimmed(graph, texts)
    whole = graph.murmur(_first_part(graph, texts, delimiter=".", maxsplit=1), seed)
    codes = graph.Where(
        graph.RegexFullMatch(texts, pattern=WHOLE_WITH_ZEROS), whole, graph.murmur(texts, seed)
    )
    for word in ("true", "false"):
        pattern = "".join(f"[{letter}{letter.upper()}]" for letter in word)
        code = mmh3.hash(word, seed, signed=False)
        codes = graph.Where(graph.RegexFullMatch(texts, pattern=pattern), code, codes)
    return codes


def _numbers(graph: Graph, column: Value, kind: int) -> Value:
    if kind == DOUBLE:
        return column
    texts = _trimmed(graph, column)
    return graph.Cast(
        graph.Where(graph.RegexFullMatch(texts, pattern=_NUMBER), texts, "nan"), to=DOUBLE
    )


def _bin_codes(graph: Graph, numbers: Value, edges: tuple[float, ...]) -> Value:
    reached = graph.GreaterOrEqual(graph.Unsqueeze(numbers, [2]), np.array([-np.inf, *edges]))
    return graph.Mul(graph.sum(graph.Cast(reached, to=INT64), 2), 1 << BIN_SHIFT)


def _clock(graph: Graph, times: Value, kind: str) -> Value:
    for _ in ("ms", "us", "ns"):
        times = graph.Where(
            graph.GreaterOrEqual(graph.Abs(times), 1e11), graph.Div(times, 1e3), times
        )
    unit, shift, period = (3600.0, 0.0, 24.0) if kind == "hour" else (86400.0, 3.0, 7.0)
    count = graph.Add(graph.Floor(graph.Div(times, unit)), shift)
    return graph.Sub(count, graph.Mul(graph.Floor(graph.Div(count, period)), period))


def _items(graph: Graph, field: Field, kind: int) -> Items:
    column = graph.Unsqueeze(Value(field.columns[0]), [1])
    ones = graph.Expand(1.0, graph.Shape(column))
    if field.kind == "id":
        return Items(_id_codes(graph, column, field.seed), ones)
    if field.kind == "tags":
        # A trailing separator gives every row one item at least, an empty one.
        joined = graph.StringConcat(Value(field.columns[0]), field.separator)
        joined = graph.StringConcat(joined, " ")
        codes = _id_codes(
            graph, graph.StringSplit(joined, outputs=2, delimiter=field.separator), field.seed
        )
        real = graph.Cast(
            graph.Not(graph.Equal(codes, mmh3.hash(b"", field.seed, signed=False))), to=DOUBLE
        )
        count = graph.Max(graph.ReduceSum(real, [1]), 1.0)
        # The first of a repeated item takes the value of them all.
        same = graph.Equal(graph.Unsqueeze(codes, [2]), graph.Unsqueeze(codes, [1]))
        same = graph.Cast(same, to=DOUBLE)
        is_first = graph.Equal(graph.sum(graph.Trilu(same, upper=0), 2), 1.0)
        repeats = graph.Where(is_first, graph.Mul(graph.sum(same, 2), real), 0.0)
        return Items(codes, graph.Div(repeats, graph.Sqrt(count)))
    numbers = _numbers(graph, column, kind)
    if field.kind == "value":
        scaled = graph.Div(graph.Sub(numbers, field.center), field.scale)
        values = graph.Where(
            graph.IsNaN(numbers), 0.0, graph.Clip(scaled, -VALUE_LIMIT, VALUE_LIMIT)
        )
        return Items(graph.Expand(0, graph.Shape(column)), values)
    if field.kind == "bins":
        return Items(_bin_codes(graph, numbers, field.edges), ones)
    return Items(
        _bin_codes(graph, _clock(graph, numbers, field.kind), CLOCK_EDGES[field.kind]), ones
    )


def field_items(graph: Graph, schema: Schema) -> list[Items]:
    types = input_types(schema)
    items = {
        f.name: _items(graph, f, types[f.columns[0]]) for f in schema.fields if f.kind != "cross"
    }
    for cross in (field for field in schema.fields if field.kind == "cross"):
        codes, values = items[cross.columns[0]]
        for other in map(items.__getitem__, cross.columns[1:]):
            codes, values = graph.hash_pair(codes, other.codes), graph.Mul(values, other.values)
        items[cross.name] = Items(codes, values)
    return [items[field.name] for field in schema.fields]
