"""Where the rows of a model's file belong in its table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.state import migration
from fmstream.state.file import TensorFile
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import Keys, Vocabulary, fields_of, indices_of


class StoredSlots(NamedTuple):
    keys: Keys  # Of the file's rows.
    zero_keys: Keys  # Of ids whose weights are all zero, and are not stored.
    vocabulary: Vocabulary
    slots: NDArray[np.int64] | None  # Each row's, unless the rows are the whole table in order.

    @staticmethod
    def of(file: TensorFile, spec: ModelSpec) -> "StoredSlots":
        try:
            return _read(file, spec)
        except ValueError as error:
            raise DamagedError(f"{file.path} is damaged: {error}.") from None

    def slots_at(self, rows: slice) -> slice | NDArray[np.int64]:
        return rows if self.slots is None else self.slots[rows]


def _read(file: TensorFile, spec: ModelSpec) -> StoredSlots:
    if "slots" in file:
        keys, zero_keys = migration.keys_of_slots(file.array("slots"), spec.sizes, spec.pair_slots)
    else:
        keys = file.array("keys")
        zero_keys = file.array("zero_keys") if "zero_keys" in file else np.empty(0, np.uint64)
    if any(array.dtype != np.uint64 or array.ndim != 1 for array in (keys, zero_keys)):
        raise ValueError("'keys' does not fit its spec")
    fields = len(spec.schema.fields)
    own = int(np.count_nonzero(fields_of(keys) < fields))  # Poly2's pairs come last.
    named = np.concatenate([keys[:own], zero_keys]) if len(zero_keys) else keys[:own]
    pairs = keys[own:]
    if (fields_of(named) >= fields).any() or (indices_of(pairs) >= spec.pair_slots).any():
        raise ValueError("its keys are out of range")
    vocabulary = Vocabulary(named, spec.sizes[:fields])
    _ = vocabulary.rare_slots
    slots = None
    if len(zero_keys) or spec.pair_slots:
        slots = np.append(np.arange(own), len(named) + indices_of(pairs).astype(np.int64))
    return StoredSlots(keys, zero_keys, vocabulary, slots)
