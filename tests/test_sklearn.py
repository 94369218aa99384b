import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import clicks
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from fmstream.progress import Progress
from fmstream.sklearn import FMClassifier, FMRegressor

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": (
        "A weighted row is one larger step and a repeated row is several, as in any SGD."
    )
    for kind in ("dense", "sparse")
}
FIXED = {"settings": {"no_tune": True}}
FRAME = clicks(8000).to_pandas()
X, Y = FRAME.drop(columns="click"), FRAME["click"].map({0: "no", 1: "yes"})


@parametrize_with_checks(
    [FMClassifier(**FIXED), FMRegressor(**FIXED)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_frame_finds_the_interaction():
    search = GridSearchCV(FMClassifier(**FIXED), {"model": ["linear", "fm"]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"model": "fm"}
    assert set(search.predict(X)) == {"no", "yes"}


def test_a_pipeline_with_a_sparse_matrix():
    pipeline = make_pipeline(OneHotEncoder(), FMClassifier()).fit(X[["site", "ad"]], Y)
    assert sparse.issparse(pipeline[0].transform(X[["site", "ad"]]))
    assert pipeline.score(X[["site", "ad"]], Y) > 0.7


def test_partial_fit_goes_on_from_the_last_call():
    estimator, errors = FMRegressor(**FIXED), []
    for _ in range(4):
        estimator.partial_fit(X, FRAME["click"])
        errors.append(np.mean((estimator.predict(X) - FRAME["click"]) ** 2))
    assert errors == pytest.approx(sorted(errors, reverse=True))
    assert errors[-1] < 0.97 * errors[0]


def test_ctrl_c_ends_a_search(monkeypatch):
    monkeypatch.setattr(Progress, "epoch_done", lambda *_: signal.raise_signal(signal.SIGINT))
    X, y = np.arange(80).reshape(40, 2), np.arange(40) % 2
    search = GridSearchCV(FMClassifier(epochs=2, settings={"no_tune": True}), {"rank": [2]}, cv=2)
    # A job that a shell runs in the background starts with SIGINT ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            search.fit(X, y)
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_partial_fit_leaves_the_model_that_it_started_from():
    X, y = np.arange(80).reshape(40, 2), np.arange(40) % 2
    FMClassifier().partial_fit(X, y).model_.save("start")
    before = Path("start").read_bytes()
    FMClassifier(settings={"warm_start": "start"}).partial_fit(X, y).partial_fit(X, y)
    assert Path("start").read_bytes() == before
