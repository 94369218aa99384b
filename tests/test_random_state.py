"""An estimator's `random_state` reaches training."""

import numpy as np
from helpers import clicks

from fmstream.sklearn import FMClassifier


def test_random_state_decides_an_estimators_model():
    frame = clicks(1000).to_pandas()
    X, y = frame.drop(columns="click"), frame["click"]

    def predictions(state):
        estimator = FMClassifier(epochs=2, random_state=state, settings={"no_tune": True})
        return estimator.fit(X, y).predict_proba(X)

    np.testing.assert_array_equal(predictions(1), predictions(1))
    assert not np.allclose(predictions(1), predictions(2))
