"""Whatever bytes a text file holds, reading gives whole batches or a clear error."""

import csv
import gzip
import io
from unittest import mock

import pyarrow as pa
import pytest
from helpers import write
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fmstream.config import Reading
from fmstream.errors import FmstreamError
from fmstream.sources import lines
from fmstream.sources.batch import Batch, Request, key_of
from fmstream.sources.inputs import open_data

STARTS = {
    "anything": b"",
    "one column": b"a\n1\n",
    "csv": b"a,click\n1,0\n",
    "tsv": b"a\tb\tclick\r\n",
    "spaces": b"a b  click\n1 2 0\n",
    "json": b'{"a":1,"click":0}\n',
    "libsvm": b"1 3:0.5\n",
    "libffm": b"1 0:3:0.5 1:4:1\n",
}
# Bytes that are drawn evenly seldom mean anything to a parser.
TOKENS = [bytes([byte]) for byte in b'\n\n\r\r,,""  \t;|::#.-+e019aq\0\xff']
TOKENS += [b"\r\n", b"\xef\xbb\xbf", b" 1:2", b" 1:2:3", b"qid:", b"9" * 19, b"click", b"\xc3\xa9"]
TOKENS += [b"\\", b'\\"', b'{"a":', b"}\n", b"[", b"]", b"null"]
BODIES = st.lists(st.sampled_from(TOKENS) | st.binary(max_size=3), max_size=60).map(b"".join)
CHUNKS = st.sampled_from([1, 7, 30, lines.CHUNK])


def read(content, chunk=lines.CHUNK, label=None, **reading):
    """Every batch of the file, and then those of a sample."""
    request = Request(Reading(threads=1, **reading), label)
    with (
        mock.patch.multiple(lines, CHUNK=chunk, HEAD=min(lines.HEAD, chunk + 3)),
        open_data(write("log", content), request) as dataset,
    ):
        keys = [key_of(name) for name in dataset.first.names]
        whole = list(dataset.map(keys, lambda batch: batch))
        return whole, [load() for load in dataset.first.spots(keys, [0.1, 0.6], 2)]


@pytest.mark.parametrize("start", STARTS)
@settings(max_examples=300)
@given(
    body=BODIES,
    chunk=CHUNKS,
    pack=st.sampled_from([bytes, bytes, gzip.compress]),
    options=st.sampled_from([{}, {"label": "click"}, {"no_header": True}, {"encoding": "cp1252"}]),
)
def test_any_bytes_give_whole_batches_or_a_clear_error(start, body, chunk, pack, options):
    batches = []
    try:
        whole, spots = read(pack(STARTS[start] + body), chunk, **options)
        batches = whole + spots
    except FmstreamError as error:
        message = str(error)
        assert "cells for" not in message, "the tokenizers disagree"
    for batch in batches:
        assert set(batch.faults) <= set(range(batch.rows))
        assert all(batch.locate(row).startswith("log, ") for row in range(batch.rows))
        for column in batch.columns.values():
            assert len(column) == batch.rows
            column.validate(full=True)


@pytest.mark.parametrize("width", [1, 2])
@given(
    rows=st.lists(
        st.tuples(st.text('ab,"\r\n', max_size=3), st.sampled_from(["\n", "\r", "\r\n"]))
    ),
    chunk=CHUNKS,
)
@example(rows=[("a", "\n")] * 40 + [("b", "\r")] * 2000, chunk=lines.CHUNK)
def test_line_ends_may_be_mixed(width, rows, chunk):
    text = io.StringIO()
    for cell, ending in [("_", "\n"), *rows]:
        csv.writer(text, lineterminator="\r\n").writerow([f"x{cell}y{n}" for n in range(width)])
        text.seek(text.tell() - 2)
        text.write(ending)
        text.truncate()
    batches, _ = read(text.getvalue(), chunk, separator=",")
    found = [cell for batch in batches for cell in batch.columns["x_y0"].to_pylist()]
    assert found == [f"x{cell}y0" for cell, _ in rows]


def test_a_batch_refuses_a_column_of_another_length():
    with pytest.raises(FmstreamError, match="column 'a' has 3 cells for 2 rows"):
        Batch({"a": pa.array([1, 2, 3])}, 2, str)
