"""A number as the value of one feature: (number - center) / scale. A missing one gives none."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fmstream.features.cells import Reject
from fmstream.features.kinds.base import (
    MultiValued,
    OnnxColumn,
    OnnxItems,
    Pairs,
    RowCoder,
)
from fmstream.features.numbers import plain_number, to_numbers
from fmstream.features.onnx_numbers import onnx_numbers
from fmstream.kernels.hashed_rows import Entries

if TYPE_CHECKING:
    from fmstream.export.graph import Graph
    from fmstream.features.infer.bins import Distribution
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema

VALUE_LIMIT = 10.0  # Standard deviations. One wild value must not wreck the weights it meets.


class ScaledValue(MultiValued):
    has_signed_values = True

    def most_codes(self, field: Field) -> int:
        return 1

    def check(self, field: Field, schema: Schema) -> None:
        super().check(field, schema)
        if not (math.isfinite(field.center) and 0 < field.scale < math.inf):
            raise ValueError("needs a finite center and a positive scale")

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        center, scale = _standardisation(sample.distribution)
        return dataclasses.replace(
            field, center=center, scale=scale, decimal=sample.mark, formatted=sample.formatted
        )

    def entries(
        self, field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject
    ) -> Entries:
        numbers = to_numbers(
            arrays[0], schema.decimal_of(field), reject, inferred=not schema.decimal
        )
        present = ~np.isnan(numbers)
        with np.errstate(over="ignore"):
            scaled = (numbers[present] - field.center) / field.scale
        values = np.clip(scaled, -VALUE_LIMIT, VALUE_LIMIT).astype(np.float32)
        return Entries(present.astype(np.int64), np.zeros(len(values), np.uint64), values)

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        center, scale, decimal = field.center, field.scale, schema.decimal_of(field)

        def pairs(value: Any) -> Pairs:
            scaled = (plain_number(value, decimal) - center) / scale
            if math.isnan(scaled):
                return []
            return [(0, max(-VALUE_LIMIT, min(scaled, VALUE_LIMIT)))]

        return pairs

    def onnx_needs_text(self, field: Field) -> bool:
        return field.formatted

    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems:
        numbers = onnx_numbers(graph, column.cells, column.is_text, field.decimal)
        scaled = graph.Div(graph.Sub(numbers, field.center), field.scale)
        clipped = graph.Clip(scaled, -VALUE_LIMIT, VALUE_LIMIT)
        codes = graph.Expand(0, graph.Shape(column.cells))
        return OnnxItems(codes, graph.Where(graph.IsNaN(numbers), 0.0, clipped))


def _standardisation(sample: Distribution) -> tuple[float, float]:
    """The mean and the standard deviation, without the wildest values."""
    if len(sample.values) < 2:
        return 0.0, max(1.0, float(np.abs(sample.values).max(initial=0)))
    low, high = sample.quantile(0.001), sample.quantile(0.999)
    usual = np.clip(sample.sorted, low, high) if low < high else sample.sorted
    size = float(np.abs(usual).max())  # Squares of the values themselves could overflow.
    deviation = float((usual / size).std()) * size
    return float((usual / size).mean()) * size, deviation or size  # It can underflow to zero.
