"""Columns and crosses are added and dropped, and what was learned of the others stays."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
import pytest
from days import name_of, publish, remove, rows_learned, statuses, update
from helpers import QUICK, ROOT, StopAfter, clicks, model_bytes, with_column, write

import fmstream
from fmstream.errors import DataError, StoppedError, UsageError
from fmstream.state.saved import SavedModel

RELEASED = ROOT / "tests/released/0.1.0"
FAMILIES = {name: {"model": name} for name in ("fm", "linear", "poly2", "fwfm", "ffm")}
FAMILIES["grouped"] = {"group": ["a=site,user_id", "b=ad", "c=price"]}
STILL = {"learning_rate": 1e-9, "linear_learning_rate": 1e-9, "epochs": 1, "holdout": 0}


def wider(seed, rows=4000):
    """With a telling column that sorts before the others, and a list."""
    table, random = clicks(rows, seed), np.random.default_rng([seed, 1])
    above = random.random(rows) < 0.2 + 0.6 * table["click"].to_numpy()
    table = with_column(table, "above", np.where(above, "yes", "no"))
    return with_column(table, "words", [["a", "b", "c"][:n] for n in random.integers(4, size=rows)])


def used(model):
    model = fmstream.load(model)
    return {field["field"] for field in model.summary["table"]["fields"]}


def loss(model, table):
    return fmstream.load(model).evaluate(table)["log_loss"]


OLD, TEST = {"site", "ad", "price", "user_id"}, wider(99, 20_000)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_warm_start_adds_and_drops_and_keeps_the_rest(family):
    first = fmstream.train(clicks(8000), "first", **QUICK, **FAMILIES[family])
    added = {"warm_start": "first", "categorical": "above", "cross": "ad:site"}
    still = fmstream.train(wider(1), "still", **added, **STILL)
    assert used("still") == OLD | {"above", "ad:site"}
    assert np.abs(still.predict(TEST) - first.predict(TEST)).mean() < 0.02
    back = fmstream.train(clicks(4000), warm_start="still", ignore=["above", "site:ad"], **STILL)
    assert np.abs(back.predict(TEST) - first.predict(TEST)).mean() < 0.01

    second = fmstream.train(wider(1), "second", **added)
    assert loss("second", TEST) < 0.9 * loss("first", TEST)
    narrow = wider(2).drop_columns("ad")
    third = fmstream.train(narrow, "third", warm_start="second", ignore="ad", **STILL)
    assert used("third") == OLD - {"ad"} | {"above"}
    assert third.predict(TEST).mean() == pytest.approx(second.predict(TEST).mean(), rel=0.03)
    fmstream.train(narrow, "fourth", warm_start="third")
    assert used("fourth") == used("third")


def test_the_config_of_a_changed_model_makes_the_same_columns():
    fmstream.train(wider(0), "first", **QUICK, cross="site:ad")
    table = wider(1).drop_columns("words")
    fmstream.train(table, "second", warm_start="first", ignore=["words", "price", "site:ad"])
    fmstream.train(table, "again", config="second/config.toml")
    assert used("again") == used("second") == OLD - {"price"} | {"above"}


def test_a_new_column_joins_the_group_that_names_it():
    fmstream.train(clicks(4000), "first", **QUICK, group=["a=site", "b=ad"])
    given = {"warm_start": "first", "categorical": "above"}
    fmstream.train(wider(1), "second", **given, group=["a=site,above", "b=ad"])
    assert "above" in used("second")
    with pytest.raises(UsageError, match="groups are others"):
        fmstream.train(wider(1), **given, group=["a=site,above", "b=ad,price"])


@pytest.mark.parametrize("name", [*FAMILIES, "lasso"])
def test_a_released_model_takes_a_change(name):
    path, table = RELEASED / f"{name}.safetensors", pcsv.read_csv(RELEASED / "train.csv")
    released, dropped = fmstream.load(path), sorted(used(path))[0]
    table = with_column(table, "aaa", np.arange(len(table)) % 3)
    before = released.predict(table)
    added = fmstream.train(table, "added", warm_start=path, categorical="aaa", **STILL)
    assert np.abs(added.predict(table) - before).mean() < 0.03
    assert {field.hash_version for field in SavedModel(Path("added")).spec.schema.fields} == {1}
    changed = fmstream.train(table, "changed", warm_start=path, ignore=dropped, **STILL)
    assert dropped not in used("changed")
    assert changed.predict(table).mean() == pytest.approx(before.mean(), abs=0.03)


def test_a_released_store_takes_a_change():
    for name in ("store", "log"):
        shutil.copytree(RELEASED / name, name, symlinks=True)
    dropped = sorted(used("store"))[0]
    assert fmstream.update("log", "store", ignore=dropped)["verdict"] == "published"
    assert dropped not in used("store")
    shutil.move("log/date=2026-01-01", "log/moved")
    assert set(statuses(fmstream.update("log", "store")).values()) == {"known"}


@pytest.fixture
def three_days(in_own_folder):
    for day in range(3):
        publish(day)
        update(cross="site:ad")


def test_a_store_gains_a_column_that_earlier_days_may_lack(three_days):
    before = loss("store", TEST)
    publish(3)
    publish(4, wider(4))
    assert set(statuses(update(categorical="above", tags="words")).values()) == {"learned"}
    publish(5, wider(5))
    publish(1, clicks(500, 77), part=1)
    assert set(statuses(update()).values()) == {"learned"}
    assert loss("store", TEST) < 0.9 * before
    publish(6)
    assert "has no column 'above'" in update()["problems"][0]


def test_a_store_drops_a_column_that_has_left_the_files(three_days):
    for day, given in ((3, {"ignore": "site"}), (4, {})):
        publish(day, clicks(4000, day).drop_columns("site"))
        report = update(**given)
        assert report["verdict"] == "published"
        assert report["gate"]["live_calibration"] == pytest.approx(1, abs=0.15)
        assert used("store") == OLD - {"site"}
    for day, given in ((5, {"categorical": "site"}), (6, {})):
        publish(day)
        assert update(**given)["verdict"] == "published"
    assert used("store") == OLD


@pytest.mark.parametrize("change", [{"ignore": "price"}, {"categorical": "above"}], ids=str)
def test_rows_learned_under_other_columns_are_recognised(three_days, change):
    publish(3, wider(3))
    update(**change)
    for day in range(4):
        remove(day)
    publish(0, clicks(4000, 0).sort_by("ad"), part=7)
    merged = pa.concat_tables([clicks(4000, 2), wider(3)], promote_options="default")
    for name, table in (("moved", clicks(4000, 1)), ("merged", merged)):
        write(f"log/{name}/all.parquet", table)
        write(f"log/{name}/_SUCCESS", "")
    assert list(statuses(update()).values()) == ["known"] * 3
    assert rows_learned() == 16_000


def test_a_rollback_undoes_a_change(three_days):
    shutil.copytree("store", "unchanged", symlinks=True)
    publish(3, wider(3))
    update(categorical="above", ignore="site")
    fmstream.rollback("store", before=name_of(3))
    update()
    update("unchanged")
    assert model_bytes("store") == model_bytes("unchanged")
    remove(3)
    publish(3, wider(3), part=5)
    assert statuses(update()) == {name_of(3): "known"}


@pytest.mark.parametrize("steps", [1, 2])
def test_a_stopped_change_ends_as_an_undisturbed_one(three_days, steps):
    shutil.copytree("store", "whole", symlinks=True)
    for day in (3, 4):
        publish(day, wider(day))
    change = {"categorical": "above", "ignore": "site"}
    whole = update("whole", **change)
    with pytest.raises(StoppedError):
        update(progress=StopAfter(steps), **change)
    assert "site" in used("store")
    assert update(**change)["gate"] == whole["gate"]
    assert model_bytes("store") == model_bytes("whole")


def test_a_new_name_adds_to_the_names_that_a_pattern_spares():
    publish(0, wider(0))
    update(ignore="*", categorical=["site", "ad"])
    publish(1, wider(1))
    update(ignore="*", categorical="above")
    assert used("store") == {"site", "ad", "above"}


def test_a_weight_that_sparse_text_lacks_is_named():
    path = write("rows.ffm", "1 0:1:1 1:2:1\n0 0:3:1 1:4:1\n" * 50)
    with pytest.raises(DataError, match="has no column 'field_99'"):
        fmstream.train(path, label="label", weight="field_99")
