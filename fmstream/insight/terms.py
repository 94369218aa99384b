"""A score taken apart into one term for each feature and one for each pair of features."""

from typing import NamedTuple

import numpy as np

from fmstream.features.lists import places_within
from fmstream.kernels.blocks import CODE, ENTRY_COUNT, FIELD, HEADER, VALUE, Block
from fmstream.kernels.hashing import cross_codes
from fmstream.state.saved import SavedModel
from fmstream.state.spec import ModelSpec


class Features(NamedTuple):
    """Arrays of shape (rows, features). Short rows are padded with the value zero."""

    slots: np.ndarray
    values: np.ndarray
    fields: np.ndarray

    @staticmethod
    def of(spec: ModelSpec, block: Block) -> "Features":
        single_valued, shape = spec.schema.single_valued, (block.rows, block.longest)
        codes, values, fields = np.zeros(shape, np.uint32), np.zeros(shape), np.zeros(shape, int)
        codes[:, :single_valued], values[:, :single_valued] = block.records[:, HEADER:], 1
        fields[:, :single_valued] = np.arange(single_valued)
        lengths = block.records[:, ENTRY_COUNT].astype(np.int64)
        at = np.repeat(np.arange(block.rows), lengths), single_valued + places_within(lengths)
        codes[at], fields[at] = block.entries[:, CODE], block.entries[:, FIELD]
        values[at] = block.entries[:, VALUE].view(np.float32)
        return Features(spec.slots_of(fields, codes), values, fields)

    @staticmethod
    def imagined(model: SavedModel, rows: int) -> "Features":
        """Rows that draw each field's value on its own, as often as training saw it."""
        spec, random = model.spec, np.random.default_rng(0)
        count = len(spec.schema.fields)
        bounds = model.slots.searchsorted(np.cumsum([0, *spec.sizes[:count]]))
        slots, values = np.zeros((rows, count), int), np.zeros((rows, count))
        for field in np.flatnonzero(np.diff(bounds)):
            stored, shares = slice(bounds[field], bounds[field + 1]), None
            if "counts" in model.file:
                counts = model.file.array("counts")[stored].astype(float)
                shares = counts / counts.sum()
            slots[:, field] = random.choice(model.slots[stored], rows, p=shares)
            is_value = spec.schema.fields[field].has_signed_values
            values[:, field] = random.standard_normal(rows) if is_value else 1
        return Features(slots, values, np.tile(np.arange(count), (rows, 1)))


def _weights(model: SavedModel, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, stride = model.rows_of(slots), model.spec.family.stride
    linear, factors = np.zeros(slots.shape), np.zeros((*slots.shape, stride))
    linear[rows >= 0], factors[rows >= 0] = model.weights_at(rows[rows >= 0])
    return linear, factors


def terms(model: SavedModel, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """The (rows, features) linear terms, and the (rows, features, features) upper triangle."""
    spec = model.spec
    slots, x, fields = features
    linear, v = _weights(model, slots)
    if spec.family.hashes_pairs:
        left, right = slots[:, :, None].astype(np.uint32), slots[:, None, :].astype(np.uint32)
        codes = np.ascontiguousarray(np.maximum(left, right))
        cross_codes(codes, np.ascontiguousarray(np.minimum(left, right)), codes.size)
        pairs = _weights(model, spec.slots_of(len(spec.sizes) - 1, codes))[0]
    else:
        pairs = spec.family.pair_weights(v, spec.group_of_field[fields], model.meets)
    pairs = np.triu(pairs * x[:, :, None] * x[:, None, :], 1)
    return spec.label_scale * linear * x, spec.label_scale * pairs
