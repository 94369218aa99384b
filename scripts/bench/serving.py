"""Scoring in a service, exports, and nightly updates."""

import datetime
import os
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import clicklog
import numpy as np
from harness import HEADLINE, Bench, fmstream, print_table

import fmstream as library


def _microseconds(call: Callable[[], object], count: int) -> float:
    return float(np.median(timeit.repeat(call, number=count, repeat=9))) / count * 1e6


def online(bench: Bench) -> None:
    """One row, many candidates, and loading."""

    def latencies(counts: int, ids: int) -> Iterator[tuple[str, float]]:
        table = next(clicklog.tables(200_000, counts=counts, ids=ids))
        model = library.train(table, label="label", no_tune=True, holdout=0, epochs=1)
        rows = table[:2000].to_pylist()
        offers = table[:300].select(["I1", "C1", "C2"]).to_pylist()
        each = _microseconds(lambda: [*map(model.predict_one, rows)], 1) / len(rows)
        yield f"`predict_one`, {counts + ids} columns", each
        many = _microseconds(partial(model.predict_candidates, rows[0], offers), 200)
        yield f"300 candidates of 3 columns, of {counts + ids}", many

    print_table(("Call", "Microseconds"), [*latencies(3, 7), *latencies(13, 26)])
    bench.train(bench.log(), *HEADLINE, "--bits", 24)
    model, path = library.load(bench.folder / "model"), bench.folder / "compact"

    def exported(precision: int) -> tuple[Any, ...]:
        report = model.export(path, precision, bench.test)
        loads = (_microseconds(partial(library.load, path, v), 1) / 1000 for v in (True, False))
        return precision, report["bytes"] / 1e6, f"{report['relative_cost']:+.4%}", *loads

    heading = ("Bits", "MB", "Log loss", "Load, ms", "Load with `verify=False`, ms")
    print_table(heading, map(exported, (32, 16, 8)))


def update(bench: Bench) -> None:
    """A day of 100 files and 100,000 rows, as the history grows."""
    log, random = bench.empty("days"), np.random.default_rng(0)
    words = ["update", log, "--store", bench.empty("store"), "--label", "label", "--bits", 20]

    def rows() -> Iterator[tuple[Any, ...]]:
        for day in range(1, 101):
            folder = log / f"date={datetime.date(2025, 1, 1) + datetime.timedelta(day)}"
            table = clicklog.table(random, 100_000)
            os.makedirs(folder)
            clicklog.write(
                folder, (table[at:][:1000] for at in range(0, 100_000, 1000)), files=True
            )
            (folder / "_SUCCESS").touch()
            if day in (9, 10, 99, 100):
                seconds = fmstream(*words).seconds
                if day % 10 == 0:
                    idle = bench.medians({0: partial(fmstream, *words)})[0]
                    yield 100 * day, seconds, idle.seconds

    print_table(("Files in the log", "One new day, s", "Nothing new, s"), rows())
