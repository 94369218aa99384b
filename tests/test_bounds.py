"""The bounds-checked build stops a kernel at either end of an array, and says where."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xxhash

from fmstream.errors import OutOfBoundsError
from fmstream.kernels.runtime import simd
from fmstream.kernels.runtime.jit import Kernel, inline

READ, WRITE, LOAD, STORE, WORD, PUBLISH, OBSERVE, PREFETCH = range(8)
ITEMS = 40


@inline
def access(way, floats, counters, at):
    if way == READ:
        return floats[at]
    if way == LOAD:
        return simd.total(simd.load(floats, at, 32))
    if way == WORD:
        return simd.load_word(floats, at)
    if way == OBSERVE:
        return simd.observe(counters, at)
    if way == WRITE:
        floats[at] = 7
    elif way == STORE:
        simd.store(floats, at, simd.splat(7, 4))
    elif way == PUBLISH:
        simd.publish(counters, at, 7)
    else:
        simd.prefetch(floats, at)
    return 0


def reach(way, arrays, at):
    return int(access(way, simd.advance(arrays[0], 5), simd.advance(arrays[1], 5), at - 5))


def meet(counters, own, at):
    simd.publish(counters, at, 1)
    while simd.observe(counters, 1 - own) == 0:
        simd.yield_cpu()
    return 0


@pytest.fixture
def checked(monkeypatch):
    """The cache is keyed by the sources of the package, so these kernels add their own."""
    monkeypatch.setenv("FMSTREAM_CHECK_BOUNDS", "1")
    return lambda function: Kernel(function, hash_of_this_file())


def hash_of_this_file():
    return xxhash.xxh3_64_hexdigest(Path(__file__).read_bytes())


@pytest.mark.parametrize(
    ("way", "items"),
    [(READ, 1), (WRITE, 1), (LOAD, 32), (STORE, 4), (WORD, 1), (PUBLISH, 1), (OBSERVE, 1)],
)
def test_every_access_stops_at_both_ends(checked, way, items):
    kernel, spaces = checked(reach), (np.ones(3 * ITEMS, np.float32), np.ones(3 * ITEMS, np.int64))
    arrays = tuple(space[ITEMS:-ITEMS] for space in spaces)
    for at in (0, ITEMS - items):
        assert kernel(way, arrays, at) or max(array[at] for array in arrays) == 7
    before = [space.tolist() for space in spaces]
    for at in (-1, ITEMS - items + 1, 1 << 40):
        with pytest.raises(
            OutOfBoundsError, match=r"test_bounds.reach .* `arrays.\d`, which has 40"
        ):
            kernel(way, arrays, at)
    assert [space.tolist() for space in spaces] == before


def test_a_prefetch_may_point_anywhere(checked):
    assert checked(reach)(PREFETCH, (np.ones(1, np.float32), np.ones(1, np.int64)), 1 << 40) == 0


def test_the_normal_build_is_cached_apart_and_checks_nothing(checked, monkeypatch):
    arrays = np.arange(9, dtype=np.float32)[:4], np.ones(1, np.int64)
    with pytest.raises(OutOfBoundsError, match="items 6:7"):
        checked(reach)(READ, arrays, 6)
    monkeypatch.delenv("FMSTREAM_CHECK_BOUNDS")
    assert checked(reach)(READ, arrays, 6) == 6


@pytest.mark.parametrize("threads", [1, 2])
def test_no_thread_waits_for_one_that_failed(checked, threads):
    kernel, counters = checked(meet), np.zeros(2, np.int64)
    with ThreadPoolExecutor(threads) as pool:
        failing, waiting = pool.submit(kernel, counters, 0, 2), pool.submit(kernel, counters, 1, 1)
    assert "items 2:3 of `counters`" in str(failing.exception())
    assert "waited on `counters`" in str(waiting.exception())


def test_a_search_for_a_byte_that_is_not_there_ends(checked):
    def seek(text):
        at = 0
        while text[at] != 10:
            at += 1
        return at

    with pytest.raises(OutOfBoundsError, match="items 3:4 of `text`"):
        checked(seek)(np.zeros(3, np.uint8))
