"""Every way to score gives the same numbers."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import document_scorer
import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, run, run_json, through_onnx, with_column, write

import fmstream
from fmstream.errors import DataError, UsageError
from fmstream.export import onnx_model
from fmstream.state.saved import SavedModel

ROLES = {"tags": "tags", "numeric": "size"}
CASES = {
    "fm": {},
    "sampled": {"keep_negatives": 0.3},
    "squared": {"loss": "squared"},
    "linear": {"model": "linear", "cross": ["site:ad:price", "ad:tags"]},
    "poly2": {"model": "poly2"},
    "fwfm": {"model": "fwfm", "rank": 3},
    "ffm": {"model": "ffm", "rank": 3},
    "groups": {"group": ["a=site,tags", "b=ad,price"], "meet": ["a:b", "a:a"]},
}


def rich(rows, seed):
    table, first = clicks(rows, seed), datetime(2026, 1, 1, tzinfo=UTC)
    table = with_column(table, "at", [first + timedelta(minutes=37 * n) for n in range(rows)])
    table = with_column(table, "size", np.random.default_rng(seed).normal(50, 9, rows))
    tags = ["|".join(f"t{n * k % 9}" for k in range(1, 1 + n % 4)) for n in range(rows)]
    return with_column(table, "tags", tags)


def awkward_rows(folder):
    rows = rich(60, 1).drop_columns("click").to_pylist()
    edges = next(f.edges for f in SavedModel(folder).spec.schema.fields if f.name == "price")
    changes = [
        *({name: None} for name in rows[0]),
        *({"price": x} for x in (*edges, np.nextafter(edges[1], 0), np.inf, -1e300, np.nan)),
        *({"site": text} for text in ("never seen", " site3 ", "", "TRUE", "12.00", "çà b")),
        {"user_id": 10**9, "size": 1e9, "tags": " t1 ||new|t1"},
    ]
    return [row | change for row, change in zip(rows, changes, strict=False)] + rows[-9:]


def from_contributions(model, rows, row):
    """The prediction that an explanation's parts add up to. Its own total is the batch scorer's."""
    report = model.explain(rows, row)
    score = report["bias"] + sum(part["contribution"] for part in report["contributions"])
    return 1 / (1 + np.exp(-score)) if model.summary["loss"] == "logistic" else score


@pytest.mark.parametrize("case", CASES)
def test_all_scorers_agree(case):
    model = fmstream.train(rich(4000, 0), "out", **QUICK | ROLES | CASES[case])
    rows = awkward_rows("out")
    expected = model.predict(rows)
    for name in ("compact", "model.onnx"):
        model.export(name)
    printed = run("predict", "compact", write("rows.csv", pa.Table.from_pylist(rows))).stdout
    as_text = [{k: None if v is None else str(v) for k, v in row.items()} for row in rows]
    offers = [{name: row[name] for name in ("ad", "price", "tags")} for row in rows]
    found = {
        "the command, on a compact file": np.array(printed.split()[1:], float),
        "predict_one": [*map(model.predict_one, rows)],
        "predict_one on text": [*map(model.predict_one, as_text)],
        "onnx": through_onnx("model.onnx", rows),
        "the document": [*document_scorer.predict("compact", rows)],
        "explain": [from_contributions(model, rows, row) for row in range(len(rows))],
    }
    assert expected.std() > 0.02
    for name, predictions in found.items():
        np.testing.assert_allclose(predictions, expected, atol=1e-5, err_msg=name)
    for context in (rows[0], rows[-1]):
        one_by_one = [model.predict_one(context | offer) for offer in offers]
        np.testing.assert_allclose(model.predict_candidates(context, offers), one_by_one, atol=1e-5)


@pytest.mark.parametrize("precision", [16, 8])
def test_rounded_exports_are_smaller_and_report_their_cost(model, model_folder, log, precision):
    full = model.export("full")
    report = run_json("export", model_folder, log, "--out", "small", "--precision", precision)
    assert report["bytes"] < full["bytes"] * 0.7
    assert report["log_loss"] == fmstream.load("small").evaluate(log)["log_loss"]
    assert abs(report["relative_cost"]) < 5e-4
    rows = clicks(20).to_pylist()
    expected = fmstream.load("small", verify=False).predict(rows)
    np.testing.assert_allclose([*document_scorer.predict("small", rows)], expected, atol=1e-5)


def test_a_large_onnx_model_keeps_its_weights_beside_it(model, monkeypatch):
    monkeypatch.setattr(onnx_model, "LARGEST_INLINE", 1000)
    model.export("model.onnx")
    rows = clicks(20).to_pylist()
    assert len(os.listdir()) == 2
    np.testing.assert_allclose(through_onnx("model.onnx", rows), model.predict(rows), atol=1e-5)


def test_onnx_refuses_a_vector_by_name():
    model = fmstream.train({"seen": [[0.5, 1.5], [2.5]] * 100, "click": [0, 1] * 100}, **QUICK)
    with pytest.raises(UsageError, match="Column 'seen' holds lists"):
        model.export("model.onnx")


def test_scoring_is_safe_across_threads(model):
    rows = clicks(3000).to_pylist()

    def both(row):
        return model.predict_one(row), model.predict_candidates(row, [{"ad": row["ad"]}])[0]

    with ThreadPoolExecutor(6) as pool:
        for found in zip(*pool.map(both, rows), strict=True):
            np.testing.assert_allclose(found, model.predict(rows), atol=1e-6)


def test_one_row_with_a_fault_names_the_column():
    model = fmstream.train(clicks(400), binned="price", **QUICK)
    row = clicks(1).to_pylist()[0]
    assert model.predict_one({k.upper(): v for k, v in row.items()}) == model.predict_one(row)
    with pytest.raises(DataError, match="'price': 'cheap' is not a number"):
        model.predict_one(row | {"price": "cheap"})
    with pytest.raises(DataError, match="has no 'ad'"):
        model.predict_one({"site": "a"})


def test_a_model_outlives_its_file_and_pickles(model, log):
    model.save("copy")
    loaded = fmstream.load("copy")
    fmstream.train(clicks(100), **QUICK).save("copy")
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(loaded)).predict(log), model.predict(log)
    )
