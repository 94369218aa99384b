"""What the kinds whose cells list hashed items have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.features.cells import Reject, cell_text, overlook, require_length
from fmstream.features.ids import id_codes
from fmstream.features.kinds.base import MultiValued, Namer
from fmstream.features.lists import LONGEST_LIST, Items
from fmstream.kernels.blocks import merge_repeats
from fmstream.kernels.hashed_rows import Codes, Entries
from fmstream.sources.batch import key_of

if TYPE_CHECKING:
    from fmstream.features.schema import Field, Schema


class Listed(MultiValued):
    @abstractmethod
    def items(self, field: Field, arrays: list[pa.Array]) -> Items: ...

    @abstractmethod
    def item_values(
        self, field: Field, schema: Schema, items: Items, codes: Codes, reject: Reject
    ) -> NDArray[np.float32]:
        """`reject` takes positions of items."""

    def most_codes(self, field: Field) -> None:
        return None

    def entries(
        self, field: Field, schema: Schema, arrays: list[pa.Array], reject: Reject
    ) -> Entries:
        items = self.items(field, arrays)
        too_long = np.flatnonzero(items.lengths > LONGEST_LIST)
        reject(too_long, f"has more than the limit of {LONGEST_LIST:,} items.")
        reject_items = items.rejecting(reject)
        codes = id_codes(items.names, field.hashing, reject_items)
        require_length(int(items.lengths.sum()), codes)
        values = self.item_values(field, schema, items, codes, reject_items)
        require_length(len(codes), values)
        return _merged(items.lengths, codes, values)

    def namer(self, field: Field, schema: Schema, row: Mapping[str, pa.Array]) -> Namer:
        names = self.items(field, [row[key_of(column)] for column in field.columns]).names
        codes = id_codes(names, field.hashing, overlook).tolist()
        texts = dict(zip(codes, map(cell_text, names), strict=True))
        return lambda code: texts[code]


def _merged(lengths: NDArray[np.int64], codes: Codes, values: NDArray[np.float32]) -> Entries:
    """A repeated item is one feature, as its steps would otherwise add up unchecked."""
    lengths = lengths.copy()
    longest = int(lengths.max(initial=0))
    # A hash table: a power of two, at most an eighth full.
    places = np.zeros(256 << (longest // 32).bit_length(), np.int32)
    count = merge_repeats(lengths, len(lengths), codes, values, places, len(places) - 1)
    return Entries(lengths, codes[:count], values[:count])
