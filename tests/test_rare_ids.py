"""Which ids get weights of their own, and how the others are scored."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks
from safetensors.numpy import load_file

import fmstream


@pytest.mark.parametrize("settings", [{}, {"min_count": 1}, {"min_count": 5}])
def test_a_new_id_scores_like_the_one_off_ids_of_its_column(settings):
    random = np.random.default_rng(0)
    is_one_off = random.random(40_000) < 0.3
    users = np.where(is_one_off, 1000 + np.arange(40_000), random.integers(50, size=40_000))
    table = {"user_id": users, "click": random.random(40_000) < np.where(is_one_off, 0.7, 0.1)}
    model = fmstream.train(table, label="click", **settings)
    assert model.predict_one({"user_id": -1}) == pytest.approx(0.7, abs=0.1)
    assert model.predict({"user_id": np.arange(50)}).mean() == pytest.approx(0.1, abs=0.03)


def test_small_data_keeps_the_rare_ids_that_carry_its_signal():
    users = np.random.default_rng(0).permutation(np.arange(3000).repeat(np.arange(3000) % 3 + 1))
    model = fmstream.train({"user_id": users, "click": users % 2}, label="click")
    one_offs = np.arange(0, 3000, 3)
    assert model.evaluate({"user_id": one_offs, "click": one_offs % 2})["auc"] > 0.95


def test_bots_stand_out_among_one_off_devices():
    def devices(seed, rows=60_000):
        random = np.random.default_rng(seed)
        is_bot = random.random(rows) < 0.07
        ids = np.where(is_bot, random.integers(20, size=rows), random.integers(2**62, size=rows))
        clicked = random.random(rows) < np.where(is_bot, 0.9, 0.018)
        return {"device": [f"d{id_:x}" for id_ in ids], "click": clicked}

    model = fmstream.train(devices(0), label="click")
    assert model.evaluate(devices(1))["auc"] > 0.88


@pytest.mark.parametrize("min_count", [1, 3])
def test_ids_that_only_held_out_rows_have_are_new_in_validation(min_count):
    day = np.arange(5000) // 500
    ads = np.where(day == 9, 100 + np.arange(5000) % 50, np.arange(5000) % 50)
    table = pa.table({"day": day, "site_id": np.arange(5000) % 7, "ad_id": ads, "click": ads % 2})
    settings = QUICK | {"time": "day", "ignore": "day", "min_count": min_count}
    model = fmstream.train(table, **settings | {"holdout": 0.1})
    # Under their first factors, these ids would have scores that differ.
    hidden = table.set_column(2, "ad_id", pa.array(np.where(day == 9, 100, ads)))
    alike = fmstream.train(hidden, **settings | {"holdout": 0.1})
    for figure in ("log_loss", "auc"):
        ours, theirs = (each.summary["validation"][figure] for each in (model, alike))
        assert ours == pytest.approx(theirs, rel=1e-6)
    assert model.evaluate(table[4500:])["auc"] > 0.95


def test_ids_that_a_lasso_emptied_are_not_taken_for_new_ones():
    random = np.random.default_rng(0)
    users = np.append(random.integers(300, size=6000), 1000 + np.arange(3000))
    table = clicks(9000).set_column(2, "user_id", pa.array(users))
    table = table.set_column(
        4, "click", pa.array((users >= 1000) | (table["click"].to_numpy() > 0))
    )
    settings = QUICK | {"model": "linear", "l1": 5, "min_count": 2, "valid": table}
    del settings["holdout"]
    model = fmstream.train(table, "out", **settings)
    assert len(load_file("out/model.safetensors")["zero_keys"]) > 20
    # Validation scored the whole table, before it was saved.
    expected = model.summary["validation"]["log_loss"]
    model.export("compact", precision=32)
    for opened in map(fmstream.load, ("out", "compact")):
        assert opened.evaluate(table)["log_loss"] == pytest.approx(expected, rel=1e-6)
        one_by_one = [opened.predict_one(row) for row in table[:100].to_pylist()]
        np.testing.assert_allclose(one_by_one, model.predict(table[:100]), atol=1e-6)
