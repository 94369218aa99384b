"""Logs in which half of the values are ids that never recur."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import clicklog
from harness import LABEL, ROWS, Bench, print_table

NARROW, NARROW_ROWS = 6, 6 * ROWS  # 36M ids that occur once, and about 1M others.
WIDE, WIDE_ROWS = 20, 50 * ROWS  # A billion that occur once, in 8 GB of Parquet.


def log(bench: Bench, rows: int, columns: int, first_row: int = 0) -> Path:
    tables = partial(clicklog.tables_with_one_offs, rows, columns, first_row)
    name = f"ids-{rows}-{columns}-{first_row}.parquet"
    return bench.data(name, tables, plain=True)


def test_log(bench: Bench, columns: int) -> Path:
    """Of later rows, whose one-off ids are new."""
    return log(bench, 300_000, columns, WIDE_ROWS)


def ids(bench: Bench) -> None:
    """37M ids with only --label, and a billion in one epoch. Single runs."""

    def row(rows: int, columns: int, flags: str = "") -> tuple[Any, ...]:
        timing = bench.train(log(bench, rows, columns), *LABEL, *flags.split())
        loss = bench.test_loss(test=test_log(bench, columns))
        shape = rows, rows * columns // 2, f"`{flags}`" if flags else ""
        slots = timing.report["table"]["slots"]
        return *shape, timing.seconds, timing.megabytes, slots, f"{loss:.4f}"

    def rows() -> Iterator[tuple[Any, ...]]:
        yield row(NARROW_ROWS, NARROW)
        for count in (WIDE_ROWS // 10, WIDE_ROWS):
            for memory in ("2GB", "8GB"):
                yield row(count, WIDE, f"--epochs 1 --memory {memory}")

    bench.train(test_log(bench, NARROW), *LABEL)  # Compiles.
    heading = ("Rows", "One-off ids", "Flags", "Seconds", "Peak MB", "Slots", "Test log loss")
    print_table(heading, rows())
