"""Ids are counted exactly while there is room, and frequent ones are kept when there is not."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmstream.kernels.vocabulary import RARE_INDEX
from fmstream.training.data import counter
from fmstream.training.data.counter import IdCounter

CODES = st.integers(0, RARE_INDEX - 1) | st.integers(0, 5) | st.just(RARE_INDEX - 1)


def counted(fields, memory=1 << 30, keeps_one_offs=False):
    """For each field: the counts by code, and the code that each value's number stands for."""
    counting = IdCounter(len(fields), memory, keeps_one_offs)
    numbers = [np.empty(len(codes), np.uint32) for codes in fields]
    for start in range(0, max(map(len, fields)), 5000):
        for field, codes in enumerate(fields):
            part = slice(start, start + 5000)
            counting.number(field, np.array(codes[part], np.uint64), numbers[field][part])
    ids = counting.finish()
    for field, own_numbers in enumerate(numbers):
        own = slice(ids.starts[field], ids.starts[field + 1])
        assert (ids.keys[own] >> 48 == field).all()
        codes, counts = ids.keys[own] & RARE_INDEX, Counter()
        for code, count in zip(codes.tolist(), ids.counts[own].tolist(), strict=True):
            counts[code] += count
        yield +counts, codes[own_numbers]


@given(st.lists(st.lists(CODES, max_size=200), min_size=1, max_size=3))
def test_counts_are_exact_and_numbers_stand_for_their_codes(fields):
    for codes, (counts, named) in zip(fields, counted(fields), strict=True):
        assert counts == Counter(codes)
        assert named.tolist() == codes


def test_counts_stay_exact_as_tables_grow():
    random = np.random.default_rng(0)
    codes = random.integers(RARE_INDEX, size=100_000)[random.zipf(1.1, 300_000) % 100_000]
    [(counts, named)] = counted([codes])
    assert counts == Counter(codes.tolist())
    np.testing.assert_array_equal(named, codes)


@pytest.mark.parametrize("keeps_one_offs", [False, True])
def test_frequent_ids_that_start_late_are_not_lost_among_one_offs(monkeypatch, keeps_one_offs):
    monkeypatch.setattr(counter, "FEWEST_BYTES", 0)
    sizes, empty_table = [], counter._empty_table
    monkeypatch.setattr(
        counter, "_empty_table", lambda bits: sizes.append(16 << bits) or empty_table(bits)
    )
    random, memory = np.random.default_rng(0), 4 << 20
    codes = random.integers(RARE_INDEX, size=1_000_000)
    frequent = random.integers(RARE_INDEX, size=50)
    codes[random.choice(np.arange(800_000, 1_000_000), 10_000, replace=False)] = frequent.repeat(
        200
    )
    [(counts, named)] = counted([codes], memory, keeps_one_offs)
    assert max(sizes) < memory / 2
    assert len(counts) < 50_000
    assert counts.total() == len(codes)
    assert all(190 <= counts[code] <= 200 for code in frequent.tolist())
    # A value is known by its own code or as a rare one, and never as another.
    assert ((named == codes) | (named == RARE_INDEX)).all()
    assert (named == codes)[np.isin(codes, frequent)].mean() > 0.95
