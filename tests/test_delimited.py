"""Text files as people save them give the scores of a clean one, or an error that says why."""

import bz2
import gzip

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, clicks, roles_of, weights_of, write

import fmstream
from fmstream.errors import DataError
from fmstream.sources import lines

TABLE = clicks(400)
ROWS = [
    TABLE.column_names,
    *([("" if cell is None else str(cell)) for cell in row.values()] for row in TABLE.to_pylist()),
]


def joined(separator=",", newline="\n", cell=str, rows=ROWS):
    return "".join(separator.join(map(cell, row)) + newline for row in rows)


CLEAN = joined()
FORMS = {
    "tabs": joined("\t"),
    "pipes": joined("|"),
    "decimal commas": joined(";", cell=lambda text: text.replace(".", ",")),
    "crlf and mark": "\ufeff" + joined(newline="\r\n"),
    "cr": joined(newline="\r"),
    "quotes": joined(cell='"{}"'.format),
    "padding": joined(", "),
    "padded quotes": joined(", ", cell='"{}"'.format),
    "empty rows": joined(newline="\n\n") + ",,,,\n",
    "title": "Clicks, week 1\n\n" + CLEAN,
    "upper-case names": joined(rows=[[name.upper() for name in ROWS[0]], *ROWS[1:]]),
    "no last newline": CLEAN.rstrip("\n"),
    "index column": joined(rows=[[n or "", *row] for n, row in enumerate(ROWS)]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_and_scores_as_parquet_does(form):
    expected = fmstream.train(TABLE, "table", **QUICK)
    found = fmstream.train(write("log", FORMS[form]), "text", **QUICK)
    assert weights_of("text") == weights_of("table")
    np.testing.assert_array_equal(found.predict("log"), expected.predict(TABLE))


def test_another_encoding_is_refused_until_it_is_named(model):
    write("log.csv", CLEAN.encode("utf-16"))
    with pytest.raises(DataError, match="--encoding"):
        model.predict("log.csv")
    np.testing.assert_array_equal(model.predict("log.csv", encoding="utf-16"), model.predict(TABLE))


def test_without_a_header_and_then_without_the_label():
    write("log.tsv", joined("\t", rows=ROWS[1:]))
    with pytest.raises(DataError, match="--no-header"):
        fmstream.train("log.tsv", **QUICK)
    model = fmstream.train("log.tsv", columns=ROWS[0], **QUICK)
    write("new.tsv", joined("\t", rows=[row[:-1] for row in ROWS[1:]]))
    np.testing.assert_array_equal(model.predict("new.tsv"), model.predict(TABLE))


def test_quoted_newlines_across_chunks(model, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK", 1000)
    monkeypatch.setattr(lines, "HEAD", 2000)
    write("log.csv", joined(rows=[[*row, '"a\nb, ""c""\nd"'] for row in ROWS]))
    np.testing.assert_array_equal(model.predict("log.csv"), model.predict(TABLE))


def with_line(line):
    rows = CLEAN.encode().split(b"\n")
    return b"\n".join([*rows[:200], line, *rows[200:]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (with_line(b"site1,ad1,3"), "line 201: 3 cells where 5 are expected: column 'price'"),
        (with_line(b"site1,ad1,3,1.5,1,9"), "line 201: 6 cells"),
        (with_line(b"sit\xe9,ad1,3,1.5,1"), "line 201: not UTF-8"),
        (with_line(b'"site1,ad1,3,1.5,1'), "line 201: a quote is left open"),
        (with_line(b"site1,ad1,3,cheap,1"), "line 201, column 'price': 'cheap' is not a number"),
        (with_line(b"site1,ad1,3,1.5,"), "line 201, column 'click': an empty cell is missing"),
        (joined(rows=ROWS[:1]), "has no rows"),
        (b"", "is empty"),
        ("a,A,click\n1,2,0\n", "two columns named 'a'"),
        (FORMS["gzip"][:-200], "cannot be read"),
        (",".join(["click", *map(str, range(10_001))]) + "\n", "the limit is 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 70 else "",
)
def test_bad_input_names_the_file_and_the_cause(content, cause):
    named = {"binned": "price"} if "cheap" in cause else {}
    with pytest.raises(DataError, match=f"log.csv.*{cause}"):
        fmstream.train(write("log.csv", content), **named, **QUICK)


def test_skipping_is_counted_and_capped_and_never_shifts_a_row():
    write("log.csv", with_line(b"ragged\nsite1,ad1,3,cheap,1"))
    model = fmstream.train("log.csv", skip_bad_rows=2, binned="price", **QUICK)
    assert model.summary["skipped_rows"] == 2
    with pytest.raises(DataError, match="More than 1 bad rows"):
        fmstream.train("log.csv", skip_bad_rows=1, binned="price", **QUICK)
    expected = np.insert(model.predict(TABLE), 199, [np.nan, np.nan])
    np.testing.assert_array_equal(model.predict("log.csv", skip_bad_rows=2), expected)


@pytest.mark.parametrize("first", ["1", ""])
def test_a_column_that_turns_to_text_after_a_million_rows(first):
    write("log.csv", "kind,click\n" + f"{first},0\n{first},1\n" * 500_000 + "A,1\n" * 30)
    model = fmstream.train("log.csv", **QUICK)
    assert model.predict_one({"kind": "A"}) > model.predict_one({"kind": first}) + 0.1


def test_a_comma_that_could_be_either_mark_is_a_question():
    write(
        "log.csv", "cost;click\n" + "".join(f"{n % 9 + 1},{n};{n % 2}\n" for n in range(100, 900))
    )
    with pytest.raises(DataError, match=r"ambiguous.*--decimal"):
        fmstream.train("log.csv", **QUICK)
    assert roles_of(fmstream.inspect("log.csv", label="click", decimal=","))["cost"] == "binned"


def test_tags_joined_in_one_cell_are_a_list():
    lists = [[f"t{(n * k) % 11}" for k in range(1, 2 + n % 3)] for n in range(600)]
    labels = [n % 2 for n in range(600)]
    fmstream.train({"tags": lists, "click": labels}, "lists", **QUICK)
    fmstream.train({"tags": [*map("|".join, lists)], "click": labels}, "joined", **QUICK)
    assert weights_of("lists") == weights_of("joined")


@pytest.mark.parametrize("spelling", ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p"])
def test_spellings_of_a_time_give_the_same_hour_and_weekday(spelling):
    times = (np.datetime64("2026-03-01", "s") + np.arange(700) * 3600).tolist()
    labels = [int(time.hour > 15) for time in times]
    fmstream.train({"at": times, "click": labels}, "typed", **QUICK)
    fmstream.train({"at": [t.strftime(spelling) for t in times], "click": labels}, "text", **QUICK)
    assert weights_of("typed") == weights_of("text")


@pytest.mark.parametrize("cell", ["46082.25", 14102100])
def test_a_number_that_is_no_unix_time_is_not_taken_for_one(cell):
    with pytest.raises(DataError, match="too small for a Unix time"):
        fmstream.train({"at": [cell] * 10, "click": [0, 1] * 5}, timestamps="at", **QUICK)


def test_a_date_that_could_be_either_way_round_is_a_question():
    with pytest.raises(DataError, match="day or month first"):
        fmstream.train({"at": ["01/02/2026", "03/04/2026"] * 50, "click": [0, 1] * 50}, **QUICK)


def test_libsvm_and_libffm_are_maps():
    maps = [{n % 7: 1.0, 7 + n % 5: 0.25 * (n % 4 + 1)} for n in range(300)]
    labels = [int(n % 7 < 3) for n in range(300)]
    settings = QUICK | {"label": "label"}

    def text(entry):
        cells = (" ".join(entry(*item) for item in row.items()) for row in maps)
        return "".join(f"{2 * y - 1:+} {row}\n" for y, row in zip(labels, cells, strict=True))

    fmstream.train({"features": maps, "label": labels}, "map", **settings)
    fmstream.train(write("a.svm", "\ufeff" + text("{}:{}".format)), "svm", **settings)
    assert weights_of("svm") == weights_of("map")
    ffm = write("a.ffm", text(lambda index, x: f"{int(index >= 7)}:{index}:{x:e}"))
    assert fmstream.train(ffm, **settings).columns == ["field_0", "field_1"]
    with pytest.raises(DataError, match="line 301: not 'label index:value"):
        fmstream.train(write("b.svm", text("{}:{}".format) + "1 3:x\n"), **settings)
