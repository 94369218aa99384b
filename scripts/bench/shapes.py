"""Inputs and settings that the kernels were not tuned to."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import clicklog
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from harness import HEADLINE, ROWS, Bench, fmstream, print_table

import fmstream as library

FEATURES, LIST_LENGTH, SMALL = 39 * ROWS, 200, 200
Tables = Callable[[int], Iterator[pa.Table]]


def _changed(change: Callable[[pa.Table], pa.Table]) -> Tables:
    return lambda rows: map(change, clicklog.tables(rows))


def _with_urls(table: pa.Table) -> pa.Table:
    prefix = "https://shop.example/catalogue/" + "section/" * 10
    for place in range(14, 22):
        urls = pc.binary_join_element_wise(prefix, table[place], "?ref=mail", "")
        table = table.set_column(place, table.column_names[place], urls)
    return table


def _with_weights(table: pa.Table) -> pa.Table:
    return table.append_column("w", [1 + np.arange(len(table)) % 5 / 2])


def _lists(rows: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(0)
    for start in range(0, rows, 20_000):
        table = clicklog.table(random, count := min(20_000, rows - start), 0, 2)
        items = clicklog.zipf_ids(random, count * LIST_LENGTH, 1_000_000)
        lists = pa.ListArray.from_arrays(np.arange(count + 1) * LIST_LENGTH, items)
        yield table.append_column("history", lists)


def _slices(count: int) -> Tables:
    def tables(rows: int) -> Iterator[pa.Table]:
        step = max(ROWS // count, 1)
        return (t[at:][:step] for t in clicklog.tables(rows) for at in range(0, len(t), step))

    return tables


class Cell(NamedTuple):
    source: str = "log.parquet"
    tables: Tables = clicklog.tables
    features: int = 39
    settings: dict[str, Any] | None = None


MATRIX = {
    "The headline case": Cell(),
    "2 columns": Cell("narrow.parquet", partial(clicklog.tables, counts=0, ids=2), 2),
    "300 columns": Cell("wide.parquet", partial(clicklog.tables, counts=100, ids=200), 300),
    "8 columns of 128-byte URLs": Cell("urls.parquet", _changed(_with_urls)),
    "Lists of 200": Cell("lists.parquet", _lists, LIST_LENGTH + 2),
    "Gzip CSV": Cell("log.csv.gz"),
    "2,000 files": Cell("files", _slices(2000)),
    "Weights": Cell("weights.parquet", _changed(_with_weights), settings={"weight": "w"}),
    "Rank 4": Cell(settings={"rank": 4}),
    "Rank 128": Cell(settings={"rank": 128}),
    "A slot for every id": Cell(settings={"bits": 64, "min_count": 1}),
    "Squared loss": Cell(settings={"loss": "squared"}),
    "Validation on": Cell(settings={"holdout": 0.1}),
    "SGD": Cell(settings={"optimizer": "sgd"}),
    "FTRL with group lasso": Cell(settings={"optimizer": "ftrl", "group_lasso": 10}),
    "Three crosses": Cell(settings={"cross": ["C1:C2", "C5:C6", "I1:C9"]}),
    "Two groups": Cell(settings={"group": ["a=I*", "b=C*"]}),
}


def _source(bench: Bench, cell: Cell, rows: int) -> Path:
    return bench.data(
        f"{rows}-{cell.source}", lambda: cell.tables(rows), files=cell.source == "files"
    )


def matrix(bench: Bench) -> None:
    """The same number of non-zero features in every cell, and a small input of each shape."""

    def measured(cell: Cell) -> tuple[float, ...]:
        settings = cell.settings or {}
        flags = [
            word
            for name, values in settings.items()
            for value in (values if isinstance(values, list) else [values])
            for word in (f"--{name.replace('_', '-')}", value)
        ]
        settings = {"label": "label", "holdout": 0, "epochs": 3, "bits": 20, **settings}
        large, small = (_source(bench, cell, FEATURES // cell.features // n) for n in (1, SMALL))

        def in_python(data: Path) -> float:
            started = time.perf_counter()
            library.train(data, bench.empty("python"), no_tune=True, threads=2, **settings)
            return time.perf_counter() - started

        in_python(small)  # Compiles what this cell needs.
        model, out = bench.folder / "model", bench.folder / "p.parquet"
        times = bench.medians({
            "small": partial(bench.train, small, *HEADLINE, *flags),
            "large": partial(bench.train, large, *HEADLINE, *flags),
            "predict": partial(fmstream, "predict", model, large, "--out", out),
        })  # fmt: skip
        seconds = (times[name].seconds for name in ("large", "predict", "small"))
        return *seconds, in_python(large), in_python(small)

    def rows() -> Iterator[tuple[Any, ...]]:
        headline = 0.0
        for name, cell in MATRIX.items():
            seconds = measured(cell)
            each = seconds[0] / (cell.settings or {}).get("rank", 16)
            headline = headline or each
            yield name, f"{each / headline:.1f}x", *seconds

    heading = ("Train, s", "Predict, s", "Small, s", "Python, s", "Python small, s")
    print_table(("Cell", "Per feature and factor", *heading), rows())


def _columns_of_kind(kind: str) -> Iterator[pa.Table]:
    """Ten columns of one kind."""
    makers: dict[str, Callable[[pa.ChunkedArray, pa.ChunkedArray], Any]] = {
        "text ids": lambda count, text: text,
        "integer ids": lambda count, text: pc.multiply(count, 7919),
        "counts": lambda count, text: count,
        "floats": lambda count, text: pc.divide(count, 8.0),
        "times": lambda count, text: pc.multiply(count, 9973).cast(pa.timestamp("s")),
        "3 joined tags": lambda count, text: pc.binary_join_element_wise(text, "a", text, "|"),
    }
    for table in clicklog.tables(ROWS):
        columns = {f"x{n}": makers[kind](table[f"I{n}"], table[f"C{n}"]) for n in range(1, 11)}
        yield pa.table({"label": table["label"], **columns})


def formats(bench: Bench) -> None:
    """Reading, hashing and spilling, as `train` reports it."""

    def speed(data: Path, *flags: str) -> tuple[str, float]:
        job = partial(bench.train, data, *HEADLINE, "--epochs", 1, *flags)
        timing = bench.medians({0: job})[0]
        return f"{ROWS / timing.report['seconds']['reading'] / 1e6:.2f}M", timing.megabytes

    def whole() -> Iterator[pa.Table]:
        yield pa.concat_tables(clicklog.tables(ROWS))

    sources = {
        "Parquet": bench.log(),
        "Parquet, one row group": bench.data("group.parquet", whole, row_group_size=ROWS),
        "Parquet, 10,000 files": bench.data("tiny", lambda: _slices(10_000)(ROWS), files=True),
        "CSV": bench.log(suffix="csv"),
        "CSV, gzip": _source(bench, MATRIX["Gzip CSV"], ROWS),
        "CSV, zstd": bench.log(suffix="csv.zst"),
        **{form: bench.text(bench.log(), form) for form in ("libsvm", "libffm")},
    }
    print_table(("Format", "Rows/s", "Peak MB"), ((n, *speed(p)) for n, p in sources.items()))
    roles = {
        "text ids": "--categorical",
        "integer ids": "--categorical",
        "counts": "--binned",
        "floats": "--binned",
        "times": "--timestamps",
        "3 joined tags": "--tags",
    }

    def of_kind(kind: str, suffix: str) -> str:
        data = bench.data(f"{kind}.{suffix}", partial(_columns_of_kind, kind))
        return speed(data, roles[kind], "x*")[0]

    print_table(
        ("Ten columns of", "Parquet, rows/s", "CSV, rows/s"),
        ((kind, of_kind(kind, "parquet"), of_kind(kind, "csv")) for kind in roles),
    )
