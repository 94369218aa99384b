import dataclasses
import os

import numpy as np
import pytest
from helpers import QUICK, clicks, flags, run, with_column, write
from reference import features_of

import fmstream
from fmstream.features.encoder import encode
from fmstream.kernels.blocks import LABEL
from fmstream.sources.tables import batch_of
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.training.learner import Epoch, Learner


def prepared(data, **settings):
    fmstream.train(data, "out", **QUICK | settings)
    saved = SavedModel("out")
    block = encode(saved.spec.schema, batch_of(data.to_batches()[0], None, "", 0), True).block
    return saved.spec, block, saved.training.hyperparameters


def test_ftrl_is_mcmahans_algorithm():
    settings = {"model": "linear", "optimizer": "ftrl", "l1": 0.8, "l2": 0, "learning_rate": 0.2}
    spec, block, hyperparameters = prepared(clicks(400), **settings)
    learner, alpha, beta, l1 = Learner(Parameters(spec, True), hyperparameters), 0.2, 1, 0.8
    z, n = np.zeros(spec.slots), np.zeros(spec.slots)

    def weights():
        return -np.sign(z) * np.maximum(np.abs(z) - l1, 0) / ((beta + np.sqrt(n)) / alpha)

    for row in range(block.rows):
        slots = [slot for _, slot, _ in features_of(spec, block, row)]
        w = weights()[slots]
        gradient = (
            1 / (1 + np.exp(-w.sum() - learner.parameters.bias[0])) - block.column(LABEL)[row]
        )
        sigma = (np.sqrt(n[slots] + gradient**2) - np.sqrt(n[slots])) / alpha
        z[slots] += gradient - sigma * w
        n[slots] += gradient**2
        learner.learn(block, np.array([row]), Epoch(None, True, rate_scale=(1.0, 1.0)))
    assert 0 < np.count_nonzero(weights()) < np.count_nonzero(n)
    np.testing.assert_allclose(learner.parameters.heads[:, 0], weights(), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"tags": "tags"}, {"model": "ffm", "rank": 2}])
def test_lanes_give_the_same_bytes_on_any_number_of_threads(settings):
    data = with_column(clicks(5000), "tags", [f"a{n % 9}|b{n % 4}" for n in range(5000)])
    spec, block, hyperparameters = prepared(data, **settings)

    def learned(partitions, threads):
        learner, epoch = (
            Learner(Parameters(spec), hyperparameters, partitions, threads),
            Epoch.of(0, 0, True),
        )
        loss = learner.learn(block, epoch.order(block, 0), epoch).loss
        learner.close()
        return loss, learner.parameters.heads.tobytes() + learner.parameters.factors.tobytes()

    assert learned(3, 3) == learned(3, 1)
    assert learned(3, 3)[0] == pytest.approx(learned(1, 1)[0], rel=0.01)


def test_a_slots_first_factors_depend_on_the_seed_and_the_slot_alone():
    spec, block, hyperparameters = prepared(clicks(200))
    frozen, epoch = dataclasses.replace(hyperparameters, learning_rate=1e-12), Epoch(None, True)
    tables = [Parameters(spec), Parameters(spec)]
    for table, order in zip(tables, (np.arange(200), np.arange(200)[::-1].copy()), strict=True):
        Learner(table, frozen).learn(block, order, epoch)
    assert tables[0].factors[tables[0].touched()].std() > 1e-3
    np.testing.assert_allclose(tables[0].factors, tables[1].factors, atol=1e-6)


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
