"""The contract of docs/hashing.md, with mmh3 as the oracle."""

import re
from decimal import Decimal

import mmh3
import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, with_column, write
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import fmstream
from fmstream.errors import DataError
from fmstream.features.cells import overlook
from fmstream.features.ids import Hashing, canonical_text, id_codes
from fmstream.features.kinds.bins import bin_codes
from fmstream.features.numbers import whole_numbers
from fmstream.kernels.blocks import HEADER
from fmstream.kernels.hashed_rows import Entries, HashedRows

SEEDS = st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))


def codes(array, seeds=(7, 8)):
    return id_codes(array, Hashing(seeds), overlook).tolist()


def oracle(texts, seeds=(7, 8)):
    hashes = ([mmh3.hash(text, seed, signed=False) for seed in seeds] for text in texts)
    return [first << 16 | second >> 16 for first, second in hashes]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary()])
def test_every_length_high_bytes_and_slices(kind):
    values = [bytes(range(0xF0 - length, 0xF0)) for length in range(70) if length != 16]
    assert codes(pa.array(values, kind)[3:]) == oracle(values[3:])
    assert codes(pa.array(values, kind)) == oracle(values)


@given(
    st.lists(st.none() | st.text(max_size=20) | st.text("-01. tTrue", max_size=6), max_size=90),
    st.integers(0, 9),
    SEEDS,
)
def test_the_kernel_and_the_single_value_rules_agree(values, skipped, seed):
    array = pa.array(values, pa.string())
    expected = oracle(map(canonical_text, values), seed)[skipped:]
    assert codes(array[skipped:], seed) == expected
    assert codes(array.dictionary_encode()[skipped:], seed) == expected


def test_version_1_keeps_flags_as_words_and_uuids_in_their_case():
    device = "0000000A-0000-0000-0000-00000000000B"
    array = pa.array([" TRUE", "12.00", "1e+05", device])
    found = id_codes(array, Hashing((7, 8), version=1), overlook).tolist()
    assert found == oracle(["true", "12", "1e+05", device])


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 10**8)), SEEDS)
def test_integers_hash_as_their_text(values, seed):
    values = [*values, *(10**power + step for power in range(19) for step in (-1, 0))]
    assert codes(pa.array(values, pa.int64()), seed) == oracle(map(str, values), seed)


@given(
    st.lists(st.floats() | st.integers(-5, 3000).map(float)),
    st.lists(st.floats(-10, 2000), max_size=63, unique=True).map(sorted).map(tuple),
)
def test_bins_count_the_edges_at_or_below(values, edges):
    numbers = np.array([*values, *edges], float)
    bins = [0 if x != x else 1 + sum(edge <= x for edge in edges) for x in numbers]
    assert (bin_codes(numbers, edges) >> 41).tolist() == bins
    whole = numbers[np.abs(numbers) < 1e15].astype(np.int64)
    assert bin_codes(whole, edges).tolist() == bin_codes(whole.astype(float), edges).tolist()


@given(
    st.lists(
        st.none() | st.from_regex(r"-?[0-9]{1,16}", fullmatch=True) | st.text("1/:-", max_size=3)
    )
)
def test_counts_in_text_are_parsed_exactly_or_left_to_the_general_path(cells):
    cells = [*cells, "7"]
    found = whole_numbers(pa.array(["12345", *cells], pa.string())[1:])
    filled = [cell for cell in cells if cell is not None]
    if all(re.fullmatch(r"-?\d+", cell) and len(cell) <= 15 for cell in filled):
        assert found[[cell is not None for cell in cells]].tolist() == [*map(int, filled)]
    else:
        assert found is None


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array([41], kind) for kind in ("int8", "int32", "uint64", "float32", "float64")),
        *(pa.array([value]) for value in ("41", "41.0", " 41 ", b"41", Decimal("41.00"))),
        pa.array(["41"], pa.large_string()),
        pa.array(["41"]).dictionary_encode(),
        pa.array([41]).dictionary_encode(),
    ],
)
def test_41_is_one_feature_in_every_type(array):
    assert codes(array) == oracle(["41"])


def test_case_matters_except_in_true_and_false():
    words = ["TRUE", "False", "Paris", "paris"]
    assert codes(pa.array(words)) == oracle(["1", "0", "Paris", "paris"])
    assert codes(pa.array([True, False, None])) == oracle(["1", "0", ""])


@pytest.mark.parametrize(
    "values",
    [
        ["007", "7", "NA", "", "12e45678", "12345678901234567890", "12345678901234567891"],
        ["12345678901234567890", "12345678901234567891", "12345678901234567892"],
        ["007", "7", "07"],
        ["7", "NA", "", "8"],
    ],
)
def test_lookalike_ids_in_a_csv_stay_apart_with_no_flags(values):
    lines = [f"{value},{int(n % 10 <= k)}\n" for n in range(300) for k, value in enumerate(values)]
    model = fmstream.train(write("log.csv", "".join(["thing,click\n", *lines])), **QUICK)
    assert (np.diff(model.predict("log.csv")[: len(values)]) > 0.02).all()


def test_two_ids_that_collide_in_32_bits_stay_apart():
    seed, seen = mmh3.hash("thing", 0, signed=False), {}
    for other in map("id-{}-x".format, range(10**6)):
        if (one := seen.setdefault(mmh3.hash(other, seed), other)) != other:
            break
    assert one != other
    model = fmstream.train({"thing": [one, other] * 500, "click": [0, 1] * 500}, "out", **QUICK)
    seeds = (seed, mmh3.hash("thing", 1, signed=False))
    assert set(oracle([one, other], seeds)) < set(
        load_file("out/model.safetensors")["keys"].tolist()
    )
    assert model.predict_one({"thing": one}) < 0.2 < 0.8 < model.predict_one({"thing": other})
    assert model.predict({"thing": [one, other]}).round().tolist() == [0, 1]


def test_ids_that_turn_into_floats_stay_the_same_features(model):
    table = clicks(200)
    floats = with_column(table, "user_id", table["user_id"].cast("float64"))
    np.testing.assert_array_equal(model.predict(floats), model.predict(table))
    with pytest.raises(DataError, match=r"row 1, column 'user_id'.*too large to be an exact id"):
        model.predict(with_column(table, "user_id", np.full(200, 2.0**60)))


def test_a_scalar_is_one_token_and_a_list_one_for_each_item():
    tags = [["a"], ["abc"], [], ["a", "b"]] * 200
    model = fmstream.train({"tags": tags, "click": [1, 0, 0, 1] * 200}, model="linear", **QUICK)

    def score(value):
        rate = model.predict_one({"tags": value})
        return np.log(rate / (1 - rate))

    assert score("abc") == score(["abc"]) != score([])
    assert score([]) == score(None) == score(["never seen"])
    once, twice = score(["a"]) - score([]), score(["a", "a"]) - score([])
    assert twice == pytest.approx(2**0.5 * once, rel=1e-5)


def test_a_rows_hash_follows_its_own_lists_and_nothing_else():
    def hashes(*rows):
        header, no_codes = np.zeros((HEADER, len(rows)), np.uint32), np.empty((0, len(rows)), "u8")
        items = np.array([item for row in rows for item in row])
        lengths = np.array([len(row) for row in rows])
        lists = Entries(lengths, items[:, 0].astype("u8") << 16, items[:, 1].astype("f4"))
        return HashedRows(header, no_codes, [lists]).hashes().tolist()

    rows = [[(1, 1)], [], [(2, 1)], [(1, 2)], [(1, 1), (2, 1)]]
    assert len(set(hashes(*rows))) == len(rows)
    assert hashes(*rows[::-1]) == hashes(*rows)[::-1]
