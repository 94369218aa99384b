"""The weights and optimizer state of a model in training, and their way to and from a file."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DamagedError, DivergedError, TooLargeError, UsageError
from fmstream.kernels.optimizers import COUNT, HEAD, LINEAR
from fmstream.kernels.rows import Pairs, Weights
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.steps import padded
from fmstream.records import to_stored
from fmstream.state import migration
from fmstream.state.file import Tensor, TensorFile, row_slices, write_tensors
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec, packed_meets
from fmstream.state.stored_slots import StoredSlots
from fmstream.state.tensors import OPTIONAL_BUFFERS, TENSORS, Declared
from fmstream.state.vocabulary import Keys, Vocabulary, keys_of
from fmstream.system import in_units, usable_memory

MEMORY_SHARE = 0.9


class Pending(NamedTuple):
    """Ids that have been seen, but too seldom for a slot so far."""

    keys: Keys = np.empty(0, np.uint64)
    counts: NDArray[np.float32] = np.empty(0, np.float32)
    last_seen: NDArray[np.int32] = np.empty(0, np.int32)


class Parameters:
    """The vocabulary's slots come first, and then those of Poly2's pairs."""

    def __init__(self, spec: ModelSpec, vocabulary: Vocabulary, carries: bool = False) -> None:
        """`carries`: whether the optimizer keeps a remainder for each linear weight."""
        self.spec, self.vocabulary, self.pending = spec, vocabulary, Pending()
        self.slots = len(vocabulary) + spec.pair_slots
        widths = {"heads": HEAD, "factors": spec.family.stride, "carried": int(carries)}
        size = 4 * self.slots * sum(widths.values())
        too_large = TooLargeError(
            f"A table of {self.slots:,} slots at rank {spec.rank} needs {in_units(size)}, "
            f"and this process may use {in_units(usable_memory())}. Lower --memory or --rank."
        )
        if size > MEMORY_SHARE * usable_memory():
            raise too_large
        try:
            self.buffers = {name: self._zeros(width, np.float32) for name, width in widths.items()}
        except OSError:
            raise too_large from None
        self.buffers["bias"] = aligned_zeros(HEAD, np.float32)[None]
        self.buffers["meets"] = packed_meets(spec.first_meets())[None]
        self.heads, self.factors = self.buffers["heads"], self.buffers["factors"]
        self.bias, self.meets = self.buffers["bias"][0], self.buffers["meets"][0]

    def _zeros(self, width: int, dtype: Any) -> NDArray[Any]:
        return aligned_zeros(self.slots * width, dtype).reshape(self.slots, width)

    def optional(self, name: str) -> NDArray[Any]:
        """One of OPTIONAL_BUFFERS, for the vocabulary's slots. It is made on first use."""
        if name not in self.buffers:
            self.buffers[name] = self._zeros(1, OPTIONAL_BUFFERS[name])
        return self.buffers[name][: len(self.vocabulary), 0]

    @property
    def counts(self) -> NDArray[np.float32]:
        """How often each slot of the vocabulary has occurred."""
        return self.heads[: len(self.vocabulary), COUNT]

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

    @functools.cached_property
    def weights(self) -> Weights:
        pairs: Pairs = self.spec.pairs(self.vocabulary)
        no_scales, groups = np.empty(0, np.float32), self.spec.group_of_field
        return Weights(self.heads, self.factors, groups, self.meets, no_scales, pairs)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.spec, self.vocabulary, self.weights, float(self.bias[LINEAR]))

    def _worth_saving(self, nonzero_only: bool) -> NDArray[np.bool_]:
        is_saved = np.ones(self.slots, bool)
        # Not by its count: a pair with a rare slot may first occur after the epoch that counts.
        is_saved[len(self.vocabulary) :] = self.heads[len(self.vocabulary) :].any(axis=1)
        if nonzero_only:
            for rows in row_slices(self.slots, self.spec.slot_size):
                is_saved[rows] = (self.heads[rows, LINEAR] != 0) | self.factors[rows].any(axis=1)
        return is_saved

    def save(self, path: Path, about: Mapping[str, Any], nonzero_only: bool = False) -> str:
        """Write it a piece at a time, and return the file's checksum.

        With `nonzero_only`, only the key is kept of a slot that a lasso has emptied.
        """
        is_saved, own = self._worth_saving(nonzero_only), len(self.vocabulary)
        pairs = np.flatnonzero(is_saved[own:])
        pair_keys = keys_of(np.full(len(pairs), len(self.spec.schema.fields)), pairs)
        keys = np.append(self.vocabulary.keys[is_saved[:own]], pair_keys)

        def pieces(tensor: Declared) -> Iterator[NDArray[Any]]:
            buffer = self.buffers[tensor.buffer]
            for rows in row_slices(self.slots, buffer[:1].nbytes):
                piece = buffer[rows]
                if len(keys) < self.slots:
                    piece = piece.compress(is_saved[rows], axis=0)
                yield _finite(np.ascontiguousarray(piece[:, tensor.columns]))

        stored = {"keys": Tensor.of(keys)}
        if not is_saved[:own].all():
            stored["zero_keys"] = Tensor.of(self.vocabulary.keys[~is_saved[:own]])
        if len(self.pending.keys):
            stored |= {
                f"pending_{name}": Tensor.of(a) for name, a in self.pending._asdict().items()
            }
        for tensor, view in self.tensors():
            if tensor.per_slot:
                stored[tensor.name] = Tensor(
                    view.dtype, (len(keys), *view.shape[1:]), pieces(tensor)
                )
            else:
                stored[tensor.name] = Tensor.of(_finite(view))
        records = {key: to_stored(record) for key, record in about.items()}
        return write_tensors(path, stored, {"design": self.spec.to_stored(), **records})

    @staticmethod
    def load(file: TensorFile, carries: bool, spec: ModelSpec | None = None) -> "Parameters":
        """`spec` stands in for the file's own, with which it must share its layout."""
        if "counts" not in file and "state" not in file:
            raise UsageError(f"{file.path} is an export, with no optimizer state to go on from.")
        spec = spec or ModelSpec.of(file)
        stored = StoredSlots.of(file, spec)
        parameters = Parameters(spec, stored.vocabulary, carries)
        for name in OPTIONAL_BUFFERS.keys() & file.names:
            parameters.optional(name)
        try:
            for tensor, view in parameters.tensors():
                name, part = migration.source_of(tensor.name, file)
                if not tensor.per_slot:
                    view[:] = file.array(name)[..., part].reshape(view.shape)
                elif name in file or tensor.buffer != "carried":
                    if file.shape(name)[0] != len(stored.keys):
                        raise ValueError
                    for rows, piece in file.pieces(name):
                        shape = (len(piece), *view.shape[1:])
                        view[stored.slots_at(rows)] = piece[..., part].reshape(shape)
            if "pending_keys" in file:
                parameters.pending = _pending_in(file)
        except (KeyError, IndexError, ValueError):
            raise DamagedError(f"{file.path} is damaged: its tensors do not fit it.") from None
        return parameters


def _pending_in(file: TensorFile) -> Pending:
    pending = Pending(*(file.array(f"pending_{name}") for name in Pending._fields))
    for array, empty in zip(pending, Pending(), strict=True):
        if array.shape != (pending.keys.size,) or array.dtype != empty.dtype:  # type: ignore[attr-defined]
            raise ValueError
    return pending


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise DivergedError("Training diverged: weights are not finite. Lower --learning-rate.")
    return values
