"""What is reported agrees with figures that are worked out another way."""

import pyarrow as pa
import pytest
from helpers import QUICK, clicks, with_column

import fmstream


def test_a_weight_multiplies_the_views_of_its_row():
    rows = {"ad": ["a", "a"], "click": [10, 90], "views": [1000, 100], "w": [1, 2]}
    table = pa.concat_tables([pa.table(rows)] * 500)
    model = fmstream.train(table, views="views", weight="w", categorical="ad", **QUICK)
    rate = (10 + 2 * 90) / (1000 + 2 * 100)
    assert model.evaluate(table)["mean_label"] == pytest.approx(rate, abs=1e-4)
    assert model.predict(table).mean() == pytest.approx(rate, abs=0.05)


def test_a_column_that_never_varies_has_no_importance_alone(model):
    table = with_column(clicks(500), "price", [0.5] * 500)
    alone = {entry["column"]: entry["alone"] for entry in model.explain(table)["columns"]}
    assert alone["price"] == pytest.approx(0, abs=1e-4)
    assert alone["user_id"] > 0.05
