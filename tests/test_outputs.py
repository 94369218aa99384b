"""An output goes where it is told, and never over an input, a model or a file that is not ours."""

import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from days import publish, rows_learned
from helpers import COMMAND, QUICK, ROOT, clicks, run, run_json, write
from moto.server import ThreadedMotoServer
from pyarrow import fs

import fmstream
from fmstream import demo
from fmstream.errors import DataError, UsageError
from fmstream.progress import Progress

WRITERS = {
    "predict": lambda model, data, out: model.predict_to(data, out),
    "export": lambda model, data, out: model.export(out, 8, data),
    "report": lambda model, data, out: model.report(out, data),
    "inspect": lambda model, data, out: fmstream.inspect(data, label="click", write_config=out),
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("data", ["data/a.csv", "data", "data/*.csv", "linked", "link.csv"])
def test_no_spelling_of_an_input_is_replaced(model, writer, data):
    write("data/a.csv", clicks(50))
    os.symlink("data", "linked")
    os.symlink("data/a.csv", "link.csv")
    os.link("data/a.csv", "hard.csv")
    before = contents()
    for out in ("data/a.csv", "linked/a.csv", "link.csv", "hard.csv", "absent/../data/a.csv"):
        with pytest.raises(UsageError, match="one of the inputs"):
            WRITERS[writer](model, data, out)
    assert contents() == before


def test_redirected_input_and_the_config_are_inputs_too(model_folder):
    write("a.csv", clicks(50))
    write("a.toml", 'label = "click"  # Mine.\n')
    before = contents()
    with open("a.csv") as file:
        run("predict", model_folder, "-", "--out", "a.csv", stdin=file, code=2)
    run("inspect", "a.csv", "--config", "a.toml", "--write-config", "a.toml", code=2)
    assert contents() == before


@pytest.mark.parametrize("writer", [*WRITERS, "save"])
def test_no_file_of_a_train_folder_or_store_is_replaced(model_folder, log, writer):
    shutil.copytree(model_folder, "run")
    shutil.copytree(ROOT / "tests/released/0.1.0/store", "store", symlinks=True)
    for name in ("fmstream-config.toml", ".fmstream-best-1.safetensors"):
        write(f"run/{name}", "")
    model, before = fmstream.load("run"), contents()
    for path in before:
        Path("link").symlink_to(path)
        with pytest.raises(UsageError, match="that fmstream keeps"):
            model.save("link") if writer == "save" else WRITERS[writer](model, log, "link")
        Path("link").unlink()
    assert contents() == before


def test_a_lone_model_and_hard_links_to_a_model_are_kept(model_folder):
    shutil.copytree(model_folder, "run")
    os.link("run/config.toml", "hard")
    fmstream.load("run").export("lone")
    for source, out in (("run", "hard"), ("lone", "lone")):
        with pytest.raises(UsageError, match="the model itself"):
            fmstream.load(source).report(out)


def test_yesterdays_output_is_replaced_and_keeps_its_link_and_mode(model_folder):
    shutil.copytree(model_folder, "run")
    write("run/yesterday", "old").chmod(0o640)
    os.symlink("run/yesterday", "scores.parquet")
    fmstream.load("run").predict_to(clicks(7), "scores.parquet")
    assert os.readlink("scores.parquet") == "run/yesterday"
    assert stat.S_IMODE(os.stat("run/yesterday").st_mode) == 0o640
    assert pq.read_table("run/yesterday").num_rows == 7


def test_the_demo_replaces_only_its_own_files(monkeypatch):
    monkeypatch.setattr(demo, "TRAIN_ROWS", 500)
    monkeypatch.setattr(demo, "TEST_ROWS", 100)
    write("a/test.csv", "mine")
    write("b/model/model.safetensors", "mine")
    before = contents()
    for folder in "ab":
        with pytest.raises(UsageError, match="not the demo's"):
            demo.run_demo(folder, Progress())
    assert contents() == before
    assert demo.run_demo("c", Progress())["test"] == demo.run_demo("c", Progress())["test"]


@pytest.fixture
def s3(monkeypatch):
    """A file system with the bucket 'out', and the options that lead a URI to it."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    address = f"127.0.0.1:{server.get_host_and_port()[1]}"
    options = f"?scheme=http&endpoint_override={address}&region=us-east-1"
    filesystem, _ = fs.FileSystem.from_uri(f"s3://out{options}&allow_bucket_creation=true")
    filesystem.create_dir("out")
    yield filesystem, options
    server.stop()


def test_single_files_are_written_to_s3(model, model_folder, log, s3):
    filesystem, options = s3
    uri = f"s3://out/day 1/p.parquet{options}"
    assert run_json("predict", model_folder, log, "--out", uri)["out"] == uri
    model.save(f"s3://out/copy{options}")
    assert not os.listdir()
    with filesystem.open_input_file("out/copy") as file:
        assert file.read() == (model_folder / "model.safetensors").read_bytes()

    bad = write("bad.csv", write("bad.csv", clicks(50)).read_bytes() + b"ragged\n")
    with pytest.raises(DataError):
        model.predict_to(bad, uri)
    for data in (uri, f"s3://out/day 1{options}", f"s3://out/*/*.parquet{options}"):
        with pytest.raises(UsageError, match="one of the inputs"):
            model.predict_to(data, uri)
    for place, cause in (("out/day 1", "folder"), ("out", "folder"), ("absent/p", "no bucket")):
        with pytest.raises(UsageError, match=cause):
            model.predict_to(log, f"s3://{place}{options}")
    written = pq.read_table("out/day 1/p.parquet", filesystem=filesystem)
    np.testing.assert_array_equal(written["prediction"], model.predict(log))


@pytest.mark.parametrize("uri", ["s3://b/x", Path("s3://b/x"), "gs://b/x"])
def test_a_folder_cannot_be_a_uri(log, uri):
    for call in (
        lambda: fmstream.train(log, uri, **QUICK),
        lambda: fmstream.train(log, "out", spill_dir=str(uri), **QUICK),
        lambda: fmstream.inspect(log, spill_dir=str(uri), label="click"),
        lambda: fmstream.update(log, uri, label="click"),
        lambda: fmstream.update(log, "store", spill_dir=str(uri), label="click"),
        lambda: fmstream.rollback(uri),
        lambda: demo.run_demo(uri, Progress()),
    ):
        with pytest.raises(UsageError, match="must be a local path"):
            call()
    assert not os.listdir()


def test_other_uris_are_no_file_names(model):
    for uri in ("gs://b/x", Path("s3://b/x")):
        with pytest.raises(UsageError, match="only local paths"):
            model.save(uri)


def redirected(redirection, *words):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("redirection", "code"), [(">&-", 1), (">/dev/full", 5)])
def test_output_that_is_lost_is_one_clear_error(model_folder, log, redirection, code):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("This system has no /dev/full.")
    for words in (["predict", model_folder, log], ["--version"]):
        done = redirected(redirection, *words)
        assert done.returncode == code
        assert done.stderr.startswith("fmstream: ")
        assert done.stderr.count("\n") == 1


def test_update_learns_with_every_stream_closed():
    publish(0)
    words = ["update", "log", "--store", "store", "--label", "click", "--no-tune"]
    assert redirected("<&- >&- 2>&-", *words).returncode == 0
    assert rows_learned() == 4000


def test_no_file_takes_the_number_of_a_closed_stream():
    script = (
        "import os, sys; from fmstream.cli.streams import occupy_closed_streams;"
        "occupy_closed_streams(); sys.exit(os.open('file', os.O_CREAT))"
    )
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", COMMAND[0], "-c", script]
    assert subprocess.run(command, timeout=300).returncode > 2


def test_a_pipe_without_a_reader(model_folder, log):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "predict", model_folder, log]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
    command = [*COMMAND, "train", log, "--out", "out", "--label", "click", "--no-tune"]
    assert subprocess.run(command, stderr=writer, timeout=300).returncode == 0
    os.close(writer)
