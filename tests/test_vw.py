"""Vowpal Wabbit's text, against a plain parser; and the weights and long ids of libsvm."""

import math
import re
from unittest import mock

import numpy as np
import pytest
from helpers import QUICK, weights_of, write
from hypothesis import given, settings
from hypothesis import strategies as st

import fmstream
from fmstream.config import Reading
from fmstream.errors import DataError
from fmstream.features.infer import planning
from fmstream.sources import lines
from fmstream.sources.batch import Request, key_of
from fmstream.sources.inputs import open_data
from fmstream.sources.vw import VwReader

SETTINGS = QUICK | {"label": "label", "model": "linear"}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def read(content, chunk=lines.CHUNK):
    """The rows as dicts, with None for a bad one, and the rows' weights."""
    with (
        mock.patch.multiple(lines, CHUNK=chunk),
        open_data(write("log", content), Request(Reading(threads=1))) as dataset,
    ):
        keys, rows, weights = [*map(key_of, dataset.survey.names)], [], []
        for batch in dataset.map(keys, lambda batch: batch):
            for column in batch.columns.values():
                column.validate(full=True)
            cells = zip(*(batch.columns[key].to_pylist() for key in keys), strict=True)
            for place, row in enumerate(cells):
                rows.append(None if place in batch.faults else dict(zip(keys, row, strict=True)))
            weights += batch.weights.tolist()
    return rows, weights


def number(text):
    if not NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def plainly_parsed(line):
    """Raises ValueError for a bad line."""
    header, first, *others = line.split("|")
    words, tag = header.split(), None
    if words and (words[-1][0] == "'" or not header[-1].isspace()):
        tag = words.pop().removeprefix("'") or None
    numbers = [*map(number, words)]
    label, weight, base = numbers + [None, 1, 0][len(numbers) :]
    if weight < 0 or base:
        raise ValueError(line)
    row = {"label": label, "weight": weight, "tag": tag}
    for part in (first, *others):
        head, *features = re.split(r"\s+", part)
        namespace, colon, scale = head.partition(":")
        scale, unnamed = number(scale) if colon else 1, 0
        for word in filter(None, features):
            name, colon, text = word.partition(":")
            if not colon:
                value = 1
            elif text.lower() == "nan":
                value = 0
            elif not text or NUMBER.match(text):
                value = number(text)
            else:
                name, value = word, 1
            if not name:
                name, unnamed = str(unnamed), unnamed + 1
            row.setdefault(namespace or "features", []).append((name, value * scale))
    return row


NAMES = st.text("abé'=_7", max_size=19)
VALUES = st.sampled_from(["", "", "", "", ":2", ":-.5", ":+1.5e-2", ":0", ":paris", ":NaN", ":x:y"])
FEATURES = st.tuples(st.sampled_from([" ", " ", "  ", "\t"]), NAMES, VALUES).map("".join)
PARTS = st.tuples(
    st.sampled_from(["|", "|a", " |a", "|b:2", "|eight_ch", "|eight_ch2:-.5", "|:3", "|é"]),
    st.lists(FEATURES, max_size=14).map("".join),
    st.sampled_from([""] * 20 + [" ", " a:", " a:1x", "|a:x", " a:1e999"]),
).map("".join)
HEADERS = st.sampled_from(
    ["", " ", "1 ", "-1 ", "0.25 2 ", "1 t", "1 2 't ", "'t ", "t", "7", "1 1 0 '", "1\t3\t"]
) | st.sampled_from(["1 ", "x ", "1 -2 ", "1 1 5 ", "1 1 0 0 ", "'t 1 ", "1 t "])
LINES = st.tuples(HEADERS, st.lists(PARTS, max_size=4).map("".join)).map("".join)


@settings(max_examples=200)
@given(
    st.lists(LINES, max_size=6), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([9, 999])
)
def test_the_kernel_agrees_with_a_plain_parser(drawn, ending, chunk):
    drawn = ["1 |a x"] * 20 + drawn
    with mock.patch.object(lines, "HEAD", 150):
        rows, _ = read(ending.join(drawn), chunk)
    for line, row in zip(filter(str.strip, drawn), rows, strict=True):
        try:
            expected = plainly_parsed(line)
        except ValueError:
            assert row is None, line
            continue
        assert {key for key, cell in row.items() if isinstance(cell, list) and cell} <= {*expected}
        for key, cell in expected.items():
            if isinstance(cell, list):
                assert [name for name, _ in row[key]] == [name for name, _ in cell]
                assert [x for _, x in row[key]] == pytest.approx([x for _, x in cell])
            else:
                assert row[key] == cell


@given(st.lists(st.sampled_from([*b"||::  \n\r'1.e-a\0\xff"]), max_size=80).map(bytes))
def test_any_bytes_give_valid_columns(body):
    rows, weights = read(b"1 |a x\n" * 20 + body)
    assert len(rows) == len(weights) >= 20


def test_vw_text_trains_as_its_table_does():
    numbers = range(400)
    table = {
        "label": [int(n % 7 < 3) for n in numbers],
        "w": [1 + n % 3 for n in numbers],
        "user": [{f"u{n % 7}": 1.0} for n in numbers],
        "ad": [{f"a{n % 5}": 0.5, "price": n % 4 / 2} for n in numbers],
    }
    text = "".join(
        f"{2 * y - 1} {1 + n % 3} row{n}|user u{n % 7} |ad:0.5 a{n % 5} price:{n % 4}\n"
        for n, y in enumerate(table["label"])
    )
    fmstream.train(table, "table", weight="w", **SETTINGS)
    model = fmstream.train(write("a.txt", text), "vw", **SETTINGS)
    assert sorted(model.columns) == ["ad", "user"]
    assert weights_of("vw") == weights_of("table")
    fmstream.train("a.txt", "named", weight="weight", **SETTINGS)
    assert weights_of("named") == weights_of("table")
    unlabelled = write("b.txt", re.sub(r"(?m)^\S+ \S+ ", "", text))
    assert list(model.predict(unlabelled)) == list(model.predict(table))
    with pytest.raises(DataError, match="has no column"):
        model.predict(write("c.txt", "1 |other x\n"))


def test_bad_lines_are_named_and_counted():
    path = write("a.vw", "1 |a x\r\n0 |a y\n\n" * 30 + "1 |a x:1,5\n1 -2 |a x\n")
    with pytest.raises(DataError, match="line 91: what follows the ':' of a feature"):
        fmstream.train(path, **SETTINGS)
    with pytest.raises(DataError, match="More than 1 bad rows"):
        fmstream.train(path, skip_bad_rows=1, **SETTINGS)
    assert fmstream.train(path, skip_bad_rows=2, **SETTINGS).columns == ["a"]


def test_namespaces_and_fields_of_later_lines_and_files_are_learned():
    write("vw/1.vw", "1 |a x\n-1 |a y\n" * 20_000 + "1 |late x\n")
    write("vw/2.vw", "1 |other x\n")
    model = fmstream.train("vw", **SETTINGS)
    assert sorted(model.columns) == ["a", "late", "other"]
    write("ffm/1.ffm", "1 0:1:1\n0 0:2:1\n" * 20_000 + "1 2:1:1\n")
    write("ffm/2.ffm", "1 0:1:1 1:5:1\n")
    assert sorted(fmstream.train("ffm", **SETTINGS).columns) == ["field_0", "field_1", "field_2"]


def test_a_namespace_that_always_holds_one_id_is_categorical(monkeypatch):
    monkeypatch.setattr(planning, "LONE_ID_ROWS", 100)
    rows = [{"label": n % 2, "a": f"x{n % 6}" if n % 5 else None} for n in range(200)]
    text = "".join(f"{row['label']} |a {row['a'] or ''} |b y |c y |d y |e y\n" for row in rows)
    model = fmstream.train(write("a.vw", text + "1 |b y z |c y:2 |d y |d z |e:2 y\n"), **SETTINGS)
    scores = model.predict(write("b.vw", "|a x1\n|a x2\n|a\n"))
    table = {"a": ["x1", "x2", None], **{name: [None] * 3 for name in "bcde"}}
    assert list(scores) == list(model.predict(table))
    assert scores[0] > scores[2] > scores[1]
    assert len(model.predict(write("c.vw", "|b y z |c y:2 |d y z |e y:2\n"))) == 1
    for crowded in ("x1 x2", "x1:2"):
        with pytest.raises(DataError, match=r"line 2, column 'a'.*--sparse"):
            model.predict(write("d.vw", f"|a x1\n|a {crowded}\n"))


def test_fractional_labels_are_amounts_unless_a_flag_says_otherwise():
    path = write("a.vw", "2.5 |a x\n7.5 |a y\n" * 500)
    low, high = fmstream.train(path, **SETTINGS).predict(path)[:2]
    assert 1 < low < high
    with pytest.raises(DataError, match="is not 0, 1 or -1"):
        fmstream.train(path, loss="logistic", **SETTINGS)


def test_a_later_run_names_the_namespaces_that_it_leaves_out(caplog):
    fmstream.train(write("a.vw", "1 |a x\n0 |a y\n" * 50), "first", **SETTINGS)
    later = write("b.vw", "1 |a x |new z\n0 |a y\n" * 50)
    fmstream.train(later, warm_start="first")
    assert "left out: new." in caplog.text
    assert sorted(fmstream.train(later, warm_start="first", sparse="new").columns) == ["a", "new"]


def test_format_names_a_file_that_starts_badly():
    path = write("a.txt", "cut short\n" + "1 |a x\n0 |a y\n" * 50)
    assert fmstream.train(path, format="vw", skip_bad_rows=1, **SETTINGS).columns == ["a"]


def test_namespaces_stay_apart_from_each_other_and_from_the_label():
    (row,), _ = read("1 t|a x |A y |label z | v |features w\n")
    cells = {key: cell[0][0] if isinstance(cell, list) else cell for key, cell in row.items()}
    assert cells == {
        **{"label": 1, "weight": 1, "tag": "t", "a": "x", "|^a": "y", "|label": "z"},
        **{"features": "v", "|features": "w"},
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 | a b\n-1 | c", True),
        ("\ufeff0.5 1 PFF/2009|T PFF |f t1:-0.02\n", True),
        ("|f a b\n|g c\n", True),
        ("'id1 |f a\n'id2 |f b\n", True),
        ("id1|f a\nid2|f b\n", True),
        ("click|site|ad\n1|a b|c\n", False),
        ("id|user name\n1|Jo Doe\n2|Al Roe\n", False),
        ("click | site\n1 | a\n0 | b\n", False),
        ("1|2|3\n0|4|5\n", False),
        ("1,a|b c\n0,d|e f\n", False),
        ("1 3:0.5 # a|b c\n", False),
    ],
)
def test_recognition(text, expected):
    assert VwReader.recognises(None, text.encode()) == expected


@pytest.mark.parametrize(
    ("text", "labels", "weights"),
    [
        ("1:2 5:1\n-1:0.5 6:1\n", [1, -1], [2, 0.5]),
        ("-1:2 qid:3 5:1\n1:3 qid:3 6:1\n", [-1, 1], [2, 3]),
        ("1:2 5:1\n0:0.5 6:1\n", [1, 0], [2, 0.5]),
        ("1 5:1\n0:3 6:1\n", [1, 0], [1, 3]),
        ("4:2 1:1\n3:1 6:1\n", [4, 3], [2, 1]),
        ("1:2 0:5:1\n0 0:6:1\n", [1, 0], [2, 1]),
        ("1:2 5:1\n3:0.5 6:1\n", [None, None], [1, 1]),
        ("1:0.3 2:1\n1:0.5 2:3\n", [None, None], [1, 1]),
    ],
)
def test_a_weight_after_a_label_is_no_feature(text, labels, weights):
    rows, found = read(text)
    assert ([row["label"] for row in rows], found) == (labels, weights)
    assert {len([*row.values()][1]) for row in rows} == {2 if labels[0] is None else 1}


def test_libsvm_ids_have_64_bits():
    ids = [2**63 - 1, 2**63, 10**19, 2**64 - 1]
    rows, _ = read("".join(f"1 {n}:1\n" for n in [*ids, 2**64, 2**64 + 10**19, 10**20]))
    assert [row and row["features"][0][0] for row in rows] == [*ids, None, None, None]
    text = "".join(f"{n % 2} {ids[n % 4]}:1\n" for n in range(200))
    model = fmstream.train(write("a.svm", text), **SETTINGS)
    scores = model.predict([{"features": {str(n): 1.0}} for n in ids])
    np.testing.assert_array_equal(scores, model.predict("a.svm")[:4])
    assert scores[0] < scores[1]
