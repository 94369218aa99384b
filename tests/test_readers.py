"""Every spelling of a text file gives the same rows, and no row vanishes or is made up."""

import csv
import gzip
import io
import json
import lzma
import sqlite3
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, write

import fmstream
from fmstream.config import KeptReading, Reading
from fmstream.errors import DataError
from fmstream.sources import json_lines, lines
from fmstream.sources.batch import Request, key_of
from fmstream.sources.inputs import open_data

NAMES = ["site", "title", "price", "click"]
ROWS = [[f"s{n % 7}", f"desk{n % 3}", str(n), str(n % 2)] for n in range(300)]


@pytest.fixture(params=["whole", "in chunks"])
def chunks(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(lines, "CHUNK", 700)
        monkeypatch.setattr(lines, "HEAD", 900)


def read(content, headerless=(), kept=None, **reading):
    """The rows, with None for a bad one."""
    known = ("click", *headerless)
    request = Request(
        Reading.of(threads=1, **reading), "click", known, headerless, kept or KeptReading()
    )
    with open_data(write("log", content), request) as dataset:
        keys = [key_of(name) for name in headerless or dataset.first.names]
        return [
            None if row in batch.faults else [batch.columns[key][row].as_py() for key in keys]
            for batch in dataset.map(keys, lambda batch: batch)
            for row in range(batch.rows)
        ]


def joined(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([NAMES, *rows])
    return text.getvalue()


def titled(titles):
    return [[row[0], titles.get(n, row[1]), *row[2:]] for n, row in enumerate(ROWS)]


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


CLEAN = joined([NAMES, *ROWS])
BARE = [
    {5: '"Best buy', 250: 'Monitor 27"'},
    {100: '"Best', 101: '27"'},
    {100: '"Best'},
    {299: '"a'},
]


@pytest.mark.parametrize("separator", "\t|;")
@pytest.mark.parametrize("titles", BARE)
def test_bare_quotes_are_characters(titles, separator, chunks):
    assert read(joined([NAMES, *titled(titles)], separator)) == titled(titles)


@pytest.mark.parametrize("titles", BARE)
def test_among_commas_an_open_quote_costs_its_own_line(titles, chunks):
    text, rows = joined([NAMES, *titled(titles)]), titled(titles)
    assert read(text, quotes="none") == rows
    assert read(text) == [None if row[1][0] == '"' else row for row in rows]


def test_a_cell_may_hold_lines_and_with_the_flag_even_rows(chunks):
    rows = titled(dict.fromkeys(range(0, 300, 9), "1 Main St, Apt 4, rear\nSpringfield, IL"))
    assert read(written(rows)) == rows
    rows = titled({7: "a,1,0\ns1,b"})
    assert read(written(rows), quotes="doubled") == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
def test_backslashes_escape(quoting, chunks):
    rows = titled({1: 'TV 40", black', 2: 'a "b"', 3: "C:\\", 200: 'TV 40"'})
    assert read(written(rows, doublequote=False, escapechar="\\", quoting=quoting)) == rows


def test_a_late_escape_is_read_and_a_path_is_no_escape(chunks):
    rows = titled({280: 'TV 40", black'})
    assert read(written(rows, doublequote=False, escapechar="\\")) == rows
    rows = titled({1: "C:\\", 2: "a,b\\", 3: '{"a": "x\\"y"}'})
    assert read(written(rows)) == rows


@pytest.mark.parametrize("separator", [" ", "   ", "\x01", "^", "~", ":", "::"])
def test_other_separators(separator, chunks):
    assert read(joined([NAMES, *ROWS], separator)) == ROWS
    assert read(joined(ROWS, separator), columns=NAMES) == ROWS


def test_spaces_may_align_cells_or_stand_around_empty_and_quoted_ones(chunks):
    assert read(joined([[cell.rjust(8) for cell in row] for row in [NAMES, *ROWS]], "")) == ROWS
    rows = titled({3: None, 4: "big desk", 200: None})
    assert read(written(rows, delimiter=" ")) == rows


@pytest.mark.parametrize(
    "header", [joined([NAMES]), joined([NAMES]).upper(), '\ufeff"site",title,price,click\n']
)
def test_a_header_is_no_row_wherever_it_stands(header, chunks):
    text = joined(ROWS[:10]) + header + joined(ROWS[10:]) + header
    assert read(joined([NAMES]) + text) == ROWS
    assert read(text, columns=NAMES) == ROWS
    assert read(text, headerless=tuple(NAMES)) == ROWS
    assert read(header + text, headerless=tuple(NAMES)) == ROWS


def test_a_header_with_other_names_is_no_row_either():
    assert read(CLEAN + CLEAN, headerless=("c0", "c1", "c2", "click")) == ROWS + ROWS
    rows = titled({0: "title"})
    assert read(joined(rows), headerless=tuple(NAMES)) == rows


def test_a_second_header_in_another_order_stops():
    with pytest.raises(DataError, match="another order"):
        read(CLEAN + joined([NAMES[::-1]]))


PACKED = {
    "zip": zipped({"logs/log.csv": CLEAN, "__MACOSX/._log.csv": "x"}),
    "xz": lzma.compress(CLEAN.encode()),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
}


@pytest.mark.parametrize("codec", PACKED)
def test_compressions(codec, chunks):
    assert read(PACKED[codec]) == ROWS
    with pytest.raises(DataError, match="log cannot be read"):
        read(PACKED[codec][:-40])


def test_json_keys_and_types_may_change(chunks, monkeypatch):
    monkeypatch.setattr(json_lines, "SURVEYED", 1 << 20)
    records = [{"click": n % 2, "day": "2026-01-01", "user": {"id": n}} for n in range(300)]
    records[200] = {"click": 0, "user": {"id": "guest"}, "late": [1, 2]}
    records[250]["user"] = {"id": 2**64 - 1}
    records[280]["user"] = None
    text = "".join(json.dumps(record) + "\n" for record in records) + '\n{"click": 1,\nnull\n'
    rows = read(gzip.compress(text.encode()))
    assert rows[300:] == [None, None]
    assert [str(row[2]) for row in rows[:300]] == [
        str((r["user"] or {}).get("id")) for r in records
    ]
    assert (rows[0][1], rows[0][3], rows[200][1], rows[200][3]) == (
        "2026-01-01",
        None,
        None,
        [1, 2],
    )


def test_json_objects_of_numbers_with_varied_keys_are_maps():
    text = '{"click": 1, "f": {"a": 1}}\n{"click": 0, "f": {"b": 0.5}}'
    assert read(text) == [[1, [("a", 1.0)]], [0, [("b", 0.5)]]]


def test_json_lines_score_as_the_table_does(model):
    table = clicks(200)
    write("log", "".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    np.testing.assert_array_equal(model.predict("log"), model.predict(table))


def test_files_that_are_not_read_are_named():
    sqlite3.connect("db").execute("create table t (a)").connection.close()
    with tarfile.open("tar", "w:gz") as archive:
        archive.add("db")
    with pa.ipc.new_file("arrow", clicks(5).schema) as writer:
        writer.write(clicks(5))
    for content, kind in [
        (Path("db").read_bytes(), "SQLite"),
        (Path("tar").read_bytes(), "tar archive"),
        (Path("arrow").read_bytes(), "Feather"),
        (zipped({"xl/workbook.xml": ""}), "Excel"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "of 2 files"),
        (b"ORC\x11\0\0", "ORC"),
        (b"Obj\x01\x04", "Avro"),
        ('[{"click": 1}]', "JSON array"),
    ]:
        with pytest.raises(DataError, match=f"log is .*{kind}"):
            read(content)
    assert read("ORCID,click\na,1\n") == [["a", "1"]]


def test_no_encoding_is_guessed():
    with pytest.raises(DataError, match="--encoding") as error:
        read("城市,click\n北京,1\n".encode("gbk"))
    assert "cp1252" not in str(error.value)


def test_a_format_is_named_by_a_flag_or_kept_by_the_model():
    text = '{"a":1},click\nx,1\n'
    assert read(text, format="csv") == [["x", "1"]]
    assert read(text, kept=KeptReading(format="csv")) == [["x", "1"]]
    assert read(CLEAN, tuple(NAMES), KeptReading(format="jsonl")) == ROWS


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_the_model_keeps_its_reading_options_and_still_reads_a_clean_file(encoding):
    rows = [NAMES, *([f"北{n % 2}", *row[1:]] for n, row in enumerate(ROWS))]
    odd = write("odd", joined(rows, "#").encode(encoding))
    fmstream.train(odd, "first", separator="#", encoding=encoding, **QUICK)
    model = fmstream.train(odd, "second", warm_start="first")
    expected = model.predict([dict(zip(NAMES, row, strict=True)) for row in rows[1:]])
    np.testing.assert_array_equal(model.predict(odd), expected)
    np.testing.assert_array_equal(model.predict(write("clean", joined(rows).encode())), expected)
    other = write("other", joined(rows, "!").encode("big5"))
    np.testing.assert_array_equal(model.predict(other, separator="!", encoding="big5"), expected)
