"""What each kind of model is for."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, ROOT, clicks, model_bytes
from safetensors.numpy import load_file

import fmstream


@pytest.mark.parametrize(
    ("model", "generalises"),
    [("fm", True), ("fwfm", True), ("ffm", True), ("linear", False), ("poly2", False)],
)
def test_only_factors_rank_pairs_that_were_never_seen_together(model, generalises):
    user, item = np.divmod(np.arange(3600), 60)
    table = pa.table({"user_id": user, "item_id": item, "click": user % 2 == item % 2})
    unseen = np.random.default_rng(0).random(3600) < 0.2
    seen = pa.concat_tables([table.filter(~unseen)] * 4)
    trained = fmstream.train(seen, model=model, **QUICK | {"epochs": 10})
    auc = trained.evaluate(table.filter(unseen))["auc"]
    assert auc > 0.99 if generalises else auc < 0.6


def test_a_cross_gives_a_linear_model_the_interaction(log):
    plain, crossed = (
        fmstream.train(log, model="linear", cross=cross, **QUICK).evaluate(clicks(9000, 1))
        for cross in ([], ["site:ad"])
    )
    assert crossed["log_loss"] < 0.93 * plain["log_loss"]


def test_a_linear_model_pays_for_no_factors(log):
    fmstream.train(log, "out", model="linear", **QUICK)
    assert load_file("out/model.safetensors")["factors"].size == 0


def test_only_the_named_groups_meet(log):
    model = fmstream.train(log, group=["page=site,user_id", "offer=ad"], **QUICK)
    pairs = {frozenset(pair["columns"]) for pair in model.explain(log)["pairs"]}
    assert pairs == {frozenset({"site", "ad"}), frozenset({"user_id", "ad"})}


@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl"])
def test_the_group_lasso_shrinks_the_file_and_keeps_the_quality(optimizer):
    table = clicks(60_000)
    table = table.append_column("ip_id", [np.random.default_rng(1).integers(20_000, size=60_000)])
    losses = [
        fmstream.train(
            table[:50_000], name, group_lasso=lasso, optimizer=optimizer, **QUICK
        ).evaluate(table[50_000:])["log_loss"]
        for name, lasso in (("full", 0), ("small", 10))
    ]
    assert len(model_bytes("small")) * 3 < len(model_bytes("full"))
    assert losses[1] < 1.005 * losses[0]


def test_svdpp_knows_a_new_user_by_their_items_and_matrix_factorization_does_not():
    def ratings(users, seed):
        random = np.random.default_rng(seed)
        user, item = random.choice(users, 20_000), random.integers(60, size=20_000)
        history = 2 * random.integers(30, size=(20_000, 5)) + (user % 2)[:, None]
        rating = 3 + (user % 2 == item % 2) + random.normal(0, 0.2, 20_000)
        return {"user": user, "item": item, "history": history.tolist(), "rating": rating}

    known, new = ratings(range(200), 0), ratings(range(200, 400), 1)
    plain, implicit = (
        fmstream.train(known, config=ROOT / "configs" / name, no_tune=True)
        for name in ("matrix-factorization.toml", "svdpp.toml")
    )
    assert plain.evaluate(ratings(range(200), 2))["rmse"] < 0.25
    assert implicit.evaluate(new)["rmse"] < 0.8 * plain.evaluate(new)["rmse"]


def test_the_criteo_and_avazu_configs_read_their_layouts(tmp_path):
    criteo = (f"{n % 2}" + f"\t{n}" * 12 + "\t" + f"\t{n % 7:08x}" * 26 + "\n" for n in range(200))
    (tmp_path / "train.txt").write_text("".join(criteo))
    model = fmstream.train("train.txt", config=ROOT / "configs/criteo.toml", no_tune=True)
    assert len(model.columns) == 39
    avazu = (f"{10**19 + n},{n % 2},141021{n // 20:02},{n % 9}\n" for n in range(400))
    (tmp_path / "train.csv").write_text("".join(["id,click,hour,C14\n", *avazu]))
    model = fmstream.train("train.csv", config=ROOT / "configs/avazu.toml", no_tune=True)
    assert model.columns == ["C14", "hour"]
    assert model.summary["validation"]["rows_are"] == "the newest by hour"
