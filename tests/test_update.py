"""The ledger, the checks, the gate and the store's history."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from days import name_of, publish, remove, rows_learned, statuses, update
from helpers import clicks, model_bytes, run, run_json, with_column, write

import fmstream
from fmstream.errors import UsageError
from fmstream.state.saved import SavedModel
from fmstream.state.vocabulary import fields_of

WORDS = ["update", "log", "--store", "store", "--label", "click", "--no-tune"]


@pytest.fixture(autouse=True)
def four_days(in_own_folder):
    for day in range(4):
        publish(day)
        assert update()["verdict"] == "published"


def test_running_twice_changes_nothing_and_old_data_may_go():
    before = model_bytes("store")
    remove(0)
    assert update()["verdict"] == "nothing new"
    assert model_bytes("store") == before
    assert rows_learned() == 16_000


def test_a_dry_run_shows_the_plan_and_changes_nothing():
    publish(4)
    assert statuses(update(dry_run=True)) == {name_of(4): "new"}
    assert fmstream.history("store")["live"] == 4


def test_half_written_and_young_partitions_wait():
    folder = publish(4, complete=False)
    assert statuses(update()) == {name_of(4): "waiting"}
    write(folder / "_SUCCESS", "")
    assert statuses(update(label_delay="40000d")) == {name_of(4): "waiting"}
    assert statuses(update(label_delay="36h")) == {name_of(4): "learned"}


def test_a_late_file_is_learned_once():
    publish(1, clicks(300, 99), part=1)
    assert [update()["verdict"] for _ in range(2)] == ["published", "nothing new"]
    assert rows_learned() == 16_300


def test_compacted_or_moved_rows_are_not_learned_again():
    remove(1)
    publish(1, clicks(4000, 1).sort_by("ad"), part=7)
    remove(2)
    remove(3)
    write("log/merged/all.parquet", pa.concat_tables([clicks(4000, 2), clicks(4000, 3)]))
    write("log/merged/_SUCCESS", "")
    assert set(statuses(update()).values()) == {"known"}
    assert rows_learned() == 16_000
    assert not update()["partitions"]


def test_a_rewritten_day_is_set_aside_until_it_is_replayed_or_excluded():
    publish(2, clicks(4100, 50))
    report = update()
    assert report["exit_code"] == 9
    assert "rewritten" in report["problems"][0]
    assert statuses(update(exclude=name_of(2))) == {name_of(2): "excluded"}
    assert fmstream.rollback("store", before=name_of(2))["live"] == 2
    assert update()["exit_code"] == 0
    assert rows_learned() == 16_100


NEXT = clicks(4000, 4)
FAULTS = {
    "label rate": with_column(NEXT, "click", np.zeros(4000)),
    "are its labels right": with_column(NEXT, "click", clicks(4000, 77)["click"]),
    "column 'ad' were never seen": with_column(NEXT, "ad", pc.utf8_upper(NEXT["ad"])),
    "column 'price' is missing": with_column(NEXT, "price", pa.nulls(4000)),
    "row count": NEXT[:200],
    "has no column 'site'": NEXT.drop_columns("site"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_day_is_set_aside_and_learned_once_it_is_mended(cause):
    publish(4, FAULTS[cause])
    publish(5)
    report = update()
    assert statuses(report) == {name_of(4): "refused", name_of(5): "learned"}
    assert report["exit_code"] == 9
    assert cause in report["problems"][0]
    assert name_of(4) in fmstream.history("store")["set_aside"]
    publish(4)
    assert statuses(update()) == {name_of(4): "learned"}
    assert not fmstream.history("store")["set_aside"]


def test_a_real_change_is_accepted_once_and_is_then_the_norm():
    for day in (4, 5):
        publish(day, clicks(4000, day, base=-3))
        if day == 4:
            assert update()["exit_code"] == 9
        assert update(accept=[name_of(4)] * (day == 4))["verdict"] == "published"


def test_the_gate_rejects_a_worse_candidate_and_consumes_no_data():
    before = model_bytes("store")
    publish(4)
    report = update(l2=1e6, holdout=0.5)  # The penalty wipes out the interactions.
    assert (report["verdict"], report["exit_code"]) == ("rejected", 10)
    assert "its loss is" in report["problems"][0]
    assert model_bytes("store") == before
    assert statuses(update()) == {name_of(4): "learned"}


def test_the_gates_rows_are_learned_by_the_next_run():
    publish(4)
    update()

    saved = SavedModel("store")
    counts = saved.file.array("counts")[fields_of(saved.file.array("keys")) == 0]
    assert counts.sum() == 20_000 - saved.file.about["training"]["validation"]["rows"] < 20_000


def test_what_was_rolled_back_is_not_republished():
    assert "Version 3 is live" in run("rollback", "store").stdout
    assert update()["verdict"] == "nothing new"
    publish(4)
    assert statuses(update()) == {name_of(3): "set aside", name_of(4): "learned"}
    assert "rolled back" in run("history", "store").stdout
    assert statuses(update(accept=name_of(3))) == {name_of(3): "learned"}


def test_old_versions_are_pruned():
    publish(4)
    update(keep_versions=2)
    assert run_json("history", "store")["versions"] == [4, 5]
    assert {name[:6] for name in os.listdir("store/versions")} == {"000004", "000005"}


def test_ids_long_unseen_expire():
    def old_user():
        rows = [{"site": "", "ad": "", "price": 1, "user_id": user} for user in (7, 10**9)]
        known, unknown = fmstream.load("store").predict(rows)
        return known != unknown

    seen = []
    for day in range(4, 10):
        table = clicks(4000, day)
        publish(day, table.filter(pc.not_equal(table["user_id"], 7)))
        update(expire_after=2)
        seen.append(old_user())
    assert seen[0]
    assert not seen[-1]


def test_a_column_that_is_constant_at_first_stays_in_the_model():
    for day in range(4):
        remove(day)
    for day in range(3):
        table = clicks(4000, day)
        beta = (table["click"].to_numpy() == 1) & (np.arange(4000) % 9 == 0) & (day > 0)
        publish(day, with_column(table, "beta", beta))
        update("other")
    row, model = clicks(1).to_pylist()[0], fmstream.load("other")
    assert model.predict_one(row | {"beta": True}) > model.predict_one(row | {"beta": False}) + 0.1


def test_settings_cannot_contradict_the_store():
    publish(4)
    with pytest.raises(UsageError, match="--rank is 8, but the model has 16"):
        update(rank=8)


def test_cron_hears_nothing_unless_something_is_wrong():
    publish(4)
    done = run(*WORDS, env={})
    assert done.stdout + done.stderr == ""
    assert run_json(*WORDS, "--max-age", "1h")["live"] == 5
    assert "past --max-age" in run(*WORDS, "--max-age", "0s", code=11).stderr
