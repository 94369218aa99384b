"""A live model's ids come and go, within its memory."""

import numpy as np
import pytest
from days import name_of, publish, update
from helpers import clicks, with_column

import fmstream


def night(day, users=(), seed=None, **settings):
    """A day's log, in which these users take the first rows."""
    table = clicks(4000, day if seed is None else seed)
    column = np.append(users, table["user_id"].to_numpy()[len(users) :]).astype(int)
    publish(day, with_column(table, "user_id", column))
    report = update(holdout=0, accept=name_of(day), **settings)
    assert report["verdict"] == "published"
    return report


def known(*users):
    rows = [{"site": "site1", "ad": "ad1", "price": 1, "user_id": u} for u in (*users, 10**9)]
    *scores, unknown = fmstream.load("store").predict(rows)
    return [bool(score != unknown) for score in scores]


def test_an_id_is_admitted_once_its_nights_add_up():
    seen = []
    for day in range(4):
        night(day, [1000] * 2, min_count=5)
        seen += known(1000)
    assert seen == [False, False, True, True]


def test_stale_ids_leave_and_frequent_ones_are_waited_for_longer():
    night(0, [1000] + [2000] * 100, min_count=1)
    seen = []
    for day in range(15, 91, 15):
        night(day)
        seen.append(known(1000, 2000, 7))
    assert seen == [[True] * 3, *[[False, True, True]] * 4, [False, False, True]]


def test_expire_after_drops_an_id_however_frequent_it_was():
    night(0, [1000] * 500, expire_after=2)
    seen = []
    for day in range(1, 4):
        night(day)
        seen += known(1000)
    assert seen == [True, True, False]


def test_memory_is_kept_to_with_the_most_valuable_ids():
    for day in range(5):
        passing = 10_000 * (day + 1) + np.arange(1000)
        report = night(day, [*passing, *[1000 + day] * 50], memory="80KB", min_count=1)
        assert 0.9 < report["occupancy"]["overall"] <= 1
    assert all(known(*range(300), *range(1000, 1005)))
    assert not any(known(*range(10_000, 11_000)))


@pytest.mark.parametrize("days", [(400, 401), (4000, 2, 3)], ids=["a pause", "a wrong date"])
def test_a_leap_in_time_does_not_wipe_the_ids(days):
    night(0, [1000] * 10)
    for day in days:
        night(day)
    assert known(1000) == [True]


def test_ids_still_expire_after_a_misdated_partition():
    night(0)
    night(4000)
    night(1, [1000] * 10, expire_after=2)
    for day in range(2, 7):
        night(day)
    assert known(1000, 7) == [False, True]
