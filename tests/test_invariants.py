"""One suite for every model, loss and optimizer that go together."""

import itertools

import numpy as np
import pytest
from helpers import QUICK, StopAfter, clicks, model_bytes, weights_of, with_column
from reference import Reference, block_of, features_of

import fmstream
from fmstream.errors import StoppedError, UsageError
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.training.data import rows
from fmstream.training.epoch import Epoch
from fmstream.training.learner import Batching, Learner

PLAIN = clicks(1500)
WITH_LISTS = with_column(PLAIN, "tags", [[f"t{n % 7}", f"u{n % 5}"][: n % 3] for n in range(1500)])
LINKS = {"logistic": lambda s: 1 / (1 + np.exp(-s)), "squared": lambda s: s, "poisson": np.exp}
GROUPS = {"group": ["left=site,user_id", "right=ad,tags"], "meet": ["left:right", "left:left"]}
CASES = [
    *(
        {"model": model, "loss": loss, "optimizer": optimizer}
        for model, loss, optimizer in itertools.product(
            ("fm", "linear", "poly2", "fwfm", "ffm"),
            ("logistic", "squared"),
            ("adagrad", "sgd", "ftrl"),
        )
    ),
    {"model": "fm", "loss": "poisson"},
    {"lists": True, "rank": 20},
    {"lists": True, "bits": 9},
    {"model": "poly2", "bits": 14},
    {"lists": True, "model": "ffm"},
    {"lists": True, "model": "fwfm"},
    {"lists": True, "model": "poly2"},
    {"lists": True, "group_lasso": 0.5, **GROUPS},
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case.values())))
def case(request, tmp_path_factory):
    settings = QUICK | {"rank": 3, "holdout": 0.2, **request.param}
    if settings.get("model") in ("linear", "poly2"):
        del settings["rank"]
    data = WITH_LISTS if settings.pop("lists", False) else PLAIN
    folder = tmp_path_factory.mktemp("case")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "WINDOW_BYTES", 16_000)
        fmstream.train(data, folder, **settings)
        yield data, settings, folder


def opened(data, folder):
    saved = SavedModel(folder)
    table = Parameters.load(saved.file, saved.training.hyperparameters.carries)
    return table, block_of(table, data), saved.training.hyperparameters


def test_scores_equal_the_pairwise_formula_before_and_after_saving(case):
    data, _, folder = case
    table, block, _ = opened(data, folder)
    spec, reference = table.spec, Reference(table)
    scores = np.array([reference.score(features_of(table, block, row)) for row in range(100)])
    scores = spec.label_shift + spec.label_scale * scores
    assert scores.std() > 0.01
    np.testing.assert_allclose(table.scorer.scores(block)[:100], scores, atol=1e-5)
    predictions = LINKS[spec.loss](scores)
    np.testing.assert_allclose(fmstream.load(folder).predict(data)[:100], predictions, atol=1e-5)


def test_batches_step_by_finite_differences_in_any_number_of_partitions(case):
    data, _, folder = case

    def magnified():
        table, block, hyperparameters = opened(data, folder)
        table.factors *= 10  # So that the pairwise terms are not lost in the rest.
        return table, block, hyperparameters

    # In a hundred rows each site is frequent enough to be a hot slot, and no user is.
    random = np.random.default_rng(0)
    order = np.append(random.integers(12, size=100), random.integers(8, 20, size=100))
    table, block, hyperparameters = magnified()
    reference, before = Reference(table), table.heads.copy()
    reference.learn(block, order[:100], hyperparameters, 0.9)
    reference.learn(block, order[100:], hyperparameters, 0.7)
    reference.learn(block, [20], hyperparameters)
    assert np.abs(reference.heads - before)[:, 0].max() > 1e-3
    assert reference.damped == {True, False}
    for partitions in (1, 2, 3, 5):
        table = magnified()[0]
        learner = Learner(table, hyperparameters, Batching(100, partitions))
        learner.learn(block, order, Epoch(rate_scale=(0.9, 0.5)))
        learner.learn(block, np.array([20]), Epoch())
        learned = Reference(table)
        for part in ("meets", "bias", "factors", "heads"):
            ours, theirs = getattr(learned, part), getattr(reference, part)
            np.testing.assert_allclose(
                ours, theirs, rtol=2e-4, atol=2e-6, err_msg=f"{part}, {partitions} partitions"
            )


def test_partitions_give_the_same_bytes_on_any_number_of_threads(case):
    data, _, folder = case

    def learned(threads):
        table, block, hyperparameters = opened(data, folder)
        learner, epoch = Learner(table, hyperparameters, Batching(100, 3), threads), Epoch(1, True)
        loss = learner.learn(block, epoch.order(block, 0), epoch).loss
        learner.close()
        return loss, [buffer.tobytes() for buffer in table.buffers.values()]

    assert learned(1) == learned(2) == learned(3)


def test_the_same_seed_gives_the_same_bytes_and_another_does_not(case):
    data, settings, folder = case
    fmstream.train(data, "same", **settings)
    fmstream.train(data, "other", **settings, seed=1)
    assert model_bytes("same") == model_bytes(folder) != model_bytes("other")


def test_resumes_exactly(case):
    data, settings, folder = case
    for steps in (2, 5):  # In the first epoch, and among the held-out rows.
        with pytest.raises(StoppedError):
            fmstream.train(data, "out", **settings, progress=StopAfter(steps))
    fmstream.train(data, "out", **settings)
    assert model_bytes("out") == model_bytes(folder)


def test_column_order_is_irrelevant(case):
    data, settings, folder = case
    fmstream.train(data.select(data.column_names[::-1]), "out", **settings)
    assert weights_of("out") == weights_of(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "linear", "group_lasso": 1}, "--group-lasso needs factors"),
        ({"model": "ffm", "group": "a=site"}, "--group works with --model fm"),
        ({"loss": "squared", "keep_negatives": 0.5}, "--keep-negatives needs --loss logistic"),
        ({"model": "linear", "rank": 8}, "--rank needs factors"),
        ({"tune_budget": 2}, "--tune-budget scales the search"),
        ({"meet": "a:b"}, "--meet needs --group"),
        ({"group": ["a=site", "b=site"]}, "'site' is in two groups"),
        ({"cross": "site"}, "two or more"),
    ],
)
def test_nonsense_is_refused_by_name(settings, named):
    with pytest.raises(UsageError, match=named):
        fmstream.train(PLAIN, **QUICK | settings)
