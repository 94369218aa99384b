"""What a model knows about its columns. All of it is stored in the model's file."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal

import mmh3

from fmstream.sources.batch import key_of

HASH_VERSION = 1
Kind = Literal["id", "bins", "hour", "weekday", "cross", "value", "tags", "sparse"]


@dataclass(frozen=True)
class Field:
    """A source of features with a region of the table to itself. A column gives one or two."""

    name: str
    kind: Kind
    columns: tuple[str, ...]  # One; for a cross, the crossed fields; or indices and values.
    dense: bool = True  # Exactly one feature in each row, of value 1.
    edges: tuple[float, ...] = ()  # bins
    lenient: bool = False  # bins: text that is no number is missing, as the column is an id too.
    center: float = 0.0  # value
    scale: float = 1.0  # value
    separator: str | None = None  # tags
    squash: bool = False  # sparse: values beyond 1 grow with their logarithm.

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.columns[0])

    @functools.cached_property
    def seed(self) -> int:
        return mmh3.hash(self.key, 0, signed=False)

    @property
    def hashed(self) -> bool:
        return self.kind in ("id", "cross", "tags", "sparse")

    @property
    def most_codes(self) -> int | None:
        """How many distinct codes there can be. None if they are hashed."""
        if self.hashed:
            return None
        return {"value": 1, "hour": 25, "weekday": 8}.get(self.kind, len(self.edges) + 2)

    @property
    def missing_code(self) -> int | None:
        """The code of a missing value. None for a cross, and where it gives no feature."""
        if self.is_cross or not self.dense:
            return None
        return mmh3.hash(b"", self.seed, signed=False) if self.hashed else 0

    @property
    def title(self) -> str:
        """What a user calls it: the name of a cross, or else its column."""
        return self.name if self.is_cross else self.columns[0]

    @property
    def is_cross(self) -> bool:
        return self.kind == "cross"

    @property
    def has_signed_values(self) -> bool:
        return self.kind == "value"


@dataclass(frozen=True)
class Target:
    """The columns that are about a row, rather than features of it."""

    label: str
    binary: bool
    positive: str | None = None
    negative: str | None = None  # With `positive`: the other value, if the sample had one.
    weight: str | None = None
    views: str | None = None
    time: str | None = None
    newest: float = 0.0  # Tags count from here, where float32 is then most precise.
    time_step: float = 1.0  # The least gap between two times, within which ties are broken.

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
    fields: tuple[Field, ...]  # Dense ones first, each run in order of name.
    target: Target
    roles: tuple[Role, ...] = ()
    time_format: str | None = None
    decimal: str | None = None
    headerless: tuple[str, ...] = ()  # The training files' columns, if they had no header.

    @functools.cached_property
    def dense(self) -> int:
        return sum(field.dense for field in self.fields)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The source columns that scoring needs."""
        read = (field.columns for field in self.fields if field.kind != "cross")
        return list(dict.fromkeys(name for names in read for name in names))

    def keys(self, labelled: bool) -> list[str]:
        return list(dict.fromkeys([*map(key_of, self.columns), *self.target.keys * labelled]))

    def with_target(self, **changes: Any) -> "Schema":
        return dataclasses.replace(self, target=dataclasses.replace(self.target, **changes))

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Schema":
        def frozen(values: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}

        parts: dict[str, Any] = {
            "fields": tuple(Field(**frozen(field)) for field in stored["fields"]),
            "target": Target(**stored["target"]),
            "roles": tuple(Role(**role) for role in stored["roles"]),
        }
        return Schema(**frozen(stored) | parts)


def in_field_order(fields: list[Field]) -> tuple[Field, ...]:
    """An order that does not depend on the order of the columns."""
    return tuple(sorted(fields, key=lambda field: (not field.dense, key_of(field.name))))
