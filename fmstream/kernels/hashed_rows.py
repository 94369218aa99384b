"""Rows as the encoder leaves them: 48-bit codes, field by field, that name no slot yet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fmstream.kernels import blocks
from fmstream.kernels.blocks import (
    ENTRY,
    ENTRY_COUNT,
    HEADER,
    LABEL,
    LABEL_REST,
    WEIGHT,
    Block,
    Words,
)
from fmstream.kernels.hashing import LOW_BITS
from fmstream.kernels.runtime.jit import inline, kernel
from fmstream.kernels.runtime.memory import Allocate, unset
from fmstream.kernels.runtime.simd import Pointer

Codes = NDArray[np.uint64]
# (field, codes, ids): write the number by which a block knows each code.
Numbering = Callable[[int, Codes, Words], object]


class Entries(NamedTuple):
    """A multi-valued field's features, row after row."""

    lengths: NDArray[np.int64]
    codes: Codes
    values: NDArray[np.float32]

    def where(self, keep: NDArray[np.bool_]) -> "Entries":
        items = np.repeat(keep, self.lengths)
        return Entries(self.lengths[keep], self.codes[items], self.values[items])


class HashedRows:
    def __init__(self, header: Words, codes: Codes, lists: Sequence[Entries] = ()) -> None:
        """`header` is (HEADER, rows), and `codes` is (single-valued fields, rows)."""
        self.header, self.codes, self.lists, self.rows = header, codes, lists, header.shape[1]
        if header.shape[0] != HEADER or codes.shape[1:] != (self.rows,) or codes.dtype != u64:
            raise ValueError(f"codes of shape {codes.shape} do not fit {self.rows} rows")
        for lengths, items, values in lists:
            if len(lengths) != self.rows or not lengths.sum() == len(items) == len(values):
                raise ValueError(f"a field's lists do not fit {self.rows} rows")
        header[ENTRY_COUNT] = sum(entries.lengths for entries in lists)

    def column(self, word: int) -> NDArray[np.float32]:
        """A writable view of one of the header's floats."""
        values: NDArray[np.float32] = self.header[word].view(np.float32)
        return values

    @property
    def labels(self) -> NDArray[np.float64]:
        return np.add(self.column(LABEL), self.column(LABEL_REST), dtype=np.float64)

    def codes_of(self, field: int) -> Codes:
        single_valued = len(self.codes)
        return (
            self.codes[field] if field < single_valued else self.lists[field - single_valued].codes
        )

    def where(self, keep: NDArray[np.bool_]) -> "HashedRows":
        if keep.all():
            return self
        header, codes = self.header.compress(keep, axis=1), self.codes.compress(keep, axis=1)
        return HashedRows(header, codes, [entries.where(keep) for entries in self.lists])

    def block(self, numbering: Numbering, allocate: Allocate = unset) -> Block:
        words = allocate(HEADER + len(self.codes), self.rows)
        words[:HEADER] = self.header
        for field, codes in enumerate(self.codes):
            numbering(field, codes, words[HEADER + field])
        records = allocate(self.rows, len(words))
        blocks.interleave(words.view(np.float32), self.rows, len(words), records.view(np.float32))
        if not self.lists:
            return Block.of(records)
        counts = self.header[ENTRY_COUNT].astype(np.int64)
        cursors, entries = np.cumsum(counts) - counts, allocate(int(counts.sum()), ENTRY)
        for field, (lengths, codes, values) in enumerate(self.lists, len(self.codes)):
            ids = np.empty(len(codes), np.uint32)
            numbering(field, codes, ids)
            bits = values.view(np.uint32)
            blocks.place_entries(lengths, ids, bits, self.rows, field, cursors, entries)
        return Block.of(records, entries)

    def hashes(self) -> NDArray[np.uint64]:
        """Of each row's label, weight and features. Stores keep these: they cannot change."""
        states = np.ones(self.rows, np.uint64)
        for word in (LABEL, WEIGHT, ENTRY_COUNT):
            _stir_words(states, self.rows, self.header[word], 0)
        for codes in self.codes:
            _stir_words(states, self.rows, codes, LOW_BITS)
        for field, (lengths, codes, values) in enumerate(self.lists, len(self.codes)):
            _stir_entries(states, self.rows, lengths, codes, values.view(np.uint32), field)
        _stir_words(states, self.rows, np.zeros(self.rows, np.uint32), 0)
        return states


@inline
def _stirred(state: Any, word: Any) -> Any:
    state = (state ^ u64(word)) * u64(0x9E3779B97F4A7C15)
    return state ^ (state >> u64(29))


@kernel
def _stir_words(states: Pointer, rows: int, words: Pointer, shift: int) -> int:
    for row in range(rows):
        states[row] = _stirred(states[row], u64(words[row]) >> u64(shift))
    return 0


@kernel
def _stir_entries(
    states: Pointer, rows: int, lengths: Pointer, codes: Pointer, values: Pointer, field: int
) -> int:
    item = 0
    for row in range(rows):
        for _ in range(lengths[row]):
            state = _stirred(states[row], codes[item] >> u64(LOW_BITS))
            states[row] = _stirred(_stirred(state, values[item]), field)
            item += 1
    return 0
