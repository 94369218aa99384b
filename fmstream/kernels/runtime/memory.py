"""Arrays placed for the CPU: on cache lines, and on huge pages when they are large."""

import contextlib
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

LINE = 64
APART = LINE // 4  # Items between two that must not share a cache line.
HUGE_PAGE = 2 << 20


def aligned_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line. Large ones take no memory until they are touched."""
    size = count * np.dtype(dtype).itemsize
    if size < HUGE_PAGE:
        alignment, space = LINE, np.zeros(size + 2 * LINE, np.uint8)
    else:
        pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has the advice.
            pages.madvise(mmap.MADV_HUGEPAGE)
        alignment, space = HUGE_PAGE, np.frombuffer(pages, np.uint8)
    skip = -space.ctypes.data % alignment
    return space[skip : skip + size].view(dtype)


Allocate = Callable[[int, int], NDArray[np.uint32]]  # Unset words, as (rows, width).


def unset(rows: int, width: int) -> NDArray[np.uint32]:
    return np.empty((rows, width), np.uint32)
