"""The hash contract as ONNX nodes: from raw columns to each field's codes and values."""

import dataclasses

from fmstream.export.graph import DOUBLE, STRING, Graph, Value
from fmstream.features.kinds.base import OnnxColumn, OnnxItems
from fmstream.features.kinds.cross import CROSS
from fmstream.features.schema import Schema


def input_types(schema: Schema) -> dict[str, int]:
    """A column that is hashed comes as text, even if it is binned too."""
    types = dict.fromkeys(schema.columns, DOUBLE)
    for _, field, kind in schema.column_fields:
        if kind.onnx_needs_text(field):
            types[field.columns[0]] = STRING
    return types


def field_items(graph: Graph, schema: Schema) -> list[OnnxItems]:
    types = input_types(schema)
    items = {}
    for number, field, kind in schema.column_fields:
        name = field.columns[0]
        column = OnnxColumn(graph.Unsqueeze(Value(name), [1]), is_text=types[name] == STRING)
        spelled = dataclasses.replace(
            field, decimal=schema.decimal_of(field), time_format=schema.time_format_of(field)
        )
        items[number] = kind.onnx(spelled, graph, column)
    for number, parts in schema.crosses:
        items[number] = CROSS.onnx(graph, [items[part] for part in parts])
    return [items[number] for number in range(len(schema.fields))]
