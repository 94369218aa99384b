"""Memory follows what is being read: not a file's size on disk, nor its highest field."""

import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from helpers import QUICK, execute

import fmstream
from fmstream.config import Reading
from fmstream.sources.batch import BATCH_BYTES, Request
from fmstream.sources.inputs import fingerprint, open_data
from fmstream.sources.listing import DataFile

REQUEST = Request(Reading(threads=2))
READ = """
import sys
from fmstream.config import Reading
from fmstream.sources.batch import Request
from fmstream.sources.inputs import open_data
with open_data(sys.argv[1], Request(Reading(threads=2))) as dataset:
    keys = dataset.first.names
    assert dataset.sample(keys, 60_000)[0]
    print(sum(dataset.map(keys, lambda batch: batch.rows)))
"""
# A child's peak starts from its parent's, so the parent must be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
MARGIN = 600e6  # Bytes above the peak on a few rows.


def rows_and_peak(path):
    done = execute([sys.executable, "-c", MEASURE, READ, path])
    assert done.returncode == 0, done.stderr
    rows, peak = map(int, done.stdout.split())
    return rows, peak * (1 if sys.platform == "darwin" else 1024)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    (folder / "a.csv").write_text("a,b\n1,2\n")
    (folder / "a.ffm").write_text("1 0:1:1\n")
    for name in ("a.csv", "a.ffm", "a.csv"):  # The first two may compile kernels.
        peak = rows_and_peak(folder / name)[1]
    return peak


def compressed(path, codec, blocks):
    with pa.output_stream(path, compression=codec) as stream:
        stream.write(b"click,page\n")
        for _ in range(blocks):
            stream.write((b"1," + b"x" * 97 + b"\n") * 10_000)
    return blocks * 10_000


def one_csv(folder):
    return compressed(folder / "a.csv.zst", "zstd", 400)


def many_csvs(folder):
    return sum(compressed(folder / f"{n}.csv.zst", "zstd", 10) for n in range(40))


def constant_numbers(folder):
    table = pa.table({f"c{n}": np.zeros(1_000_000) for n in range(10)})
    pq.write_table(pa.concat_tables([table] * 5), folder / "a.parquet")
    return 5_000_000


def repeated_texts(folder):
    rows = pa.array([["x" * 10_000]] * 1000)
    pq.write_table(pa.table({"tags": pa.chunked_array([rows] * 100)}), folder / "a.parquet")
    return 100_000


def distant_fields(folder):
    (folder / "a.ffm").write_text("1 0:1:1 2000:2:1\n" * 200_000)
    return 200_000


def long_lists(folder):
    lists = pa.array([[1, 2]] * 50_000 + [range(100_000)] + [[3]] * 50_000, pa.list_(pa.int64()))
    pq.write_table(pa.table({f"c{n}": lists for n in range(10)}), folder / "a.parquet")
    return 100_001


def long_line(folder):
    long = ",".join([" ".join(map(str, range(100_000)))] * 10)
    short = (",".join(["1 2"] * 10) + "\n") * 50_000
    (folder / "a.csv").write_text(f"{','.join('abcdefghij')}\n{long}\n{short}{long}\n{short}")
    return 100_002


@pytest.mark.parametrize(
    "write",
    [one_csv, many_csvs, constant_numbers, repeated_texts, distant_fields, long_lists, long_line],
)
def test_reading_and_sampling_take_bounded_memory(write, baseline, tmp_path):
    (folder := tmp_path / "data").mkdir()
    written = write(folder)
    rows, peak = rows_and_peak(folder)
    print("PEAK", write.__name__, (peak - baseline) / 1e6)
    assert rows == written
    assert peak - baseline < MARGIN


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd"])
def test_a_compressed_file_is_measured_and_streamed(codec):
    rows = compressed("log", codec, 1 if codec == "bz2" else 40)
    with open_data("log", REQUEST) as dataset:
        assert dataset.estimated_rows == pytest.approx(rows, rel=0.01)
        assert max(dataset.map(["page"], lambda batch: batch.size)) < 2 * BATCH_BYTES


def test_tiny_files_share_a_batch_and_full_jobs_keep_the_order():
    Path("data").mkdir()
    ends = [0, 5, 10, 600_000, 600_005, 600_010]
    for n in range(5):
        table = pa.table({"n": np.arange(ends[n], ends[n + 1])})
        options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
        pq.write_table(table, f"data/{n}.parquet", **options)
    with open_data("data", REQUEST) as dataset:
        parts = list(dataset.map(["n"], lambda batch: batch.columns["n"].to_numpy()))
    assert 10 < len(parts[0]) < 400_000
    assert np.array_equal(np.concatenate(parts), np.arange(ends[-1]))


def test_only_the_fields_of_a_libffm_file_become_the_models():
    rows = "".join(f"{n % 2} 0:{n % 6}:1 2000:{n % 5}:1\n" for n in range(20_000))
    Path("a.ffm").write_text(rows + "1 700:1:1\n")
    model = fmstream.train("a.ffm", **QUICK | {"label": "label"})
    assert sorted(model.columns) == ["field_0", "field_2000", "field_700"]
    Path("lacking.ffm").write_text("1 0:1:1\n0 0:2:1\n")
    Path("other.ffm").write_text("1 0:1:1 9:4:1\n0 8:1:1 0:2:1\n")
    first, second = model.predict("lacking.ffm")
    assert first > second
    assert list(model.predict("other.ffm")) == [first, second]


def test_a_pipe_is_fingerprinted_without_being_read_again(monkeypatch):
    content = b"a,b\n" + b"1,2\n" * 600_000
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    monkeypatch.delattr(DataFile, "open")
    with open_data("-", REQUEST) as dataset:
        assert fingerprint(dataset) == {"standard input": xxhash.xxh3_128_hexdigest(content)}


def test_an_arrow_stream_is_fingerprinted_by_its_copy():
    with open_data(pa.table({"a": [1, 2]}).to_reader(), REQUEST) as dataset:
        content = Path(dataset.pieces[0].source.path).read_bytes()
        assert fingerprint(dataset) == {"the stream": xxhash.xxh3_128_hexdigest(content)}


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_dictionary_shrinks_neither_batches_nor_the_sample(nested):
    column = pa.array([f"{n:0100}" for n in range(600_000)]).dictionary_encode()[:5000]
    if nested:
        column = pa.ListArray.from_arrays(np.arange(5001, dtype=np.int32), column)
    pq.write_table(pa.table({"id": column}), "a.parquet")
    with open_data("a.parquet", REQUEST) as dataset:
        batches, _ = dataset.sample(["id"], 5000)
    assert sum(batch.rows for batch in batches) == 5000
    assert len(batches) < 10
