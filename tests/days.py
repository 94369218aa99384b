"""A log that grows by a partition a day."""

import datetime
import shutil
from pathlib import Path

from helpers import clicks, write

import fmstream


def name_of(day):
    return f"date={datetime.date(2025, 1, 1) + datetime.timedelta(day)}"


def publish(day, table=None, part=0, complete=True):
    folder = Path("log", name_of(day))
    write(folder / f"part-{part}.parquet", clicks(4000, day) if table is None else table)
    if complete:
        write(folder / "_SUCCESS", "")
    return folder


def remove(day):
    shutil.rmtree(Path("log", name_of(day)))


def update(store="store", **settings):
    return fmstream.update("log", store, **{"label": "click", "no_tune": True, **settings})


def statuses(report):
    return {entry["partition"]: entry["status"] for entry in report["partitions"]}


def rows_learned(store="store"):
    return fmstream.load(store).summary["rows"]
