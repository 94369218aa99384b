"""A time's place in a cycle, in UTC: its hour of the day, or its day of the week."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fmstream.features.cells import Reject
from fmstream.features.junk import reject_of
from fmstream.features.kinds.base import OnnxColumn, RowCoder, SingleValued
from fmstream.features.kinds.bins import MISSING_BIN, bin_codes, onnx_bin_codes
from fmstream.features.onnx_numbers import onnx_numbers
from fmstream.features.times import onnx_seconds, to_seconds
from fmstream.kernels.hashed_rows import Codes
from fmstream.kernels.hashing import BIN_SHIFT

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema


class Clock(SingleValued):
    """The place is (floor(seconds / unit) + first) mod period, and each place is a bin."""

    def __init__(self, unit: float, first: float, period: int, place_of: Callable[[Any], int]):
        self._unit, self._first, self._period = unit, first, float(period)
        self._place_of = place_of  # The same, of a datetime.
        self._edges = tuple(place + 0.5 for place in range(period - 1))

    def most_codes(self, field: Field) -> int:
        return len(self._edges) + 2

    def missing_code(self, field: Field) -> int:
        return MISSING_BIN

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        return dataclasses.replace(
            field,
            name=f"{sample.name} ({field.kind})",
            time_format=sample.time_format,
            inferred=not sample.named,
        )

    def write_codes(
        self, field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Codes
    ) -> None:
        seconds = to_seconds(array, schema.time_format_of(field), reject_of(field, reject))
        count = np.floor(seconds / self._unit)
        count += self._first
        count -= np.floor(count / self._period) * self._period  # NumPy's % is slow on floats.
        bin_codes(count, self._edges, out)

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        place_of, may_be_iso = self._place_of, not schema.time_format_of(field)

        def code(value: Any) -> int:
            if type(value) is str and may_be_iso and value[4:5] == "-":
                value = datetime.fromisoformat(value)
            time = value.astimezone(UTC) if value.tzinfo else value
            return int(place_of(time) + 1) << BIN_SHIFT

        return code

    def onnx_codes(self, field: Field, graph: Graph, column: OnnxColumn) -> Value:
        numbers = onnx_numbers(graph, column.cells, column.is_text, None)
        seconds = onnx_seconds(graph, numbers, field.time_format)
        count = graph.Add(graph.Floor(graph.Div(seconds, self._unit)), self._first)
        cycles = graph.Floor(graph.Div(count, self._period))
        return onnx_bin_codes(graph, graph.Sub(count, graph.Mul(cycles, self._period)), self._edges)


HOUR = Clock(unit=3600.0, first=0.0, period=24, place_of=attrgetter("hour"))
# Monday is 0, and 1970 began on a Thursday.
WEEKDAY = Clock(unit=86400.0, first=3.0, period=7, place_of=methodcaller("weekday"))
