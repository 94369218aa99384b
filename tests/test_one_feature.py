"""Hash version 2: one value is one feature, however it is typed, spelled, joined or printed."""

import json
import uuid
from decimal import Decimal

import document_scorer
import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from helpers import QUICK
from hypothesis import given
from hypothesis import strategies as st

import fmstream
from fmstream.errors import DataError
from fmstream.features.cells import overlook
from fmstream.features.ids import Hashing, canonical_text, id_coder, id_codes
from fmstream.features.joined import SEPARATORS, split_cell, split_cells

ONE = uuid.UUID(int=0xABC << 100 | 7)
RANDOM = np.random.default_rng(0)
LISTS = [RANDOM.choice(np.arange(1, 70), 1 + n % 5, replace=False).tolist() for n in range(600)]
FORMS = {
    "python": str,
    "json": lambda items: json.dumps([*map(str, items)], separators=(",", ":")),
    "quoted": lambda items: str([*map(str, items)]),
    "numpy": lambda items: str(np.array(items)),
    "numpy floats": lambda items: str(np.array(items, float)),
    "numpy texts": lambda items: str(np.array(items, str)),
    "postgres": lambda items: "{" + ",".join(map(str, items)) + "}",
    "tuple": lambda items: str(tuple(items)),
    "padded": lambda items: str(items + [0] * (5 - len(items))),
    "padded and joined": lambda items: ",".join(map(str, [0] * (5 - len(items)) + items)),
    **{m: lambda items, m=m: m.join(map(str, items)) for m in (",", ", ", "|", ";", " ", "^")},
}


def train(cells, out=None, **settings):
    labels = [int(n % 5 < 2) for n in range(len(cells))]
    return fmstream.train({"x": cells, "click": labels}, out, **QUICK | settings)


def kinds(model):
    return [field.kind for field in model._saved.spec.schema.fields]


def assert_every_scorer_gives(expected, model, cells):
    """The model must have been trained into `out`."""
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    rows = [{"x": cell} for cell in cells]
    for scores in (
        model.predict({"x": cells}),
        [*map(model.predict_one, rows)],
        session.run(None, {"x": np.array(cells, object)})[0],
        [session.run(None, {"x": np.array([cell], object)})[0][0] for cell in cells],
        [*document_scorer.predict("out/model.safetensors", rows)],
    ):
        np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1", [True, np.True_, "TRUE", "true", 1, 1.0, "1.0", "1.", "1.000e+00"]),
        ("0", [False, "False", 0, -0.0, "0.0", "0.000e+00"]),
        ("-12000000", ["-1.2E7", "-1.2e+07", -1.2e7, Decimal("-12000000.0")]),
        ("100000", ["1e+05", b"100000"]),
        (str(ONE), [ONE, ONE.bytes, str(ONE), str(ONE).upper()]),
        ("sixteen letters!", [b"sixteen letters!"]),
    ],
)
def test_spellings_of_one_value(text, values):
    hashing = Hashing((7, 8))
    for value in values:
        assert canonical_text(value) in (text, text.encode())
        array = pa.array([value, None])
        assert id_codes(array, hashing, overlook).tolist() == [*map(id_coder(hashing), (text, ""))]


@given(
    st.lists(
        st.from_regex(r"-?[0-9]\.?[0-9]{0,3}0*[eE]?[-+]?[01]?[0-9]?", fullmatch=True)
        | st.text("-+.01eE", max_size=7)
        | st.from_regex(r"[aF0]{8}(-[aF0]{4}){3}[-a][aF0]{11}[aG]", fullmatch=True),
        max_size=30,
    ),
    st.lists(st.binary(min_size=15, max_size=16) | st.text(max_size=16).map(str.encode)),
    st.sampled_from([1, 2]),
)
def test_kernels_and_single_values_agree_in_both_versions(texts, blobs, version):
    hashing = Hashing((7, 8), version)
    for values, kind in ((texts, pa.string()), (blobs, pa.binary())):
        found = id_codes(pa.array(values, kind), hashing, overlook)
        assert found.tolist() == [*map(id_coder(hashing), values)]


def test_version_1_keeps_its_spellings():
    texts = ["true", "1.", "1e+05", str(ONE).upper()]
    assert [canonical_text(text, 1) for text in texts] == texts


@given(st.lists(st.text("[]{}(),|; '\"\\a1\n", max_size=9) | st.sampled_from(["[a, None]"])))
def test_a_batch_and_a_cell_are_split_alike(texts):
    def kept(items):
        return [item.strip(" ") for item in items or () if item.strip(" ")]

    texts += [f"[{text}]" for text in texts]
    found = split_cells(pa.array(texts, pa.string()), SEPARATORS).to_pylist()
    assert [*map(kept, found)] == [kept(split_cell(text, SEPARATORS)) for text in texts]


def test_printed_lists_keep_awkward_items_whole():
    items = ["Children's", "a, b", 'say "hi"', "é|è", "New York"]
    for text in (str(items), json.dumps(items), str(np.array(items)), str([*np.array(items)])):
        assert split_cells(pa.array([text]), SEPARATORS).to_pylist() == [items]
    assert split_cell('{Children\'s,"a, b",NULL}', SEPARATORS) == items[:2]


def test_ids_in_every_scorer():
    model = train([ONE, *map(uuid.UUID, ["1" * 32] * 4)] * 99, "out")
    assert_every_scorer_gives(model.predict({"x": [ONE] * 2}), model, [str(ONE), str(ONE).upper()])
    assert model.predict_one({"x": ONE.bytes}) != model.predict_one({"x": None})


@pytest.mark.parametrize("pair", [(True, False), (1, 0), ("t", "f"), ("Yes", "No")])
def test_flags_in_every_scorer(pair):
    model = train([pair[n % 5 > 1] for n in range(500)], "out")
    yes, no = model.predict({"x": [True, False]})
    assert yes > no + 0.1
    cells = ["True", "1", "1.0", "1.0e+00", "t", "YES", "false", "0", "F", "no"]
    assert_every_scorer_gives([yes] * 6 + [no] * 4, model, cells)


def test_letters_are_flags_only_among_flags():
    model = train(["F", "F", "0", "M", "M"] * 99)
    assert model.predict_one({"x": "F"}) > model.predict_one({"x": "0"}) + 0.1


def test_a_model_of_lists_scores_every_form_in_every_scorer():
    model, lists = train(LISTS, "out"), [*LISTS[:5], []]
    cells = [spell(items) for spell in FORMS.values() for items in lists]
    assert_every_scorer_gives(np.tile(model.predict({"x": lists}), len(FORMS)), model, cells)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_as_lists_do(form):
    model = train([*map(FORMS[form], LISTS)], model="linear")
    expected = train(LISTS, model="linear").predict({"x": LISTS})
    np.testing.assert_allclose(model.predict({"x": LISTS}), expected, atol=1e-6)


def test_items_with_spaces_stay_whole():
    lists = [[f"New York {item}" for item in items] for items in LISTS]
    model = train(lists, "out")
    forms = (str, json.dumps, "|".join, ", ".join, lambda items: str(np.array(items)))
    cells = [spell(items) for spell in forms for items in lists[:5]]
    assert_every_scorer_gives(np.tile(model.predict({"x": lists[:5]}), 5), model, cells)


def test_zero_is_an_item_where_it_pads_nothing():
    model = train([sorted(item % 9 for item in items) for items in LISTS])
    assert model.predict_one({"x": [0]}) != model.predict_one({"x": []})


def test_lists_that_look_like_decimal_commas():
    assert kinds(train([",".join(map(str, items[:2])) for items in LISTS])) == ["tags"]
    assert kinds(train([f"{n * 37 % 1000 / 100:g}".replace(".", ",") for n in range(600)])) == [
        "bins"
    ]
    with pytest.raises(DataError, match="--tags x"):
        train([",".join(str(item + 100) for item in items[:2]) for items in LISTS])


def test_free_text_is_words_in_every_scorer():
    words = [
        a + b for a in ("red", "café", "οδος", "big", "tv", "old", "new") for b in "abcdefghij"
    ]
    model = train([" ".join(words[item] for item in items) for items in LISTS], "out")
    assert kinds(model) == ["words"]
    expected = model.predict({"x": [["redb", "caféc", "οδοςa"], ["tva", "tva", "oldb"], []]})
    assert len(set(expected)) == 3
    assert_every_scorer_gives(expected, model, ["RedB, CAFÉC—ΟΔΟΣA!", " TVa\ttva (oldb)", ""])


def test_names_stay_ids_unless_named_as_text():
    cities = ["New York", "San Jose", "Rio de Janeiro", "Paris", "Washington DC"] * 99
    assert kinds(train(cities)) == ["id"]
    assert kinds(train(cities, text="x")) == ["words"]


def test_a_printed_vector_is_a_vector():
    vectors = RANDOM.normal(size=(300, 3)).round(3).tolist()
    model = train([*map(str, vectors)])
    assert kinds(model) == ["sparse"]
    np.testing.assert_array_equal(
        model.predict({"x": vectors}), model.predict({"x": [*map(str, vectors)]})
    )


def test_a_cross_of_names_with_colons():
    data = {"user:id": [*"abc"] * 100, "ad:id": [*"ab"] * 150, "click": [0, 0, 0, 1] * 75}
    schema = fmstream.train(data, cross="user:id:ad:id", **QUICK)._saved.spec.schema
    assert [field.columns for field in schema.fields if field.is_cross] == [("ad:id", "user:id")]
