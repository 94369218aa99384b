"""A real Dask scheduler and worker processes, on loopback."""

import os
import signal
import socket
import sys
from pathlib import Path

import distributed
import numpy as np
import pytest
from days import publish, rows_learned, update
from helpers import QUICK, clicks, flags, model_bytes, run, start, wait_until, write

import fmstream
from fmstream.distributed import connection, engine, spool
from fmstream.distributed.merging import Changes, merge
from fmstream.errors import ClusterError, DataError, UsageError
from fmstream.progress import Progress
from fmstream.state.saved import SavedModel
from fmstream.state.vocabulary import fields_of

ROWS, TEST = 120_000, clicks(60_000, 9)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def address(client):
    client.wait_for_workers(2)
    return client.scheduler.address


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "log.parquet"
    return write(path, clicks(ROWS), row_group_size=10_000)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, client, data):
    folder = tmp_path_factory.mktemp("undisturbed")
    fmstream.train(data, folder, cluster=client.scheduler.address, **QUICK)
    return folder


def test_a_rare_feature_is_summed_and_a_frequent_one_averaged():
    def change(slots, weights, pulls):
        heads = np.array([[weight, 2, 3, 1] for weight in weights], np.float32)
        values = {"heads": heads, "factors": heads[:, :1].copy()}
        boosts = np.float32([2 if slot == 4 else 1 for slot in slots])
        return Changes(np.uint32(slots), values, np.float32(pulls)[:, None].repeat(2, 1), boosts)

    one = change([1, 2, 3, 4], [1, 1, 1, 1], [9, 1e-4, 40, 0.1])
    merged = merge(one, change([4, 3, 2], [3, 3, 3], [0.1, 40, 1e-4]))
    assert merged.slots.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(merged.values["heads"][:, 0], [1, 4, 2, 2], rtol=1e-3)
    np.testing.assert_allclose(merged.values["factors"][:, 0], [1, 4, 2, 2], rtol=1e-3)
    assert merged.values["heads"][:, 3].tolist() == [1, 2, 2, 2]
    assert one.values["heads"][:, 0].tolist() == [1, 1, 1, 1]


def test_many_workers_on_columns_that_repeat_each_other():
    def repeated(table):
        for copy in range(20):
            table = table.append_column(f"copy{copy}_id", table["user_id"])
        return table

    table, settings = repeated(clicks(ROWS)), QUICK | {"epochs": 5}
    shared, alone = (
        fmstream.train(table, workers=workers, **settings).evaluate(repeated(TEST))
        for workers in (4, None)
    )
    assert shared["log_loss"] < 1.03 * alone["log_loss"]


def test_every_row_is_learned_once_and_as_well_as_in_one_process(undisturbed, data):
    saved = SavedModel(undisturbed)
    assert saved.file.array("counts")[fields_of(saved.stored.keys) == 0].sum() == ROWS
    assert saved.file.array("rows_learned")[0] == ROWS * QUICK["epochs"]
    alone = fmstream.train(data, **QUICK).evaluate(TEST)["log_loss"]
    assert fmstream.load(undisturbed).evaluate(TEST)["log_loss"] < 1.003 * alone


def test_clicks_and_views_in_separate_files_with_defaults(address):
    table = clicks(40_000, base=-0.5).sort_by("click")
    write("split/0.parquet", table[:20_000])
    write("split/1.parquet", table[20_000:])
    shared, alone = (
        fmstream.train("split", label="click", cluster=cluster).evaluate(clicks(50_000, 1, -0.5))
        for cluster in (address, None)
    )
    assert shared["log_loss"] < 1.01 * alone["log_loss"]


def test_a_worker_killed_mid_epoch_changes_nothing(
    client, address, data, undisturbed, caplog, monkeypatch
):
    monkeypatch.setattr(engine, "PART_FEATURES", 1)  # Nor does sharing out the merge.

    class Killer(Progress):
        rows = 0

        def advance(self, rows):
            if self.rows < ROWS / 2 <= self.rows + rows:
                os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            self.rows += rows

    fmstream.train(data, "out", cluster=address, progress=Killer(), **QUICK)
    assert "Lost the worker" in caplog.text
    assert model_bytes("out") == model_bytes(undisturbed)


def test_a_driver_killed_mid_epoch_resumes(address, data, undisturbed):
    words = ["train", data, "--out", "out", *flags(**QUICK, cluster=address, checkpoint_every=0)]
    checkpoint, process = Path("out/checkpoint.safetensors"), start(*words)
    wait_until(checkpoint.exists, process)
    first = checkpoint.stat().st_mtime_ns
    wait_until(lambda: checkpoint.stat().st_mtime_ns != first, process)
    process.kill()
    process.communicate()
    assert "Resuming from the checkpoint" in run(*words).stderr
    assert model_bytes("out") == model_bytes(undisturbed)


def test_predict_evaluate_and_update(model, address, data):
    np.testing.assert_array_equal(model.predict(data, cluster=address), model.predict(data))
    shared, alone = (model.evaluate(data, "site", cluster=cluster) for cluster in (address, None))
    assert shared["log_loss"] == pytest.approx(alone["log_loss"])
    assert shared["segments"][0] == pytest.approx(alone["segments"][0])
    for day in range(2):
        publish(day)
        assert update(cluster=address)["verdict"] == "published"
    assert rows_learned() == 8000


def test_a_tiny_file_of_many_rows_comes_in_helpings_and_survives_a_worker(
    model, client, address, monkeypatch
):
    table = clicks(10).take(np.arange(1_500_000) % 10)
    assert write("dense.parquet", table, compression="zstd").stat().st_size < 100_000
    sizes, helping = [], spool._helping

    def watched(client, future, first):
        if len(sizes) == 1:
            holders = client.who_has([future])[future.key]
            os.kill(*client.run(os.getpid, workers=holders).values(), signal.SIGKILL)
        items, count = helping(client, future, first)
        sizes.append(sum(map(len, items)))
        return items, count

    monkeypatch.setattr(spool, "_helping", watched)
    shared = model.predict("dense.parquet", cluster=address)
    np.testing.assert_array_equal(shared, model.predict("dense.parquet"))
    assert max(sizes) < shared.nbytes * 0.6


def test_a_bad_row_on_a_worker_is_the_usual_error(model, address):
    write("bad.csv", write("bad.csv", clicks(100)).read_text() + "ragged\n")
    with pytest.raises(DataError, match=r"bad.csv, line 102"):
        model.predict("bad.csv", cluster=address)


def test_local_workers_give_what_a_cluster_gives(data, undisturbed):
    run("train", data, "--out", "out", *flags(**QUICK, workers=2, threads=1))
    assert model_bytes("out") == model_bytes(undisturbed)


def test_another_version_on_a_worker(model, address, data, monkeypatch):
    monkeypatch.setattr(connection, "__version__", "9.9")
    with pytest.raises(ClusterError, match=r"has fmstream .*, and this is 9\.9"):
        model.predict(data, cluster=address)


def test_an_unreachable_scheduler(model, data, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ClusterError, match="No Dask scheduler answers"):
            model.predict(data, cluster=f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_a_missing_extra(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match="needs the 'dask' extra"):
        fmstream.train(data, workers=2, **QUICK)
