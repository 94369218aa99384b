"""What is decided from the data when only the label is given."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, roles_of, run_json, weights_of, with_column, write

import fmstream


def mixed(rows=20_000):
    random = np.random.default_rng(0)
    visits = random.lognormal(3, 1.3, rows).astype(int)
    return pa.table({
        "visits": visits,
        "shop": random.permutation(5000)[random.zipf(1.3, rows) % 5000],
        "amount": 10 ** (7 * random.random(rows)),
        "request": [f"r{n}" for n in range(rows)],
        "rare_flag": np.arange(rows) == rows - 1,
        "at": pa.array(1_700_000_000 + 60 * np.arange(rows), pa.timestamp("s")),
        "click": (random.random(rows) < visits / (visits + 40)).astype(int),
    })  # fmt: skip


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_roles_are_the_same_in_every_format_and_nothing_is_dropped(name):
    assert roles_of(fmstream.inspect(write(name, mixed()), label="click")) == {
        "click": "label",
        "visits": "binned",
        "shop": "categorical",
        "amount": "binned",
        "request": "categorical",
        "rare_flag": "categorical",
        "at": "timestamps",
    }


def test_roles_can_be_forced():
    forced = {"categorical": "visits", "numeric": "amount", "ignore": "r*"}
    roles = roles_of(fmstream.inspect(mixed(), label="click", **forced))
    found = [roles[name] for name in ("visits", "amount", "request", "rare_flag")]
    assert found == ["categorical", "numeric", "ignored", "ignored"]


def test_the_sample_comes_from_all_the_files():
    for day in range(40):
        price = np.random.default_rng(day).random(500) + day
        write(f"days/{day}.parquet", pa.table({"price": price, "click": price > 30}))
    model = fmstream.train("days", **QUICK)
    assert model.predict_one({"price": 25.0}) < 0.1 < 0.9 < model.predict_one({"price": 35.0})


def test_integers_that_matter_only_in_pairs_stay_ids():
    random = np.random.default_rng(0)
    left, right = random.integers(200, size=(2, 40_000))
    sides = random.integers(2, size=(2, 200))
    table = {"left": left, "right": right, "click": sides[0, left] == sides[1, right]}
    assert fmstream.train(table, label="click").summary["validation"]["auc"] > 0.99


@pytest.mark.parametrize("settings", [{}, {"numeric": ["amount", "seconds"]}])
def test_wild_numbers_need_no_scaling(settings):
    random = np.random.default_rng(0)
    amount, seconds = 10 ** (7 * random.random(8000)), 1.7e9 + 1e6 * random.random(8000)
    click = random.random(8000) < np.where(amount > 1e6, 0.7, 0.2)
    amount[:4] = np.inf, -np.inf, 1e300, np.nan
    table = {"amount": amount, "seconds": seconds, "click": click}
    figures = fmstream.train(table, label="click", **settings).summary["validation"]
    assert figures["log_loss"] < 0.97 * figures["constant_baseline"]


def test_long_lists_that_repeat_their_items_do_not_diverge():
    random = np.random.default_rng(0)
    history = (random.zipf(1.2, (5000, 200)) % 10_000).tolist()
    table = with_column(clicks(5000), "history", history)
    assert fmstream.train(table, **QUICK).summary["epochs"][-1]["train_loss"] < 0.65


def test_a_column_that_gives_the_label_away_is_reported_and_kept():
    table = clicks(2000)
    model = fmstream.train(with_column(table, "paid", table["click"]), **QUICK)
    assert "'paid'" in model.summary["warnings"][0]
    assert "paid" in model.columns


def test_the_table_is_sized_from_a_full_pass():
    ids = np.random.default_rng(0).integers(60_000, size=400_000)
    table = fmstream.inspect({"user_id": ids, "click": ids % 2}, label="click")["table"]
    assert table["distinct"] == len(set(ids))
    assert 0.95 * len(set(ids)) < table["slots"] <= len(set(ids)) + 1
    assert table["collisions"] == 0
    narrow = fmstream.inspect({"user_id": ids, "click": ids % 2}, label="click", bits=21)["table"]
    assert narrow["collisions"] == pytest.approx(60_000 / 2**21, rel=0.15)


def test_written_configs_reproduce_the_model(log):
    run_json("inspect", log, "--label", "click", "--write-config", "ctr.toml")
    searched = fmstream.train(log, "searched", config="ctr.toml")
    again = fmstream.train(log, "again", config="searched/config.toml")
    assert searched.summary["trials"] > 1
    assert again.summary["trials"] == 0
    assert weights_of("again") == weights_of("searched")
