"""Delta tables, the table formats that are refused, and what a listing must not read twice."""

import json
import os
import sys
from pathlib import Path

import boto3
import numpy as np
import pyarrow as pa
import pytest
from days import name_of, publish, rows_learned, statuses, update
from deltalake import DeltaTable, write_deltalake
from helpers import clicks, run, write
from moto.server import ThreadedMotoServer

import fmstream
from fmstream.errors import DataError, UsageError


def append(day, rows=2000, dated=False, **options):
    table = clicks(rows, day).append_column("n", [np.arange(rows) + day * rows])
    if dated:
        table = table.append_column("date", pa.repeat(name_of(day)[5:], rows))
        options["partition_by"] = ["date"]
    write_deltalake("log", table, mode="append", **options)


def learn():
    return update(ignore=["n"], tolerance=1)


def test_removed_files_are_not_read_by_any_route(model):
    for day in range(2):
        append(day, dated=True)
    DeltaTable("log").delete("n < 500")
    first = Path("log", name_of(0))
    os.symlink(first, "link")
    for data in ("log", ".", "log/*/*.parquet", "l?g/date=*", "**/*.parquet"):
        assert len(model.predict(data)) == 3500, data
    for data in (first, "link", list(first.iterdir())):
        assert len(model.predict(data)) == 1500, data
    assert len(model.predict("log", where=["date>2025-01-01"])) == 2000
    os.remove(DeltaTable("log").file_uris()[0])
    with pytest.raises(DataError, match="has lost its file"):
        model.predict("log")


def test_a_column_that_was_added_is_null_in_older_files(model):
    write_deltalake("log", clicks(10))
    append(0, 10, schema_mode="merge")
    model.predict_to("log", "p.parquet", keep=["n"])
    assert pa.parquet.read_table("p.parquet")["n"].to_pylist() == [None] * 10 + [*range(10)]


def test_update_learns_no_row_twice():
    for day in range(2):
        append(day)
        assert learn()["verdict"] == "published"
    DeltaTable("log").optimize.compact()
    append(2)
    assert statuses(learn()) == {"log": "known", "log (appended)": "learned"}
    assert learn()["verdict"] == "nothing new"
    DeltaTable("log").optimize.compact()
    assert statuses(learn()) == {"log": "known"}
    DeltaTable("log").delete("n > 100")
    append(3)
    assert statuses(learn()) == {"log": "refused", "log (appended)": "learned"}
    assert statuses(learn()) == {"log": "set aside"}
    assert rows_learned() == 8000


def test_a_merge_sets_aside_only_its_day():
    for day in range(2):
        append(day, dated=True)
    learn()
    merge = DeltaTable("log").merge(pa.table({"n": [5]}), "s.n = t.n", "s", "t")
    merge.when_matched_update({"click": "1 - t.click"}).execute()
    append(2, dated=True)
    assert statuses(learn()) == {name_of(0): "refused", name_of(2): "learned"}
    assert rows_learned() == 6000


def test_deletion_vectors_are_refused_once_in_use(model):
    append(0, 40, configuration={"delta.enableDeletionVectors": "true"})
    assert len(model.predict("log")) == 40
    lines = Path("log/_delta_log", f"{0:020}.json").read_text().splitlines()
    (add,) = (action["add"] for action in map(json.loads, lines) if "add" in action)
    # Rows 3, 4, 7, 11, 18 and 29, as a portable Roaring bitmap in Z85.
    bits = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    vector = {"storageType": "i", "pathOrInlineDv": bits, "sizeInBytes": 44, "cardinality": 6}
    remove = {"path": add["path"], "dataChange": True}
    actions = [{"remove": remove}, {"add": add | {"deletionVector": vector}}]
    write(f"log/_delta_log/{1:020}.json", "\n".join(map(json.dumps, actions)))
    with pytest.raises(DataError, match="with deletion vectors"):
        model.predict("log")


def test_column_mapping_is_refused(model):
    append(0, 10, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(DataError, match="column mapping"):
        model.predict("log")


def test_the_extra_is_named(model, monkeypatch):
    append(0, 10)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match="needs the 'delta' extra"):
        model.predict("log")


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/00001-9f.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_table_formats_are_refused_by_name(model, marker, name):
    write("lake/t/data/a.parquet", clicks(10))
    write("lake/t/metadata/notes.txt.tmp", "")
    assert len(model.predict("lake")) == 10
    write(f"lake/t/{marker}", "{}")
    for data in ("lake", "lake/t", "lake/t/data", "lake/*/data/*", "lake/t/data/a.parquet"):
        with pytest.raises(DataError, match=name):
            model.predict(data)


def test_a_file_is_read_once(model):
    folder = publish(0)
    os.symlink(folder.name, "log/current")
    assert len(model.predict(["log", folder / "part-0.parquet", "log/current"])) == 4000
    assert statuses(update()) == {name_of(0): "learned"}


def test_where_compares_numbers_as_numbers(model):
    for power, k in enumerate(["-5", "0.25", "0.5", "1e1", "__HIVE_DEFAULT_PARTITION__"]):
        write(f"log/k={k}/a.parquet", clicks(2**power))
    for test, rows in {"k>=0.5": 12, "k<0.3": 3, "k=0.50": 4, "k>-6": 15, "k=": 16}.items():
        assert len(model.predict("log", where=[test])) == rows, test


@pytest.mark.parametrize("above", ["run=2026-02-01", "run=2026-02-01/log", "2026-02-01/log"])
@pytest.mark.parametrize("day", ["date=2025-01-0{}", "2025/01/0{}"])
def test_a_date_above_data_joins_no_days(above, day):
    for number in (1, 2):
        write(f"{above}/{day.format(number)}/a.parquet", clicks(10))
    report = fmstream.update(above, "store", label="click", dry_run=True, settle="0s")
    assert list(statuses(report)) == [day.format(1), day.format(2)]


def test_a_secret_in_a_uri_is_neither_shown_nor_recorded(model_folder):
    uri = "s3://KEY:hush/hush@bucket/a.csv?endpoint_override=127.0.0.1:1&region=us-east-1"
    data = write("a.parquet", clicks(100))
    write("c.toml", f'valid = ["{uri}"]')
    for words in (
        ["train", uri, "--label", "click"],
        ["train", data, "--label", "click", "--config", "c.toml", "--out", "out"],
        ["predict", model_folder, data, "--out", uri],
        ["predict", uri, data],
    ):
        done = run(*words, code=2)
        assert "hush" not in done.stdout + done.stderr
    assert not any(b"hush" in path.read_bytes() for path in Path().glob("*/*") if path.is_file())


def test_tables_and_odd_keys_on_s3(model, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "a")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = f"?scheme=http&endpoint_override={url.removeprefix('http://')}&region=us-east-1"
    append(0, dated=True)
    DeltaTable("log").delete("n < 500")
    try:
        client = boto3.client("s3", endpoint_url=url, region_name="us-east-1")
        client.create_bucket(Bucket="lake")
        for path in filter(Path.is_file, Path("log").rglob("*")):
            client.put_object(Bucket="lake", Key=str(path), Body=path.read_bytes())
        for folder in ("log", f"log/{name_of(0)}"):
            assert len(model.predict(f"s3://lake/{folder}{options}")) == 1500
        client.put_object(Bucket="lake", Key="odd//a.csv", Body=b"a\n1\n")
        for folder in ("odd", "odd//a.csv"):
            with pytest.raises(DataError, match="a key with '//'"):
                model.predict(f"s3://lake/{folder}{options}")
    finally:
        server.stop()
