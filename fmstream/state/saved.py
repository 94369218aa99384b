"""A model's file, open for scoring: touched slots only."""

import functools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fmstream.errors import DamagedError, UsageError
from fmstream.kernels.scoring import index_slots
from fmstream.kernels.staging import Weights
from fmstream.records import from_stored
from fmstream.state.file import TensorFile
from fmstream.state.record import TrainingRecord
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec, packed_meets

MODEL_FILE, STORE_FILE = "model.safetensors", "store.json"


def model_file(path: str | os.PathLike[str]) -> Path:
    """The file of a `train` folder, a store's live model, or the file itself."""
    path = Path(path)
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        found = "holds no finished model" if path.exists() else "does not exist"
        raise UsageError(f"{path} {found}.")
    return file


class SavedModel:
    def __init__(self, path: str | os.PathLike[str], verify: bool = True) -> None:
        self.file = TensorFile(model_file(path), verify)
        self.spec = ModelSpec.of(self.file)
        regions, count = len(self.spec.sizes), math.prod(self.file.shape("slots"))
        weight_types = (np.float32, np.int16, np.int8)
        expected = {
            "slots": ((count,), (np.uint32,)),
            "linear": ((count,), weight_types),
            "factors": ((count, self.spec.family.stride), weight_types),
            "meets": (self.spec.first_meets().shape, (np.float32,)),
            "bias": ((1,), (np.float32,)),
        }
        if "scales" in self.file:
            expected["scales"] = ((regions, 2), (np.float32,))
        for name, (shape, types) in expected.items():  # Kernels trust these.
            if self.file.shape(name) != shape or self.file.dtype(name) not in types:
                raise DamagedError(f"{self.file.path} is damaged: '{name}' does not fit its spec.")

    def read_weights(self) -> "SavedModel":
        """From now on, whatever happens to the file cannot change a score."""
        _ = self.slots, self.linear, self.factors, self.meets, self.bias, self.scales
        return self

    @property
    def slots(self) -> np.ndarray:
        return self.file.array("slots")

    @property
    def linear(self) -> np.ndarray:
        return self.file.array("linear")

    @property
    def factors(self) -> np.ndarray:
        return self.file.array("factors")

    @property
    def meets(self) -> np.ndarray:
        return self.file.array("meets")

    @property
    def bias(self) -> float:
        return float(self.file.array("bias")[0])

    @property
    def scales(self) -> np.ndarray:
        if "scales" in self.file:
            return self.file.array("scales")
        return np.ones((len(self.spec.sizes), 2), np.float32)

    @functools.cached_property
    def training(self) -> TrainingRecord:
        return from_stored(TrainingRecord, self.file.about.get("training"), self.file.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (bytes(self.file.content),)

    @functools.cached_property
    def scorer(self) -> Scorer:
        """Built on first use, since its index takes a pass over the slots."""
        spec, linear, factors = self.spec, self.linear, self.factors
        index = np.zeros(2 * (spec.slots // 32 + 1), np.uint32)
        if index_slots(self.slots, len(self.slots), spec.slots, index):
            raise DamagedError(f"{self.file.path} is damaged: its slots are out of order.")
        if not len(self.slots):  # An absent slot reads the first stored one, times zero.
            linear = np.zeros(1, linear.dtype)
            factors = np.zeros(spec.family.stride, factors.dtype)
        meets = packed_meets(self.meets)
        weights = Weights(linear, factors, spec.group_of_field, meets, index, self.scales)
        return Scorer(spec, weights, self.bias)

    def weights_at(self, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear weights and factors of these stored rows, as floats."""
        scales = self.scales[self.spec.fields_of(self.slots[rows])]
        return self.linear[rows] * scales[:, 0], self.factors[rows] * scales[:, 1:]

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        """Where each slot is stored, or -1."""
        if not len(self.slots):
            return np.full(np.shape(slots), -1)
        rows = np.minimum(self.slots.searchsorted(slots.astype(np.uint32)), len(self.slots) - 1)
        return np.where(self.slots[rows] == slots, rows, -1)


def _from_bytes(content: bytes) -> SavedModel:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return SavedModel(file.name).read_weights()
