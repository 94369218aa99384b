"""A model's file, open for scoring."""

import functools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fmstream.errors import DamagedError, UsageError
from fmstream.kernels.rows import Weights
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.records import from_stored
from fmstream.state.file import TensorFile
from fmstream.state.record import TrainingRecord
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec, packed_meets
from fmstream.state.stored_slots import StoredSlots
from fmstream.state.vocabulary import Vocabulary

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
        regions = len(self.spec.sizes)
        count = math.prod(self.file.shape("slots" if "slots" in self.file else "keys"))
        weight_types = (np.float32, np.int16, np.int8)
        expected = {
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
        _ = self.stored, self.linear, self.factors, self.meets, self.bias, self.scales
        return self

    @functools.cached_property
    def stored(self) -> StoredSlots:
        return StoredSlots.of(self.file, self.spec)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.stored.vocabulary

    def per_slot(self, name: str) -> np.ndarray:
        """A tensor with a row for every slot, also for those of zeros that the file leaves out."""
        rows = self.file.array(name)
        if self.stored.slots is None:
            return rows
        shape = (len(self.vocabulary) + self.spec.pair_slots, *rows.shape[1:])
        whole = aligned_zeros(math.prod(shape), rows.dtype).reshape(shape)
        whole[self.stored.slots] = rows
        return whole

    @functools.cached_property
    def linear(self) -> np.ndarray:
        return self.per_slot("linear")

    @functools.cached_property
    def factors(self) -> np.ndarray:
        return self.per_slot("factors")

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
        spec, pairs = self.spec, self.spec.pairs(self.vocabulary)
        meets = packed_meets(self.meets)
        weights = Weights(self.linear, self.factors, spec.group_of_field, meets, self.scales, pairs)
        return Scorer(spec, self.vocabulary, weights, self.bias)

    def fields_of(self, slots: np.ndarray) -> np.ndarray:
        """Poly2's pairs count as one more field."""
        fields = self.vocabulary.fields.take(slots, mode="clip")
        return np.where(slots < len(self.vocabulary), fields, len(self.spec.schema.fields))

    def weights_at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their linear weights and factors, as floats."""
        scales = self.scales[self.fields_of(slots)]
        return self.linear[slots] * scales[..., 0], self.factors[slots] * scales[..., 1:]


def _from_bytes(content: bytes) -> SavedModel:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return SavedModel(file.name).read_weights()
