"""A list of ids, or ids joined in one text. Each of n items has the value 1 / sqrt(n)."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fmstream.features.cells import Reject
from fmstream.features.ids import id_coder, missing_id_code, onnx_id_codes
from fmstream.features.kinds.base import OnnxColumn, OnnxItems, Pairs, RowCoder, no_lists_in_onnx
from fmstream.features.kinds.listed import Listed
from fmstream.features.lists import Items, tags_of
from fmstream.kernels.blocks import share_out
from fmstream.kernels.hashed_rows import Codes

if TYPE_CHECKING:
    from fmstream.export.graph import Graph
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema

SEPARATORS = ",|;"


class Tags(Listed):
    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        for array in sample.arrays:
            tags_of(array, None)  # Raises if the column's type cannot hold tags.
        return dataclasses.replace(field, separator=_likeliest_separator(sample))

    def items(self, field: Field, arrays: list[pa.Array]) -> Items:
        return tags_of(arrays[0], field.separator)

    def item_values(
        self, field: Field, schema: Schema, items: Items, codes: Codes, reject: Reject
    ) -> NDArray[np.float32]:
        values = np.empty(len(codes), np.float32)
        share_out(items.lengths, len(items.lengths), codes, missing_id_code(field.seeds), values)
        return values

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        separator = field.separator
        code_of, missing = id_coder(field.seeds), missing_id_code(field.seeds)

        def pairs(value: Any) -> Pairs:
            if type(value) is str and separator:
                value = value.split(separator)
            items = value if type(value) is list else [value]
            codes = [code for code in map(code_of, items) if code != missing]
            if not codes:
                return []
            share = len(codes) ** -0.5
            return [(code, count * share) for code, count in Counter(codes).items()]

        return pairs

    def onnx_needs_text(self, field: Field) -> bool:
        return True

    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems:
        if not field.separator:
            raise no_lists_in_onnx(field)
        # A trailing separator gives every row one item at least, an empty one.
        joined = graph.StringConcat(graph.Squeeze(column.cells, [1]), field.separator + " ")
        texts = graph.StringSplit(joined, outputs=2, delimiter=field.separator)
        codes = onnx_id_codes(graph, texts, field.seeds)
        present = graph.to_double(graph.Not(graph.Equal(codes, missing_id_code(field.seeds))))
        count = graph.Max(graph.ReduceSum(present, [1]), 1.0)
        # The first of a repeated item takes the value of them all.
        same = graph.Equal(graph.Unsqueeze(codes, [2]), graph.Unsqueeze(codes, [1]))
        same = graph.to_double(same)
        is_first = graph.Equal(graph.sum(graph.Trilu(same, upper=0), 2), 1.0)
        repeats = graph.Where(is_first, graph.Mul(graph.sum(same, 2), present), 0.0)
        return OnnxItems(codes, graph.Div(repeats, graph.Sqrt(count)))


def evident_separator(sample: ColumnSample) -> str | None:
    """A mark that cuts the cells into lists of differing lengths, of items that recur."""
    for separator in SEPARATORS:
        if sample.share_matching(f"[{separator}]") >= 0.1:
            lengths, names, _ = tags_of(sample.text[:4096].unique(), separator)
            recurring = len(pc.ascii_trim_whitespace(names).unique()) <= len(names) / 2
            if recurring and np.bincount(lengths).max() < 0.95 * len(lengths):
                return separator
    return None


def _likeliest_separator(sample: ColumnSample) -> str | None:
    if not len(sample.text):
        return None
    if evident := evident_separator(sample):
        return evident
    shares = {mark: sample.share_matching(f"[{mark}]") for mark in SEPARATORS}
    if any(shares.values()):
        return max(shares, key=lambda mark: shares[mark])
    return " " if sample.share_matching(" ") else ","
