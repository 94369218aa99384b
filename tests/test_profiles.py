"""Scoring checks its data against the model's profile, and validation is honest."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import QUICK, clicks, run, run_json, with_column, write

import fmstream
from fmstream.errors import DataError, UsageError

CITIES = np.array(["Köln", "Zürich", "Málaga", "Besançon"])


def visits(rows, seed=0):
    return with_column(clicks(rows, seed), "city", CITIES[np.arange(rows) % 4])


def shouted(table, name="site"):
    return with_column(table, name, pc.utf8_upper(table[name]))


def profile_of(model):
    return {profile["field"]: profile for profile in model.summary["profile"]}


def drift_of(model, table, **options):
    return {(d["column"], d["kind"]) for d in model.evaluate(table, **options).get("drift", [])}


@pytest.fixture(scope="module")
def model():
    return fmstream.train(visits(4000), **QUICK)


def test_the_profile_describes_each_column(model):
    profile = profile_of(model)
    assert {name for name in profile if profile[name]["closed"]} == {"site", "city"}
    assert profile["site"]["distinct"] == 20
    assert profile["price"]["missing"] == visits(4000)["price"].null_count / 4000


def test_a_closed_set_without_a_known_value_stops_and_leaves_no_file(model):
    model.export("small.fm", 8)
    write("loud.csv", shouted(visits(3000, 1)))
    done = run("predict", "small.fm", "loud.csv", "--out", "p.csv", code=DataError.exit_code)
    assert "--new-values site" in done.stderr
    assert not Path("p.csv").exists()
    assert run_json("evaluate", "small.fm", "loud.csv", "--new-values", "site")["rows"] == 3000
    with pytest.raises(DataError, match="'site' has none"):
        model.evaluate("loud.csv")
    assert len(model.predict("loud.csv", new_values="Site")) == 3000
    with pytest.raises(UsageError, match="Did you mean 'site'"):
        model.predict("loud.csv", new_values=["sites"])


def test_a_wrong_encoding_stops_before_anything_is_printed(model, capfd):
    with pytest.raises(DataError, match="'city' has none"):
        model.predict_to(write("new.csv", visits(300, 1)), None, encoding="latin-1")
    assert not capfd.readouterr().out


def test_shifted_columns_stop(model):
    rows = "".join(f"ad{n % 30},site{n % 20},{n},3.5,Köln\n" for n in range(200))
    with pytest.raises(DataError, match="'site' has none"):
        model.predict(write("x.csv", rows), columns=["site", "ad", "user_id", "price", "city"])


def test_lists_are_checked_too():
    table = with_column(clicks(1000), "genres", [["a", "bc"[n % 2]] for n in range(1000)])
    model = fmstream.train(table, **QUICK)
    assert not drift_of(model, table)
    with pytest.raises(DataError, match="'genres' has none"):
        model.predict(with_column(table, "genres", [["A", "B"]] * 1000))


def test_ordinary_novelty_is_only_reported(model):
    table = visits(3000, 1)
    assert not drift_of(model, table)
    newcomers = with_column(shouted(table, "ad"), "user_id", pc.add(table["user_id"], 1000))
    assert drift_of(model, newcomers) == {("ad", "new"), ("user_id", "new")}
    assert drift_of(model, with_column(table, "city", ["Oslo"] * 3000)) == {("city", "new")}
    assert len(model.predict(shouted(table)[:20])) == 20
    one_known = with_column(table, "site", ["A", "site1"] + ["B", "C"] * 1499)
    assert drift_of(model, one_known) == {("site", "new")}


def test_lesser_drift_is_in_the_log_and_the_json(model):
    table = with_column(visits(500, 1), "city", pa.nulls(500, pa.string()))
    write("new.parquet", with_column(table, "price", pc.multiply(table["price"], 100)))
    model.save("model.fm")
    done = run("predict", "model.fm", "new.parquet", "--out", "p.csv", "--json")
    assert "'city' is empty in 100%" in done.stderr
    assert '"column": "price", "kind": "range"' in done.stdout


def test_the_profile_follows_a_warm_start_and_a_store(model):
    model.save("first.fm")
    warm = fmstream.train(shouted(visits(1000, 1), "city"), warm_start="first.fm")
    profile = profile_of(warm)
    assert (profile["site"]["rows"], profile["site"]["closed"]) == (5000, True)
    assert (profile["city"]["distinct"], profile["city"]["closed"]) == (8, False)
    for day in (1, 2):
        write(f"log/date=2020-01-0{day}/a.parquet", visits(3000, day))
        fmstream.update("log", "store", label="click", no_tune=True, settle="0s")
    live = fmstream.load("store")
    assert profile_of(live)["site"]["rows"] == 6000
    with pytest.raises(DataError, match="'site' has none"):
        live.predict(shouted(visits(200)))


def test_a_cluster_profiles_and_checks():
    model = fmstream.train(write("a.parquet", visits(2000)), workers=1, **QUICK)
    with pytest.raises(DataError, match="'site' has none"):
        model.predict(write("b.parquet", shouted(visits(200))), workers=1)


@pytest.mark.parametrize("copies", [2, 6])
def test_copies_do_not_flatter_validation(copies):
    random = np.random.default_rng(0)
    ids = {f"{name}_id": random.integers(1500, size=3000) for name in "abc"}
    table = pa.table(ids | {"click": random.integers(2, size=3000)})
    files = [write(f"{copy}.parquet", table) for copy in range(copies)]
    summary = fmstream.train(files, label="click", no_tune=True).summary
    assert summary["validation"]["auc"] < 0.56
    assert "no better than a constant" in summary["warnings"][-1]


def test_natural_repeats_are_split_by_row():
    random = np.random.default_rng(0)
    a, b = random.integers(2, size=(2, 8000))
    click = random.random(8000) < np.where(a == b, 0.8, 0.2)
    table = pa.table({"a": CITIES[a], "b": CITIES[b], "click": click})
    summary = fmstream.train(table, label="click", no_tune=True).summary
    assert summary["validation"]["rows"] == pytest.approx(2000, abs=40)
    assert summary["validation"]["auc"] == pytest.approx(0.8, abs=0.03)
    assert not summary["warnings"]


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_is_refused(label):
    with pytest.raises(DataError, match="only one class"):
        fmstream.train(with_column(clicks(500), "click", [label] * 500), **QUICK)


def test_a_live_model_learns_a_partition_without_a_click():
    write("log/date=2020-01-01/a.parquet", clicks(4000, base=-6))
    fmstream.update("log", "store", label="click", no_tune=True, settle="0s", tolerance=0.5)
    write("log/date=2020-01-02/a.parquet", with_column(clicks(100, 1), "click", [0] * 100))
    report = fmstream.update("log", "store", settle="0s", accept=["date=2020-01-02"])
    assert (report["exit_code"], report["live"]) == (0, 2)


@pytest.mark.parametrize(("spelled", "empty"), [(str, None), (int, None), (str, "0")])
def test_a_column_filled_only_for_positives_is_a_leak(spelled, empty):
    table = clicks(3000)
    orders = [spelled(n + 1) if y else empty for n, y in enumerate(table["click"].to_pylist())]
    model = fmstream.train(with_column(table, "order_id", orders), **QUICK)
    (warning,) = model.summary["warnings"]
    assert "'order_id' is filled only where the label is positive" in warning


@pytest.mark.parametrize(("loss", "keeps_together"), [("logistic", False), ("squared", True)])
def test_pairs_of_ids_repeat_by_nature_in_clicks_but_not_in_ratings(loss, keeps_together):
    random = np.random.default_rng(0)
    ids = {f"{name}_id": random.permutation(2000) for name in "ab"}
    table = pa.concat_tables([pa.table(ids | {"y": random.integers(2, size=2000)})] * 3)
    summary = fmstream.train(table, label="y", loss=loss, no_tune=True).summary
    learned_nothing = any("no better than a constant" in text for text in summary["warnings"])
    assert learned_nothing == keeps_together
