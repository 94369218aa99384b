"""Frames, streams and Python rows in their odder shapes, and kept columns on their way out."""

import os
import sys
import uuid
from datetime import date, datetime

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest
from helpers import QUICK, clicks, execute, write

import fmstream
from fmstream.errors import DataError, UsageError
from fmstream.sklearn import FMClassifier
from fmstream.sources.inputs import as_array

TABLE = clicks(300)
SITE = TABLE.schema.get_field_index("site")


def categorical():
    return pa.table(pl.from_arrow(TABLE).with_columns(pl.col("site").cast(pl.Categorical)))


def run_ends():
    return TABLE.set_column(SITE, "site", pc.run_end_encode(TABLE["site"]))


def interval():
    return pa.table(duckdb.from_arrow(TABLE).project("*, INTERVAL 1 DAY AS wait"))


@pytest.mark.parametrize("make", [categorical, run_ends, interval])
def test_odd_layouts_score_as_plain_ones(model, make):
    table, expected = pa.concat_tables([make(), make()]), np.tile(model.predict(TABLE), 2)
    np.testing.assert_array_equal(model.predict(table), expected)
    np.testing.assert_array_equal(model.predict(table.to_reader()), expected)
    np.testing.assert_allclose(model.predict_candidates({}, table), expected, rtol=1e-5)
    assert "site" in fmstream.train(table.to_reader(), **QUICK).columns


@pytest.mark.parametrize("row", [TABLE, TABLE.to_pandas()[:1], TABLE.to_pylist()[:1], [1], None])
def test_predict_one_takes_only_a_row(model, row):
    with pytest.raises(UsageError, match="one row as a dict"):
        model.predict_one(row)


def test_a_key_that_the_first_candidate_lacks(model):
    context, other = TABLE.to_pylist()[0], {"site": TABLE["site"].unique()[1].as_py()}
    expected = model.predict([context, context | other])
    np.testing.assert_allclose(model.predict_candidates(context, [{}, other]), expected, rtol=1e-5)
    del context["site"]
    with pytest.raises(DataError, match="no 'site'"):
        model.predict_candidates(context, [{}, other])


def test_a_date_does_not_cut_later_times():
    cells = as_array([date(2026, 1, 1), None, datetime(2026, 1, 1, 13)]).to_pylist()
    assert cells == [datetime(2026, 1, 1), None, datetime(2026, 1, 1, 13)]


def test_an_array_of_objects_learns_as_its_frame():
    frame, y = TABLE.drop_columns("click").to_pandas(), TABLE["click"].to_numpy()
    frame.columns = [f"x{place}" for place in range(frame.shape[1])]
    fitted = (
        FMClassifier(epochs=1, threads=1, settings={"no_tune": True}).fit(X, y).predict_proba(X)
        for X in (frame, frame.to_numpy())
    )
    np.testing.assert_array_equal(*fitted)


def test_the_estimators_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "fmstream.sklearn")
    with pytest.raises(ImportError, match="needs the 'sklearn' extra"):
        __import__("fmstream.sklearn")


def test_kernels_compile_where_numba_is_disabled(tmp_path):
    code = (
        "import numpy; from fmstream.kernels.blocks import draw_uniform;"
        "draws = numpy.zeros(4, 'f4'); draw_uniform(0, 4, 1, draws); assert draws.all()"
    )
    variables = {"NUMBA_DISABLE_JIT": "1", "FMSTREAM_CACHE_DIR": str(tmp_path / "kernels")}
    done = execute([sys.executable, "-c", code], env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert any((tmp_path / "kernels").iterdir())


@pytest.mark.parametrize("name", [None, "row"])
def test_a_pandas_index_is_no_feature(name):
    frame = TABLE.to_pandas().sample(frac=1, random_state=0).rename_axis(name)
    frame.to_parquet("a.parquet")
    frame.rename_axis(None).to_csv("a.csv")
    expected = set(TABLE.column_names) - {"click"}
    for data in ("a.parquet", "a.csv", frame, pa.table(frame)):
        assert set(fmstream.train(data, **QUICK).columns) == expected
    asked = name or "__index_level_0__"
    assert asked in fmstream.train("a.parquet", categorical=[asked], **QUICK).columns


@pytest.mark.parametrize("out", ["p.parquet", "p.csv"])
def test_kept_text_after_integers_comes_back_whole(model, out):
    for number, ids in enumerate([[None, None], [7, 8], ["007", "9"], [1, 2]]):
        write(f"log/{number}.parquet", clicks(2).append_column("id", [ids]))
    assert model.predict_to("log", out, keep=["id"]) == 8
    options = pcsv.ConvertOptions(column_types={"id": pa.string()}, strings_can_be_null=True)
    found = pcsv.read_csv(out, convert_options=options) if "csv" in out else pq.read_table(out)
    assert found["id"].to_pylist() == [None, None, "7", "8", "007", "9", "1", "2"]


def test_kept_int96_times_come_back_whole(model):
    times = [datetime(2026, 1, 1, 1, 2, 3, 456789), datetime(9999, 12, 31)]
    table = clicks(2).append_column("at", [times])
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    model.predict_to("a.parquet", "p.parquet", keep=["at"])
    assert pq.read_table("p.parquet")["at"].to_pylist() == times


def test_no_formula_is_left_in_a_csv(model):
    formulas, others = ["+1+1", "@A1", "-2*3", "\t=A1"], ["-1e-3", "-5.5", "a=b", "-"]
    model.predict_to(clicks(8).append_column("=1+1", [formulas + others]), "p.csv", keep=["=1+1"])
    assert pcsv.read_csv("p.csv")["'=1+1"].to_pylist() == [f"'{f}" for f in formulas] + others


def test_uuids_may_be_mixed_with_their_bytes_and_text():
    devices = [uuid.UUID(int=n << 100 | 0xABC) for n in range(2)]
    model = fmstream.train({"device": devices * 300, "click": [0, 1] * 300}, **QUICK)
    forms = [devices[1].bytes, devices[1], str(devices[1])]
    expected = model.predict_one({"device": devices[1]})
    assert expected > 0.6
    assert model.predict({"device": forms}) == pytest.approx([expected] * 3, abs=1e-6)


def test_joined_text_among_lists_is_refused():
    assert as_array([["a", "b"], "c"]).to_pylist() == [["a", "b"], ["c"]]
    with pytest.raises(DataError, match="mixes lists with text such as 'a;b'"):
        as_array([["a", "b"], "a;b"])
