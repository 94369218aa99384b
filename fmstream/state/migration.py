"""What release 0.1.0 wrote, in today's terms. tests/released holds such files."""

import contextlib
import dataclasses
from collections import Counter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fmstream.features.schema import Field, with_distinct_names
from fmstream.kernels.blocks import LABEL_REST
from fmstream.records import to_stored

# Today's tensors that were parts of another: (that tensor, the part of its last axis).
TENSOR_PARTS = {
    "linear_squares": ("state", slice(0, 1)),
    "factor_squares": ("state", slice(1, 2)),
    "counts": ("state", slice(2, 3)),
    "bias_squares": ("shared_state", slice(0, 1)),
    "rows_learned": ("shared_state", slice(2, 3)),
    "meets_squares": ("shared_state", slice(3, 4)),
}


def spec_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for fields that cannot be told apart."""
    with contextlib.suppress(KeyError, TypeError):  # What is damaged is named when it is checked.
        schema = stored["schema"]
        fields = [field | {"single_valued": field["dense"]} for field in schema["fields"]]
        named = to_stored(_named_apart(msgspec.convert(fields, list[Field])))
        target = schema["target"] | {"loss": stored["loss"]}
        return stored | {"schema": schema | {"fields": named, "target": target}}
    return stored


def _named_apart(fields: list[Field]) -> tuple[Field, ...]:
    """Two fields could have one name. Only a cross depends on names to score."""
    if len({field.name for field in fields}) == len(fields):
        return tuple(fields)
    uses = Counter(field.name for field in fields if not field.is_cross)
    renamed = with_distinct_names(fields)
    new_names = {
        old.name: new.name for old, new in zip(fields, renamed, strict=True) if not old.is_cross
    }
    for number, field in enumerate(renamed):
        if field.is_cross:
            if any(uses[name] != 1 for name in field.columns):
                raise ValueError(f"It is not clear which fields '{field.name}' crosses.")
            parts = tuple(new_names[name] for name in field.columns)
            renamed[number] = dataclasses.replace(field, columns=parts)
    return tuple(renamed)


def records_of(records: NDArray[np.uint32], header: int) -> NDArray[np.uint32]:
    """A store's held rows, whose header had `header` words."""
    return records if header > 4 else np.insert(records, LABEL_REST, 0, axis=1)
