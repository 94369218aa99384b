"""A score taken apart into one term for each feature and one for each pair of features."""

from typing import NamedTuple

import numpy as np

from fmstream.features.lists import places_within
from fmstream.kernels.blocks import ENTRY_COUNT, FIELD, HEADER, ID, VALUE, Block
from fmstream.kernels.hashing import LOW_BITS, cross_codes
from fmstream.state.saved import SavedModel


class Features(NamedTuple):
    """Arrays of shape (rows, features). Short rows are padded with the value zero."""

    slots: np.ndarray
    values: np.ndarray
    fields: np.ndarray

    @staticmethod
    def of(block: Block) -> "Features":
        single_valued, shape = block.width - HEADER, (block.rows, block.longest)
        slots, values, fields = np.zeros(shape, np.uint32), np.zeros(shape), np.zeros(shape, int)
        slots[:, :single_valued], values[:, :single_valued] = block.records[:, HEADER:], 1
        fields[:, :single_valued] = np.arange(single_valued)
        lengths = block.records[:, ENTRY_COUNT].astype(np.int64)
        at = np.repeat(np.arange(block.rows), lengths), single_valued + places_within(lengths)
        slots[at], fields[at] = block.entries[:, ID], block.entries[:, FIELD]
        values[at] = block.entries[:, VALUE].view(np.float32)
        return Features(slots, values, fields)

    @staticmethod
    def imagined(model: SavedModel, rows: int) -> "Features":
        """Rows that draw each field's value on its own, as often as training saw it."""
        spec, random = model.spec, np.random.default_rng(0)
        count = len(spec.schema.fields)
        slots, values = np.zeros((rows, count), int), np.zeros((rows, count))
        fields = model.vocabulary.fields
        counts = model.per_slot("counts") if "counts" in model.file else np.ones(len(fields))
        ends = np.cumsum(np.bincount(fields))[:-1]
        for field, own in enumerate(np.split(fields.argsort(kind="stable"), ends)):
            shares = counts[own].astype(float) + 1e-9
            slots[:, field] = random.choice(own, rows, p=shares / shares.sum())
            is_value = spec.schema.fields[field].has_signed_values
            values[:, field] = random.standard_normal(rows) if is_value else 1
        return Features(slots, values, np.tile(np.arange(count), (rows, 1)))


def _pair_slots(model: SavedModel, slots: np.ndarray) -> np.ndarray:
    pairs = model.spec.pairs(model.vocabulary)
    tokens = pairs.tokens[slots].astype(np.uint64) << np.uint64(LOW_BITS)
    left, right = tokens[:, :, None], tokens[:, None, :]
    codes = np.ascontiguousarray(np.maximum(left, right))
    cross_codes(codes, np.ascontiguousarray(np.minimum(left, right)), codes.size)
    found: np.ndarray = pairs.first + ((codes >> LOW_BITS).astype(np.int64) * pairs.slots >> 32)
    return found


def terms(model: SavedModel, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """The (rows, features) linear terms, and the (rows, features, features) upper triangle."""
    spec = model.spec
    slots, x, fields = features
    linear, v = model.weights_at(slots)
    if spec.family.hashes_pairs:
        pairs = model.weights_at(_pair_slots(model, slots))[0]
    else:
        pairs = spec.family.pair_weights(v, spec.group_of_field[fields], model.meets)
    pairs = np.triu(pairs * x[:, :, None] * x[:, None, :], 1)
    return spec.label_scale * linear * x, spec.label_scale * pairs
