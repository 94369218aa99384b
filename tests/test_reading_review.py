"""Spellings and names that are easily misjudged."""

import datetime

import pytest
from helpers import QUICK

import fmstream

ROWS = range(2000)
CLICKS = [row % 2 for row in ROWS]


def trained(name, cells, **settings):
    return fmstream.train({name: cells, "click": CLICKS}, **settings, **QUICK)


def role_of(name, cells):
    columns = fmstream.inspect({name: cells, "click": CLICKS}, label="click")["columns"]
    return next(column["role"] for column in columns if column["column"] == name)


@pytest.mark.parametrize("role", ["binned", "numeric"])
@pytest.mark.parametrize(("own", "other"), [".,", ",."])
def test_another_decimal_mark_than_in_training_is_reported(role, own, other, caplog):
    name = f"{role}_{ord(own)}"  # Each column is reported once in a process.
    model = trained(name, [f"{row}{own}5" for row in ROWS], **{role: name})
    cells = {name: [f"92{other}125", f"19{other}99"]}
    model.predict(cells, decimal=other)
    model.predict({name: [f"92{other}125", f"19{own}99"]})
    assert "decimal mark" not in caplog.text
    model.predict(cells)
    assert f"give --decimal {other}" in caplog.text


def test_codes_with_commas_are_not_only_offered_a_decimal_mark():
    with pytest.raises(fmstream.FmstreamError, match="--categorical"):
        trained("sku", [f"{row % 20 + 1},{row // 20 + 100}" for row in ROWS])


@pytest.mark.parametrize("name", ["viewer", "buyer", "subscriber"])
def test_new_people_are_scored(name):
    model = trained(name, [f"old{row % 50}" for row in ROWS])
    assert len(model.predict({name: [f"new{row % 50}" for row in ROWS]})) == len(ROWS)


def test_ids_with_spaces_are_not_free_text():
    cells = [f"user {row % 30} {row // 30 % 40}" for row in ROWS]
    assert role_of("user_id", cells) == "categorical"


@pytest.mark.parametrize("spelling", ["%m/%d/%Y, %I:%M:%S %p", "%d/%m/%Y, %H:%M:%S"])
def test_times_with_a_comma_before_the_clock(spelling):
    times = [datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=row) for row in ROWS]
    cells = [time.strftime(spelling) for time in times]
    model = trained("at", cells)
    assert role_of("at", cells) == "timestamps"
    assert model.predict({"at": cells}) == pytest.approx(model.predict({"at": times}))
