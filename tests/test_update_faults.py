"""Whatever happens to an update, the store serves a whole model and the next run mends it."""

import itertools
import shutil
import signal
import subprocess
import sys

import pytest
from days import publish, update
from helpers import StopAfter, model_bytes, run, small_disk, start

import fmstream
from fmstream.errors import StoppedError

WORDS = ["update", "log", "--store", "store", "--label", "click", "--no-tune", "--keep-versions=2"]
DIES_AT_STEP = """
import os, signal, sys
from fmstream.cli.main import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    changes = event in ("os.rename", "os.symlink", "os.remove") and "store" in str(arguments)
    left -= changes and not (event == "os.remove" and "partial" in str(arguments))
    if changes and left < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main()
"""


@pytest.fixture
def models(in_own_folder):
    """The live model's bytes before the update, and after an undisturbed one."""
    for day in range(2):
        publish(day)
        update()
    for copy in ("before", "after"):
        shutil.copytree("store", copy, symlinks=True)
    publish(2)
    publish(3)
    update("after")
    return model_bytes("before"), model_bytes("after")


def test_sigkill_before_every_change_to_the_store(models):
    for step in itertools.count():
        shutil.rmtree("store")
        shutil.copytree("before", "store", symlinks=True)
        command = [sys.executable, "-c", DIES_AT_STEP, str(step), *WORDS, "--checkpoint-every=0"]
        if (code := subprocess.run(command).returncode) == 0:
            break
        assert code == -signal.SIGKILL
        assert model_bytes("store") in models
        assert update(keep_versions=2)["exit_code"] == 0
        assert model_bytes("store") == models[1]
        assert [run["version"] for run in fmstream.history("store")["runs"]] == [1, 2, 3]
    assert step >= 8


def test_sigterm_leaves_a_checkpoint(models):
    with pytest.raises(StoppedError, match="checkpoint is saved"):
        update(progress=StopAfter(1))
    assert model_bytes("store") == models[0]
    update()
    assert model_bytes("store") == models[1]


@pytest.mark.parametrize("size", [500, 20_000])
def test_a_full_disk(models, size):
    assert "No room" in run(*WORDS, code=5, **small_disk(size)).stderr
    assert model_bytes("store") == models[0]
    run(*WORDS)
    assert model_bytes("store") == models[1]


def test_two_at_once_while_a_reader_loads(models):
    processes = [start(*WORDS), start(*WORDS)]
    while any(process.poll() is None for process in processes):
        assert fmstream.load("store").summary["rows"] in (8000, 16_000)
    assert sorted(process.returncode for process in processes) in ([0, 0], [0, 7])
    assert model_bytes("store") == models[1]
