"""Score one row, or one context against many candidates, with buffers kept for each thread."""

import dataclasses
import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError, UsageError
from fmstream.features.encoder import encode
from fmstream.features.kinds.base import Pairs
from fmstream.features.schema import Schema
from fmstream.features.single import RowEncoder, look_up
from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, HEADER, Block
from fmstream.kernels.vocabulary import find_row
from fmstream.sources.batch import Batch, key_of
from fmstream.sources.inputs import as_array, as_table
from fmstream.sources.tables import batch_of, plain_table
from fmstream.state.scorer import Scorer


class OneRow(threading.local):
    """Each thread that uses this object gets buffers, and a packed kernel call, of its own."""

    def __init__(self, scorer: Scorer, schema: Schema) -> None:
        self._scorer, self._encode = scorer, RowEncoder(schema).encode
        self._single_valued, self._has_lists = (
            schema.single_valued,
            schema.single_valued < len(schema.fields),
        )
        self._pack = struct.Struct(f"{schema.single_valued}Q").pack_into
        self._make_room(0)

    def _make_room(self, entries: int) -> None:
        record = np.zeros((1, HEADER + self._single_valued), np.uint32)
        record[0, ENTRY_COUNT] = self._room = entries
        self._block = block = Block.of(record, np.zeros((entries, ENTRY), np.uint32))
        codes, raw = np.zeros(self._single_valued + entries, np.uint64), np.zeros(1, np.float32)
        regions = np.array(self._scorer.regions, np.int64)
        self._find = find_row.bind(self._scorer.vocabulary.index, regions, codes, block)
        self._call, self.context = self._scorer.bound(block, raw)
        self._codes, self._raw = codes.data, raw.data

    def _pack_lists(self, lists: list[Pairs]) -> None:
        items = [
            (*pair, field)
            for field, pairs in enumerate(lists, self._single_valued)
            for pair in pairs
        ]
        if len(items) > self._room:
            self._make_room(len(items))
        self._block.records[0, ENTRY_COUNT] = len(items)
        if items:
            codes, words = (
                [item[0] for item in items],
                [word for item in items for word in item[1:]],
            )
            struct.pack_into(f"{len(items)}Q", self._codes, 8 * self._single_valued, *codes)
            struct.pack_into("4xfI" * len(items), self._block.entries.data, 0, *words)

    def score(self, row: Mapping[str, Any]) -> float:
        encoded = self._encode(row)
        if self._has_lists:
            self._pack_lists(encoded[self._single_valued :])
            del encoded[self._single_valued :]
        self._pack(self._codes, 0, *encoded)
        self._find()
        self._call()
        score: float = self._scorer.finish(self._raw[0])
        return score


class Online:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._schema = scorer, scorer.spec.schema
        self._whole = OneRow(scorer, self._schema)
        self._split = functools.lru_cache(32)(self._new_split)

    def predict_one(self, row: Mapping[str, Any]) -> float:
        if type(row) is not dict:
            row = _as_row(row, "predict_one takes")
        prediction: float = self._scorer.link(self._whole.score(row))
        return prediction

    def _new_split(self, names: tuple[str, ...]) -> tuple[OneRow | None, Scorer, Schema]:
        """The context's scorer, and the candidates' scorer and schema."""
        keys, fields = set(map(key_of, names)), self._schema.fields
        theirs = [n for n, field in enumerate(fields) if keys & set(map(key_of, field.columns))]
        shared = [n for n in range(len(fields)) if n not in theirs]
        # A cross, or one of Poly2's pairs, is a feature of both sides at once.
        if self._scorer.spec.family.hashes_pairs or self._schema.crosses:
            return None, self._scorer, self._schema

        def part(numbers: list[int]) -> tuple[Scorer, Schema]:
            schema = dataclasses.replace(self._schema, fields=tuple(fields[n] for n in numbers))
            return self._scorer.of_fields(numbers), schema

        return OneRow(*part(shared)), *part(theirs)

    def predict_candidates(
        self, context: Mapping[str, Any], candidates: Any
    ) -> NDArray[np.float64]:
        context = _as_row(context, "The context is")
        columns, count = _columns_of(candidates, context, self._schema)
        if not count:
            return np.empty(0)
        shared, scorer, schema = self._split(tuple(columns))
        for name in schema.columns:
            if key_of(name) not in columns:
                columns[key_of(name)] = pa.repeat(as_array([look_up(context, name)])[0], count)
        encoded = encode(schema, Batch(columns, count, "Candidate {}".format), False)
        if encoded.findings.first_fault:
            raise DataError(encoded.findings.first_fault)
        if shared:
            shared.score(context)
        raw = np.empty(count, np.float32)
        scorer.bound(scorer.block_of(encoded.hashed), raw, shared.context if shared else None)[0]()
        predictions: NDArray[np.float64] = scorer.link(scorer.finish(raw.astype(np.float64)))
        return predictions


def _as_row(row: Any, subject: str) -> Any:
    """Anything with named values will do, such as a pandas Series, but not a frame."""
    if not hasattr(row, "items") or hasattr(row, "columns"):
        raise UsageError(
            f"{subject} one row as a dict, not {type(row).__name__}. "
            "Use predict for a table or a list of rows."
        )
    return row


def _columns_of_rows(
    rows: Sequence[Any], context: Mapping[str, Any], schema: Schema
) -> dict[str, pa.Array]:
    """Each column that any row has. A row that lacks one of the model's takes the context's."""
    try:
        names = rows[0].keys()
        if all(row.keys() == names for row in rows):
            return {key_of(name): as_array([row[name] for row in rows]) for name in names}
        keyed = [{key_of(name): value for name, value in row.items()} for row in rows]
    except AttributeError:
        raise UsageError("The candidates are a table, or a list of dicts.") from None
    return {
        key: as_array([row[key] if key in row else look_up(context, key) for row in keyed])
        for key in map(key_of, schema.columns)
        if any(key in row for row in keyed)
    }


def _columns_of(
    candidates: Any, context: Mapping[str, Any], schema: Schema
) -> tuple[dict[str, pa.Array], int]:
    if isinstance(candidates, Sequence) and candidates:
        return _columns_of_rows(candidates, context, schema), len(candidates)
    table = as_table(candidates)
    table = plain_table(pa.table(candidates)) if table is None else table
    if not table.num_rows:
        return {}, 0
    return batch_of(table.combine_chunks().to_batches()[0], None, "", 0).columns, table.num_rows
