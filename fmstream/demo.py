"""A small click log that a person can read, and a first model of it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv

from fmstream import api
from fmstream.errors import UsageError
from fmstream.export.destination import destination
from fmstream.files import local_path, replacing
from fmstream.progress import Progress, log

TOPICS = ["sport", "travel", "cooking", "finance", "games", "music", "cars", "fashion"]
DEVICES = ["phone", "desktop", "tablet"]
USERS, SITES, ADS = 2000, 48, 120
FIRST_SECOND, WEEK = 1_767_571_200, 7 * 86400
TRAIN_ROWS, TEST_ROWS = 100_000, 20_000


def click_log(rows: int, seed: int) -> pa.Table:
    """People click ads that fit the site or their own taste: effects that only pairs show."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    taste, appeal = world.integers(len(TOPICS), size=USERS), world.normal(0, 0.3, ADS)
    user, site, ad = (random.integers(count, size=rows) for count in (USERS, SITES, ADS))
    device = random.choice(len(DEVICES), rows, p=[0.6, 0.3, 0.1])
    price = random.lognormal(3, 1, rows).round(2)
    seconds = np.sort(random.integers(WEEK, size=rows)) + FIRST_SECOND + seed * WEEK
    topic = ad % len(TOPICS)
    log_odds = (
        appeal[ad]
        - 1.4
        + 1.8 * (site % len(TOPICS) == topic)
        + 1.5 * (taste[user] == topic)
        - 0.35 * np.log(price)
        + 0.4 * (device == 0)
        + 0.4 * (seconds // 3600 % 24 >= 18)
    )

    def named(pattern: str, count: int) -> np.ndarray:
        return np.array([pattern.format(TOPICS[n % len(TOPICS)], n) for n in range(count)])

    return pa.table({
        "time": pa.array(seconds, pa.timestamp("s")),
        "user_id": user,
        "site": named("{}{}.example", SITES)[site],
        "ad": named("{}-ad-{}", ADS)[ad],
        "device": np.array(DEVICES)[device],
        "price": price,
        "click": (random.random(rows) < 1 / (1 + np.exp(-log_odds))).astype(np.int8),
    })  # fmt: skip


def _as_csv(table: pa.Table) -> bytes:
    content = io.BytesIO()
    pcsv.write_csv(table, content, pcsv.WriteOptions(quoting_style="none"))
    return content.getvalue()


def _check_ours(logs: dict[Path, bytes], out: Path) -> None:
    """The demo chooses its files' names, so it replaces only what an earlier demo wrote."""
    foreign = [
        path
        for path, content in logs.items()
        if path.exists() and (path.stat().st_size != len(content) or path.read_bytes() != content)
    ]
    if out.exists() and not all(path.exists() for path in logs):
        foreign.append(out)
    if foreign:
        raise UsageError(
            f"{foreign[0]} is not the demo's, and would be replaced. Give another --out."
        )


def run_demo(location: api.Location, progress: Progress) -> dict[str, Any]:
    folder = local_path(location, "--out")
    train, test, out = folder / "train.csv", folder / "test.csv", folder / "model"
    logs = {train: _as_csv(click_log(TRAIN_ROWS, 1)), test: _as_csv(click_log(TEST_ROWS, 2))}
    _check_ours(logs, out)
    for name, content in logs.items():
        with destination(name) as path, replacing(path) as file:
            file.write(content)
    log.info(f"Wrote {train}. Running: fmstream train {train} --label click --out {out}")
    model = api.train(train, out, label="click", restart=True, progress=progress)
    facts = {"out": str(out), "test_data": str(test), "seconds": progress.seconds}
    return {**model.summary, **facts, "test": model.evaluate(test)}
