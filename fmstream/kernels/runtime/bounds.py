"""The bounds-checked build, as Python sees it. `checked_pointers` is its compiled half.

With FMSTREAM_CHECK_BOUNDS=1 a kernel gets, for each array, the address of an *extent*: a record
of where the array starts and stops. An access outside is noted in the extent instead of being
made, and the kernel jumps straight back to its caller, which raises.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import OutOfBoundsError

# An extent's words. JUMP and ABANDONED are addresses; the last two describe a refused access.
START, STOP, JUMP, ABANDONED, REFUSED_AT, REFUSED_SIZE, EXTENT = range(7)
JUMP_WORDS = 128  # More than any platform's jmp_buf.

_abandoned: dict[int, NDArray[np.int64]] = {}


def is_checked() -> bool:
    return os.environ.get("FMSTREAM_CHECK_BOUNDS") == "1"


def _abandoned_flag(array: NDArray[Any]) -> NDArray[np.int64]:
    """Set once a kernel failed with this memory, so that no thread waits on a counter in it."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    fresh = np.zeros(1, np.int64)
    flag = _abandoned.setdefault(id(owner), fresh)
    if flag is fresh:
        weakref.finalize(owner, _abandoned.pop, id(owner))
    return flag


def _leaves(names: Iterable[str], values: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """The values within nested tuples, in the order in which they are packed, with their names."""
    for name, value in zip(names, values, strict=True):
        if isinstance(value, tuple):
            members = getattr(value, "_fields", range(len(value)))
            yield from _leaves([f"{name}.{member}" for member in members], value)
        else:
            yield name, value


def call_checked(
    entry: Callable[[bytes], int],
    function: Callable[..., int],
    arguments: tuple[Any, ...],
    packed: bytes,
) -> int:
    """Run a checked kernel, whose first word is the place to which it jumps on a failure."""
    leaves = list(_leaves(function.__code__.co_varnames[: len(arguments)], arguments))
    jump = np.zeros(JUMP_WORDS, np.int64)
    words = np.frombuffer(packed, np.int64).copy()
    extents = np.zeros((len(leaves), EXTENT), np.int64)
    flags = []
    for place, (_, value) in enumerate(leaves):
        if isinstance(value, np.ndarray):
            flags.append(_abandoned_flag(value))
            start = value.ctypes.data
            extents[place, [START, STOP]] = start, start + value.nbytes
            extents[place, [JUMP, ABANDONED]] = jump.ctypes.data, flags[-1].ctypes.data
            words[place] = extents[place].ctypes.data
    result = entry(np.append(jump.ctypes.data, words).tobytes())
    for place in np.flatnonzero(extents[:, REFUSED_SIZE]).tolist():
        (name, array), extent = leaves[place], extents[place].tolist()
        kernel = f"The kernel {function.__module__}.{function.__qualname__}"
        first = extent[REFUSED_AT] - extent[START]
        last = first + extent[REFUSED_SIZE]
        if first >= 0 and last <= array.nbytes:
            raise OutOfBoundsError(f"{kernel} waited on `{name}` for a thread that left an array.")
        for flag in flags:
            flag[0] = 1
        raise OutOfBoundsError(
            f"{kernel} reached for items {first // array.itemsize}:{-(-last // array.itemsize)} "
            f"of `{name}`, which has {array.size}."
        )
    return result
