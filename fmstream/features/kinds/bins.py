"""A number by its bin. Bin 0 is for missing; bin 1 + n has n edges at or below the number."""

from __future__ import annotations

import dataclasses
import functools
import math
from bisect import bisect_right
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fmstream.features.cells import Reject, require_length, with_missing
from fmstream.features.junk import reject_of
from fmstream.features.kinds.base import OnnxColumn, RowCoder, SingleValued
from fmstream.features.numbers import Floats, plain_number, to_numbers, whole_numbers
from fmstream.features.onnx_numbers import onnx_numbers
from fmstream.kernels.hashed_rows import Codes
from fmstream.kernels.hashing import BIN_SHIFT, KNOWN_COUNTS, MOST_EDGES, bin_counts, bin_numbers
from fmstream.sources.batch import MOST_COLUMNS

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema

MISSING_BIN = 0


class Bins(SingleValued):
    def most_codes(self, field: Field) -> int:
        return len(field.edges) + 2

    def missing_code(self, field: Field) -> int:
        return MISSING_BIN

    def check(self, field: Field, schema: Schema) -> None:
        super().check(field, schema)
        if len(field.edges) > MOST_EDGES:
            raise ValueError(f"has more than {MOST_EDGES} edges")
        if any(map(math.isnan, field.edges)) or list(field.edges) != sorted(field.edges):
            raise ValueError("has edges that are not in rising order")

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        edges = sample.distribution.edges(sample.rows)
        return dataclasses.replace(
            field,
            edges=edges,
            lenient="categorical" in roles,
            decimal=sample.mark,
            formatted=sample.formatted,
            inferred=not sample.named,
        )

    def write_codes(
        self, field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Codes
    ) -> None:
        whole = whole_numbers(array)
        if whole is not None:
            with_missing(array, bin_codes(whole, field.edges, out), MISSING_BIN)
        else:
            decimal = schema.decimal_of(field)
            numbers = to_numbers(
                array, decimal, reject_of(field, reject), inferred=not schema.decimal
            )
            bin_codes(numbers, field.edges, out)

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        edges, decimal = field.edges, schema.decimal_of(field)

        def code(value: Any) -> int:
            number = value if type(value) in (int, float) else plain_number(value, decimal)
            if number != number:  # NaN. math.isnan would overflow on a huge int.
                return MISSING_BIN
            return (bisect_right(edges, number) + 1) << BIN_SHIFT

        return code

    def onnx_needs_text(self, field: Field) -> bool:
        return field.formatted

    def onnx_codes(self, field: Field, graph: Graph, column: OnnxColumn) -> Value:
        numbers = onnx_numbers(graph, column.cells, column.is_text, field.decimal)
        return onnx_bin_codes(graph, numbers, field.edges)


def bin_codes(numbers: np.ndarray, edges: tuple[float, ...], out: Codes | None = None) -> Codes:
    codes = np.empty(len(numbers), np.uint64) if out is None else out
    require_length(len(numbers), codes)
    if numbers.dtype == np.int64:
        bin_counts(numbers, len(numbers), _padded(edges), _codes_of_counts(edges), codes)
    else:
        bin_numbers(numbers, len(numbers), _padded(edges), codes)
    return codes


@functools.lru_cache(MOST_COLUMNS)
def _padded(edges: tuple[float, ...]) -> Floats:
    padded = np.full(MOST_EDGES, np.nan)
    padded[: len(edges)] = edges
    return padded


@functools.lru_cache(MOST_COLUMNS)
def _codes_of_counts(edges: tuple[float, ...]) -> Codes:
    return bin_codes(np.arange(KNOWN_COUNTS, dtype=float), edges)


def onnx_bin_codes(graph: Graph, numbers: Value, edges: tuple[float, ...]) -> Value:
    reached = graph.GreaterOrEqual(graph.Unsqueeze(numbers, [2]), np.array([-np.inf, *edges]))
    return graph.Mul(graph.sum(graph.to_int64(reached), 2), 1 << BIN_SHIFT)
