"""Left out means "as before". Given means that it takes effect, or is refused by name."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from days import publish, statuses, update
from helpers import QUICK, ROOT, StopAfter, clicks, model_bytes, run, weights_of, with_column, write

import fmstream
from fmstream.errors import StoppedError, UsageError
from fmstream.training import heuristics

TABLE = clicks(6000)
CLICKED = TABLE["click"].to_numpy() == 1
WEIGHTED = with_column(TABLE, "w", np.where(CLICKED, 4000.0, 1000.0))


def test_a_warm_start_keeps_what_it_was_given_even_when_it_is_resumed():
    fmstream.train(TABLE, "first", **QUICK)
    settings = {"warm_start": "first", "weight": "w", "spill_limit": 0}
    fmstream.train(WEIGHTED, "whole", **settings)
    with pytest.raises(StoppedError):
        fmstream.train(WEIGHTED, "out", progress=StopAfter(1), **settings)
    model = fmstream.train(WEIGHTED, "out", **settings)
    assert model_bytes("out") == model_bytes("whole")
    rate = np.average(CLICKED, weights=WEIGHTED["w"])
    assert np.average(model.predict(TABLE), weights=WEIGHTED["w"]) == pytest.approx(rate, abs=0.04)
    assert model.evaluate(WEIGHTED)["mean_label"] == pytest.approx(rate)
    assert len(model.summary["epochs"]) == QUICK["epochs"]


@pytest.mark.parametrize("column", ["positive", "views", "time"])
def test_a_warm_starts_model_keeps_the_columns_about_a_row(column):
    fmstream.train(TABLE, "first", **QUICK)
    table, given = {
        "positive": (with_column(TABLE, "click", np.where(CLICKED, "yes", "no")), "yes"),
        "views": (with_column(TABLE, "n", np.full(6000, 2)), "n"),
        "time": (with_column(TABLE, "t", CLICKED * 100.0), "t"),
    }[column]
    fmstream.train(table, "second", warm_start="first", holdout=0.1, **{column: given})
    validation = fmstream.train(table, warm_start="second").summary["validation"]
    expected = {"positive": CLICKED.mean(), "views": CLICKED.mean() / 2, "time": 1}[column]
    assert validation["mean_label"] == pytest.approx(expected, abs=0.05)


def test_a_store_keeps_its_settings_until_others_are_given():
    first = {"optimizer": "ftrl", "group_lasso": 3, "keep_negatives": 0.5, "half_life": 0.5}
    for day in range(3):
        publish(day)
        update("told", **first, keep_versions=2)
        fmstream.update(
            "log",
            "store",
            **({"label": "click", "no_tune": True, "keep_versions": 2} | first if day == 0 else {}),
        )
    assert model_bytes("store") == model_bytes("told")
    assert fmstream.history("store")["versions"] == [2, 3]
    publish(3)
    update(group_lasso=0)
    used = fmstream.load("store").summary["recipe"]
    assert (used["optimizer"], used["group_lasso"], used["l1"]) == ("ftrl", 0, 0)


def test_settings_given_on_a_night_without_data_are_kept_or_named(caplog):
    publish(0)
    update()
    update(label_delay="40000d", l2=3)
    assert "must be given --l2 again" in caplog.text
    publish(1)
    assert set(statuses(update()).values()) == {"waiting"}


@pytest.mark.parametrize(
    "given",
    [
        {"numeric": "price"},
        {"categorical": "p*"},
        {"group": ["a=site", "b=ad"]},
        {"model": "fwfm"},
        {"loss": "squared"},
        {"rank": 4},
        {"bits": 12},
        {"tune_budget": 2},
        {"cross": "site:nowhere"},
        {"ignore": "*"},
        {"binned": "nowhere"},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_a_model_cannot_take_is_refused_by_name(model_folder, given):
    flag = "--" + next(iter(given)).replace("_", "-")
    with pytest.raises(UsageError, match=flag):
        fmstream.train(TABLE, warm_start=model_folder, **given)
    publish(0)
    with pytest.raises(UsageError, match=flag):
        fmstream.update("log", "store", warm_start=model_folder, **given)


def test_a_parents_loss_and_model_count_as_given():
    fmstream.train(
        TABLE, "first", **QUICK | {"label": "user_id", "loss": "squared", "model": "linear"}
    )
    for given, named in (
        ({"keep_negatives": 0.5}, "--keep-negatives"),
        ({"model": "fm"}, "--model"),
    ):
        with pytest.raises(UsageError, match=named):
            fmstream.train(TABLE, warm_start="first", **given)


def test_the_flags_that_made_a_store_can_be_given_every_night():
    given = {"ignore": "*", "categorical": ["site", "ad"], "binned": "price", "cross": "ad:site"}
    for day in range(2):
        publish(day)
        assert update(**given, group=["a=site", "b=ad"])["verdict"] == "published"


def test_a_recorded_config_repeats_its_run_and_hides_no_later_data():
    publish(0)
    publish(1)
    fmstream.train("log", "model", label="click", where="date<=2025-01-01", tune_budget=0.1)
    fmstream.train("log", "again", config="model/config.toml", where="date<=2025-01-01")
    assert weights_of("again") == weights_of("model")
    for store, start in (("new", None), ("warm", "model")):
        report = fmstream.update("log", store, config="model/config.toml", warm_start=start)
        assert list(statuses(report).values()) == ["learned", "learned"]
    assert "bits" not in tomllib.loads(fmstream.inspect("log", label="click")["config"])


def test_train_leaves_the_users_files_in_its_folder(monkeypatch):
    monkeypatch.setattr(heuristics, "REFIT_WORK", 0)
    theirs = {"config.toml": 'label = "click"\nno-tune = true\n', "best-1.safetensors": "mine"}
    for name, text in theirs.items():
        write(f"proj/{name}", text)
    for epochs in (3, 4):
        fmstream.train(TABLE, "proj", config="proj/config.toml", epochs=epochs)
        assert {name: Path("proj", name).read_text() for name in theirs} == theirs
        assert f"epochs = {epochs}" in Path("proj/fmstream-config.toml").read_text()
    shown = run("train", write("rows.csv", TABLE), "--config", "proj/config.toml", "--out", "proj")
    assert "in fmstream-config.toml there" in shown.stdout


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors", "run.json"])
def test_train_refuses_to_replace_a_file_that_is_not_its_own(name):
    write(f"proj/{name}", '{"mine": true}')
    with pytest.raises(UsageError, match=f"{name} was not written by fmstream"):
        fmstream.train(TABLE, "proj", restart=True, **QUICK)
    assert Path("proj", name).read_text() == '{"mine": true}'


@pytest.mark.parametrize("room_to_grow", [False, True])
def test_room_to_grow_lets_counts_add_up_over_warm_starts(model_folder, room_to_grow):
    table = with_column(TABLE, "ad", ["newcomer"] * 3 + TABLE["ad"].to_pylist()[3:])
    given = {"min_count": 5, "holdout": 0, "room_to_grow": room_to_grow}
    fmstream.train(table, "first", warm_start=model_folder, **given)
    model, row = fmstream.train(table, warm_start="first"), table.to_pylist()[0]
    assert (model.predict_one(row) != model.predict_one(row | {"ad": "unseen"})) == room_to_grow


def test_a_released_store_takes_the_flags_that_may_have_made_it():
    for name in ("store", "log"):
        shutil.copytree(ROOT / "tests/released/0.1.0" / name, name, symlinks=True)
    report = fmstream.update("log", "store", tune_budget=4, room_to_grow=True)
    assert report["verdict"] == "published"


def test_an_empty_name_ends_a_parents_weights():
    fmstream.train(WEIGHTED, "first", **QUICK, weight="w")
    model = fmstream.train(TABLE, "second", warm_start="first", weight="")
    assert model.evaluate(WEIGHTED)["mean_label"] == pytest.approx(CLICKED.mean())
    assert fmstream.train(TABLE, config="second/config.toml").columns == model.columns


@pytest.mark.parametrize("name", ["learning_rate", "l2", "tune_budget"])
def test_a_flag_that_a_recorded_config_leaves_nothing_to_do_is_refused(name):
    fmstream.train(TABLE, "first", label="click", model="linear", tune_budget=0.1)
    with pytest.raises(UsageError, match="--" + name.replace("_", "-")):
        fmstream.train(TABLE, config="first/config.toml", **{name: 3})


def test_valid_wins_over_a_recorded_holdout():
    fmstream.train(TABLE, "first", **QUICK | {"holdout": 0.3})
    model = fmstream.train(TABLE, config="first/config.toml", valid=clicks(700, 1))
    assert model.summary["validation"]["rows"] == 700


def test_a_warm_starts_config_has_its_parents_features():
    fmstream.train(WEIGHTED, "first", **QUICK, ignore="w", cross=["site:ad", "ad:price"])
    wider = with_column(WEIGHTED, "note", CLICKED)
    second = fmstream.train(wider, "second", warm_start="first", ignore="note", cross="site:ad")
    assert fmstream.train(wider, config="second/config.toml").columns == second.columns
    assert len(tomllib.loads(Path("second/config.toml").read_text())["cross"]) == 2


def test_train_refuses_to_replace_an_export(model_folder):
    fmstream.load(model_folder).export("served/model.safetensors")
    with pytest.raises(UsageError, match="is an export"):
        fmstream.train(TABLE, "served", **QUICK)


@pytest.mark.parametrize("out", ["data", "data/model"])
def test_an_output_among_the_data_is_not_read_as_data(out):
    write("data/log.parquet", TABLE)
    for epochs in (1, 2):
        assert fmstream.train("data", out, **QUICK | {"epochs": epochs}).summary["rows"] == 6000


def test_update_leaves_a_checkpoint_that_is_not_its_own():
    publish(0)
    with pytest.raises(StoppedError):
        fmstream.train(TABLE, "store", progress=StopAfter(1), **QUICK)
    with pytest.raises(UsageError, match="is not an update's"):
        update()
    assert Path("store/checkpoint.safetensors").exists()


def test_a_live_store_takes_no_other_warm_start(model_folder):
    for day in range(2):
        publish(day)
        assert update(warm_start=model_folder)["verdict"] == "published"
    with pytest.raises(UsageError, match="--warm-start is other, but the store went on from"):
        update(warm_start="other")
