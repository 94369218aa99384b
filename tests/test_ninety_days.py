"""A quarter of nightly updates, with all that happens to a real log."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from days import name_of, publish, remove, rows_learned, statuses
from helpers import with_column, write

import fmstream

ROWS = 12_000
LATE_FILE, REWRITE, COMPACTION, SAMPLING, FLIPPED, NEW_IDS, REVERSAL = 20, 28, 35, 42, 50, 55, 60
APPEAL = np.random.default_rng(0).normal(0, 0.5, (2, 200))


def traffic(day, seed=0, rows=None):
    """Ads come and go, tastes drift, weekends are quiet, and one day phones' effect reverses."""
    random = np.random.default_rng([day, seed])
    rows = rows or ROWS * (7 if day % 7 > 4 else 10) // 10
    site, ad = random.integers(20, size=rows), day + random.integers(60, size=rows)
    user, phone = 20 * day + random.integers(2000, size=rows), random.random(rows) < 0.6
    appeal = APPEAL[0, ad] * np.cos(day / 50) + APPEAL[1, ad] * np.sin(day / 50)
    odds = appeal - 2 + 0.2 * np.sin(day / 9) + 1.2 * (site % 4 == ad % 4) + 0.3 * (user % 3 - 1)
    odds += (phone - 0.6) * (0.7 if day < REVERSAL else -0.7)
    return pa.table({
        "site_id": site,
        "ad": [f"ad{n}" for n in ad],
        "user_id": user,
        "phone": phone,
        "click": (random.random(rows) < 1 / (1 + np.exp(-odds))).astype(int),
    })  # fmt: skip


def as_logged(day):
    table = traffic(day)
    if day == FLIPPED:
        table = with_column(table, "click", pc.subtract(1, table["click"]))
    if day == NEW_IDS:
        table = with_column(table, "ad", pc.utf8_upper(table["ad"]))
    if day >= SAMPLING:
        write(f"log/{name_of(day)}/_SAMPLED_NEGATIVES", "0.5\n")
        table = table.filter((table["click"].to_numpy() == 1) | (np.arange(len(table)) % 2 == 0))
    return table


def test_ninety_days(monkeypatch):
    problems, expected_rows, gaps = {}, 0, {}
    for day in range(90):
        # A day's clicks come in until the next night, and its file is then written again.
        table = as_logged(day)
        publish(day, with_column(table, "click", np.zeros(len(table), int)))
        if day:
            publish(day - 1, yesterday := as_logged(day - 1))
            expected_rows += len(yesterday) * (day - 1 not in (FLIPPED, NEW_IDS))
        if day == LATE_FILE:
            publish(day - 5, traffic(day - 5, seed=1, rows=900), part=1)
            expected_rows += 900
        if day == REWRITE:
            publish(day - 4, traffic(day - 4, seed=2))
        if day == COMPACTION:
            remove(LATE_FILE - 5)
            parts = [traffic(LATE_FILE - 5, seed=1, rows=900), traffic(LATE_FILE - 5)]
            publish(LATE_FILE - 5, pa.concat_tables(parts), part=9)
        if day >= 40:
            remove(day - 40)

        night = np.datetime64("2025-01-02T02:00", "s").astype(int) + 86400 * day
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda night=night: float(night))
            report = fmstream.update("log", "store", label="click", label_delay="24h")
        assert statuses(report)[name_of(day)] == "waiting"
        if day and report["problems"]:
            problems[day] = " ".join(report["problems"])

        if day in (40, REVERSAL + 8, 89):
            recent = pa.concat_tables(map(traffic, range(day - 7, day)))
            fresh, test = fmstream.train(recent, label="click"), traffic(day, 3, 100_000)
            live, scratch = (model.evaluate(test) for model in (fmstream.load("store"), fresh))
            gaps[day] = live["log_loss"] / scratch["log_loss"] - 1
            assert abs(live["calibration"] - 1) < 0.1

    print(f"Loss against a model trained from scratch, by day: {gaps}")
    assert list(problems) == [REWRITE, FLIPPED + 1, NEW_IDS + 1]
    assert "rewritten" in problems[REWRITE]
    assert "labels flipped" in problems[FLIPPED + 1]
    assert "column 'ad' were never seen" in problems[NEW_IDS + 1]
    assert rows_learned() == expected_rows
    assert max(gaps.values()) < 0.01
