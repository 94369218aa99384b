"""Counts, and labels that a float32 cannot hold."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from days import publish, update
from helpers import QUICK, run, with_column, write
from sklearn.metrics import mean_poisson_deviance

import fmstream
from fmstream.errors import DataError

MEANS = np.array([0.3, 1, 4.4, 30, 200])
SHOPS = {"shop": [f"s{n}" for n in range(len(MEANS))], "till": ["t0"] * len(MEANS)}


def sales(rows, seed=0, means=MEANS):
    random = np.random.default_rng(seed)
    shop = random.integers(len(means), size=rows)
    tills = [f"t{n}" for n in random.integers(8, size=rows)]
    return pa.table(
        {"shop": [f"s{n}" for n in shop], "till": tills, "sold": random.poisson(means[shop])}
    )


@pytest.mark.parametrize("no_tune", [False, True])
def test_poisson_recovers_means_from_small_to_large(no_tune):
    model = fmstream.train(sales(100_000), label="sold", loss="poisson", no_tune=no_tune)
    np.testing.assert_allclose(model.predict(SHOPS), MEANS, rtol=0.15 if no_tune else 0.1)
    assert (model.summary["trials"] > 1) != no_tune


@pytest.mark.parametrize("mean", [0.3, 200])
def test_poisson_recovers_one_scale_at_a_time(mean):
    means = mean * np.array([0.5, 1, 1, 1.5, 2])
    model = fmstream.train(sales(60_000, means=means), label="sold", loss="poisson", no_tune=True)
    np.testing.assert_allclose(model.predict(SHOPS), means, rtol=0.1)


def test_poisson_is_evaluated_explained_and_exported():
    test = write("test.csv", sales(3000, 1))
    shown = run("train", test, "--out", "model", "--label", "sold", "--loss", "poisson").stdout
    assert "poisson deviance" in shown
    model, counts = fmstream.load("model"), sales(3000, 1)["sold"].to_numpy()
    predictions = model.predict(test)
    deviance = mean_poisson_deviance(counts, predictions)
    assert model.evaluate(test)["poisson_deviance"] == pytest.approx(deviance)
    parts = model.explain(test, row=0)
    score = parts["bias"] + sum(part["contribution"] for part in parts["contributions"])
    assert np.exp(score) == pytest.approx(predictions[0], rel=1e-5)
    model.export("model.onnx")
    inputs = {name: np.array(cells) for name, cells in SHOPS.items()}
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, model.predict(SHOPS), rtol=1e-5)
    model.report("page.html", test)


def test_poisson_updates_and_refuses_a_broken_day():
    settings = {"label": "sold", "loss": "poisson", "no_tune": False}
    for day in range(4):
        publish(day, sales(20_000, day))
        assert update(**settings)["verdict"] == "published"
    np.testing.assert_allclose(fmstream.load("store").predict(SHOPS), MEANS, rtol=0.15)
    publish(4, sales(20_000, 4, MEANS * 10))
    assert "label rate" in update(**settings)["problems"][0]


def test_a_negative_count_is_a_bad_row():
    with pytest.raises(DataError, match=r"row 2, column 'sold'.* is not a count"):
        fmstream.train({"a": ["x", "y"], "sold": [1, -1]}, label="sold", loss="poisson")


def test_large_labels_keep_their_small_differences():
    table, noise = sales(20_000), np.random.default_rng(0).normal(0, 5, 20_000)
    offsets = np.where(table["shop"].to_numpy() == "s0", 40, 0)
    table = with_column(table, "sold", 1.7e9 + offsets + noise)
    model = fmstream.train(table, **QUICK | {"label": "sold", "loss": "squared"})
    true_error = np.sqrt(np.mean((model.predict(table) - table["sold"].to_numpy()) ** 2))
    assert true_error < 5.2
    assert model.evaluate(table)["rmse"] == pytest.approx(true_error, rel=1e-4)
