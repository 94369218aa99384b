"""Time and memory against rows, threads, neighbours and the size of the table."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import clicklog
import pyarrow as pa
from harness import FIXED, HEADLINE, ROWS, Bench, fmstream, print_table

LONG = 10 * ROWS


def memory(bench: Bench) -> None:
    """2M rows against 20M, at 18 bits."""
    model, out, times = bench.folder / "model", bench.folder / "p.parquet", []
    for log in (bench.log(), bench.log(LONG)):
        jobs = {
            "train": partial(bench.train, log, *HEADLINE, "--bits", 18),
            "predict": partial(fmstream, "predict", model, log, "--out", out),
            "evaluate": partial(fmstream, "evaluate", model, log),
        }
        times.append(bench.medians(jobs))
    short, long = times
    print_table(
        ("Command", "2M rows, s", "20M rows, s", "2M rows, peak MB", "20M rows, peak MB"),
        (
            (n, short[n].seconds, long[n].seconds, short[n].megabytes, long[n].megabytes)
            for n in long
        ),
    )


def threads(bench: Bench) -> None:
    """One thread against the default, alone and beside a process that spins."""
    train = partial(bench.train, bench.log(), *FIXED, "--bits", 20)
    jobs = {"one": partial(train, "--threads", 1), "default": train}
    idle = bench.medians(jobs)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            busy = bench.medians(jobs)
        finally:
            neighbour.kill()
    print_table(
        ("Machine", "One thread, s", "Default, s", "Of which training, s"),
        (
            (
                name,
                *(timing.seconds for timing in times.values()),
                " against ".join(f"{t.report['seconds']['training']:.2f}" for t in times.values()),
            )
            for name, times in (("Idle", idle), ("One busy process", busy))
        ),
    )


def start(bench: Bench) -> None:
    """What small jobs cost."""
    small, cold = bench.log(1000), os.environ | {"FMSTREAM_CACHE_DIR": str(bench.empty("cache"))}
    first = fmstream("train", small, "--label", "label", "--out", bench.empty("model"), env=cold)
    times = bench.medians({
        "`--help`": partial(fmstream, "--help"),
        "`predict`, 1,000 rows": partial(fmstream, "predict", bench.folder / "model", small),
    })  # fmt: skip
    times["The first `train` after installing, 1,000 rows"] = first
    print_table(("Command", "Seconds"), ((name, t.seconds) for name, t in times.items()))


def checkpoints(bench: Bench) -> None:
    """A table of up to 2.4 GB, in a run of some minutes."""
    flags = [*FIXED, "--rank", 128, "--min-count", 1, "--memory", "2.4GB", "--epochs"]
    rare = bench.train(bench.log(LONG), *flags, 1, "--checkpoint-every", 1e6)
    often = bench.train(bench.log(LONG), *flags, 1, "--checkpoint-every", 0.1)
    long = bench.train(bench.log(LONG), *flags, 5)
    share = long.report["seconds"].get("checkpoints", 0) / long.seconds
    rows = [
        ("Table, MB", long.report["table"]["memory"] / 1e6),
        ("Peak MB, with no checkpoint of a trained table", rare.megabytes),
        ("Peak MB, with one every 0.1 s", often.megabytes),
        ("5 epochs of 20M rows, s", long.seconds),
        ("Of which default checkpoints", f"{share:.1%}"),
    ]
    print_table(("Measure", "Value"), rows)


def order(bench: Bench) -> None:
    """One epoch over sorted rows."""

    def sorted_by(column: str) -> Iterator[pa.Table]:
        yield pa.concat_tables(clicklog.tables(ROWS)).sort_by(column)

    def rows() -> Iterator[tuple[Any, ...]]:
        for column in ("", "label", "C2"):
            name, parts = f"by-{column}.parquet", partial(sorted_by, column)
            log = bench.data(name, parts, row_group_size=clicklog.GROUP) if column else bench.log()
            bench.train(log, *HEADLINE, "--epochs", 1)
            yield f"Sorted by {column}" if column else "Shuffled", f"{bench.test_loss():.4f}"

    print_table(("Rows", "Test log loss"), rows())
