"""The command as a real process."""

import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest
from helpers import (
    QUICK,
    clicks,
    flags,
    model_bytes,
    run,
    run_json,
    small_disk,
    start,
    wait_until,
    write,
)

from fmstream.files import locked


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fmstream", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout
    assert not {"numpy", "pyarrow", "numba", "rich"} & set(done.stderr.split())


def test_train_prints_for_people_and_a_rerun_does_nothing(log):
    done = run("train", log, "--label", "click", "--out", "out")
    assert "epoch  train loss  valid loss" in done.stderr
    assert all(part in done.stdout for part in ("linear baseline", "Time: ", "user_id"))
    assert "already holds" in run("train", log, "--label", "click", "--out", "out").stdout


def test_flags_win_over_the_config_and_unknown_keys_get_a_suggestion(log):
    write("a.toml", 'label = "click"\nrank = 4\nno-tune = true\nepochs = 1\n')
    assert run_json("train", log, "--config", "a.toml", "--rank", 3, "--out", "out")["rank"] == 3
    write("b.toml", "learning-rat = 1\n")
    assert "'learning-rate'" in run("train", log, "--config", "b.toml", "--out", "b", code=2).stderr


@pytest.mark.parametrize("out", [None, "p.csv", "p.csv.gz", "p.parquet"])
def test_predict_writes_a_row_for_each_row(model, model_folder, log, out):
    done = run("predict", model_folder, log, "--keep", "ad", *(["--out", out] if out else []))
    path = out or write("stdout.csv", done.stdout)
    table = pq.read_table(path) if out == "p.parquet" else pcsv.read_csv(path)
    assert table.column_names == ["ad", "prediction"]
    assert table["ad"].to_pylist() == pq.read_table(log)["ad"].to_pylist()
    np.testing.assert_allclose(table["prediction"], model.predict(log), atol=1e-9)


def test_predict_never_replaces_its_input_or_leaves_half_a_file(model_folder):
    content = write("log.csv", clicks(50)).read_bytes()
    run("predict", model_folder, "log.csv", "--out", "log.csv", code=2)
    write("bad.csv", content + b"ragged\n")
    run("predict", model_folder, "bad.csv", "--out", "log.csv", code=3)
    assert Path("log.csv").read_bytes() == content
    assert sorted(os.listdir()) == ["bad.csv", "log.csv"]


def test_kept_text_is_no_formula_in_a_csv(model):
    notes = ["=1+1", "@SUM(A1)", "-5", "+xY3"]
    model.predict_to(clicks(4).append_column("note", [notes]), "p.csv", keep=["note"])
    assert pcsv.read_csv("p.csv")["note"].to_pylist() == ["'=1+1", "'@SUM(A1)", "-5", "+xY3"]


def test_a_closed_pipe_is_no_error_message(model_folder, log):
    process = start("predict", model_folder, log)
    process.stdout.readline()
    process.stdout.close()
    assert not process.stderr.read()
    process.wait()


@pytest.mark.parametrize(
    ("words", "options", "code", "cause"),
    [
        (["--label", "clik"], {}, 3, "Did you mean 'click'"),
        (["--rank", "0"], {}, 2, "--rank must be at least 1"),
        (["--model", "fwfm", "--linear-learning-rate", "1e6"], {}, 4, "diverged"),
        (["--memory", "10kB", "--rank", "1024"], {}, 6, "Raise --memory"),
        ([], small_disk(20_000), 5, "No room"),
    ],
)
def test_a_failure_has_its_own_code_and_leaves_the_old_model(
    log, model_folder, words, options, code, cause
):
    shutil.copytree(model_folder, "out")
    report = run_json("train", log, "--out", "out", *flags(**QUICK), *words, code=code, **options)
    assert cause in report["error"]
    assert model_bytes("out") == model_bytes(model_folder)


def test_two_runs_cannot_share_a_folder(log):
    with locked(Path("out")):
        assert "Another run" in run("train", log, "--out", "out", *flags(**QUICK), code=7).stderr


@pytest.mark.parametrize("where", [5, 200, -9, None])
def test_a_damaged_model_is_refused(model_folder, log, where):
    content = bytearray(model_bytes(model_folder))
    if where is None:
        del content[-100:]
    else:
        content[where] ^= 1
    assert "damaged" in run("predict", write("model", bytes(content)), log, code=8).stderr


def test_text_from_the_data_cannot_steer_the_terminal():
    write("log.csv", "\x1b[2Jsite,click\n" + "a,0\nb,1\n" * 50)
    done = run("inspect", "log.csv", "--label", "click")
    assert "\\x1b[2Jsite" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    data = write(folder / "log.parquet", clicks(450_000, extra=14))
    settings = QUICK | {"epochs": 6, "holdout": 0.05, "threads": 2}
    words = ["train", data, *flags(**settings), "--out"]
    run(*words, folder / "whole")
    return words, model_bytes(folder / "whole")


def checkpoint_time():
    path = Path("out/checkpoint.safetensors")
    return path.exists() and path.stat().st_mtime_ns


def test_killed_at_random_moments_it_ends_with_the_same_bytes(long_run):
    words, expected = long_run
    chance, logs = random.Random(0), []
    while not os.path.exists("out/run.json"):
        before, process = checkpoint_time(), start(*words, "out", "--checkpoint-every", 0)
        wait_until(lambda: checkpoint_time() != before or process.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 0.08))
        process.kill()
        logs.append(process.communicate()[1])
    assert "Resuming from the checkpoint" in logs[1]
    assert model_bytes("out") == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_a_checkpoint(long_run, number):
    words, expected = long_run
    process = start(*words, "out", "--checkpoint-every", 1000)
    wait_until(checkpoint_time, process)
    process.send_signal(number)
    assert "The checkpoint is saved" in process.communicate()[1]
    assert process.returncode == 130
    assert "Resuming" in run(*words, "out").stderr
    assert model_bytes("out") == expected


def test_a_terminal_gets_a_bar(log):
    ours, theirs = pty.openpty()
    script = "from fmstream.cli import console, main; console.PATIENCE = 0; main.main()"
    words = ["train", log, "--out", "out", *flags(**QUICK)]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(
        [sys.executable, "-c", script, *words], stderr=theirs, env=environment
    )
    shown = b""
    while b"train loss" not in shown:
        shown += os.read(ours, 1 << 16)
    assert b"100%" in shown
    assert process.wait() == 0
