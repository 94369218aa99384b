"""The scorer that follows the format's pages, on models with regions and with zero weights."""

import document_scorer
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import QUICK, ROOT, clicks

import fmstream
from fmstream.state.saved import SavedModel

RELEASED = ROOT / "tests/released/0.1.0"


def assert_agrees(model, path, rows):
    expected = model.predict(rows)
    assert expected.std() > 0.01
    np.testing.assert_allclose([*document_scorer.predict(path, rows)], expected, atol=1e-5)


def with_new_ids(rows):
    return [*rows, rows[0] | {"site": "never seen"}, rows[1] | {"user_id": 10**9}]


@pytest.mark.parametrize("family", ["fm", "poly2"])
def test_a_model_with_regions(family):
    model = fmstream.train(clicks(4000), "out", **QUICK, model=family, bits=10, cross="site:ad")
    assert all(SavedModel("out").spec.sizes)
    assert_agrees(model, "out/model.safetensors", with_new_ids(clicks(50, 1).to_pylist()))


@pytest.mark.parametrize("lasso", [{"group_lasso": 30}, {"model": "poly2"}])
def test_a_model_with_ids_whose_weights_are_zero(lasso):
    model = fmstream.train(clicks(4000), "out", **QUICK, optimizer="ftrl", l1=1, **lasso)
    assert len(SavedModel("out").stored.zero_keys) > 10
    rows = with_new_ids(clicks(50, 1).to_pylist())
    assert_agrees(model, "out/model.safetensors", rows)
    model.export("small", 8)
    assert_agrees(fmstream.load("small"), "small", rows)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_an_export_of_a_released_model(path):
    model = fmstream.load(path)
    model.export("compact")
    assert_agrees(model, "compact", pq.read_table(RELEASED / "test.parquet").to_pylist()[:40])
