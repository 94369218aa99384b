"""The weights and optimizer state of a model in training, and their way to and from a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DamagedError, DivergedError, TooLargeError, UsageError
from fmstream.kernels.optimizers import COUNT, HEAD, LINEAR
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.staging import Weights
from fmstream.kernels.steps import padded
from fmstream.records import to_stored
from fmstream.state import migration
from fmstream.state.file import Tensor, TensorFile, row_slices, write_tensors
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec, packed_meets
from fmstream.state.tensors import TENSORS, Declared
from fmstream.system import in_units, usable_memory

MEMORY_SHARE = 0.9


def table_size(spec: ModelSpec, carries: bool) -> int:
    return spec.slots * (spec.slot_size + 4 * carries)


def check_memory(size: int, what: str) -> None:
    if size > MEMORY_SHARE * usable_memory():
        raise TooLargeError(
            f"{what} needs {in_units(size)} of memory, and this process may use "
            f"{in_units(usable_memory())}. Lower --bits or --rank."
        )


class Parameters:
    """Untouched slots are all zeros, so making a table fills nothing."""

    def __init__(self, spec: ModelSpec, carries: bool = False) -> None:
        """`carries`: whether the optimizer keeps a remainder for each linear weight."""
        self.spec, slots = spec, spec.slots
        what = f"A table of 2^{spec.bits} slots at rank {spec.rank}"
        check_memory(table_size(spec, carries), what)
        widths = {"heads": HEAD, "factors": spec.family.stride, "carried": int(carries)}
        try:
            self.buffers: dict[str, NDArray[Any]] = {
                name: aligned_zeros(slots * width, np.float32).reshape(slots, width)
                for name, width in widths.items()
            }
        except OSError as error:
            size = in_units(table_size(spec, carries))
            raise TooLargeError(f"{what} needs {size}: {error.strerror}.") from None
        self.buffers["bias"] = aligned_zeros(HEAD, np.float32)[None]
        self.buffers["meets"] = packed_meets(spec.first_meets())[None]
        self.heads, self.factors = self.buffers["heads"], self.buffers["factors"]
        self.bias, self.meets = self.buffers["bias"][0], self.buffers["meets"][0]

    def track_use(self) -> NDArray[np.int32]:
        """Where ids expire: each slot's last day of use, and the bits of its count on that day."""
        if "last_seen" not in self.buffers:
            self.buffers["last_seen"] = aligned_zeros(2 * self.spec.slots, np.int32).reshape(-1, 2)
        return self.buffers["last_seen"]

    def tensors(self) -> Iterator[tuple[Declared, NDArray[Any]]]:
        """A writable view of each tensor that this model has."""
        for tensor in TENSORS:
            if tensor.buffer in self.buffers:
                view = self.buffers[tensor.buffer][:, tensor.columns]
                if tensor.buffer == "meets" and tensor.is_weight:
                    count = len(self.spec.first_meets())
                    view = view.reshape(count, padded(count))[:, :count]
                if view.size or tensor.is_weight:
                    yield tensor, view

    @property
    def weights(self) -> Weights:
        no_index, no_scales = np.empty(0, np.uint32), np.empty(0, np.float32)
        groups = self.spec.group_of_field
        return Weights(self.heads, self.factors, groups, self.meets, no_index, no_scales)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.spec, self.weights, float(self.bias[LINEAR]))

    def touched(self, nonzero_only: bool = False) -> NDArray[np.uint32]:
        """The slots that training has seen; or, of those, the ones that a lasso has left."""
        parts = []
        for rows in row_slices(len(self.heads), 4 * HEAD):
            slots = np.flatnonzero(self.heads[rows, COUNT] != 0) + rows.start
            if nonzero_only:
                slots = slots[(self.heads[slots, LINEAR] != 0) | self.factors[slots].any(axis=1)]
            parts.append(slots.astype(np.uint32))
        return np.concatenate(parts)

    def save(self, path: Path, about: Mapping[str, Any], nonzero_only: bool = False) -> str:
        """Write the touched slots, a piece at a time. Returns the file's checksum."""
        slots = self.touched(nonzero_only)

        def gathered(tensor: Declared) -> Iterator[NDArray[Any]]:
            buffer = self.buffers[tensor.buffer]  # Whole rows are far quicker to gather.
            for rows in row_slices(len(slots), max(buffer[:1].nbytes, 4 * HEAD)):
                yield _finite(buffer.take(slots[rows], axis=0)[:, tensor.columns])

        stored = {}
        for tensor, view in self.tensors():
            if tensor.per_slot:
                shape = (len(slots), *view.shape[1:])
                stored[tensor.name] = Tensor(view.dtype, shape, gathered(tensor))
            else:
                stored[tensor.name] = Tensor.of(_finite(view))
        stored["slots"] = Tensor.of(slots)
        records = {key: to_stored(record) for key, record in about.items()}
        return write_tensors(path, stored, {"design": self.spec.to_stored(), **records})

    @staticmethod
    def load(file: TensorFile, carries: bool, spec: ModelSpec | None = None) -> "Parameters":
        """`spec` stands in for the file's own, with which it must share its layout."""
        if "counts" not in file and "state" not in file:
            raise UsageError(f"{file.path} is an export, with no optimizer state to go on from.")
        parameters, slots = Parameters(spec or ModelSpec.of(file), carries), file.array("slots")
        if "last_seen" in file:
            parameters.track_use()
        try:
            for tensor, view in parameters.tensors():
                name, part = tensor.name, slice(None)
                if name not in file:
                    name, part = migration.TENSOR_PARTS.get(name, (name, part))
                if not tensor.per_slot:
                    view[:] = file.array(name)[..., part].reshape(view.shape)
                elif name in file or tensor.buffer != "carried":
                    if file.shape(name)[0] != len(slots):
                        raise ValueError
                    for rows, piece in file.pieces(name):
                        shape = (len(slots[rows]), *view.shape[1:])
                        view[slots[rows]] = piece[..., part].reshape(shape)
        except (KeyError, IndexError, ValueError):
            raise DamagedError(f"{file.path} is damaged: its tensors do not fit it.") from None
        return parameters


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise DivergedError("Training diverged: weights are not finite. Lower --learning-rate.")
    return values
