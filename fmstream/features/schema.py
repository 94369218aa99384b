"""What a model knows about its columns. All of it is stored in the model's file."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mmh3

from fmstream.config import KeptReading, LossName
from fmstream.features.ids import HASH_VERSION, Hashing
from fmstream.features.kinds import KINDS
from fmstream.features.kinds.base import ColumnKind
from fmstream.features.kinds.cross import CROSS
from fmstream.sources.batch import key_of


@dataclass(frozen=True)
class Field:
    """A source of features with a region of the table to itself. A column gives one or two."""

    name: str
    kind: str  # A key of KINDS.
    columns: tuple[str, ...]  # One; for a cross, the crossed fields; or indices and values.
    single_valued: bool = True  # Exactly one feature in each row, of value 1.
    edges: tuple[float, ...] = ()  # bins
    lenient: bool = False  # bins: text that is no number is missing, as the column is an id too.
    center: float = 0.0  # value
    scale: float = 1.0  # value
    hash_version: int = HASH_VERSION  # The same in all of a model's fields.
    flag: bool = False  # id: yes and no, in any of their spellings, are 1 and 0.
    separator: str | None = None  # tags, in hash version 1
    separators: str = ""  # tags: a text is split at the first of these that it holds.
    padding: tuple[str, ...] = ()  # tags: items that only fill a list up.
    squash: bool = False  # sparse: values beyond 1 grow with their logarithm.
    # The column's spelling: "" if its sample showed none, and None if it was never settled.
    decimal: str | None = None  # bins, value
    time_format: str | None = None  # hour, weekday
    formatted: bool = False  # bins, value: numbers came as text like $5 or 1,000.
    inferred: bool = False  # bins, hour, weekday: nobody asked for it, so junk is only missing.

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.columns[0])

    @functools.cached_property
    def hashing(self) -> Hashing:
        seeds = mmh3.hash(self.key, 0, signed=False), mmh3.hash(self.key, 1, signed=False)
        return Hashing(seeds, self.hash_version)

    @property
    def hashed(self) -> bool:
        return self.most_codes is None

    @property
    def most_codes(self) -> int | None:
        """How many distinct codes there can be. None if they are hashed."""
        return KINDS[self.kind].most_codes(self)

    @property
    def missing_code(self) -> int | None:
        """The code of a missing value. None for a cross, and where it gives no feature."""
        return KINDS[self.kind].missing_code(self)

    @property
    def title(self) -> str:
        """What a user calls it: the name of a cross, or else its column."""
        return KINDS[self.kind].title(self)

    @property
    def is_cross(self) -> bool:
        return KINDS.get(self.kind) is CROSS

    @property
    def has_signed_values(self) -> bool:
        return KINDS[self.kind].has_signed_values


@dataclass(frozen=True)
class Target:
    """The columns that are about a row, rather than features of it."""

    label: str
    loss: LossName
    positive: str | None = None
    negative: str | None = None  # With `positive`: the other value, if the sample had one.
    weight: str | None = None
    views: str | None = None
    time: str | None = None
    newest: float = 0.0  # Tags count from here, where float32 is then most precise.
    time_step: float = 1.0  # The least gap between two times, within which ties are broken.
    decimal: str | None = None  # Of the label, the weight and the views. As in Field.
    time_format: str | None = None  # Of the time. As in Field.

    @property
    def keys(self) -> list[str]:
        return [key_of(name) for name in (self.label, self.weight, self.views, self.time) if name]


@dataclass(frozen=True)
class Role:
    """What was decided about a column, and why."""

    column: str
    role: str
    reason: str
    missing: float | None = None  # The share in the sample.


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]  # Single-valued ones first, each run in order of name.
    target: Target
    roles: tuple[Role, ...] = ()
    time_format: str | None = None  # For columns that have settled none of their own.
    decimal: str | None = None  # From --decimal, so it overrules the columns' own.
    headerless: tuple[str, ...] = ()  # The training files' columns, if they had no header.
    reading: KeptReading = dataclasses.field(default_factory=KeptReading)

    def __post_init__(self) -> None:
        """Raises ValueError for fields that would lead the encoder or a kernel astray."""
        for number, field in enumerate(self.fields):
            if field.kind not in KINDS:
                raise ValueError(f"Field '{field.name}' is of the unknown kind '{field.kind}'.")
            if self.numbers[field.name] != number:
                raise ValueError(f"Two fields are named '{field.name}'.")
        if not all(field.single_valued for field in self.fields[: self.single_valued]):
            raise ValueError("The single-valued fields do not come first.")
        for field in self.fields:
            try:
                KINDS[field.kind].check(field, self)
            except ValueError as error:
                raise ValueError(f"Field '{field.name}' {error}.") from None

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """Each field's place, by its name."""
        return {field.name: number for number, field in enumerate(self.fields)}

    @property
    def hash_version(self) -> int:
        return min((field.hash_version for field in self.fields), default=HASH_VERSION)

    def field_named(self, name: str) -> Field:
        return self.fields[self.numbers[name]]

    @functools.cached_property
    def column_fields(self) -> list[tuple[int, Field, ColumnKind]]:
        """The number, the field and the kind of all but the crosses."""
        every = ((number, field, KINDS[field.kind]) for number, field in enumerate(self.fields))
        return [(n, field, kind) for n, field, kind in every if isinstance(kind, ColumnKind)]

    @functools.cached_property
    def crosses(self) -> list[tuple[int, list[int]]]:
        """The number of each cross, and the numbers of its parts."""
        return [
            (number, [self.numbers[name] for name in field.columns])
            for number, field in enumerate(self.fields)
            if field.is_cross
        ]

    @functools.cached_property
    def single_valued(self) -> int:
        return sum(field.single_valued for field in self.fields)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The source columns that scoring needs."""
        names = (name for _, field, _ in self.column_fields for name in field.columns)
        return list(dict.fromkeys(names))

    def keys(self, labelled: bool) -> list[str]:
        keys = [key_of(name) for name in self.columns]
        if labelled:
            keys += self.target.keys
        return list(dict.fromkeys(keys))

    def decimal_of(self, column: Field | Target) -> str | None:
        return self.decimal or column.decimal

    def time_format_of(self, column: Field | Target) -> str | None:
        return self.time_format if column.time_format is None else column.time_format

    def respelled(self, decimal: str | None, time_format: str | None) -> "Schema":
        """With the --decimal and the --time-format of a later command, where it gives them."""
        schema = dataclasses.replace(self, decimal=decimal or self.decimal)
        if time_format in (None, self.time_format):
            return schema
        fields = tuple(dataclasses.replace(field, time_format=None) for field in self.fields)
        schema = dataclasses.replace(schema, fields=fields, time_format=time_format)
        return schema.with_target(time_format=None)

    def with_target(self, **changes: Any) -> "Schema":
        return dataclasses.replace(self, target=dataclasses.replace(self.target, **changes))


def in_field_order(fields: list[Field]) -> tuple[Field, ...]:
    """An order that does not depend on the order of the columns."""
    return tuple(sorted(fields, key=lambda f: (not f.single_valued, key_of(f.name), f.name)))


def with_distinct_names(fields: Sequence[Field]) -> list[Field]:
    """A made-up name, such as `at (hour)` or `a:b`, gives way to a column or an earlier field."""
    taken = {name for field in fields if not field.is_cross for name in field.columns}
    distinct = []
    for field in fields:
        name = field.name
        if field.is_cross or name not in field.columns:
            numbers = itertools.count(2)
            while name in taken:
                name = f"{field.name} ({next(numbers)})"
            taken.add(name)
        distinct.append(dataclasses.replace(field, name=name))
    return distinct
