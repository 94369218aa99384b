"""What a kind of field provides.

A kind encodes cells in three forms, which must agree: a batch of Arrow arrays, a single row of
Python values, and ONNX nodes. It holds no state. What is fitted to a column is in its `Field`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from fmstream.errors import UsageError
from fmstream.features.cells import Reject, cell_text
from fmstream.kernels.hashed_rows import Codes, Entries

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.schema import Field, Schema

Pairs = list[tuple[int, float]]  # A multi-valued field's codes and values in one row.
RowCoder = Callable[[Any], Any]  # From a cell to its code or, if multi-valued, to its Pairs.
Namer = Callable[[int], str]  # From a feature's code to what the data calls it.


class OnnxColumn(NamedTuple):
    cells: Value  # Of shape (rows, 1).
    is_text: bool  # Otherwise float64.


class OnnxItems(NamedTuple):
    """Tensors of shape (rows, items)."""

    codes: Value
    values: Value


class Kind(ABC):
    has_signed_values = False  # Whether its values are standardised, and so centred on zero.

    @abstractmethod
    def most_codes(self, field: Field) -> int | None:
        """How many distinct codes there can be. None if they are hashed."""

    @abstractmethod
    def title(self, field: Field) -> str:
        """What a user calls the field, in settings and explanations."""

    @abstractmethod
    def check(self, field: Field, schema: Schema) -> None:
        """Raise ValueError if the field could not be encoded as it is described."""

    @abstractmethod
    def namer(self, field: Field, schema: Schema, row: Mapping[str, pa.Array]) -> Namer:
        """Names the field's features in a batch of one row, whose columns are given by key."""

    def missing_code(self, field: Field) -> int | None:
        """The code of a missing value, if it has one."""
        return None


class ColumnKind(Kind):
    """A kind that reads the data's own columns, as all but a cross do."""

    single_valued: bool
    most_columns = 1

    def title(self, field: Field) -> str:
        return field.columns[0]

    def check(self, field: Field, schema: Schema) -> None:
        if not 1 <= len(field.columns) <= self.most_columns:
            raise ValueError(f"cannot read {len(field.columns)} columns")
        if field.single_valued != self.single_valued:
            raise ValueError("disagrees with its kind on being single-valued")

    def namer(self, field: Field, schema: Schema, row: Mapping[str, pa.Array]) -> Namer:
        text = cell_text(row[field.key][0])
        return lambda code: text

    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        """Complete a bare field from a sample of its column.

        `roles` are all of that column's, and `values` is the second list of a sparse pair.
        """
        return field

    def row_coder(self, field: Field, schema: Schema) -> RowCoder:
        """The short path for usual values.

        It raises TypeError, ValueError or AttributeError for any other value, which then goes
        through the batch form.
        """

        def decline(value: Any) -> Any:
            raise TypeError

        return decline

    def onnx_needs_text(self, field: Field) -> bool:
        """Whether the column must be an input of text, rather than of numbers."""
        return False

    @abstractmethod
    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems: ...


class SingleValued(ColumnKind):
    """Exactly one feature in each row, of value 1."""

    single_valued = True

    @abstractmethod
    def write_codes(
        self, field: Field, schema: Schema, array: pa.Array, reject: Reject, out: Codes
    ) -> None: ...

    @abstractmethod
    def onnx_codes(self, field: Field, graph: Graph, column: OnnxColumn) -> Value: ...

    def onnx(self, field: Field, graph: Graph, column: OnnxColumn) -> OnnxItems:
        ones = graph.Expand(1.0, graph.Shape(column.cells))
        return OnnxItems(self.onnx_codes(field, graph, column), ones)


class MultiValued(ColumnKind):
    """Any number of features in each row, with values."""

    single_valued = False

    @abstractmethod
    def entries(
        self, field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject
    ) -> Entries: ...


def no_lists_in_onnx(field: Field) -> UsageError:
    return UsageError(
        f"Column '{field.title}' holds lists or maps, which a one-dimensional ONNX input "
        "cannot carry. Train on tags joined in one text cell, or use the compact export."
    )
