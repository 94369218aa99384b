import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import QUICK, clicks, run, run_json, write

import fmstream


def test_the_planted_pair_matters_most(model_folder, log):
    report = run_json("explain", model_folder, log)
    assert set(report["pairs"][0]["columns"]) == {"site", "ad"}
    assert "ad x site" in run("explain", model_folder, log).stdout


@pytest.mark.parametrize("kind", ["fm", "linear", "poly2", "fwfm", "ffm"])
def test_a_rows_contributions_add_up_under_their_real_names(kind):
    table = clicks(2000)
    report = fmstream.train(
        table, model=kind, rank=None if kind in ("linear", "poly2") else 3, **QUICK
    ).explain(table, row=5)
    parts = report["contributions"]
    total = report["bias"] + sum(part["contribution"] for part in parts)
    assert total == pytest.approx(report["score"], abs=1e-5)
    assert [f"site={table['site'][5]}"] in [part["features"] for part in parts]


def test_the_report_is_one_page_in_which_names_stay_text():
    hostile = "<script>$x^$ & </svg>"
    table = clicks(3000).rename_columns([hostile, "ad", "user_id", "price", "click"])
    fmstream.train(table, "out", **QUICK | {"holdout": 0.2})
    run("report", "out", "--out", "page.html")
    page = Path("page.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    figures = [base64.b64decode(source.split("base64,")[1]) for source in sources]
    assert len(figures) == 7
    assert any(hostile in "".join(ElementTree.fromstring(svg).itertext()) for svg in figures)


def test_a_stores_report_shows_its_quality_over_time():
    for day in (1, 2):
        write(f"log/2026-01-0{day}.parquet", clicks(2000, day))
        fmstream.update("log", "store", label="click", settle="0s", no_tune=True)
    for data in (None, "log"):
        fmstream.load("store").report("page.html", data)
        assert "Quality over time" in Path("page.html").read_text()
