"""The choices that fmstream makes unasked are really made, and are for the better."""

import numpy as np
import pyarrow as pa
import pytest
from days import publish, update
from helpers import QUICK, StopAfter, clicks, model_bytes, roles_of, weights_of, write

import fmstream
from fmstream import system
from fmstream.errors import StoppedError, TooLargeError


def test_the_search_finds_better_values_than_it_starts_from():
    # Every user always does the same, so the default penalties are far too strong.
    user, site = np.random.default_rng(0).integers([[1000], [20]], size=(2, 12_000))
    table = pa.table({"user_id": user, "site_id": site, "click": user % 2})
    fixed, searched = (
        fmstream.train(table[:8000], label="click", epochs=3, no_tune=no_tune).evaluate(
            table[8000:]
        )
        for no_tune in (True, False)
    )
    assert searched["log_loss"] < 0.7 * fixed["log_loss"]


@pytest.mark.parametrize("order_matters", [False, True])
def test_a_trial_bins_integers_whose_order_matters_only_in_a_pair(order_matters):
    level, side, coin = np.random.default_rng(0).integers([[8000], [2], [2]], size=(3, 20_000))
    click = side == (level < 4000 if order_matters else coin)
    table = {"level": level, "side": side, "click": click}
    role = roles_of(fmstream.inspect(table, label="click"))["level"]
    assert ("binned" in role) == order_matters


def test_a_large_text_file_is_sampled_from_end_to_end():
    # Over 100 MB, which is too much to read whole for a sample. Prices rise through the file.
    with open("log.csv", "w") as file:
        file.write("price,note,click\n")
        for step in range(1000):
            file.write(f"{step}.5,{'x' * 500},{int(step >= 800)}\n" * 220)
    model = fmstream.train("log.csv", ignore="note", binned="price", **QUICK)
    assert model.summary["rows"] == 220_000
    assert model.predict_one({"price": 700.5}) < 0.1 < 0.9 < model.predict_one({"price": 900.5})


def test_the_gate_rejects_a_candidate_for_its_calibration_alone():
    for day in range(3):
        publish(day)
    update()
    before = model_bytes("store")
    # Learned in this order, the day ends with nothing but clicks.
    publish(3, clicks(4000, 3).sort_by("click"))
    report = update(no_shuffle=True, learning_rate=0.5, tolerance=1000)
    assert report["verdict"] == "rejected"
    assert "on average where" in report["problems"][0]
    assert "its loss is" not in report["problems"][0]
    assert model_bytes("store") == before


def test_ftrl_resumes_with_what_its_lasso_had_held_back(log):
    settings = QUICK | {"optimizer": "ftrl", "l1": 2, "epochs": 3}
    fmstream.train(log, "whole", **settings)
    with pytest.raises(StoppedError):
        fmstream.train(log, "out", progress=StopAfter(1), **settings)
    fmstream.train(log, "out", **settings)
    assert weights_of("out") == weights_of("whole")


@pytest.fixture
def container(monkeypatch, tmp_path):
    """One and a half cores and 200 MB, as both versions of cgroups spell them."""
    limits = {
        "cpu.max": "150000 100000",
        "memory.max": "200000000",
        "cpu/cpu.cfs_quota_us": "150000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "200000000",
    }
    for name, text in limits.items():
        write(f"cgroup/{name}", f"{text}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path / "cgroup")


def test_a_containers_memory_limit_refuses_a_table_that_the_machine_could_hold(container):
    table = {"user_id": list(range(60_000)), "click": [0, 1] * 30_000}
    settings = QUICK | {"rank": 1024, "min_count": 1, "categorical": "user_id", "epochs": 1}
    with pytest.raises(TooLargeError, match="may use 200 MB"):
        fmstream.train(table, memory="1GB", **settings)
    assert 40e6 < fmstream.train(table, **settings).summary["table"]["memory"] <= 50e6


def test_a_containers_quota_limits_the_cores(container, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(8)))
    assert system.usable_cores() == 1
