"""What release 0.1.0 wrote, and what its manual told people to type, still work."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from days import rows_learned, statuses
from helpers import ROOT, flags, run, run_examples, through_onnx

import fmstream
from fmstream.errors import UsageError

RELEASED = ROOT / "tests/released/0.1.0"
SCORES = json.loads((RELEASED / "scores.json").read_text())
MODELS = [name for name in SCORES if not name.startswith("store/")]
EXPORT = "8-bit.safetensors"
ROWS = pq.read_table(RELEASED / "test.parquet").to_pylist()
UNFINISHED = {"label": "click", "no_tune": True, "bits": 12, "rank": 4, "epochs": 4, "holdout": 0}


@pytest.fixture(autouse=True)
def copies(in_own_folder):
    shutil.copytree(RELEASED, ".", symlinks=True, dirs_exist_ok=True)


def assert_scores_as(name, predictions):
    np.testing.assert_allclose(predictions, SCORES[name], rtol=1e-5, atol=1e-5)


def version(number):
    return f"store/versions/{number:06}.safetensors"


def update():
    return fmstream.update("log", "store", label="click", no_tune=True, rank=4, bits=12)


@pytest.mark.parametrize("name", SCORES)
def test_a_model_scores_as_it_did(name):
    model = fmstream.load(name)
    assert_scores_as(name, model.predict("test.parquet"))
    assert_scores_as(name, [model.predict_one(row) for row in ROWS])


@pytest.mark.parametrize("name", MODELS)
def test_its_exports_score_as_it_did(name):
    model = fmstream.load(name)
    model.export("compact")
    assert_scores_as(name, fmstream.load("compact").predict("test.parquet"))
    model.export("model.onnx")
    assert_scores_as(name, through_onnx("model.onnx", ROWS))


@pytest.mark.parametrize("name", [name for name in MODELS if name != EXPORT])
def test_a_warm_start_goes_on_from_its_weights(name):
    # The steps are so small that nearly all that the new model knows is inherited.
    settings = {"learning_rate": 1e-3, "no_tune": True, "holdout": 0, "epochs": 1}
    label = fmstream.load(name).summary["label"]
    model = fmstream.train("train.csv", warm_start=name, label=label, **settings)
    moved = np.abs(model.predict("test.parquet") - SCORES[name]).mean()
    assert 1e-6 < moved < 0.2 * np.std(SCORES[name])


def test_an_export_cannot_be_warm_started_from():
    with pytest.raises(UsageError, match="is an export"):
        fmstream.train("train.csv", warm_start=EXPORT, label="click", no_tune=True)


def test_the_store_knows_its_days_in_a_moved_log_and_learns_the_next():
    assert_scores_as(version(3), fmstream.load("store").predict("test.parquet"))
    report = update()
    known = {f"date=2026-01-0{day}": "known" for day in (1, 2, 3)}
    assert statuses(report) == known | {"date=2026-01-04": "learned"}
    assert (report["verdict"], report["live"], rows_learned()) == ("published", 4, 2000)
    scores = fmstream.load("store").predict("test.parquet")
    assert 0.8 < np.corrcoef(scores, SCORES[version(3)])[0, 1] < 0.9999
    assert update()["verdict"] == "nothing new"
    assert [entry["version"] for entry in fmstream.history("store")["runs"]] == [1, 2, 3, 4]


@pytest.mark.parametrize("updated", [False, True])
def test_the_store_rolls_back_to_its_released_versions(updated):
    live = update()["live"] if updated else 3
    for number in range(live - 1, 0, -1):
        assert fmstream.rollback("store")["live"] == number
        assert_scores_as(version(number), fmstream.load("store").predict("test.parquet"))


def test_the_store_replays_from_a_released_version():
    assert fmstream.rollback("store", before="date=2026-01-02")["live"] == 1
    assert [*statuses(update()).values()].count("learned") == 3
    assert rows_learned() == 2000


def test_the_unfinished_run_goes_on_from_its_weights():
    words = ["train", "-", "--out", "unfinished", *flags(**UNFINISHED)]
    done = run(*words, input=Path("train.csv").read_text())
    assert "Resuming from the checkpoint: epoch 3" in done.stderr
    losses = [epoch["train_loss"] for epoch in fmstream.load("unfinished").summary["epochs"]]
    # From fresh weights, the third epoch would be as bad as the first.
    assert len(losses) == 4
    assert losses[0] > losses[1] > losses[2] > losses[3]
    assert not Path("unfinished/checkpoint.safetensors").exists()


@pytest.mark.parametrize("page", sorted(RELEASED.glob("manual/*")), ids=lambda page: page.stem)
def test_the_manuals_examples_run(demo, page, monkeypatch):
    shutil.copytree(demo[0], "reader/fmstream-demo")
    monkeypatch.chdir("reader")
    run_examples(page)
