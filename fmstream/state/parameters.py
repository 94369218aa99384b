"""The weights and optimizer state of a model in training, and their way to and from a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DivergedError, TooLargeError, UsageError
from fmstream.kernels.families import padded
from fmstream.kernels.optimizers import COUNT, HEAD, LINEAR, LINEAR_SUM
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.staging import Weights
from fmstream.state.file import Tensor, TensorFile, row_slices, write_tensors
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec, packed_meets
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
        self.spec, slots, stride = spec, spec.slots, spec.shape.stride
        what = f"A table of 2^{spec.bits} slots at rank {spec.rank}"
        check_memory(table_size(spec, carries), what)

        def rows_of(width: int) -> NDArray[np.float32]:
            return aligned_zeros(slots * width, np.float32).reshape(slots, width)

        try:
            self.heads, self.factors = rows_of(HEAD), rows_of(stride)
            self.carried = rows_of(int(carries))
        except OSError as error:
            size = in_units(table_size(spec, carries))
            raise TooLargeError(f"{what} needs {size}: {error.strerror}.") from None
        self.bias = aligned_zeros(HEAD, np.float32)
        self.meets = packed_meets(spec.first_meets())
        # If ids expire: each slot's last day of use, and the bits of its count on that day.
        self.last_seen: NDArray[np.int32] | None = None

    @property
    def weights(self) -> Weights:
        no_index, no_scales = np.empty(0, np.uint32), np.empty(0, np.float32)
        groups = self.spec.group_of_field
        return Weights(self.heads, self.factors, groups, self.meets, no_index, no_scales)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.spec, self.weights, float(self.bias[LINEAR]))

    @property
    def _meets_matrix(self) -> NDArray[np.float32]:
        count = len(self.spec.first_meets())
        return self.meets[:-1].reshape(count, padded(count))[:, :count]

    def _per_slot(self) -> dict[str, NDArray[Any]]:
        arrays = {
            "factors": self.factors,  # First, so that it is aligned.
            "linear": self.heads[:, LINEAR],
            "state": self.heads[:, LINEAR_SUM:],
        }
        optional = {"carried": self.carried, "last_seen": self.last_seen}
        return arrays | {name: a for name, a in optional.items() if a is not None and a.size}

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

        def gathered(name: str, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
            for rows in row_slices(len(slots), max(array[:1].nbytes, 4 * HEAD)):
                if name in ("linear", "state"):  # Whole heads are far quicker to gather.
                    heads = self.heads.take(slots[rows], axis=0)
                    yield _finite(heads[:, LINEAR] if name == "linear" else heads[:, LINEAR_SUM:])
                else:
                    yield _finite(array.take(slots[rows], axis=0))

        tensors = {
            name: Tensor(array.dtype, (len(slots), *array.shape[1:]), gathered(name, array))
            for name, array in self._per_slot().items()
        }
        tensors |= {
            "slots": Tensor.of(slots),
            "bias": Tensor.of(_finite(self.bias[:1])),
            "meets": Tensor.of(_finite(self._meets_matrix)),
            "shared_state": Tensor.of(np.append(self.bias[LINEAR_SUM:], self.meets[-1])),
        }
        return write_tensors(path, tensors, {"design": self.spec.to_json(), **about})

    @staticmethod
    def load(file: TensorFile, carries: bool) -> "Parameters":
        if "state" not in file:
            raise UsageError(f"{file.path} is an export, with no optimizer state to go on from.")
        parameters, slots = (
            Parameters(ModelSpec.from_json(file.about["design"]), carries),
            file.array("slots"),
        )
        if "last_seen" in file:
            parameters.last_seen = aligned_zeros(2 * len(parameters.heads), np.int32).reshape(-1, 2)
        for name, array in parameters._per_slot().items():
            for rows, piece in file.pieces(name) if name in file else ():
                array[slots[rows]] = piece
        parameters.bias[LINEAR], parameters._meets_matrix[:] = (
            file.array("bias")[0],
            file.array("meets"),
        )
        parameters.bias[LINEAR_SUM:], parameters.meets[-1:] = np.split(
            file.array("shared_state"), [-1]
        )
        return parameters


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise DivergedError("Training diverged: weights are not finite. Lower --learning-rate.")
    return values
