"""Encode one row of Python values in microseconds, which a trip through Arrow cannot.

Each kind has a short path for its usual values. Whatever that path does not know goes through
the batch encoder's own code as a column of one cell, so odd spellings and errors agree.
"""

import math
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import mmh3
import numpy as np
import pyarrow as pa

from fmstream.errors import DataError, nearest
from fmstream.features.cells import WrongTypeError
from fmstream.features.ids import canonical_text
from fmstream.features.kinds import DENSE_KINDS, SPARSE_KINDS, VALUE_LIMIT
from fmstream.features.schema import Field, Schema
from fmstream.kernels.hashing import BIN_SHIFT
from fmstream.sources.batch import key_of
from fmstream.sources.inputs import as_array

Pairs = list[tuple[int, float]]  # A sparse field's codes and values.
Coder = Callable[[Any], Any]


def _unknown(value: Any) -> Any:
    raise TypeError


def _number(value: Any, schema: Schema) -> float:
    if type(value) is str and (schema.decimal or "_" in value or not value.isascii()):
        raise ValueError
    return math.nan if value is None or value == "" else float(value)


def _id(field: Field, schema: Schema) -> Coder:
    seed = field.seed
    return lambda value: mmh3.hash(canonical_text(value), seed, False)


def _bins(field: Field, schema: Schema) -> Coder:
    edges = field.edges

    def code(value: Any) -> int:
        number = value if type(value) in (int, float) else _number(value, schema)
        return (bisect_right(edges, number) + 1) << BIN_SHIFT if number == number else 0

    return code


def _clock(field: Field, schema: Schema) -> Coder:
    def code(value: Any) -> int:
        if type(value) is str and not schema.time_format and value[4:5] == "-":
            value = datetime.fromisoformat(value)
        time = value.astimezone(UTC) if value.tzinfo else value
        return int((time.hour if field.kind == "hour" else time.weekday()) + 1) << BIN_SHIFT

    return code


def _value(field: Field, schema: Schema) -> Coder:
    def pairs(value: Any) -> Pairs:
        x = (_number(value, schema) - field.center) / field.scale
        return [(0, max(-VALUE_LIMIT, min(x, VALUE_LIMIT)))] if x == x else []

    return pairs


def _tags(field: Field, schema: Schema) -> Coder:
    def pairs(value: Any) -> Pairs:
        if type(value) is str and field.separator:
            value = value.split(field.separator)
        texts = list(filter(None, map(canonical_text, value if type(value) is list else [value])))
        counts = Counter(mmh3.hash(text, field.seed, False) for text in texts)
        return [(code, count * len(texts) ** -0.5) for code, count in counts.items()]

    return pairs


_SHORT_PATHS = {
    "id": _id,
    "bins": _bins,
    "hour": _clock,
    "weekday": _clock,
    "value": _value,
    "tags": _tags,
}


def _through_arrow(field: Field, schema: Schema, values: list[Any]) -> Any:
    def reject(rows: Any, reason: str) -> None:
        if len(rows):
            raise DataError(f"Column '{field.columns[0]}': {values[0]!r} {reason}")

    try:
        arrays = [as_array([value]) for value in values]
        if not field.dense:
            entries = SPARSE_KINDS[field.kind](field, schema, arrays, reject)
            return list(zip(entries.codes.tolist(), entries.values.tolist(), strict=True))
        codes = np.empty(1, np.uint32)
        DENSE_KINDS[field.kind](field, schema, arrays[0], reject, codes)
    except (WrongTypeError, pa.ArrowException) as error:
        raise DataError(f"Column '{field.columns[0]}' {error}.") from None
    return int(codes[0])


def look_up(row: Mapping[str, Any], name: str) -> Any:
    """A column's value, whatever the case of its name, and within a struct too."""
    wanted = key_of(name)
    for key, value in row.items():
        if key_of(key) == wanted:
            return value
        if wanted.startswith(key_of(key) + "."):
            return None if value is None else look_up(value, wanted[len(key_of(key)) + 1 :])
    raise DataError(f"The row has no '{name}'. Pass None if it is missing.{nearest(name, row)}")


def _crossed(parts: list[Any]) -> Any:
    def folded(codes: list[int]) -> int:
        code = codes[0]
        for other in codes[1:]:
            code = mmh3.hash(struct.pack("<II", other, code), 0, False)
        return code

    for place, part in enumerate(parts):
        if type(part) is list:
            return [(folded([*parts[:place], c, *parts[place + 1 :]]), x) for c, x in part]
    return folded(parts)


class RowEncoder:
    def __init__(self, schema: Schema) -> None:
        self._schema, names = schema, [field.name for field in schema.fields]
        self._steps = [
            (f.columns[0], _SHORT_PATHS[f.kind](f, schema) if f.kind in _SHORT_PATHS else _unknown)
            for f in schema.fields
        ]
        self._crosses = [
            (number, [names.index(name) for name in field.columns])
            for number, field in enumerate(schema.fields)
            if field.kind == "cross"
        ]

    def encode(self, row: Mapping[str, Any]) -> list[Any]:
        """For each field its code or, if it is sparse, its pairs."""
        try:
            encoded = [coder(row[name]) for name, coder in self._steps]
        except (KeyError, TypeError, ValueError, AttributeError):
            encoded = [self._carefully(number, row) for number in range(len(self._steps))]
        for number, parts in self._crosses:
            encoded[number] = _crossed([encoded[part] for part in parts])
        return encoded

    def _carefully(self, number: int, row: Mapping[str, Any]) -> Any:
        field = self._schema.fields[number]
        if field.kind == "cross":
            return None
        values = [row[name] if name in row else look_up(row, name) for name in field.columns]
        try:
            return self._steps[number][1](values[0])
        except (TypeError, ValueError, AttributeError):
            return _through_arrow(field, self._schema, values)
