"""A row scores the same however its values are spelled or stored."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import QUICK, clicks, write

import fmstream
from fmstream.errors import DataError


def test_escaped_values_in_hive_folders_are_the_values_that_were_written():
    sites = ["a/b c", "x=y", "zürich"]
    table = pa.table({"site": sites * 400, "ad": ["ad"] * 1200, "click": [1, 0, 0] * 400})
    model = fmstream.train(table, categorical=["site", "ad"], **QUICK)
    pq.write_to_dataset(table, "log", partition_cols=["site"])
    assert np.sort(model.predict("log")) == pytest.approx(np.sort(model.predict(table)), abs=1e-6)


@pytest.mark.parametrize("spelled", [lambda time: time, datetime.isoformat])
def test_one_row_in_another_time_zone_scores_as_in_utc(spelled):
    times = [datetime(2025, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(2400)]
    table = pa.table({"at": times, "click": [time.hour < 12 for time in times]})
    model = fmstream.train(table, timestamps="at", **QUICK)
    zone = timezone(timedelta(hours=-8))
    scores = [model.predict_one({"at": spelled(time.astimezone(zone))}) for time in times[:24]]
    assert scores == pytest.approx(model.predict(table[:24]), abs=1e-5)


@pytest.mark.parametrize(("mark", "cost"), [(",", 1.25), (".", 1250.0)])
def test_files_to_be_scored_may_have_a_decimal_mark_of_their_own(mark, cost):
    table = pa.table({"cost": [1.25, 1250.0] * 500, "click": [0, 1] * 500})
    model = fmstream.train(table, numeric="cost", **QUICK)
    data = write("new.csv", "cost;note\n1,250;a\n")
    assert model.predict(data, decimal=mark) == pytest.approx(model.predict([{"cost": cost}]))


def test_the_limit_on_bad_rows_holds_for_all_tasks_of_a_cluster_together(model):
    files = 130  # Too many for one task.
    for number in range(files):
        path = write(f"log/{number}.csv", clicks(2, number))
        if number in (0, files - 1):
            write(path, path.read_text() + "too,short\n")
    with pytest.raises(DataError, match="More than 1 bad rows"):
        model.predict("log", skip_bad_rows=1, workers=1)
