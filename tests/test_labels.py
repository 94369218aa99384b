"""Labels, weights, totals, and the metrics that are computed from them."""

import numpy as np
import pytest
from helpers import QUICK, clicks, run_json, weights_of, with_column, write
from sklearn import metrics

import fmstream
from fmstream.errors import DataError
from fmstream.objectives import objective_named
from fmstream.scoring.metrics import Metrics, Scored

TABLE = clicks(3000)
CLICKED = TABLE["click"].to_numpy() == 1


def labelled(no, yes):
    return with_column(TABLE, "click", np.where(CLICKED, yes, no))


@pytest.mark.parametrize(
    ("no", "yes", "settings"),
    [
        (-1, 1, {}),
        (False, True, {}),
        (0.0, 1.0, {}),
        ("FALSE", "True", {}),
        ("no", " Yes", {"positive": "yes"}),
    ],
)
def test_spellings_of_a_label_give_one_model(no, yes, settings):
    fmstream.train(TABLE, "plain", **QUICK)
    fmstream.train(labelled(no, yes), "spelled", **QUICK, **settings)
    assert weights_of("spelled") == weights_of("plain")


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        ([0, 1, 2], {}, "row 3, column 'click': '2' is not 0, 1 or -1"),
        ([0, 1, None], {}, "row 3, column 'click'.*missing"),
        ([0, 1, -1], {}, "not all three"),
        (["no", "yes", "no"], {}, "--positive VALUE"),
        (["no", "yes", "maybe"], {"positive": "yes"}, "third label"),
        (["no", "yes", "no"], {"positive": "ja"}, "not among the values"),
        ([0.5, 1, np.inf], {"loss": "squared"}, "not a finite number"),
    ],
)
def test_bad_labels(labels, settings, cause):
    with pytest.raises(DataError, match=cause):
        fmstream.train(with_column(TABLE, "click", labels * 1000), **QUICK, **settings)


@pytest.mark.parametrize("weight", [-1, np.nan])
def test_bad_weights(weight):
    with pytest.raises(DataError, match="row 2, column 'w'"):
        fmstream.train(with_column(TABLE, "w", [1, weight] * 1500), weight="w", **QUICK)


def test_a_weight_of_zero_has_no_effect():
    settings = QUICK | {"ignore": "price", "weight": "w"}
    table = with_column(TABLE, "w", [1] * 2000 + [0] * 1000)
    fmstream.train(table, "all", **settings)
    fmstream.train(table[:2000], "some", **settings)
    assert weights_of("all") == weights_of("some")


def test_a_huge_weight_does_not_diverge():
    model = fmstream.train(with_column(TABLE, "w", [1e6] + [1] * 2999), weight="w", **QUICK)
    assert np.isfinite(model.predict(TABLE)).all()


def test_totals_learn_their_rate():
    table = {"ad": ["a", "b"] * 200, "click": [3, 30] * 200, "views": [1000] * 400}
    model = fmstream.train(table, label="click", views="views")
    assert model.predict({"ad": ["a", "b"]}) == pytest.approx([0.003, 0.03], rel=0.1)


@pytest.mark.parametrize("upstream", [False, True])
def test_sampled_negatives_are_corrected_once(upstream):
    table, settings = clicks(300_000, base=-4), {"keep_negatives": 0.1}
    if upstream:
        kept = (table["click"].to_numpy() == 1) | (np.random.default_rng(0).random(300_000) < 0.1)
        table, settings = table.filter(kept), {"sampled_negatives": 0.1}
    model = fmstream.train(table, label="click", no_tune=True, **settings)
    assert model.evaluate(clicks(300_000, 1, base=-4))["calibration"] == pytest.approx(1, abs=0.03)
    assert model.summary["validation"]["mean_label"] < 0.07


def test_evaluate_agrees_with_predict_under_weights_and_by_segment():
    weights = np.random.default_rng(0).random(3000).astype(np.float32)
    table = with_column(TABLE, "w", weights)
    model = fmstream.train(table, weight="w", **QUICK)
    report, predictions = model.evaluate(table, by="site"), model.predict(table)
    assert len(report["segments"]) == 20
    for figures in (report, report["segments"][0]):
        rows = np.array(
            [figures.get("segment", site) == site for site in table["site"].to_pylist()]
        )
        pair, given = (CLICKED[rows], predictions[rows]), {"sample_weight": weights[rows]}
        assert figures["log_loss"] == pytest.approx(metrics.log_loss(*pair, **given))
        assert figures["auc"] == pytest.approx(metrics.roc_auc_score(*pair, **given), abs=1e-3)


def test_regression_metrics():
    table = with_column(TABLE, "click", 1e6 + 500 * CLICKED)
    model = fmstream.train(table, loss="squared", **QUICK)
    errors, report = model.predict(table) - table["click"].to_numpy(), model.evaluate(table)
    assert report["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert report["mae"] == pytest.approx(np.abs(errors).mean())
    assert report["rmse"] < 500 * CLICKED.std()


@pytest.mark.parametrize("decimals", [1, 9])
def test_auc_with_ties_and_counts_past_two_to_the_31(decimals):
    random = np.random.default_rng(0)
    scores = random.normal(-2, 1, 1_000_000).round(decimals)
    labels = (random.random(len(scores)) < 1 / (1 + np.exp(-scores))).astype(float)
    found = Metrics(objective_named("logistic"))
    for part in np.array_split(np.arange(len(scores)), 7):
        found.add(Scored(scores[part], labels[part], np.full(len(part), 1e4)))
    assert found.summary()["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-6)


def test_the_auc_of_one_class_is_undefined_in_valid_json(model_folder):
    report = run_json("evaluate", model_folder, write("no.csv", labelled(0, 0)))
    assert report["auc"] is None
    assert report["log_loss"] > 0
