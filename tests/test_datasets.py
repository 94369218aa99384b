"""Folders, Parquet's types and encodings, tables in memory, S3 and standard input."""

from decimal import Decimal

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import QUICK, clicks, flags, roles_of, run, weights_of, with_column, write
from moto.server import ThreadedMotoServer
from pyarrow import fs

import fmstream
from fmstream.errors import DataError, UsageError

TABLE = clicks(900)


def assert_reads_as(model, data, table=TABLE, **reading):
    np.testing.assert_array_equal(model.predict(data, **reading), model.predict(table))


@pytest.fixture
def lake():
    for number, day in enumerate((9, 10, 11)):
        write(f"lake/day={day}/zip=007/part-0.parquet", TABLE[300 * number :][:300])
    for litter in ("_SUCCESS", ".part-0.parquet.crc", "_temporary/0/a.parquet", "b.parquet.tmp"):
        write(f"lake/day=9/{litter}", "not data")


def test_partitions_order_and_filter_and_litter_is_ignored(model, lake):
    assert_reads_as(model, "lake")
    assert_reads_as(model, "lake/**/*.parquet")
    assert_reads_as(model, "lake/day=1*", TABLE[300:])
    assert_reads_as(model, "lake", TABLE[300:600], where=["day>9", "day<=10"])
    with pytest.raises(DataError, match="no folder 'date="):
        model.predict("lake", where="date>1")
    with pytest.raises(UsageError, match="does not exist"):
        model.predict("lakes")


def test_partition_keys_are_features_only_when_named(lake):
    assert "zip" not in fmstream.train("lake", **QUICK).columns
    model = fmstream.train("lake", categorical="zip", **QUICK)
    assert_reads_as(model, "lake", with_column(TABLE, "zip", ["007"] * 900))


def test_schemas_may_drift_but_not_lose_a_column(model):
    second = with_column(TABLE[300:], "user_id", TABLE["user_id"][300:].cast("float64"))
    write("days/1.parquet", TABLE[:300])
    write("days/2.parquet", with_column(second, "new", range(600)))
    assert_reads_as(model, "days")
    write("days/3.parquet", TABLE.drop_columns("ad"))
    with pytest.raises(DataError, match=r"3.parquet has no column 'ad'"):
        fmstream.train("days", **QUICK)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 700},
        {"dictionary_pagesize_limit": 64, "write_batch_size": 16},
        {"data_page_version": "2.0", "compression": "zstd"},
        {
            "use_dictionary": False,
            "column_encoding": {
                "site": "DELTA_BYTE_ARRAY",
                "ad": "DELTA_LENGTH_BYTE_ARRAY",
                "user_id": "DELTA_BINARY_PACKED",
                "price": "BYTE_STREAM_SPLIT",
            },
        },
    ],
)
def test_parquet_encodings(model, options):
    table = clicks(70_000)
    assert_reads_as(model, write("log.parquet", table, **options), table)


def test_decimals_and_views_read_as_numbers_and_text(model):
    prices = [None if x is None else Decimal(f"{x:.2f}") for x in TABLE["price"].to_pylist()]
    table = with_column(TABLE, "site", TABLE["site"].cast(pa.string_view()))
    assert_reads_as(model, with_column(table, "price", prices))


def test_damaged_parquet_is_named(model):
    content = write("log.parquet", TABLE, write_page_checksum=True).read_bytes()
    for damaged in (content[:-50], content[:300] + bytes([content[300] ^ 1]) + content[301:]):
        with pytest.raises(DataError, match=r"log.parquet cannot be read"):
            model.predict(write("log.parquet", damaged))


def test_maps_vectors_and_index_lists_are_the_same_features():
    indices, values = [[n % 3, 3] for n in range(300)], [[1.0, n % 4 / 2] for n in range(300)]
    pairs = [list(zip(*row, strict=True)) for row in zip(indices, values, strict=True)]
    dense = [[dict(row).get(index, 0.0) for index in range(4)] for row in pairs]
    vectors = [
        {"type": n % 2, "size": 4, "indices": None, "values": dense[n]}
        if n % 2
        else {"type": 0, "size": 4, "indices": indices[n], "values": values[n]}
        for n in range(300)
    ]
    forms = {
        "map": ({"x": pa.array(pairs, pa.map_(pa.int32(), pa.float64()))}, {}),
        "spark": ({"x": pa.array(vectors)}, {}),
        "dense": ({"x": dense}, {}),
        "lists": ({"x": indices, "v": values}, {"sparse": "x:v"}),
    }
    for name, (columns, settings) in forms.items():
        table = pa.table({**columns, "click": [int(n % 3 == 0) for n in range(300)]})
        model = fmstream.train(write(f"{name}.parquet", table), name, **QUICK, **settings)
        assert weights_of(name) == weights_of("map")
        np.testing.assert_array_equal(model.predict(table[7:]), model.predict(table)[7:])


def test_a_structs_members_are_columns():
    users = [{"age": n % 5, "home": {"city": f"c{n % 3}"}} for n in range(100)]
    table = pa.table({"user": users, "click": [0, 1] * 50})
    assert {"user.age", "user.home.city"} < roles_of(fmstream.inspect(table, label="click")).keys()


def test_a_list_past_the_limit_is_refused():
    with pytest.raises(DataError, match="limit of 100,000 items"):
        fmstream.train({"tags": [list(range(100_001)), [1]], "click": [0, 1]}, **QUICK)


@pytest.mark.parametrize(
    "form",
    [
        pa.Table.to_pandas,
        pa.Table.to_pylist,
        pa.Table.to_pydict,
        pa.Table.to_reader,
        polars.from_arrow,
        lambda table: duckdb.connect().from_arrow(table).project("*"),
    ],
)
def test_tables_and_streams_in_python(model, form):
    assert_reads_as(model, form(TABLE))
    fmstream.train(form(TABLE), "form", **QUICK)
    fmstream.train(TABLE, "arrow", **QUICK)
    assert weights_of("form") == weights_of("arrow")


def test_standard_input():
    text = write("log.csv", TABLE).read_text()
    run("train", "-", "--out", "piped", *flags(**QUICK), input=text)
    fmstream.train(TABLE, "table", **QUICK)
    assert weights_of("piped") == weights_of("table")


def test_s3(model, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    options = f"?scheme=http&endpoint_override={address}&region=us-east-1"
    try:
        bucket, _ = fs.FileSystem.from_uri(f"s3://logs{options}&allow_bucket_creation=true")
        bucket.create_dir("logs")
        for day in range(3):
            folder = f"logs/date=2026-01-0{day + 1}"
            pq.write_table(TABLE[300 * day :][:300], f"{folder}/a.parquet", filesystem=bucket)
            bucket.open_output_stream(f"{folder}/_SUCCESS").close()
        assert_reads_as(model, f"s3://logs{options}")
        assert_reads_as(model, f"s3://logs/*-03/*.parquet{options}", TABLE[600:])
        runs = [fmstream.update(f"s3://logs{options}", "store", label="click") for _ in range(2)]
        assert [report["verdict"] for report in runs] == ["published", "nothing new"]
        with pytest.raises(UsageError, match="does not exist"):
            model.predict(f"s3://logs/absent{options}")
    finally:
        server.stop()
