"""safetensors files with a checksum, written and read in pieces.

The safetensors library holds every tensor in memory to write or to read it, which a table of
many gigabytes cannot afford. The tests read these files with the library itself.

Files are read, never mapped: a mapping shows whatever is later copied over its file.
"""

import json
import math
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from fmstream.errors import DamagedError
from fmstream.files import replacing
from fmstream.kernels.runtime.memory import aligned_zeros

FORMAT_VERSION = 2
DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "I64": np.int64,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
}
PIECE = 4 << 20
STEP = 256 << 10  # Bytes read at once: few enough to be hashed from the cache.
MOST_AXES = 32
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
    # Wider types first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))
    for name, (dtype, shape, _) in tensors.items():
        code = next(code for code, known in DTYPES.items() if known == dtype)
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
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


@dataclass(frozen=True)
class _Stored:
    """A tensor's entry in the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    def is_sound(self) -> bool:
        if self.dtype not in DTYPES or len(self.shape) > MOST_AXES:
            return False
        if any(length < 0 for length in self.shape):
            return False
        # An empty tensor takes no room, yet numpy limits its other axes.
        if math.prod(length for length in self.shape if length) >= 2**56:
            return False
        start, stop = self.data_offsets
        return stop - start == math.prod(self.shape) * int(np.dtype(DTYPES[self.dtype]).itemsize)


def is_tensor_file(path: Path) -> bool:
    """Whether fmstream wrote it, whole or not."""
    with path.open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


class TensorFile:
    """An open file. It stays whole even if its path is replaced or removed.

    If it is overwritten in place, what was read stays good, and a further read is an error.
    """

    def __init__(self, path: Path, verify: bool = True) -> None:
        self.path = path
        with path.open("rb") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.status = os.fstat(self._descriptor)
        self.size = self.status.st_size
        self._arrays: dict[str, NDArray[Any]] = {}
        # The running checksum at each tensor's ends, by which a later read is known to be the same.
        self._marks: dict[int, xxhash.xxh3_128] = {}
        try:
            self._read_header(verify)
        except (ValueError, KeyError, RecursionError, msgspec.ValidationError):
            raise self._damaged("its header is not a model's") from None

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path} is damaged: {cause}.")

    def _read_header(self, verify: bool) -> None:
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if length > min(self.size - 8, LONGEST_HEADER):
            raise self._damaged("it is cut short, or is not a model")
        self._start = 8 + length
        self._opening = os.pread(self._descriptor, self._start, 0)
        header = msgspec.convert(json.loads(self._opening[8:]), dict[str, Any])
        metadata = msgspec.convert(header.pop("__metadata__"), dict[str, str])
        self.checksum: str = metadata.pop("checksum")
        version = int(metadata.pop("format_version"))
        if version > FORMAT_VERSION:
            raise DamagedError(f"{self.path} has format {version}. Upgrade fmstream to read it.")
        self._tensors = msgspec.convert(header, dict[str, _Stored])
        self._check_layout()
        if verify:
            self._verify()
        self.about: dict[str, Any] = {key: json.loads(text) for key, text in metadata.items()}

    def _spans(self) -> list[tuple[int, int]]:
        return sorted(tensor.data_offsets for tensor in self._tensors.values())

    def _check_layout(self) -> None:
        for name, tensor in self._tensors.items():
            if not tensor.is_sound():
                raise self._damaged(f"the type, shape and size of its tensor '{name}' disagree")
        end = 0
        for start, stop in self._spans():
            if start != end:
                raise self._damaged("its tensors overlap, or leave a gap")
            end = stop
        if self._start + end != self.size:
            raise self._damaged("its size is not the one that its header gives")

    def _verify(self) -> None:
        digest, room = xxhash.xxh3_128(self._opening[_COVERED:]), memoryview(bytearray(STEP))
        self._marks[0] = digest.copy()
        for start, stop in self._spans():
            for offset in range(start, stop, STEP):
                self._fill(room[: stop - offset], offset, digest)
            self._marks[stop] = digest.copy()
        if digest.hexdigest() != self.checksum:
            raise self._damaged("its checksum does not match")

    def _overwritten(self) -> DamagedError:
        return DamagedError(
            f"{self.path} was overwritten while it was open. Load it again. To replace a model "
            "that is in use, rename the new file over it, as mv does."
        )

    def _fill(self, room: memoryview, offset: int, digest: xxhash.xxh3_128 | None) -> None:
        done = 0
        while done < len(room):
            part = room[done : done + STEP]
            count = os.preadv(self._descriptor, [part], self._start + offset + done)
            if not count:
                raise self._overwritten()
            if digest is not None:
                digest.update(part[:count])
            done += count

    def _read(self, start: int, stop: int, step: int) -> Iterator[NDArray[np.uint8]]:
        """The bytes between two ends of tensors, in private memory, `step` at a time."""
        digest = self._marks[start].copy() if self._marks else None
        for offset in range(start, stop, step):
            content = aligned_zeros(min(step, stop - offset), np.uint8)
            self._fill(content.data, offset, digest)
            if digest is None:
                self._check_untouched()
            elif offset + step >= stop and digest.digest() != self._marks[stop].digest():
                raise self._overwritten()
            yield content

    def _check_untouched(self) -> None:
        """What stands in for the checksum in a file that was opened without it."""
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
            raise self._overwritten()

    def _stored(self, name: str) -> _Stored:
        if name not in self._tensors:
            raise self._damaged(f"it has no tensor '{name}'")
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(DTYPES[self._stored(name).dtype])
        return dtype

    def array(self, name: str) -> NDArray[Any]:
        """Read on first use, and then kept. It is read-only."""
        if name not in self._arrays:
            start, stop = self._stored(name).data_offsets
            content = next(self._read(start, stop, self.size), np.empty(0, np.uint8))
            values = content.view(self.dtype(name)).reshape(self.shape(name))
            values.flags.writeable = False
            self._arrays[name] = values
        return self._arrays[name]

    def pieces(self, name: str) -> Iterator[tuple[slice, NDArray[Any]]]:
        """A tensor's rows, some megabytes at a time. Trust them once the last has come."""
        shape, (start, stop) = self.shape(name), self._stored(name).data_offsets
        if not shape:
            raise self._damaged(f"its tensor '{name}' has no rows")
        if start == stop:
            return
        row_size = (stop - start) // shape[0]
        contents = self._read(start, stop, _rows_in_piece(row_size) * row_size)
        for rows, content in zip(row_slices(shape[0], row_size), contents, strict=True):
            yield rows, content.view(self.dtype(name)).reshape(-1, *shape[1:])

    def content_pieces(self) -> Iterator[memoryview]:
        """The whole file, some megabytes at a time."""
        yield memoryview(self._opening)
        for content in self._read(0, self.size - self._start, PIECE):
            yield content.data

    @property
    def content(self) -> bytes:
        return b"".join(self.content_pieces())


def _rows_in_piece(row_size: int) -> int:
    return max(1, PIECE // max(row_size, 1))


def row_slices(rows: int, row_size: int) -> Iterator[slice]:
    step = _rows_in_piece(row_size)
    return (slice(start, start + step) for start in range(0, rows, step))
