"""Every flag has a test that shows its effect, and not only that two paths agree.

A test here says which flags it shows with `@shows`. SHOWN_ELSEWHERE names those of other files.
"""

import os
import re
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv as pcsv
import pytest
import typer.main
from days import name_of, publish, statuses, update
from helpers import (
    QUICK,
    ROOT,
    StopAfter,
    clicks,
    flags,
    roles_of,
    run,
    run_json,
    with_column,
    write,
)

import fmstream
from fmstream.cli.commands import app
from fmstream.errors import StoppedError
from fmstream.progress import Progress

SHOWN_ELSEWHERE = {
    "test_cli.py": {
        "test_flags_win_over_the_config_and_unknown_keys_get_a_suggestion": "--config",
        "test_predict_writes_a_row_for_each_row": "predict --out, predict --keep",
        "test_train_prints_for_people_and_a_rerun_does_nothing": "train --out",
    },
    "test_cluster.py": {"test_a_worker_killed_mid_epoch_changes_nothing": "--cluster"},
    "test_insight.py": {"test_the_report_is_one_page_in_which_names_stay_text": "report --out"},
    "test_labels.py": {
        "test_evaluate_agrees_with_predict_under_weights_and_by_segment": "evaluate --by",
        "test_totals_learn_their_rate": "--views",
    },
    "test_relatives.py": {
        "test_a_cross_gives_a_linear_model_the_interaction": "--cross",
        "test_only_factors_rank_pairs_that_were_never_seen_together": "--model",
        "test_only_the_named_groups_meet": "--group",
        "test_the_group_lasso_shrinks_the_file_and_keeps_the_quality": "--group-lasso",
    },
    "test_released.py": {"test_a_warm_start_goes_on_from_its_weights": "--warm-start"},
    "test_roles.py": {"test_written_configs_reproduce_the_model": "inspect --write-config"},
    "test_serving.py": {
        "test_rounded_exports_are_smaller_and_report_their_cost": "export --out, export --precision"
    },
    "test_training.py": {
        "test_an_unfinished_run_that_differs_asks_for_restart": "train --restart",
        "test_early_stopping_keeps_the_best_epoch_and_valid_rows_are_never_learned": "--valid",
        "test_sorted_rows_learn_as_shuffled_ones_do": "--no-shuffle",
        "test_the_newest_rows_validate_and_are_learned_at_the_end": "--time",
        "test_without_room_for_a_spill_the_source_is_streamed": "--spill-limit",
    },
    "test_one_feature.py": {"test_names_stay_ids_unless_named_as_text": "--text"},
    "test_profiles.py": {
        "test_a_closed_set_without_a_known_value_stops_and_leaves_no_file": (
            "predict --new-values, evaluate --new-values"
        ),
    },
    "test_readers.py": {
        "test_a_format_is_named_by_a_flag_or_kept_by_the_model": "--format",
        "test_among_commas_an_open_quote_costs_its_own_line": "--quotes",
    },
    "test_update.py": {
        "test_a_dry_run_shows_the_plan_and_changes_nothing": "update --dry-run",
        "test_a_real_change_is_accepted_once_and_is_then_the_norm": "update --accept",
        "test_a_rewritten_day_is_set_aside_until_it_is_replayed_or_excluded": (
            "update --exclude, rollback --before"
        ),
        "test_cron_hears_nothing_unless_something_is_wrong": "update --store, update --max-age",
        "test_half_written_and_young_partitions_wait": "update --label-delay",
        "test_ids_long_unseen_expire": "update --expire-after",
        "test_old_versions_are_pruned": "update --keep-versions",
    },
}
SHOWN_HERE = set()
TABLE, TEST = clicks(4000), clicks(4000, 1)


def shows(*names):
    """A flag is named with its command, unless it is a reading or a training flag."""
    SHOWN_HERE.update(names)
    return lambda test: test


def test_every_flag_has_a_test_that_shows_its_effect():
    shown = set(SHOWN_HERE)
    for file, tests in SHOWN_ELSEWHERE.items():
        for test, names in tests.items():
            assert f"def {test}(" in (ROOT / "tests" / file).read_text()
            shown.update(names.split(", "))
    program = typer.main.get_command(app)

    def flags_of(command):
        return {param.opts[0] for param in command.params if param.opts[0].startswith("--")}

    own = {name: flags_of(command) for name, command in program.commands.items()}
    training, reading = own["train"] & own["inspect"], own["train"] & own["explain"]
    expected = flags_of(program) | training
    for name, names in own.items():
        shared = training if training <= names else reading
        expected |= {f"{name} {flag}" for flag in names - shared}
    assert shown == expected


@pytest.fixture(params=["train", "update"])
def learn(request, tmp_path):
    """Makes a new model of a table, by each of the commands that can."""

    def trained(table=TABLE, **settings):
        folder, settings = Path(str(len(os.listdir()))), QUICK | settings
        data = write(folder / "log.parquet", table)
        if request.param == "train":
            return fmstream.train(data, folder / "out", **settings)
        report = fmstream.update(data, folder / "out", settle="0s", **settings)
        assert report["verdict"] == "published", report["problems"]
        return fmstream.load(folder / "out")

    return trained


def strengths(model):
    """How much of the scores' spread comes from single columns, and how much from pairs."""
    report = model.explain(TEST)
    return {
        "linear": sum(column["alone"] for column in report["columns"]),
        "pairs": sum(pair["importance"] for pair in report["pairs"]),
    }


@shows("--version")
def test_version():
    assert run("--version").stdout == f"fmstream {fmstream.__version__}\n"


@shows("demo --out")
def test_the_demo_works_where_it_is_told_to():
    assert run_json("demo", "--out", "here")
    assert os.listdir() == ["here"]
    assert "site" in fmstream.load("here/model").columns


@shows("--json", "--separator", "--encoding", "--columns", "--where", "--skip-bad-rows")
@pytest.mark.parametrize(
    "command", ["inspect", "train", "update", "predict", "evaluate", "export", "explain", "report"]
)
def test_every_command_heeds_the_reading_flags(model, model_folder, command):
    table = TABLE[:500]
    lines = [
        "^".join("" if cell is None else str(cell) for cell in row.values())
        for row in table.to_pylist()
    ]
    write("log/kind=a/rows.csv", "\n".join([*lines, "ragged\n"]).encode("utf-16"))
    write("log/kind=b/rows.csv", "\n".join(lines[:99]).encode("utf-16"))
    reading = flags(separator="^", encoding="utf-16", where="kind=a", skip_bad_rows=1)
    reading += ["--columns", ",".join(table.column_names)]
    words = {
        "inspect": ["--label", "click"],
        "train": ["--out", "out", *flags(**QUICK)],
        "update": ["--store", "out", "--settle", "0s", *flags(**QUICK)],
        "predict": [model_folder, "--out", "out.csv"],
        "export": [model_folder, "--out", "out"],
        "report": [model_folder, "--out", "out.html"],
    }.get(command, [model_folder])
    report = run_json(command, *words, "log", *reading)
    if command == "update":
        assert fmstream.load("out").summary["rows"] == 500
    elif command == "predict":
        scores = pcsv.read_csv("out.csv")["prediction"].to_numpy()
        np.testing.assert_allclose(scores[:500], model.predict(table), atol=1e-6)
        assert report["rows"] == 501
    elif command in ("evaluate", "export"):
        assert report["log_loss"] == pytest.approx(model.evaluate(table)["log_loss"])
    elif command == "report":
        assert re.search(r"\b500\b", re.sub(r"<[^>]*>", " ", Path("out.html").read_text()))
    else:
        assert report["rows"] == 500


@shows("--no-header")
def test_without_a_header_the_first_line_is_a_row():
    report = fmstream.inspect(write("log.csv", "a,0\nb,1\n" * 50), no_header=True, label="c1")
    assert (report["rows"], roles_of(report)) == (100, {"c0": "categorical", "c1": "label"})


@shows("--decimal")
@pytest.mark.parametrize(("mark", "mean"), [(",", 2.0), (".", 2000)])
def test_the_decimal_mark_decides_what_a_comma_means(mark, mean):
    write("log.csv", "ad;cost\n" + "a;1,250\nb;2,750\n" * 50)
    report = fmstream.inspect("log.csv", label="cost", loss="squared", decimal=mark)
    assert report["mean_label"] == pytest.approx(mean)


@shows("--threads")
def test_a_second_thread_shares_the_learning():
    def cpu_seconds():
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

    class FirstStep(StopAfter):
        """Only the first step is measured: after it, a busy machine may fall back on one thread."""

        def phase(self, name, rows=None):
            if name == "training":
                self.before = cpu_seconds()
            return super().phase(name, rows)

        def advance(self, rows):
            if self.learning and not self.stop_requested:
                spent = (now - self.before.get(id_, 0) for id_, now in cpu_seconds().items())
                self.spent = sorted([0, *spent], reverse=True)
            super().advance(rows)

    def second_threads_share(threads):
        progress = FirstStep(1)
        # So high a rank that reading the rows is as nothing beside learning them.
        with pytest.raises(StoppedError):
            fmstream.train(table, threads=threads, rank=256, bits=12, progress=progress, **QUICK)
        return progress.spent[1] / progress.spent[0]

    table = clicks(210_000, extra=14)
    assert second_threads_share(1) < 0.25
    second_threads_share(2)  # In case it has a kernel to compile.
    assert second_threads_share(2) > 0.25


@shows("--workers")
def test_workers_are_processes_of_their_own(model, log):
    class Census(Progress):
        def advance(self, rows):
            self.children = set(psutil.Process().children(recursive=True))

    def started(**reading):
        before, census = set(psutil.Process().children(recursive=True)), Census()
        assert model.predict_to(log, "scores.csv", progress=census, **reading) == 20_000
        return len(census.children - before)

    assert started() == 0
    assert started(workers=2) >= 2


@shows("--label", "--positive")
def test_the_label_and_its_positive_value_say_what_is_predicted(learn):
    table = pa.table({"ad": ["a", "b"] * 500, "sold": ["yes", "no"] * 500})
    yes, no = (learn(table, label="sold", positive=value) for value in ("yes", "no"))
    assert no.predict_one({"ad": "a"}) < 0.2 < 0.8 < yes.predict_one({"ad": "a"})


@shows("evaluate --label", "evaluate --positive")
def test_evaluate_takes_another_name_and_spelling_of_the_label(model, model_folder):
    sold = np.where(TEST["click"].to_numpy(), "yes", "no")
    write("log.csv", with_column(TEST, "sold", sold))
    report = run_json("evaluate", model_folder, "log.csv", "--label", "sold", "--positive", "no")
    assert report["auc"] == pytest.approx(1 - model.evaluate(TEST)["auc"], abs=1e-3)
    assert report["auc"] < 0.4


@shows("explain --row")
def test_explain_takes_the_row_that_is_asked_for(model, model_folder, log):
    report = run_json("explain", model_folder, log, "--row", 7)
    assert report["prediction"] == pytest.approx(model.predict(log)[7], abs=1e-6)


@shows("--weight")
def test_heavy_rows_pull_harder(learn):
    # Both ads are clicked half of the time, and the weights of the two add up alike.
    rows = {"ad": ["a", "a", "b", "b"], "click": [1, 0, 1, 0], "w": [4, 1, 1, 4]}
    model = learn(pa.concat_tables([pa.table(rows)] * 1000), weight="w")
    assert model.predict({"ad": ["a", "b"]}) == pytest.approx([0.8, 0.2], abs=0.06)


@shows("--sampled-negatives")
def test_negatives_that_were_sampled_upstream_count_for_more(learn):
    table = pa.table({"ad": ["a", "a", "b", "b"] * 1000, "click": [0, 1] * 2000})
    model = learn(table, sampled_negatives=0.25)
    assert model.predict_one({"ad": "a"}) == pytest.approx(0.2, abs=0.04)


@shows("--keep-negatives")
def test_fewer_negatives_are_learned_and_the_mean_is_kept():
    table = clicks(40_000, base=-3)
    model, clicked = fmstream.train(table, keep_negatives=0.2, **QUICK), np.sum(table["click"])
    learned = model.summary["epochs"][0]["rows"]
    assert learned == pytest.approx(clicked + 0.2 * (40_000 - clicked), rel=0.05)
    assert model.evaluate(table)["calibration"] == pytest.approx(1, abs=0.1)


@shows("--time-format")
def test_the_time_format_says_which_is_the_month():
    table = {"at": ["01/02/2026", "03/04/2026"] * 200, "click": [0, 1] * 200}
    # The clicks came on a Friday if the day is first, and the others did if the month is.
    for spelling, friday, clicked in (("%d/%m/%Y", "17/04/2026", 1), ("%m/%d/%Y", "04/17/2026", 0)):
        model = fmstream.train(table, time_format=spelling, **QUICK)
        assert model.predict_one({"at": friday}) == pytest.approx(clicked, abs=0.3)


ROLES = {
    "ignore": ("site", "ignored"),
    "categorical": ("price", "categorical"),
    "binned": ("user_id", "binned"),
    "numeric": ("price", "numeric"),
    "timestamps": ("at_id", "timestamps"),
    "tags": ("site", "tags"),
    "sparse": ("vector", "sparse"),
}


@shows(*(f"--{name}" for name in ROLES))
@pytest.mark.parametrize("name", ROLES)
def test_a_role_that_is_given_replaces_the_one_that_would_be_chosen(learn, name):
    column, role = ROLES[name]
    table = with_column(TABLE, "at_id", 1_700_000_000 + 3600 * (np.arange(4000) % 5))
    table = with_column(table, "vector", [[n % 3, n % 2] for n in range(4000)])
    assert role not in roles_of(learn(table).summary)[column]
    assert roles_of(learn(table, **{name: column}).summary)[column] == role


@shows("--meet")
def test_only_the_groups_that_meet_interact():
    model = fmstream.train(TABLE, group=["a=site", "b=ad", "c=user_id"], meet="a:c", **QUICK)
    assert [set(pair["columns"]) for pair in model.explain(TEST)["pairs"]] == [{"site", "user_id"}]


@shows("--loss")
def test_squared_loss_predicts_numbers(learn):
    model = learn(pa.table({"ad": ["a", "b"] * 1000, "click": [-20, 50] * 1000}), loss="squared")
    assert model.predict({"ad": ["a", "b"]}) == pytest.approx([-20, 50], abs=3)


@shows("--optimizer")
def test_each_optimizer_takes_its_own_steps(learn):
    settings = {"learning_rate": 0.05, "l2": 0.1, "l1": 1}
    models = [learn(optimizer=name, **settings) for name in ("adagrad", "sgd", "ftrl")]
    adagrad, sgd, ftrl = (model.predict(TEST) for model in models)
    for one, other in ((adagrad, sgd), (adagrad, ftrl), (sgd, ftrl)):
        assert np.abs(one - other).max() > 1e-3
    assert all(model.evaluate(TEST)["auc"] > 0.55 for model in models)


@shows("--rank")
def test_a_higher_rank_has_more_weights(learn):
    small, large = (learn(rank=rank).export("compact")["bytes"] for rank in (4, 16))
    assert large > 1.5 * small


@shows("--bits")
def test_too_few_bits_make_ids_collide(learn):
    table = pa.table({"user_id": np.arange(8000) % 200, "click": np.arange(8000) % 2})
    few, many = (learn(table, bits=bits).evaluate(table)["auc"] for bits in (4, 16))
    assert few < 0.8 < 0.99 < many


def slots_of(model):
    return {field["field"]: field["slots"] for field in model.summary["table"]["fields"]}


@shows("--min-count")
@pytest.mark.parametrize(("least", "slots"), [(1, 300), (3, 200), (4, 100), (10, 100)])
def test_an_id_needs_so_many_rows_for_weights_of_its_own(learn, least, slots):
    users = np.repeat(np.arange(300), np.repeat([1, 3, 10], 100))
    model = learn(pa.table({"user_id": users, "click": users % 2}), min_count=least)
    scores = model.predict({"user_id": [*range(300), -1]})
    assert np.flatnonzero(scores != scores[-1]).tolist() == list(range(300 - slots, 300))


@shows("--memory")
def test_the_table_stays_inside_its_memory_and_keeps_the_most_frequent_ids(learn):
    users = np.repeat(np.arange(3000), np.repeat([2, 20], [2900, 100]))
    table = pa.table({"user_id": users, "click": users % 2})
    roomy, tight = (learn(table, min_count=1, memory=size) for size in ("1GB", "30kB"))
    assert 15_000 < tight.summary["table"]["memory"] <= 30_000 < roomy.summary["table"]["memory"]
    assert slots_of(tight)["user_id"] < slots_of(roomy)["user_id"] == 3000
    scores = tight.predict({"user_id": [*range(2900, 3000), -1]})
    assert (scores[:-1:2] < scores[-1]).all()
    assert (scores[1:-1:2] > scores[-1]).all()


@pytest.mark.parametrize(("size", "code"), [("100", 6), ("lots", 2), ("2XB", 2), ("-1GB", 2)])
def test_a_memory_that_is_too_small_or_no_size_is_refused(log, size, code):
    done = run("train", log, "--out", "out", *flags(**QUICK, memory=size), code=code)
    assert "--memory" in done.stderr


@shows("--room-to-grow")
def test_with_room_to_grow_a_later_run_adds_to_the_counts_of_rare_ids():
    users = np.repeat(np.arange(200), np.repeat([2, 10], 100))
    table, settings = {"user_id": users, "click": users % 2}, QUICK | {"min_count": 3}
    for given, slots in ((False, 100), (True, 200)):
        first = fmstream.train(table, str(given), room_to_grow=given, **settings)
        assert slots_of(first) == {"user_id": 100}
        later = fmstream.train(table, warm_start=str(given), **settings)
        assert slots_of(later) == {"user_id": slots}


@shows("--epochs")
def test_more_epochs_fit_the_rows_better(learn):
    once, often = (learn(epochs=epochs).evaluate(TABLE)["log_loss"] for epochs in (1, 8))
    assert often < 0.98 * once


@shows("--holdout")
@pytest.mark.parametrize("share", [0.05, 0.4])
def test_the_holdout_is_that_share_of_the_rows(learn, share):
    figures = learn(holdout=share).summary["validation"]
    assert figures["rows"] == pytest.approx(4000 * share, rel=0.25)


LOOSE = {"learning_rate": 0.1, "linear_learning_rate": 0.1, "l2": 0, "linear_l2": 0, "epochs": 4}


@shows("--learning-rate", "--linear-learning-rate", "--l2", "--linear-l2", "--l1")
@pytest.mark.parametrize(
    ("name", "value", "weakened", "spared"),
    [
        ("learning_rate", 1e-4, "pairs", "linear"),
        ("l2", 100, "pairs", "linear"),
        ("linear_learning_rate", 1e-4, "linear", "pairs"),
        ("linear_l2", 1000, "linear", "pairs"),
        ("l1", 1000, "linear", "pairs"),
    ],
)
def test_a_rate_or_a_penalty_holds_back_its_own_weights(learn, name, value, weakened, spared):
    loose, held = strengths(learn(**LOOSE)), strengths(learn(**LOOSE | {name: value}))
    assert held[weakened] < 0.3 * loose[weakened]
    assert held[spared] > 0.5 * loose[spared]


@shows("--rare-l2")
def test_the_rare_penalty_holds_back_rare_features_most(learn):
    # The popular ad and the rare ones are always clicked, but a rare one has only five rows.
    ads = ["common"] * 2000 + [f"rare{n % 200}" for n in range(1000)] + ["popular"] * 1000
    table = pa.table({"ad": ads, "click": [0] * 2000 + [1] * 2000})

    def odds(penalty):
        model = learn(table, **LOOSE, rare_l2=penalty)
        scores = model.predict({"ad": ["rare0", "popular", "never seen"]})
        logits = np.log(scores / (1 - scores))
        return logits[:2] - logits[2]

    rare, popular = odds(10) / odds(0)
    assert rare < 0.6 * popular


@shows("--no-tune", "--tune-budget")
def test_the_search_does_as_much_work_as_it_is_given():
    none, few, many = (
        fmstream.train(TABLE, label="click", **settings).summary["trials"]
        for settings in ({"no_tune": True}, {"tune_budget": 0.1}, {})
    )
    assert 0 == none < few < many


@shows("--seed")
def test_the_seed_decides_the_model(learn):
    first, again, other = (learn(seed=seed).predict(TEST) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-3


@shows("--checkpoint-every")
def test_checkpoints_come_as_often_as_asked(learn):
    class Watcher(Progress):
        def advance(self, rows):
            found.update(
                (p.stat().st_ino, p.stat().st_mtime_ns) for p in Path().rglob("checkpoint*")
            )

    counts = []
    for seconds in (10_000, 0):
        found = set()
        learn(epochs=8, checkpoint_every=seconds, progress=Watcher())
        counts.append(len(found))
    assert counts[0] <= 2 < 6 <= counts[1]


@shows("--spill-dir")
def test_rows_wait_in_the_spill_dir(learn):
    class Watcher(Progress):
        def advance(self, rows):
            sizes.append(sum(path.stat().st_size for path in Path("scratch").rglob("*")))

    sizes = []
    learn(clicks(20_000), spill_dir="scratch", progress=Watcher())
    assert max(sizes) > 4 * 20_000
    assert not os.listdir("scratch")


@shows("update --settle")
def test_files_without_a_marker_wait_until_they_are_old_enough():
    path = publish(0, complete=False) / "part-0.parquet"
    two_hours_ago = path.stat().st_mtime - 7200
    assert statuses(update()) == {name_of(0): "waiting"}
    os.utime(path, (two_hours_ago, two_hours_ago))
    assert statuses(update(settle="3h")) == {name_of(0): "waiting"}
    assert statuses(update(settle="1h")) == {name_of(0): "learned"}


@shows("update --half-life")
def test_a_short_half_life_keeps_the_steps_large():
    def last_days_change(store):
        before = fmstream.load(store).predict(TEST)
        assert update(store, **settings[store])["verdict"] == "published"
        return np.abs(fmstream.load(store).predict(TEST) - before).mean()

    settings = {"short": {"half_life": 0.3}, "long": {"half_life": 1000}}
    for day in range(8):
        publish(day)
    for store in settings:
        update(store, **settings[store])
    publish(8)
    assert last_days_change("short") > 1.4 * last_days_change("long")


@shows("update --tolerance")
def test_the_tolerance_lets_a_worse_candidate_through():
    for day in range(3):
        publish(day)
    update()
    publish(3, clicks(12_000, 3))  # Enough rows for the gate to be sure.
    harmful = {"learning_rate": 1.5, "l2": 1000, "linear_l2": 1000}
    assert update(**harmful)["verdict"] == "rejected"
    report = update(**harmful, tolerance=100)
    assert report["verdict"] == "published"
    assert report["gate"]["loss"] > 1.02 * report["gate"]["live_loss"]
