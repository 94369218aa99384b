"""The serving file: no optimizer state, and optionally weights rounded to 16 or 8 bits."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fmstream.errors import UsageError
from fmstream.state.file import Tensor, row_slices, write_tensors
from fmstream.state.saved import SavedModel
from fmstream.state.tensors import TENSORS

DTYPES = {32: np.float32, 16: np.int16, 8: np.int8}


def _scales(model: SavedModel, slices: list[slice], largest: int) -> np.ndarray:
    """Per field, the steps in which its linear weights and its factors are counted."""
    peaks = np.zeros((len(model.spec.sizes), 2), np.float32)
    for rows in slices:
        linear, factors = model.weights_at(rows)
        sizes = np.stack([np.abs(linear), np.abs(factors).max(axis=1, initial=0)], axis=1)
        fields, starts = np.unique(model.spec.fields_of(model.slots[rows]), return_index=True)
        peaks[fields] = np.maximum(peaks[fields], np.maximum.reduceat(sizes, starts))
    return np.maximum(peaks / largest, np.finfo(np.float32).tiny)


def write_compact(model: SavedModel, path: Path, precision: int) -> None:
    if precision not in DTYPES:
        raise UsageError(f"--precision is 32, 16 or 8, not {precision}.")
    dtype, slices = DTYPES[precision], [*row_slices(len(model.slots), model.spec.slot_size)]
    scales = None if precision == 32 else _scales(model, slices, 2 ** (precision - 1) - 1)

    def pieces(which: int) -> Iterator[np.ndarray]:
        for rows in slices:
            values = model.weights_at(rows)[which]
            if scales is not None:
                steps = scales[model.spec.fields_of(model.slots[rows]), which]
                values = np.rint(values.T / steps).T
            yield values

    shared = [tensor.name for tensor in TENSORS if tensor.is_weight and not tensor.per_slot]
    tensors = {
        "factors": Tensor(dtype, model.factors.shape, pieces(1)),
        "linear": Tensor(dtype, model.linear.shape, pieces(0)),
        **{name: Tensor.of(model.file.array(name)) for name in ("slots", *shared)},
        **({} if scales is None else {"scales": Tensor.of(scales)}),
    }
    # Wider types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize)
    write_tensors(
        path, dict(ordered), {key: model.file.about[key] for key in ("design", "training")}
    )
