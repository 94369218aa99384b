"""The serving file: no optimizer state, and optionally weights rounded to 16 or 8 bits."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fmstream.errors import UsageError
from fmstream.state.file import Tensor, row_slices, write_tensors
from fmstream.state.saved import SavedModel
from fmstream.state.tensors import TENSORS

DTYPES = {32: np.float32, 16: np.int16, 8: np.int8}


def _stored_weights(model: SavedModel) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The fields, linear weights and factors of the file's rows, a piece at a time."""
    slots = model.stored.slots
    slots = np.arange(len(model.stored.keys)) if slots is None else slots
    for rows in row_slices(len(slots), model.spec.slot_size):
        yield model.fields_of(slots[rows]), *model.weights_at(slots[rows])


def _scales(model: SavedModel, largest: int) -> np.ndarray:
    """Per field, the steps in which its linear weights and its factors are counted."""
    peaks = np.zeros((2, len(model.spec.sizes)), np.float32)
    for fields, linear, factors in _stored_weights(model):
        np.maximum.at(peaks[0], fields, np.abs(linear))
        np.maximum.at(peaks[1], fields, np.abs(factors).max(axis=1, initial=0))
    return np.maximum(peaks.T / largest, np.finfo(np.float32).tiny, order="C")


def write_compact(model: SavedModel, path: Path, precision: int) -> None:
    if precision not in DTYPES:
        raise UsageError(f"--precision is 32, 16 or 8, not {precision}.")
    scales = None if precision == 32 else _scales(model, 2 ** (precision - 1) - 1)

    def pieces(which: int) -> Iterator[np.ndarray]:
        for fields, *weights in _stored_weights(model):
            values = weights[which]
            yield values if scales is None else np.rint(values.T / scales[fields, which]).T

    tensors = {"keys": Tensor.of(model.stored.keys), "zero_keys": Tensor.of(model.stored.zero_keys)}
    for which, name in enumerate(("linear", "factors")):
        tensors[name] = Tensor(DTYPES[precision], model.file.shape(name), pieces(which))
    for tensor in TENSORS:
        if tensor.is_weight and not tensor.per_slot:
            tensors[tensor.name] = Tensor.of(model.file.array(tensor.name))
    if scales is not None:
        tensors["scales"] = Tensor.of(scales)
    about = {"design": model.spec.to_stored(), "training": model.file.about["training"]}
    write_tensors(path, tensors, about)
