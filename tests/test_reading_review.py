"""Spellings and names that are easily misjudged."""

import datetime
import random

import pytest
from helpers import QUICK

import fmstream
from fmstream.errors import DataError

ROWS = range(2000)
CLICKS = [row % 2 for row in ROWS]


def trained(name, cells, **settings):
    return fmstream.train({name: cells, "click": CLICKS}, **settings, **QUICK)


def role_of(name, cells):
    columns = fmstream.inspect({name: cells, "click": CLICKS}, label="click")["columns"]
    return next(column["role"] for column in columns if column["column"] == name)


@pytest.mark.parametrize("roles", [{}, {"binned": "price"}, {"numeric": "price"}])
@pytest.mark.parametrize(("own", "other"), [".,", ",."])
def test_another_decimal_mark_than_in_training_stops(roles, own, other):
    model = trained("price", [f"{row}{own}5" for row in ROWS], **roles)
    cells = {"price": [f"92{other}125", f"19{other}99"]}
    with pytest.raises(DataError, match=f"92{other}125.*--decimal"):
        model.predict(cells)
    expected = model.predict({"price": [92.125, 19.99]})
    assert model.predict(cells, decimal=other) == pytest.approx(expected)
    thousands = model.predict({"price": [f"92{other}125", f"19{own}99"]})
    assert thousands == pytest.approx(model.predict({"price": [92125, 19.99]}))


@pytest.mark.parametrize("name", ["revenue", "account", "created_at"])
def test_numbers_spread_over_decades_are_times_only_by_name(name):
    cells = random.Random(0).sample(range(10**9, 21 * 10**8), len(ROWS))
    assert ("timestamps" in role_of(name, cells)) == (name == "created_at")


def test_versions_are_not_dates():
    cells = [f"{row % 9 + 10}.{row % 11 + 1}.{row % 7 + 20}" for row in ROWS]
    assert role_of("app_version", cells) == "categorical"
    assert role_of("version_date", cells) == "timestamps"


def test_codes_with_a_comma_are_not_tags():
    pairs = [f"{row % 20 + 1},{row // 20 % 20 + 1}" for row in ROWS]
    assert role_of("item_id", pairs) == "categorical"
    assert role_of("item_ids", pairs) == "tags"
    assert role_of("bid", [f"{row},5" for row in ROWS]) == "binned"
    phones = [f"iPhone{row % 7 + 8},{row % 5 + 1}" if row % 4 else f"P{row % 3}" for row in ROWS]
    assert role_of("device", phones) == "categorical"


@pytest.mark.parametrize("name", ["weekday", "dow", "dayofweek", "day_of_week"])
def test_the_rest_of_the_week_is_scored_and_reported(name, caplog):
    model = trained(name, [("Mon", "Tue", "Wed")[row % 3] for row in ROWS])
    caplog.clear()
    assert len(model.predict({name: ["Sat", "Sun"] * 100})) == 200
    assert name in caplog.text


def test_codes_with_commas_are_not_only_offered_a_decimal_mark():
    with pytest.raises(fmstream.FmstreamError, match="--categorical"):
        trained("part", [f"{row % 20 + 1},{row // 20 + 100}" for row in ROWS])


@pytest.mark.parametrize("name", ["viewer", "buyer", "subscriber"])
def test_new_people_are_scored(name):
    model = trained(name, [f"old{row % 50}" for row in ROWS])
    assert len(model.predict({name: [f"new{row % 50}" for row in ROWS]})) == len(ROWS)


def test_ids_with_spaces_are_not_free_text():
    cells = [f"user {row % 30} {row // 30 % 40}" for row in ROWS]
    assert role_of("user_id", cells) == "categorical"


@pytest.mark.parametrize(
    "spelling",
    [
        "%m/%d/%Y, %I:%M:%S %p",
        "%d/%m/%Y, %H:%M:%S",
        "%Y-%m-%d %H:%M:%S,123",
        "%d/%m/%Y %H:%M:%S.123",
        "%Y%m%dT%H%M%SZ",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_times_as_logs_and_browsers_write_them(spelling):
    times = [datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=row) for row in ROWS]
    cells = [time.strftime(spelling) for time in times]
    model = trained("at", cells)
    assert role_of("at", cells) == "timestamps"
    assert model.predict({"at": cells}) == pytest.approx(model.predict({"at": times}))
    assert model.predict_one({"at": cells[30]}) == pytest.approx(model.predict({"at": times})[30])
