"""safetensors files with a checksum, written in pieces and read without a copy.

The safetensors library holds every tensor in memory to write or to read it, which a table of
many gigabytes cannot afford. The tests read these files with the library itself.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.files import replacing

FORMAT_VERSION = 1
DTYPES = {"F32": np.float32, "U32": np.uint32, "I32": np.int32, "I16": np.int16, "I8": np.int8}
PIECE = 4 << 20
LONGEST_HEADER = 100_000_000  # The format's own limit.
_OPENING = b'{"__metadata__":{"checksum":"'
_COVERED = 8 + len(_OPENING) + 32  # The checksum covers every byte after itself.


class Tensor(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]

    @staticmethod
    def of(array: NDArray[Any]) -> "Tensor":
        return Tensor(array.dtype, array.shape, [array])


def write_tensors(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> str:
    """Replace the file atomically, and return its checksum. Each value of `about` is JSON."""
    texts = {key: json.dumps(value, allow_nan=False) for key, value in about.items()}
    metadata = {"checksum": "0" * 32, "format_version": str(FORMAT_VERSION), **texts}
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape, _) in tensors.items():
        code = next(code for code, known in DTYPES.items() if known == dtype)
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        header[name], offset = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # The first tensor then starts on a cache line.
    start = struct.pack("<Q", len(text)) + text
    digest = xxhash.xxh3_128(start[_COVERED:])
    with replacing(path) as file:
        file.write(start)
        for dtype, _, pieces in tensors.values():
            for piece in pieces:
                content = np.ascontiguousarray(piece, dtype).reshape(-1).view(np.uint8).data
                digest.update(content)
                file.write(content)
        file.seek(_COVERED - 32)
        file.write(digest.hexdigest().encode())
    return digest.hexdigest()


class TensorFile:
    """An open file. It stays whole even if its path is replaced or removed."""

    def __init__(self, path: Path, verify: bool = True) -> None:
        self.path = path
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            length = int.from_bytes(file.read(8), "little")
            try:
                if length > min(self.size - 8, LONGEST_HEADER):
                    raise ValueError("it is cut short, or is not a model")
                self._tensors = json.loads(file.read(length))
                metadata = self._tensors.pop("__metadata__")
                self.checksum, version = metadata.pop("checksum"), metadata.pop("format_version")
                self._start = 8 + length
                ends = [tensor["data_offsets"][1] for tensor in self._tensors.values()]
                if self._start + max(ends, default=0) != self.size:
                    raise ValueError("its size is not the one that its header gives")
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                if verify and self._digest() != self.checksum:
                    raise ValueError("its checksum does not match")
                if int(version) > FORMAT_VERSION:
                    raise DamagedError(f"{path} has format {version}. Upgrade fmstream to read it.")
                self.about = {key: json.loads(text) for key, text in metadata.items()}
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                cause = error if type(error) is ValueError else "its header is not a model's"
                raise DamagedError(f"{path} is damaged: {cause}.") from None

    @property
    def content(self) -> memoryview:
        return memoryview(self._map)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _release(self, start: int, stop: int) -> None:
        """Give back the pages read, so that one pass over the file holds no copy of it."""
        first = start - start % mmap.PAGESIZE
        self._map.madvise(mmap.MADV_DONTNEED, first, stop - first)

    def _digest(self) -> str:
        digest = xxhash.xxh3_128()
        for start in range(_COVERED, self.size, PIECE):
            digest.update(self.content[start : start + PIECE])
            self._release(start, min(start + PIECE, self.size))
        return digest.hexdigest()

    def array(self, name: str) -> NDArray[Any]:
        """Read-only, and mapped rather than read."""
        tensor = self._tensors[name]
        offset, count = self._start + tensor["data_offsets"][0], math.prod(tensor["shape"])
        values = np.frombuffer(self._map, DTYPES[tensor["dtype"]], count, offset)
        return values.reshape(tensor["shape"])

    def pieces(self, name: str) -> Iterator[tuple[slice, NDArray[Any]]]:
        """A tensor's rows, some megabytes at a time."""
        array, start = self.array(name), self._start + self._tensors[name]["data_offsets"][0]
        for rows in row_slices(len(array), array[:1].nbytes) if array.size else ():
            yield rows, array[rows]
            self._release(start, start := start + array[rows].nbytes)


def row_slices(rows: int, row_size: int) -> Iterator[slice]:
    step = max(1, PIECE // max(row_size, 1))
    return (slice(start, start + step) for start in range(0, rows, step))
