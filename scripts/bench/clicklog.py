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
_EFFECTS = np.random.default_rng(0).standard_normal((1 << 16, 1 + PLANTED_RANK), np.float32)


def _mixed(ids: np.ndarray, column: int) -> np.ndarray:
    word = (ids.astype(np.uint64) + np.uint64(column + 1 << 32)) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ word >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (word >> np.uint64(32)).astype(">u4")


def zipf_ids(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    power = 1 - ZIPF
    ranks = (1 + random.random(count) * ((size + 1.0) ** power - 1)) ** (1 / power)
    return ranks.astype(np.int64) - 1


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
    pairs, scale = ((sums[:, 1:] ** 2).sum(axis=1) - squares) / 2, 39 / (counts + ids)
    log_odds = -1.4 + 0.15 * scale**0.5 * sums[:, 0] + 0.018 * scale * pairs
    clicks = random.random(rows) < 1 / (1 + np.exp(-log_odds))
    return pa.table({"label": clicks.astype(np.int8), **columns})


def tables(rows: int, seed: int = 1, counts: int = 13, ids: int = 26) -> Iterator[pa.Table]:
    random = np.random.default_rng(seed)
    for start in range(0, rows, GROUP):
        yield table(random, min(GROUP, rows - start), counts, ids)


def write(path: Path, parts: Iterator[pa.Table], files: bool = False, **options: Any) -> None:
    """Parquet, CSV or compressed CSV by suffix; or, with `files`, a folder with one per part."""
    if files:
        path.mkdir(exist_ok=True)
        for number, part in enumerate(parts):
            pq.write_table(part, path / f"part-{number:05}.parquet")
        return
    first = next(parts)
    with pa.output_stream(path) as sink:
        if path.suffix == ".parquet":
            writer = pq.ParquetWriter(sink, first.schema)
        else:
            plain = pcsv.WriteOptions(quoting_style="none")
            writer = pcsv.CSVWriter(sink, first.schema, write_options=plain)
        with writer:
            for part in itertools.chain([first], parts):
                writer.write_table(part, **options)
