"""A category: the hash of the cell's canonical text (docs/hashing.md)."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import pyarrow as pa

from fmstream.features import flags
from fmstream.features.cells import Reject
from fmstream.features.ids import id_coder, id_codes, missing_id_code, onnx_id_codes
from fmstream.features.kinds.base import OnnxColumn, RowCoder, SingleValued
from fmstream.kernels.hashed_rows import Codes

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema


class Id(SingleValued):
    def most_codes(self, field: Field) -> None:
        return None

    def missing_code(self, field: Field) -> int:
        return missing_id_code(field.hashing)

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        return dataclasses.replace(field, flag=flags.are_flags(sample.filled))

    def write_codes(
        self, field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Codes
    ) -> None:
        id_codes(array, field.hashing, reject, out)
        if field.flag:
            flags.unify(array, field.hashing, out)

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        return flags.flag_coder(field.hashing) if field.flag else id_coder(field.hashing)

    def onnx_needs_text(self, field: Field) -> bool:
        return True

    def onnx_codes(self, field: Field, graph: Graph, column: OnnxColumn) -> Value:
        codes = onnx_id_codes(graph, column.cells, field.hashing)
        return flags.onnx_unified(graph, codes, field.hashing) if field.flag else codes
