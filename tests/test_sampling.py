"""Roles and bins stand for all the data, and a role that nobody named never stops a run."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, roles_of, run, with_column, write

import fmstream
from fmstream.errors import DataError
from fmstream.sources import dataset


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_parts_that_are_each_sorted_with_nulls_first(monkeypatch, suffix):
    monkeypatch.setattr(dataset, "WHOLE_SAMPLE_VALUES", 0)
    monkeypatch.setattr("fmstream.features.infer.planning.SAMPLE_ROWS", 4000)
    for part in range(20):
        price = np.sort(np.random.default_rng(part).random(4000))
        table = pa.table({"price": pa.array(price, mask=price < 0.2), "click": price > 0.8})
        write(f"log/{part}.{suffix}", table)
    model = fmstream.train("log", **QUICK)
    assert model.predict_one({"price": 0.7}) < 0.1 < 0.9 < model.predict_one({"price": 0.9})
    if suffix == "parquet":
        missing = fmstream.inspect("log", label="click")["columns"][1]["missing"]
        assert missing == pytest.approx(0.2, abs=0.03)


def test_version_numbers_are_ids():
    versions = ["9.0", "10.0", "11.0", "12.1", "12.10", "8.1", "7.1", "13.4", "14.2", "4.4.2"]
    table = with_column(clicks(1000), "os", versions * 100)
    assert roles_of(fmstream.inspect(table, label="click"))["os"] == "categorical"


@pytest.mark.parametrize(
    ("cell", "role"), [("1.{}", "binned"), ("2026-01-31 10:{:02}", "timestamps")]
)
def test_junk_is_missing_unless_the_user_named_the_role(monkeypatch, cell, role):
    monkeypatch.setattr("fmstream.features.infer.planning.SAMPLE_ROWS", 200)
    table = {role: [*map(cell.format, range(60))] * 100 + ["oops"], "click": [0, 1] * 3000 + [1]}
    model = fmstream.train(table, **QUICK)
    assert model.summary["rows"] == 6001
    assert model.predict_one({role: "oops"}) == model.predict_one({role: None})
    with pytest.raises(DataError, match="'oops' is not a"):
        fmstream.train(table, **{role: role}, **QUICK)


def test_a_categorical_of_integers_is_categorical():
    counts = pa.array(np.random.default_rng(0).poisson(30, 3000))
    table = pa.table({"plain": counts, "coded": counts.dictionary_encode(), "click": [0, 1] * 1500})
    table.to_pandas().to_parquet("frame.parquet")
    for data in (table, table.to_pandas(), "frame.parquet"):
        roles = roles_of(fmstream.inspect(data, label="click"))
        assert (roles["plain"], roles["coded"]) == ("binned", "categorical")


def test_a_column_that_only_later_files_have_is_reported():
    write("log/1.parquet", clicks(300))
    write("log/2.parquet", with_column(clicks(300, 1), "device", ["phone"] * 300))
    done = run("inspect", "log", "--label", "click", "--write-config", "log.toml")
    assert "'device' is in" in done.stderr
    assert roles_of(fmstream.inspect("log", config="log.toml"))["device"] == "ignored"
