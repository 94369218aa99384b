import os

import hypothesis
import pytest
from helpers import QUICK, Process, clicks, run, write

import fmstream

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_process_is_left():
    earlier = len(Process.started)  # Those of wider fixtures are theirs to end.
    yield
    while len(Process.started) > earlier:
        Process.started.pop().end()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    return folder / "fmstream-demo", run("demo", cwd=folder).stdout


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "log.parquet", clicks(20_000))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, log):
    folder = tmp_path_factory.mktemp("model")
    fmstream.train(log, folder, **QUICK | {"holdout": 0.1, "epochs": 4})
    return folder


@pytest.fixture(scope="session")
def model(model_folder):
    return fmstream.load(model_folder)
