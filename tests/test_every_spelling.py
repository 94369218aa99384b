"""One table, in every format, type and spelling, is one model and one set of scores."""

import bz2
import csv
import gzip
import io
import json
import lzma
import uuid
import zipfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import QUICK, through_onnx, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fmstream

ROWS = 1500


def true_columns():
    random = np.random.default_rng(0)
    site, item, device = (random.integers(count, size=ROWS) for count in (8, 40, 25))
    is_new, price = random.random(ROWS) < 0.4, random.lognormal(3, 1, ROWS).round(2)
    seconds = 1_770_000_000 + random.integers(30 * 86_400, size=ROWS)
    tags = [(1 + random.permutation(30)[: random.integers(1, 6)]).tolist() for _ in site]
    odds = site % 2 + item % 3 + device % 2 + is_new - np.log(price) + np.sin(seconds / 13_751)
    return {
        "click": (random.random(ROWS) < 1 / (1 + np.exp(-odds))).astype(int).tolist(),
        "site": [f"site{n}" for n in site],
        "item_id": (item + 100).tolist(),
        "device": [uuid.UUID(int=int(n) << 100 | 0xABC) for n in device],
        "is_new": is_new.tolist(),
        "price": price.tolist(),
        "seen": seconds.tolist(),
        "tags": tags,
    }


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def joined(separator, brackets=("", "")):
    return lambda items: brackets[0] + separator.join(map(str, items)) + brackets[1]


COLUMNS = true_columns()
# For each column, the ways to write one of its values. The first is the plain one.
SPELLINGS = {
    "click": {"digit": int, "flag": bool, "float": float, "signed": lambda y: 2 * y - 1},
    "site": {"text": str, "padded": " {} ".format},
    "item_id": {"integer": int, "float": float, "text": str, "with zeros": "{}.00".format},
    "device": {"text": str, "upper case": lambda u: str(u).upper(), "uuid": lambda u: u},
    "is_new": {
        "flag": bool,
        "digit": int,
        "float": float,
        "word": str,
        "upper case": lambda flag: str(flag).upper(),
    },
    "price": {"float": float, "text": str, "dollars": "${}".format},
    "seen": {
        "timestamp": moment,
        "ISO": lambda seconds: moment(seconds).isoformat(),
        "seconds": int,
        "milliseconds": lambda seconds: seconds * 10**3,
        "nanoseconds": lambda seconds: seconds * 10**9,
    },
    "tags": {
        "bars": joined("|"),
        "list": list,
        "list of text": lambda items: [*map(str, items)],
        "printed": str,
        "JSON": lambda items: json.dumps([*map(str, items)]),
        "NumPy": joined(" ", "[]"),
        "Postgres": joined(",", "{}"),
        "spaces": joined(" "),
    },
}
PLAIN = {name: next(iter(ways)) for name, ways in SPELLINGS.items()}


def spelled(choice):
    return {name: [*map(SPELLINGS[name][way], COLUMNS[name])] for name, way in choice.items()}


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def delimited(columns, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([[*columns], *zip(*columns.values(), strict=True)])
    return text.getvalue().encode()


def zipped(columns):
    with zipfile.ZipFile("log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", delimited(columns))
    return Path("log.zip")


def json_lines(columns):
    return "".join(json.dumps(row, default=str) + "\n" for row in rows_of(columns))


def delta(columns):
    from deltalake import write_deltalake

    table = pa.table(columns | {"device": [*map(str, columns["device"])]})
    write_deltalake("delta", table, mode="overwrite", schema_mode="overwrite")
    return "delta"


def with_dictionaries(columns):
    table = pa.table(columns)
    encoded = {name: table[name].dictionary_encode() for name in ("site", "item_id")}
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | encoded)


FORMATS = {
    "Parquet": lambda columns: write("log.parquet", pa.table(columns)),
    "CSV": lambda columns: write("log.csv", delimited(columns)),
    "TSV": lambda columns: write("log.tsv", delimited(columns, delimiter="\t")),
    "semicolons": lambda columns: write("log.txt", delimited(columns, delimiter=";")),
    "gzip": lambda columns: write("log.csv.gz", gzip.compress(delimited(columns))),
    "bzip2": lambda columns: write("log.csv.bz2", bz2.compress(delimited(columns))),
    "xz": lambda columns: write("log.csv.xz", lzma.compress(delimited(columns))),
    "zip": zipped,
    "JSON Lines": lambda columns: write("log.jsonl", json_lines(columns)),
    "Delta": delta,
    "Arrow": with_dictionaries,
    "pandas": pd.DataFrame,
    "Polars": lambda columns: pl.DataFrame(columns | {"device": [*map(str, columns["device"])]}),
    "rows": rows_of,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The model of the plain table, its scores and its ONNX graph."""
    table, graph = pa.table(spelled(PLAIN)), tmp_path_factory.mktemp("plain") / "model.onnx"
    model = fmstream.train(table, **QUICK)
    model.export(graph)
    scores = model.predict(table)
    assert scores.std() > 0.1
    return model, scores, graph


def assert_alike(plain, columns, form):
    model, expected, _ = plain
    data = FORMATS[form](columns)
    twin = fmstream.train(data, **QUICK)
    found = {
        "scored": model.predict(data),
        "learned": twin.predict(pa.table(spelled(PLAIN))),
        "learned and scored": twin.predict(data),
        "one by one": [*map(model.predict_one, rows_of(columns)[:30])],
    }
    for name, scores in found.items():
        np.testing.assert_allclose(scores, expected[: len(scores)], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("form", FORMATS)
@settings(
    max_examples=6,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.fixed_dictionaries({name: st.sampled_from([*ways]) for name, ways in SPELLINGS.items()}))
def test_any_mix_of_spellings_in_each_format(plain, form, choice):
    assert_alike(plain, spelled(choice), form)


@pytest.mark.parametrize(
    ("name", "way"), [(name, way) for name, ways in SPELLINGS.items() for way in [*ways][1:]]
)
def test_each_spelling_in_every_scorer(plain, name, way):
    columns = spelled(PLAIN | {name: way})
    for form in ("Parquet", "CSV"):
        assert_alike(plain, columns, form)
    _, expected, graph = plain
    if name == "price":  # Its input is text only if it was learned from text.
        fmstream.train(FORMATS["CSV"](columns), **QUICK).export(graph := "own.onnx")
    if way == "ISO":  # A graph takes times as numbers.
        columns["seen"] = COLUMNS["seen"]
    np.testing.assert_allclose(through_onnx(graph, rows_of(columns)[:30]), expected[:30], atol=1e-5)


def test_decimals_are_their_floats(plain):
    columns = spelled(PLAIN)
    for name in ("item_id", "price"):
        columns[name] = [Decimal(f"{value:.2f}") for value in columns[name]]
    assert_alike(plain, columns, "Parquet")
