"""Ids with values of their own: a map, a vector, or a list of indices and a list of values."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.features.cells import Reject, WrongTypeError, decoded, is_text, overlook
from fmstream.features.joined import SEPARATORS, split_cells
from fmstream.features.kinds.base import OnnxColumn, OnnxItems, no_lists_in_onnx
from fmstream.features.kinds.listed import Listed
from fmstream.features.lists import Items, pairs_of
from fmstream.features.numbers import to_numbers
from fmstream.kernels.hashed_rows import Codes

if TYPE_CHECKING:
    from fmstream.export.graph import Graph
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema

SPARSE_LIMIT = 100.0
LARGE_VALUE = 10  # One such value in the sample has the whole column squashed.


class Sparse(Listed):
    most_columns = 2

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        columns = (sample.name, values.name) if values else (sample.name,)
        return dataclasses.replace(field, columns=columns, squash=_has_large(sample, values))

    def items(self, field: Field, arrays: list[pa.Array]) -> Items:
        return pairs_of(*_as_lists(arrays))

    def item_values(
        self, field: Field, schema: Schema, items: Items, codes: Codes, reject: Reject
    ) -> NDArray[np.float32]:
        values = to_numbers(items.values, schema.decimal, reject)
        if field.squash:
            large, values = np.flatnonzero(np.abs(values) > 1), values.copy()
            values[large] = np.copysign(1 + np.log(np.abs(values[large])), values[large])
        return np.clip(values, -SPARSE_LIMIT, SPARSE_LIMIT).astype(np.float32)

    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems:
        raise no_lists_in_onnx(field)


def _as_lists(arrays: list[pa.Array]) -> list[pa.Array]:
    """Lists that are printed or joined in text. The last one holds numbers."""
    *lists, last = map(decoded, arrays)
    lists = [split_cells(array, SEPARATORS) if is_text(array.type) else array for array in lists]
    if is_text(last.type):
        try:
            last = split_cells(last, SEPARATORS).cast(pa.large_list(pa.float64()))
        except pa.ArrowInvalid:
            raise WrongTypeError("holds text where a map, a vector or lists are expected") from None
    return [*lists, last]


def _has_large(sample: ColumnSample, values: ColumnSample | None) -> bool:
    for place, array in enumerate(sample.arrays):
        numbers: pa.Array = pairs_of(
            *_as_lists([array, values.arrays[place]] if values else [array])
        ).values
        if is_text(numbers.type):
            raise WrongTypeError(f"holds {array.type}, whose values are not numbers")
        if (np.abs(to_numbers(numbers, None, overlook)) > LARGE_VALUE).any():
            return True
    return False
