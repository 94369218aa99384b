"""Epochs, validation, the search, shuffling and the spill."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, StopAfter, clicks, model_bytes, weights_of, with_column, write

import fmstream
from fmstream.errors import DiskFullError, StoppedError, UsageError
from fmstream.training import heuristics
from fmstream.training.data import rows

TEST = clicks(50_000, 9)


def loss_of(data, **settings):
    return fmstream.train(data, **settings).evaluate(TEST)["log_loss"]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(rows, "WINDOW_BYTES", 100_000)


def test_defaults_beat_both_baselines_and_say_how_they_were_measured(log):
    figures = fmstream.train(log, label="click").summary["validation"]
    assert figures["log_loss"] < 0.93 * figures["linear_baseline"]
    assert figures["linear_baseline"] < figures["constant_baseline"]
    assert figures["learned_afterwards"]


def test_the_search_repeats_on_any_threads_and_keeps_what_is_given(log):
    found = [fmstream.train(log, label="click", l2=0.3, threads=n).summary for n in (1, 2)]
    assert found[0] == found[1]
    assert found[0]["trials"] > 1
    assert found[0]["recipe"]["l2"] == 0.3


def test_early_stopping_keeps_the_best_epoch_and_valid_rows_are_never_learned():
    settings = {"label": "click", "learning_rate": 0.1, "l2": 0}
    model = fmstream.train(clicks(1500), "stopped", valid=TEST, **settings)
    losses = [epoch["valid_loss"] for epoch in model.summary["epochs"]]
    best = int(np.argmin(losses)) + 1
    assert model.summary["best_epoch"] == best < len(losses) < 50
    assert model.evaluate(TEST)["log_loss"] == pytest.approx(min(losses))
    fmstream.train(clicks(1500), "fixed", holdout=0, epochs=best, **settings)
    assert weights_of("stopped") == weights_of("fixed")


@pytest.mark.parametrize("refit_work", [0, heuristics.REFIT_WORK])
def test_the_newest_rows_validate_and_are_learned_at_the_end(monkeypatch, refit_work):
    monkeypatch.setattr(heuristics, "REFIT_WORK", refit_work)
    day = np.arange(5000) // 500
    table = {"day": day, "ad": np.where(day == 9, "new", "old"), "click": day == 9}
    model = fmstream.train(table, time="day", ignore="day", **QUICK | {"holdout": 0.1})
    assert model.summary["validation"]["mean_label"] == 1
    assert model.predict_one({"ad": "new"}) > 4 * model.predict_one({"ad": "old"})


def test_date_partitions_validate_on_the_newest():
    for day in range(1, 6):
        write(f"log/date=2026-01-0{day}/a.parquet", clicks(1000, day, base=9 if day == 5 else -2))
    figures = fmstream.train("log", **QUICK | {"holdout": 0.15}).summary["validation"]
    assert figures["mean_label"] > 0.99


@pytest.mark.parametrize("count", [2, 12])
def test_a_file_too_small_to_validate_on_still_trains(count):
    table = with_column(clicks(count), "click", [0, 1] * (count // 2))
    model = fmstream.train(table, label="click")
    assert model.summary["validation"] is None
    assert np.isfinite(model.predict(TEST)).all()


@pytest.mark.parametrize("column", ["click", "ad"])
def test_sorted_rows_learn_as_shuffled_ones_do(small_windows, column):
    table, settings = clicks(200_000), QUICK | {"epochs": 1}
    shuffled = loss_of(table, **settings)
    assert loss_of(table.sort_by(column), **settings) < 1.01 * shuffled
    assert loss_of(table.sort_by(column), no_shuffle=True, **settings) > 1.01 * shuffled


def test_without_room_for_a_spill_the_source_is_streamed(log, small_windows, caplog):
    streamed = loss_of(log, spill_limit=0, **QUICK | {"epochs": 6})
    assert "streaming the source again" in caplog.text
    assert streamed == pytest.approx(loss_of(log, **QUICK | {"epochs": 6}), rel=0.01)
    write("sorted/0.parquet", with_column(clicks(60_000), "click", np.zeros(60_000)))
    write("sorted/1.parquet", with_column(clicks(60_000), "click", np.ones(60_000)))
    with pytest.raises(DiskFullError, match="sorted by label"):
        fmstream.train("sorted", spill_limit=0, **QUICK)


@pytest.mark.parametrize("spill", ["kept", "damaged", "none"])
def test_a_resumed_run_checks_its_spill_and_removes_it(log, small_windows, caplog, spill):
    settings = QUICK | {"spill_dir": "scratch", "spill_limit": 0 if spill == "none" else None}
    caplog.set_level("INFO", "fmstream")
    fmstream.train(log, "whole", **settings)
    with pytest.raises(StoppedError):
        fmstream.train(log, "out", progress=StopAfter(3), **settings)
    if spill == "damaged":
        with next(Path("scratch").rglob("pages")).open("r+b") as file:
            file.write(b"\xff" * 64)
    fmstream.train(log, "out", **settings)
    assert ("The spill is whole" in caplog.text) == (spill == "kept")
    assert model_bytes("out") == model_bytes("whole")
    assert not os.listdir("scratch")
    assert sorted(os.listdir("out")) == [".lock", "config.toml", "model.safetensors", "run.json"]


def test_stopping_at_every_step_changes_nothing(small_windows, monkeypatch):
    monkeypatch.setattr(heuristics, "REFIT_WORK", 0)
    table, settings = clicks(6000), {"label": "click", "learning_rate": 0.1, "l2": 0}
    summary = fmstream.train(table, "whole", **settings).summary
    assert summary["best_epoch"] < len(summary["epochs"])
    stops = 0
    while not os.path.exists("out/model.safetensors"):
        try:
            fmstream.train(table, "out", progress=StopAfter(1), **settings)
        except StoppedError:
            stops += 1
    assert stops > 2 * len(summary["epochs"])
    assert model_bytes("out") == model_bytes("whole")


def test_a_finished_run_is_kept_until_data_or_settings_change():
    def trained(**settings):
        fmstream.train("log.parquet", "out", **QUICK, **settings)
        return os.stat("out/model.safetensors").st_mtime_ns

    write("log.parquet", clicks(500))
    first = trained()
    assert trained(threads=1) == first != trained(bits=12)
    before = model_bytes("out")
    write("log.parquet", clicks(500, 1))
    trained(bits=12)
    assert model_bytes("out") != before


def test_an_unfinished_run_that_differs_asks_for_restart(log):
    with pytest.raises(StoppedError):
        fmstream.train(log, "out", progress=StopAfter(1), **QUICK)
    with pytest.raises(UsageError, match=r"--bits was None, and is now 12.*--restart"):
        fmstream.train(log, "out", bits=12, **QUICK)
    assert fmstream.train(log, "out", bits=12, restart=True, **QUICK).summary["table"]["bits"] == 12


def test_a_run_goes_on_with_another_thread_count():
    table = clicks(210_000, extra=14)
    fmstream.train(table, "whole", threads=2, **QUICK)
    with pytest.raises(StoppedError):
        fmstream.train(table, "out", threads=2, progress=StopAfter(1), **QUICK)
    fmstream.train(table, "out", threads=1, **QUICK)
    assert model_bytes("out") == model_bytes("whole")


def test_many_tiny_files_are_one_table():
    table = clicks(3000)
    for number in range(300):
        write(f"tiny/{number}.parquet", table[10 * number :][:10])
    model = fmstream.train("tiny", **QUICK)
    assert model.summary["rows"] == 3000
    np.testing.assert_array_equal(model.predict("tiny"), model.predict(table))
