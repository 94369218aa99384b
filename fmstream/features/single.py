"""Encode one row of Python values in microseconds, which a trip through Arrow cannot.

Each kind has a short path for its usual values. Whatever that path does not know goes through
the batch encoder's own code as a column of one cell, so odd spellings and errors agree.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fmstream.errors import DataError, nearest
from fmstream.features.cells import WrongTypeError
from fmstream.features.kinds.base import ColumnKind, MultiValued, SingleValued
from fmstream.features.kinds.cross import CROSS
from fmstream.features.schema import Field, Schema
from fmstream.sources.batch import key_of
from fmstream.sources.inputs import as_array

_DECLINED = (TypeError, ValueError, AttributeError)  # How a short path passes a value on.


def look_up(row: Mapping[str, Any], name: str) -> Any:
    """A column's value, whatever the case of its name, and within a struct too."""
    wanted = key_of(name)
    for key, value in row.items():
        if key_of(key) == wanted:
            return value
        if wanted.startswith(key_of(key) + "."):
            return None if value is None else look_up(value, wanted[len(key_of(key)) + 1 :])
    raise DataError(f"The row has no '{name}'. Pass None if it is missing.{nearest(name, row)}")


class RowEncoder:
    def __init__(self, schema: Schema) -> None:
        self._schema, self._crosses = schema, schema.crosses
        self._short_paths = [
            (field.columns[0], kind.row_coder(field, schema))
            for _, field, kind in schema.column_fields
        ]

    def encode(self, row: Mapping[str, Any]) -> list[Any]:
        """For each field its code or, if it is multi-valued, its pairs."""
        try:
            encoded = [coder(row[name]) for name, coder in self._short_paths]
        except (KeyError, *_DECLINED):
            encoded = [self._carefully(place, row) for place in range(len(self._short_paths))]
        if self._crosses:
            # Every field must be in its place before the parts can be found by number.
            for number, _ in self._crosses:
                encoded.insert(number, None)
            for number, parts in self._crosses:
                encoded[number] = CROSS.of_row([encoded[part] for part in parts])
        return encoded

    def _carefully(self, place: int, row: Mapping[str, Any]) -> Any:
        _, field, kind = self._schema.column_fields[place]
        _, coder = self._short_paths[place]
        values = [row[name] if name in row else look_up(row, name) for name in field.columns]
        try:
            return coder(values[0])
        except _DECLINED:
            return _through_arrow(field, kind, self._schema, values)


def _through_arrow(field: Field, kind: ColumnKind, schema: Schema, values: list[Any]) -> Any:
    def reject(rows: Any, reason: str) -> None:
        if len(rows):
            raise DataError(f"Column '{field.columns[0]}': {values[0]!r} {reason}")

    try:
        arrays = [as_array([value]) for value in values]
        if isinstance(kind, MultiValued):
            entries = kind.entries(field, schema, arrays, reject)
            return list(zip(entries.codes.tolist(), entries.values.tolist(), strict=True))
        assert isinstance(kind, SingleValued)
        codes = np.empty(1, np.uint64)
        kind.write_codes(field, schema, arrays[0], reject, codes)
    except (WrongTypeError, pa.ArrowException) as error:
        raise DataError(f"Column '{field.columns[0]}' {error}.") from None
    return int(codes[0])
