"""A list of ids, or ids joined in one text. Each of n items has the value 1 / sqrt(n)."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.features.cells import Reject, decoded, is_text
from fmstream.features.ids import id_coder, missing_id_code, onnx_id_codes
from fmstream.features.joined import onnx_split, split_cell, split_cells
from fmstream.features.kinds.base import OnnxColumn, OnnxItems, Pairs, RowCoder, no_lists_in_onnx
from fmstream.features.kinds.listed import Listed
from fmstream.features.list_forms import list_form
from fmstream.features.lists import Items, tags_of
from fmstream.features.onnx_pieces import Pieces
from fmstream.kernels.blocks import share_out
from fmstream.kernels.hashed_rows import Codes

if TYPE_CHECKING:
    from fmstream.export.graph import Graph
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema


class Tags(Listed):
    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        separators, padding = list_form(sample)
        return dataclasses.replace(field, separators=separators, padding=padding)

    def items(self, field: Field, arrays: list[pa.Array]) -> Items:
        array = decoded(arrays[0])
        if field.separators and is_text(array.type):
            array = split_cells(array, field.separators)
        return tags_of(array, field.separator)

    def item_values(
        self, field: Field, schema: Schema, items: Items, codes: Codes, reject: Reject
    ) -> NDArray[np.float32]:
        missing, *padding = _dropped_codes(field)
        for code in padding:
            codes[codes == code] = missing
        values = np.empty(len(codes), np.float32)
        share_out(items.lengths, len(items.lengths), codes, missing, values)
        return values

    def row_items(self, field: Field) -> Callable[[Any], list[Any]]:
        """From a cell to its items. It declines a cell as `row_coder` does."""
        separators, separator = field.separators, field.separator

        def items(value: Any) -> list[Any]:
            if type(value) is list:
                return value
            if type(value) is str and separators:
                return split_cell(value, separators)
            if type(value) is str and separator:
                return value.split(separator)
            if separators and isinstance(value, str | bytes):
                raise TypeError
            return [value]

        return items

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        items_of, code_of = self.row_items(field), id_coder(field.hashing)
        dropped = set(_dropped_codes(field))

        def pairs(value: Any) -> Pairs:
            codes = [code for code in map(code_of, items_of(value)) if code not in dropped]
            if not codes:
                return []
            share = len(codes) ** -0.5
            return [(code, count * share) for code, count in Counter(codes).items()]

        return pairs

    def onnx_needs_text(self, field: Field) -> bool:
        return True

    def onnx_items(self, field: Field, cells: Pieces) -> Pieces:
        if field.separators:
            return onnx_split(cells, field.separators)
        if not field.separator:
            raise no_lists_in_onnx(field)
        return cells.split(field.separator)

    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems:
        items = self.onnx_items(field, Pieces.of(graph, column.cells))
        missing, *padding = _dropped_codes(field)
        codes = items.by_row(onnx_id_codes(graph, items.texts, field.hashing), missing)
        for code in padding:
            codes = graph.Where(graph.Equal(codes, code), missing, codes)
        present = graph.to_double(graph.Not(graph.Equal(codes, missing)))
        count = graph.Max(graph.ReduceSum(present, [1]), 1.0)
        # The first of a repeated item takes the value of them all.
        same = graph.Equal(graph.Unsqueeze(codes, [2]), graph.Unsqueeze(codes, [1]))
        same = graph.to_double(same)
        is_first = graph.Equal(graph.sum(graph.Trilu(same, upper=0), 2), 1.0)
        repeats = graph.Where(is_first, graph.Mul(graph.sum(same, 2), present), 0.0)
        return OnnxItems(codes, graph.Div(repeats, graph.Sqrt(count)))


def _dropped_codes(field: Field) -> list[int]:
    """The codes of a missing item, and then of the padding."""
    return [missing_id_code(field.hashing), *map(id_coder(field.hashing), field.padding)]
