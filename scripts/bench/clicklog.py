"""Synthetic click logs for the benchmarks. For speed and memory: judge quality on real data.

By default a log has the shape of Criteo's Kaggle set: 13 counts and 26 ids with its
cardinalities, Zipf tails and missing values. Labels come from a planted factorization machine.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq

CRITEO_CARDINALITIES = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
ZIPF, PLANTED_RANK, GROUP = 1.1, 4, 250_000
RECURRING = 250_000  # Ids in each column of a log with one-off ids.
_EFFECTS = np.random.default_rng(0).standard_normal((1 << 16, 1 + PLANTED_RANK), np.float32)


def _mixed(ids: np.ndarray, column: int) -> np.ndarray:
    word = (ids.astype(np.uint64) + np.uint64(column + 1 << 32)) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ word >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (word >> np.uint64(32)).astype(">u4")


def zipf_ids(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    power = 1 - ZIPF
    ranks = (1 + random.random(count) * ((size + 1.0) ** power - 1)) ** (1 / power)
    return ranks.astype(np.int64) - 1


def _clicks(
    random: np.random.Generator, sums: np.ndarray, squares: np.ndarray, columns: int
) -> np.ndarray:
    """From each row's sum of effects, and that of its factors' squares."""
    pairs, scale = ((sums[:, 1:] ** 2).sum(axis=1) - squares) / 2, 39 / columns
    log_odds = -1.4 + 0.15 * scale**0.5 * sums[:, 0] + 0.018 * scale * pairs
    clicks: np.ndarray = random.random(len(sums)) < 1 / (1 + np.exp(-log_odds))
    return clicks.astype(np.int8)


def table(random: np.random.Generator, rows: int, counts: int = 13, ids: int = 26) -> pa.Table:
    columns: dict[str, pa.Array] = {}
    sums, squares = np.zeros((rows, 1 + PLANTED_RANK), np.float32), np.zeros(rows, np.float32)
    for column in range(counts + ids):
        missing = random.random(rows) < (0.3 if column % 4 == 0 else 0)
        if column < counts:
            values = random.lognormal(1 + column % 4, 1.3, rows).astype(np.int64)
            codes = _mixed(np.log2(values + 1), column)
            columns[f"I{column + 1}"] = pa.array(values, mask=missing)
        else:
            size = CRITEO_CARDINALITIES[(column - counts) % 26]
            codes = _mixed(zipf_ids(random, rows, size), column)
            digits = np.frombuffer(codes.tobytes().hex().encode(), "S8")
            columns[f"C{column - counts + 1}"] = pa.array(digits, mask=missing).cast(pa.string())
        effects = _EFFECTS[codes >> 16] * ~missing[:, None]
        sums += effects
        squares += (effects[:, 1:] ** 2).sum(axis=1)
    clicks = _clicks(random, sums, squares, counts + ids)
    return pa.table({"label": clicks, **columns})


def tables(rows: int, seed: int = 1, counts: int = 13, ids: int = 26) -> Iterator[pa.Table]:
    random = np.random.default_rng(seed)
    for start in range(0, rows, GROUP):
        yield table(random, min(GROUP, rows - start), counts, ids)


def tables_with_one_offs(rows: int, columns: int, first_row: int) -> Iterator[pa.Table]:
    """Integer ids, which are quick to make. Half are a row's own, and share a column's effect."""
    random = np.random.default_rng(first_row)
    squares_of = (_EFFECTS[:, 1:] ** 2).sum(axis=1)
    for start in range(first_row, first_row + rows, GROUP):
        count, cells = min(GROUP, first_row + rows - start), {}
        own = RECURRING + np.arange(start, start + count, dtype=np.uint32)
        sums, squares = np.zeros((count, 1 + PLANTED_RANK), np.float32), np.zeros(count, np.float32)
        for column in range(columns):
            recurs = random.integers(2, size=count, dtype=bool)
            ids = np.where(recurs, zipf_ids(random, count, RECURRING).astype(np.uint32), own)
            cells[f"c{column + 1}_id"] = ids * np.uint32(0x9E3779B1)  # Odd, so ids stay distinct.
            planted = _mixed(np.minimum(ids, RECURRING), column) >> 16
            sums += _EFFECTS.take(planted, axis=0)
            squares += squares_of.take(planted)
        yield pa.table({"label": _clicks(random, sums, squares, columns), **cells})


def write(
    path: Path, parts: Iterator[pa.Table], files: bool = False, plain: bool = False, **options: Any
) -> None:
    """Parquet, CSV or compressed CSV by suffix; or, with `files`, a folder with one per part.

    `plain` Parquet has no dictionaries or compression, which are slow and useless on random ids.
    """
    if files:
        path.mkdir(exist_ok=True)
        for number, part in enumerate(parts):
            pq.write_table(part, path / f"part-{number:05}.parquet")
        return
    first = next(parts)
    with pa.output_stream(path) as sink:
        if path.suffix == ".parquet":
            writer = pq.ParquetWriter(
                sink,
                first.schema,
                use_dictionary=not plain,
                compression="none" if plain else "snappy",
            )
        else:
            unquoted = pcsv.WriteOptions(quoting_style="none")
            writer = pcsv.CSVWriter(sink, first.schema, write_options=unquoted)
        with writer:
            for part in itertools.chain([first], parts):
                writer.write_table(part, **options)
