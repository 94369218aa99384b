"""A store that is fed new ids every night for a year."""

import datetime
import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Bench, print_table, timed

import fmstream

ROWS, USERS, NEW_USERS, ADS, NEW_ADS = 10_000, 5000, 500, 300, 10
SHOWN, WEEK = (30, 90, 180, 270, 365), 7


def traffic(day: int) -> pa.Table:
    """A user stays for ten days and an ad for thirty. A fifth of the users come only once."""
    random = np.random.default_rng(day)
    user = NEW_USERS * day + random.integers(USERS, size=ROWS)
    user = np.where(random.random(ROWS) < 0.2, random.integers(1 << 40, size=ROWS), user)
    site, ad = random.integers(50, size=ROWS), NEW_ADS * day + random.integers(ADS, size=ROWS)
    odds = -2 + 1.2 * (site % 4 == ad % 4) + 0.6 * (user % 3 - 1) + 0.3 * (ad % 5 - 2)
    clicked = random.random(ROWS) < 1 / (1 + np.exp(-odds))
    return pa.table({"user_id": user, "site_id": site, "ad_id": ad, "label": clicked})


def _measured(log: Path, store: Path, copy: Path) -> float:
    """The peak memory of tonight's update, in a process of its own and on a copy of the store."""
    shutil.copytree(store, copy, symlinks=True)
    words = ["update", log, "--store", copy, "--label", "label"]
    return timed([sys.executable, "-m", "fmstream", *words]).megabytes


def year(bench: Bench) -> None:
    """365 nights of new ids with only --label. CPU time is the median of a week's nights."""
    log, store = bench.empty("year-log"), bench.empty("year-store")

    def folder(day: int) -> Path:
        return log / f"date={datetime.date(2025, 1, 1) + datetime.timedelta(day - 1)}"

    def rows() -> Iterator[tuple[Any, ...]]:
        seconds = []
        for day in range(1, SHOWN[-1] + 1):
            folder(day).mkdir(parents=True)
            pq.write_table(traffic(day), folder(day) / "part-0.parquet")
            (folder(day) / "_SUCCESS").touch()
            if day > 30:
                shutil.rmtree(folder(day - 30))
            peak = _measured(log, store, bench.empty("year-copy")) if day in SHOWN else None
            started = time.process_time()
            report = fmstream.update(log, store, label="label")
            seconds.append(time.process_time() - started)
            if report["verdict"] != "published":
                raise RuntimeError(f"Night {day}: {json.dumps(report['problems'])}")
            if peak:
                model, ledger = (store / name for name in ("model.safetensors", "store.json"))
                sizes = model.stat().st_size / 1e6, ledger.stat().st_size / 1e6
                night = statistics.median(seconds[-WEEK:])
                yield day, report["occupancy"]["slots"], *sizes, peak, night

    print_table(("Day", "Slots", "Model, MB", "store.json, MB", "Peak, MB", "CPU, s"), rows())
