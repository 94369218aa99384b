import os

import numpy as np
import pytest
from helpers import QUICK, clicks, flags, run, with_column, write
from reference import block_of, features_of

import fmstream
from fmstream.kernels.blocks import LABEL
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.training import heuristics
from fmstream.training.epoch import Epoch
from fmstream.training.learner import Batching, Learner


def trained(data, **settings):
    fmstream.train(data, "out", **QUICK | settings)
    saved = SavedModel("out")
    return saved.file, saved.training.hyperparameters


def test_ftrl_is_mcmahans_algorithm(monkeypatch):
    monkeypatch.setattr(heuristics, "DAMPING", 0.0)  # His has none.
    settings = {"model": "linear", "optimizer": "ftrl", "l1": 0.8, "l2": 0, "learning_rate": 0.2}
    file, hyperparameters = trained(clicks(400), **settings)
    earlier = Parameters.load(file, True)
    table = Parameters(earlier.spec, earlier.vocabulary, True)
    block = block_of(table, clicks(400))
    learner, alpha, beta, l1 = Learner(table, hyperparameters, Batching()), 0.2, 1, 0.8
    z, n = np.zeros(table.slots), np.zeros(table.slots)

    def weights():
        return -np.sign(z) * np.maximum(np.abs(z) - l1, 0) / ((beta + np.sqrt(n)) / alpha)

    for row in range(block.rows):
        slots = [slot for _, slot, _ in features_of(table, block, row)]
        w = weights()[slots]
        gradient = (
            1 / (1 + np.exp(-w.sum() - learner.parameters.bias[0])) - block.column(LABEL)[row]
        )
        sigma = (np.sqrt(n[slots] + gradient**2) - np.sqrt(n[slots])) / alpha
        z[slots] += gradient - sigma * w
        n[slots] += gradient**2
        learner.learn(block, np.array([row]), Epoch())
    assert 0 < np.count_nonzero(weights()) < np.count_nonzero(n)
    np.testing.assert_allclose(learner.parameters.heads[:, 0], weights(), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"tags": "tags"}, {"model": "ffm", "rank": 2}])
def test_partitions_give_the_same_bytes_on_any_number_of_threads(settings):
    data = with_column(clicks(5000), "tags", [f"a{n % 9}|b{n % 4}" for n in range(5000)])
    file, hyperparameters = trained(data, **settings)

    def learned(partitions, threads):
        table, epoch = Parameters.load(file, False), Epoch.of(0, 0, True)
        block = block_of(table, data)
        learner = Learner(table, hyperparameters, Batching(250, partitions), threads)
        loss = learner.learn(block, epoch.order(block, 0), epoch).loss
        learner.close()
        return loss, table.heads.tobytes() + table.factors.tobytes()

    assert learned(5, 5) == learned(5, 2) == learned(5, 1)
    assert learned(5, 5)[0] == pytest.approx(learned(1, 1)[0], rel=1e-4)


def test_an_ids_first_factors_depend_on_the_seed_and_the_id_alone():
    def first_factors(data, seed=0):
        file, _ = trained(data, learning_rate=1e-12, min_count=1, seed=seed)
        return dict(zip(file.array("keys").tolist(), file.array("factors").copy(), strict=True))

    data = clicks(400).drop_columns("price")
    few, more, reseeded = first_factors(data[200:]), first_factors(data), first_factors(data, 1)
    ours = np.array(list(few.values()))
    assert ours.std() > 1e-3
    np.testing.assert_allclose([more[key] for key in few], ours, atol=1e-6)
    assert np.abs([reseeded[key] for key in few] - ours).max() > 1e-3


def test_a_generic_cpu_with_no_home_gives_the_same_model(tmp_path):
    data = write("log.csv", clicks(3000))
    (tmp_path / "tmp").mkdir()
    bare = {"NUMBA_CPU_NAME": "generic", "HOME": os.devnull, "TMPDIR": str(tmp_path / "tmp")}
    first = run("train", data, "--out", "generic", *flags(**QUICK), env=bare)
    again = run("train", data, "--out", "again", *flags(**QUICK), env=bare)
    assert "Compiling" in first.stderr
    assert "Compiling" not in again.stderr
    native = fmstream.train(data, **QUICK).predict(data)
    np.testing.assert_allclose(fmstream.load("generic").predict(data), native, atol=1e-4)
