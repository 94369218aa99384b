"""What release 0.1.0 wrote, in today's terms. tests/released holds such files."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fmstream.features.schema import Field, with_distinct_names
from fmstream.kernels.blocks import FIELD, HEADER, ID, LABEL_REST, Block
from fmstream.kernels.hashing import LOW_BITS
from fmstream.records import to_stored
from fmstream.state.file import TensorFile
from fmstream.state.vocabulary import Keys, keys_of, rare_keys

# Today's tensors that were parts of another: (that tensor, the part of its last axis).
_TENSOR_PARTS = {
    "last_seen": ("last_seen", slice(0, 1)),
    "linear_squares": ("state", slice(0, 1)),
    "factor_squares": ("state", slice(1, 2)),
    "counts": ("state", slice(2, 3)),
    "bias_squares": ("shared_state", slice(0, 1)),
    "rows_learned": ("shared_state", slice(2, 3)),
    "meets_squares": ("shared_state", slice(3, 4)),
}


def with_hash_version(stored: dict[str, Any]) -> dict[str, Any]:
    """The design states the version for all of its fields."""
    with contextlib.suppress(KeyError, TypeError):  # What is damaged is named when it is checked.
        schema, version = stored["schema"], {"hash_version": stored["hash_version"]}
        return stored | {"schema": schema | {"fields": [f | version for f in schema["fields"]]}}
    return stored


def spec_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for fields that cannot be told apart."""
    with contextlib.suppress(KeyError, TypeError):  # What is damaged is named when it is checked.
        schema = stored["schema"]
        fields = [field | {"single_valued": field["dense"]} for field in schema["fields"]]
        named = to_stored(_named_apart(msgspec.convert(fields, list[Field])))
        target = schema["target"] | {"loss": stored["loss"]}
        # A Poly2 token was a slot, counted across all regions.
        starts = list(itertools.accumulate(stored["sizes"], initial=0))[: len(fields)]
        salts = starts if stored["model"] == "poly2" else []
        return stored | {"schema": schema | {"fields": named, "target": target}, "salts": salts}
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


def source_of(name: str, file: TensorFile) -> tuple[str, slice]:
    """The tensor of the file that holds today's tensor, and the part of its last axis."""
    whole = (name, slice(None))
    return _TENSOR_PARTS.get(name, whole) if "state" in file else whole


def keys_of_slots(
    slots: NDArray[Any], sizes: tuple[int, ...], pair_slots: int
) -> tuple[Keys, Keys]:
    """The keys of the stored slots, and those of zero weights.

    An id that was not stored scored zero, as it does through a rare slot of zeros. Poly2 paired
    it all the same, by its own index, so there every index needs a key.
    """
    if slots.dtype != np.uint32 or slots.ndim != 1:
        raise ValueError("'slots' does not fit its spec")
    if (slots[1:] <= slots[:-1]).any() or (slots >= sum(sizes)).any():
        raise ValueError("its slots are out of order")
    starts = np.cumsum([0, *sizes])

    def keys(slots: NDArray[Any]) -> Keys:
        regions = starts.searchsorted(slots, "right") - 1
        return keys_of(regions, slots - starts[regions])

    if not pair_slots:
        return keys(slots), rare_keys(len(sizes))
    unstored = np.setdiff1d(np.arange(starts[-2]), slots, assume_unique=True)
    return keys(slots), np.append(rare_keys(len(sizes) - 1), keys(unstored))


def held_rows(file: TensorFile) -> tuple[Block, Keys]:
    """A store's held rows had the top 32 bits of each code, which are all that its regions use."""
    records = np.insert(file.array("records"), LABEL_REST, 0, axis=1)
    entries = file.array("entries").copy()
    codes = np.append(records[:, HEADER:], entries[:, ID]).astype(np.uint64) << np.uint64(LOW_BITS)
    fields = np.append(
        np.tile(np.arange(records.shape[1] - HEADER), len(records)), entries[:, FIELD]
    )
    keys, places = np.unique(keys_of(fields, codes), return_inverse=True)
    single_valued = len(places) - len(entries)
    records[:, HEADER:] = places[:single_valued].reshape(len(records), -1)
    entries[:, ID] = places[single_valued:]
    return Block.of(records, entries), keys
