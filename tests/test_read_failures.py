"""Storage that fails or changes under a run gives a clear error, and loses nothing."""

import errno
import itertools
import threading
import uuid
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import QUICK, clicks, weights_of, with_column, write
from moto.server import DomainDispatcherApplication, create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server

import fmstream
from fmstream.errors import DamagedError, ReadError
from fmstream.sources import failures
from fmstream.training.data import rows
from fmstream.training.learner import Learner

TABLE = clicks(3000)
BUSY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Bucket:
    """S3 on loopback, which answers 503 to the reads that `refuses` picks."""

    def __init__(self):
        self.refuses, self._app = lambda: False, DomainDispatcherApplication(create_backend_app)

    def __call__(self, request, respond):
        if "HTTP_RANGE" in request and self.refuses():
            respond("503 Slow Down", [("Content-Length", str(len(BUSY)))])
            return [BUSY]
        return self._app(request, respond)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    monkeypatch.setattr(failures, "PAUSES", (0, 0))
    bucket, name = Bucket(), f"logs-{uuid.uuid4().hex}"
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        options = f"?scheme=http&endpoint_override=127.0.0.1:{server.port}&region=us-east-1"
        store, _ = fs.FileSystem.from_uri(f"s3://{name}{options}&allow_bucket_creation=true")
        store.create_dir(name)

        def publish(day):
            folder = f"{name}/date=2026-01-0{day}"
            pq.write_table(clicks(3000, day), f"{folder}/a.parquet", filesystem=store)
            store.open_output_stream(f"{folder}/_SUCCESS").close()

        bucket.uri, bucket.publish = f"s3://{name}{options}", publish
        publish(1)
        yield bucket
    finally:
        server.shutdown()


def after_learning(monkeypatch, windows, act):
    """Cuts the data into several windows, and acts once so many are learned."""
    monkeypatch.setattr(rows, "WINDOW_BYTES", 30_000)
    learn, counter = Learner.learn, itertools.count(1)

    def counted(*arguments, **options):
        if next(counter) == windows:
            act()
        return learn(*arguments, **options)

    monkeypatch.setattr(Learner, "learn", counted)


def test_a_small_read_is_retried(bucket):
    answers = iter([True])
    bucket.refuses = lambda: next(answers, False)
    assert fmstream.train(bucket.uri, **QUICK).summary["rows"] == 3000


def test_a_stream_goes_on_where_it_failed(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0,))
    failing = {1, 3}

    def read():
        for number in range(5):
            if number in failing:
                failing.remove(number)
                raise OSError(errno.EIO, "Input/output error")
            yield number

    assert list(failures.resumed("log", read)) == [0, 1, 2, 3, 4]


def test_an_outage_keeps_the_checkpoint(bucket, monkeypatch):
    settings = QUICK | {"epochs": 4, "spill_limit": 0, "checkpoint_every": 1e-9}
    after_learning(monkeypatch, 6, lambda: setattr(bucket, "refuses", lambda: True))
    with pytest.raises(ReadError, match=r"a.parquet cannot be read.*AWS Error"):
        fmstream.train(bucket.uri, "out", **settings)
    assert list(Path("out").glob("checkpoint*"))
    bucket.refuses = lambda: False
    for out in ("out", "calm"):
        fmstream.train(bucket.uri, out, **settings)
    assert weights_of("out") == weights_of("calm")


def test_an_outage_sets_no_day_aside(bucket):
    settings = {"label": "click", "no_tune": True}
    fmstream.update(bucket.uri, "store", **settings)
    bucket.publish(2)
    bucket.refuses = lambda: True
    with pytest.raises(ReadError):
        fmstream.update(bucket.uri, "store", **settings)
    bucket.refuses = lambda: False
    assert fmstream.update(bucket.uri, "store", **settings)["verdict"] == "published"


@pytest.mark.parametrize("size", [300, 6000])
def test_an_input_that_changes_with_no_spill(monkeypatch, size):
    after_learning(monkeypatch, 1, lambda: write("log.csv", clicks(size)))
    with pytest.raises(ReadError, match="has changed"):
        fmstream.train(write("log.csv", TABLE), "out", spill_limit=0, **QUICK)


@pytest.mark.parametrize("place", [0.1, 0.5, 0.9])
def test_a_bit_flipped_in_the_spill(monkeypatch, place):
    def flip():
        files = (path for path in Path("spill").rglob("*") if path.is_file())
        path = max(files, key=lambda path: path.stat().st_size)
        content = bytearray(path.read_bytes())
        content[int(place * len(content))] ^= 64
        with path.open("r+b") as file:
            file.write(content)

    after_learning(monkeypatch, 1, flip)
    table = with_column(TABLE, "tags", [[f"a{n % 9}", f"b{n % 4}"] for n in range(3000)])
    with pytest.raises(DamagedError, match="spill"):
        fmstream.train(table, "out", spill_dir="spill", **QUICK)
