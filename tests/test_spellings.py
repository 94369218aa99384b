"""A column's spelling is settled once, and means the same to every scorer."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, roles_of, through_onnx, weights_of, write

import fmstream
from fmstream.errors import DataError

SECONDS = 1_770_001_200 + 3600 * np.arange(900)
TIMES = SECONDS.astype("datetime64[s]").tolist()
LATE = [int(time.hour > 15 or time.weekday() == 2) for time in TIMES]


def written(spelling):
    return [time.strftime(spelling) for time in TIMES]


def every_scorer_gives(model, cells, expected, name):
    rows = [{name: cell} for cell in cells]
    model.export("model.onnx", force=True)
    assert model.predict({name: cells}) == pytest.approx(expected, abs=1e-5)
    assert [model.predict_one(row) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert through_onnx("model.onnx", rows) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def typed():
    return fmstream.train({"x": TIMES, "click": LATE}, "typed", **QUICK)


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_unix_times_are_times_in_both_directions(typed, unit):
    numbers = (SECONDS * unit).tolist()
    unix = fmstream.train(write("a.csv", pa.table({"x": numbers, "click": LATE})), "unix", **QUICK)
    assert weights_of("unix") == weights_of("typed")
    expected = typed.predict({"x": TIMES[:50]})
    every_scorer_gives(typed, numbers[:50], expected, "x")
    every_scorer_gives(unix, TIMES[:50], expected, "x")


def test_ids_of_the_size_of_unix_times_stay_ids():
    users = np.random.default_rng(0).integers(10**9, 2 * 10**9, 30).repeat(30)
    table = {"user_id": SECONDS, "user": users, "stamp": SECONDS + users % 60, "click": LATE}
    roles = roles_of(fmstream.inspect(table, label="click", time="stamp"))
    assert "categorical" in roles["user"]
    assert (roles["user_id"], roles["stamp"]) == ("categorical", "timestamps")


@pytest.mark.parametrize("spelling", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_a_date_and_hour_in_one_number(typed, spelling):
    numbers = list(map(int, written(spelling)))
    model = fmstream.train({"x": numbers, "click": LATE}, **QUICK)
    expected = typed.predict({"x": TIMES[:50]})
    every_scorer_gives(model, numbers[:50], expected, "x")
    every_scorer_gives(model, TIMES[:50], expected, "x")
    with pytest.raises(DataError, match="a date or a Unix time"):
        typed.predict({"x": numbers})
    assert typed.predict({"x": numbers[:50]}, time_format=spelling) == pytest.approx(expected)


def test_each_column_has_its_own_time_format():
    text = {"a": written("%d/%m/%Y %H:%M"), "b": written("%m/%d/%Y %H:%M"), "click": LATE}
    model = fmstream.train(text, "text", **QUICK)
    fmstream.train({"a": TIMES, "b": TIMES, "click": LATE}, "twin", **QUICK)
    assert weights_of("text") == weights_of("twin")
    row = {"a": text["a"][0], "b": text["b"][30]}  # Both could be read either way round.
    assert model.predict_one(row) == model.predict_one({"a": TIMES[0], "b": TIMES[30]})
    with pytest.raises(DataError, match="does not fit"):
        model.predict([row | {"a": "02/25/2026 10:00"}])
    with pytest.raises(DataError, match="does not fit"):
        model.predict(text, time_format="%d/%m/%Y %H:%M")


@pytest.mark.parametrize("settings", [{}, {"time_format": "%Y-%m-%d %H:%M %Z"}])
def test_a_named_zone_is_honoured_or_refused(typed, settings):
    pacific = (SECONDS - 8 * 3600).astype("datetime64[s]").tolist()
    cells = [time.strftime("%Y-%m-%d %H:%M PST") for time in pacific]
    model = fmstream.train({"x": cells, "click": LATE}, "text", **settings, **QUICK)
    assert weights_of("text") == weights_of("typed")
    with pytest.raises(DataError, match="time zone"):
        model.predict_one({"x": "2026-02-02 10:00 IST"})


def priced(cheap, dear, **settings):
    return fmstream.train(
        {"cost": [*cheap, *dear] * 200, "click": [0, 0, 1, 1] * 200}, **settings, **QUICK
    )


def test_the_decimal_mark_is_the_columns_and_not_the_batchs():
    model = priced(["19,99", "3"], ["2.500", "1.200,5"])
    dear = model.predict_one({"cost": 2500})
    assert dear > model.predict_one({"cost": 2.5}) + 0.5
    for beside in ("19,99", "20"):
        assert model.predict({"cost": ["2.500", beside]})[0] == pytest.approx(dear)
    with pytest.raises(DataError, match="--decimal"):
        model.predict({"cost": ["2.500", "19.99"]})
    assert model.predict({"cost": ["2.500", "19.99"]}, decimal=",")[0] == pytest.approx(dear)
    assert model.predict({"cost": ["2.500", "19,99"]}, decimal=".")[0] < 0.5


@pytest.mark.parametrize("role", ["binned", "numeric"])
@pytest.mark.parametrize(
    ("cheap", "dear", "cells"),
    [
        (["0.05", "$5"], ["999.5", "1,200.5"], {"$5": 5, "5%": 0.05, "1,000": 1000, "-$5": -5}),
        (["0,05", "5 €"], ["999,5", "1.200,5"], {"1.000": 1000, "1,000": 1, "−5,5 %": -0.055}),
    ],
)
def test_formatted_numbers_score_alike_everywhere(role, cheap, dear, cells):
    model = priced(cheap, dear, **{role: "cost"})
    cells = cells | {"1'100": 1100, "7": 7, "": None, "<NA>": None, "#DIV/0!": None, "--": None}
    every_scorer_gives(model, list(cells), model.predict({"cost": list(cells.values())}), "cost")
