"""One suite for every model, loss and optimizer that go together."""

import itertools

import numpy as np
import pytest
from helpers import QUICK, StopAfter, clicks, model_bytes, weights_of, with_column
from reference import Reference, features_of

import fmstream
from fmstream.errors import StoppedError, UsageError
from fmstream.features.encoder import encode
from fmstream.sources.tables import batch_of
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.training.data import rows
from fmstream.training.learner import Epoch, Learner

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
    {"lists": True, "model": "ffm"},
    {"lists": True, "model": "fwfm"},
    {"lists": True, "model": "poly2"},
    {"lists": True, "group_lasso": 0.5, **GROUPS},
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case.values())))
def case(request, tmp_path_factory):
    settings = QUICK | {"rank": 3, "bits": 14, "holdout": 0.2, **request.param}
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
    block = encode(saved.spec.schema, batch_of(data.to_batches()[0], None, "", 0), True).block
    return (
        Parameters.load(saved.file, False),
        block,
        saved.training.hyperparameters,
    )


def test_scores_equal_the_pairwise_formula_before_and_after_saving(case):
    data, _, folder = case
    table, block, _ = opened(data, folder)
    spec, reference = table.spec, Reference(table)
    scores = np.array([reference.score(features_of(spec, block, row)) for row in range(100)])
    scores = spec.label_shift + spec.label_scale * scores
    assert scores.std() > 0.01
    np.testing.assert_allclose(table.scorer.scores(block)[:100], scores, atol=1e-5)
    predictions = LINKS[spec.loss](scores)
    np.testing.assert_allclose(fmstream.load(folder).predict(data)[:100], predictions, atol=1e-5)


def test_updates_equal_finite_differences(case):
    data, _, folder = case
    table, block, hyperparameters = opened(data, folder)
    table.factors[table.touched()] *= 10  # So that the pairwise terms are not lost in the rest.
    before, reference, learner = (
        table.heads.copy(),
        Reference(table),
        Learner(table, hyperparameters),
    )
    spec, labels = table.spec, block.column(0)
    for row in range(9):
        slots = [slot for _, slot, _ in features_of(spec, block, row)]
        if len(set(slots)) == len(slots):
            learner.learn(block, np.array([row]), Epoch(None, True, rate_scale=(1.0, 1.0)))
            labels[row] = (labels[row] - spec.label_shift) / spec.label_scale
            reference.learn(block, row, hyperparameters)
    learned = Reference(table)
    assert np.abs(learned.heads - before)[:, 0].max() > 1e-3
    for part in ("heads", "factors", "meets"):
        ours, theirs = getattr(learned, part), getattr(reference, part)
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-6, err_msg=part)
    assert learned.bias[0] == pytest.approx(reference.bias[0], abs=1e-5)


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
