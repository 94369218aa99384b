"""Everything between a dataset and the first epoch: roles, table, validation rows, recipe."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fmstream.config import Settings, flag_of
from fmstream.errors import DataError, UsageError
from fmstream.features.planning import ROLE_SETTINGS, plan
from fmstream.kernels.blocks import TAG
from fmstream.model.design import Design
from fmstream.model.metrics import loss_name
from fmstream.model.saved import SavedModel
from fmstream.progress import Progress, log
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import PERIOD, Dataset
from fmstream.training import search
from fmstream.training.census import Census
from fmstream.training.engine import Engine
from fmstream.training.leaks import leak_warnings
from fmstream.training.learner import Pass, lanes_for
from fmstream.training.recipe import Recipe, default_recipe, fresh_table, true_mean
from fmstream.training.run import REFIT_WORK, Plan, negatives_kept
from fmstream.training.sizing import collision_shares, designed, distinct_features, outline
from fmstream.training.trials import Bench, referee

HOLDOUT_SHARE, MOST_HELD, FEWEST_HELD = 0.1, 200_000, 30
REFIT_SHARE = 0.25  # Small data needs more rows to judge by, and gets them back in the refit.
MOST_EPOCHS, UNVALIDATED_EPOCHS = 50, 3
LEAK_ROWS = 8000


def outline_for(dataset: Dataset, settings: Settings, progress: Progress) -> Design:
    with progress.phase("choosing roles"):
        return outline(plan(dataset, settings, referee(settings, dataset.threads)), settings)


def inherited(model: SavedModel, settings: Settings, remedy: str) -> Design:
    """The design of a model that training goes on from. Settings may not contradict it."""
    design, defaults = model.design, Settings()
    schema, target = design.schema, design.schema.target
    fixed = {"label": target.label, "model": design.model, "loss": design.loss, "bits": design.bits}
    fixed |= {"rank": design.rank} if design.rank else {}
    for name, value in fixed.items():
        given = getattr(settings, name)
        if given != getattr(defaults, name) and key_of(str(given)) != key_of(str(value)):
            raise UsageError(f"{flag_of(name)} is {given}, but the model has {value}. {remedy}")
    roles = {key_of(role.column): role.role for role in schema.roles}
    for name in (*ROLE_SETTINGS, "ignore"):
        for column in getattr(settings, name):
            if name not in (role := roles.get(key_of(column), name)):
                raise UsageError(f"{flag_of(name)} {column}: in the model it is {role}. {remedy}")
    given = {name: getattr(settings, name) for name in ("weight", "views", "time")}
    changes = {name: value for name, value in given.items() if value}
    if settings.positive and settings.positive != target.positive:
        changes |= {"positive": settings.positive, "negative": None}
    if target.time == PERIOD and not settings.time:
        changes["time"] = None
    return dataclasses.replace(design, schema=schema.with_target(**changes))


def surveyed(engine: Engine, dataset: Dataset, progress: Progress) -> Census:
    with progress.phase("reading", dataset.estimated_rows):
        census = engine.survey()
    if not census.rows:
        raise DataError(f"{dataset.first.name} has no rows with a weight above zero.")
    return census


def table_notes(design: Design, counts: np.ndarray) -> dict[str, Any]:
    """`counts` has the distinct features of each region."""
    shares = collision_shares(design, counts)
    names = [field.name for field in design.schema.fields] + ["(pairs)"] * design.shape.pairs
    counted = counts * (np.array(design.sizes) > 1)
    return {
        "bits": design.bits,
        "memory": design.slots * design.slot_size,
        "distinct": round(counted.sum()),
        "collisions": round(float(shares @ counted / max(counted.sum(), 1)), 4),
        "fields": [
            {"field": name, "distinct": round(count), "slots": size, "collisions": round(share, 4)}
            for name, count, size, share in zip(
                names, counts.tolist(), design.sizes, shares.tolist(), strict=True
            )
        ],
    }


def holdout_cutoff(
    census: Census, share: float | None, usual: float = HOLDOUT_SHARE
) -> float | None:
    """None if no rows are held out: none were asked for, or there are too few to judge by."""
    if share is None:
        share = min(usual, MOST_HELD / census.rows)
    cutoff = census.cutoff(share)
    held = np.count_nonzero(census.tags >= cutoff)
    return cutoff if held * census.tag_step >= FEWEST_HELD and held < len(census.tags) else None


def make_bench(
    engine: Engine,
    design: Design,
    census: Census,
    settings: Settings,
    cutoff: float | None,
    held: int,
    epochs: int,
) -> Bench | None:
    """A bounded sample to try recipes on. Without validation rows it sets its own aside."""
    rows, kept = search.sample_rows(design, census, settings), negatives_kept(settings)
    train = engine.sample(rows)
    if held:
        valid = engine.sample(max(rows // 3, 1000), held=True)
        train = train if cutoff is None else train.where(train.column(TAG) < cutoff)
    elif (own := holdout_cutoff(census, 0.2)) is not None:
        newest = train.column(TAG) >= own
        train, valid, kept = train.where(~newest), train.where(newest), (kept[0], kept[0])
    else:
        return None
    if not (train.rows and valid.rows):
        return None
    mean = true_mean(census, kept[0])
    return Bench(design, train, valid, mean, epochs, held > 0, not settings.no_shuffle, kept)


def tuned_recipe(
    bench: Callable[[], Bench | None],
    start: Recipe,
    design: Design,
    census: Census,
    settings: Settings,
    threads: int,
    progress: Progress,
) -> search.Found:
    with progress.phase("searching"):
        if search.free_names(design, settings) and (rows := bench()):
            return search.search(rows, start, census, settings, threads, progress)
    return search.Found(start, 0)


def _linear_baseline(
    engine: Engine,
    bench: Bench | None,
    design: Design,
    census: Census,
    settings: Settings,
    cutoff: float | None,
) -> float | None:
    """The validation loss of the same features without factors, at default rates."""
    if design.model == "linear" or bench is None:
        return None
    sizes = design.sizes[: len(design.schema.fields)]
    linear = dataclasses.replace(
        design, model="linear", rank=0, sizes=sizes, groups=(), meetings=()
    )
    recipe = default_recipe(linear, census, Settings(seed=settings.seed))
    if census.rows <= search.sample_rows(design, census, settings):
        loss = dataclasses.replace(bench, design=linear, epochs=MOST_EPOCHS).trial(recipe).loss
    else:
        kept = negatives_kept(settings)
        cut = math.inf if cutoff is None else cutoff
        engine.load(fresh_table(linear, recipe, bench.mean), recipe, 1)
        for _ in engine.steps(
            Pass.of(0, settings.seed, bench.shuffle, cutoff=cut, negatives_kept=kept[0])
        ):
            pass
        loss = engine.validate(kept[1]).summary()[loss_name(design.binary)]
    return loss if math.isfinite(loss) else None


def _validation_rows_are(design: Design, settings: Settings) -> str:
    time = design.schema.target.time
    if settings.valid:
        return "given by --valid"
    return f"the newest by {time.strip('()')}" if time else "drawn at random"


def prepare(
    engine: Engine,
    dataset: Dataset,
    design: Design,
    settings: Settings,
    parent: SavedModel | None,
    progress: Progress,
) -> tuple[Design, Plan]:
    census = surveyed(engine, dataset, progress)
    design = design if parent else designed(design, census, settings)
    epoch_work = census.rows * search.work_per_row(design, census)
    usual = REFIT_SHARE if epoch_work <= REFIT_WORK else HOLDOUT_SHARE
    cutoff = None if settings.valid else holdout_cutoff(census, settings.holdout, usual)
    with progress.phase("validation"):
        held = engine.hold_out(cutoff or 0.0) if settings.valid or cutoff is not None else 0
    if settings.valid and not held:
        raise DataError(f"--valid {' '.join(settings.valid)} has no rows.")
    if not held and settings.holdout != 0:
        log.info(f"{census.rows:,} rows are too few to validate on; all of them are learned.")
    epochs = settings.epochs or (MOST_EPOCHS if held else UNVALIDATED_EPOCHS)
    benches: list[Bench | None] = []

    def bench() -> Bench | None:
        benches[:] = benches or [make_bench(engine, design, census, settings, cutoff, held, epochs)]
        return benches[0]

    if parent:
        found = search.Found(
            Recipe(**parent.file.about["training"]["recipe"]).following(settings), 0
        )
    else:
        start = default_recipe(design, census, settings)
        found = tuned_recipe(bench, start, design, census, settings, dataset.threads, progress)
    with progress.phase("baseline"):
        linear = (
            _linear_baseline(engine, bench(), design, census, settings, cutoff) if held else None
        )
    warnings = leak_warnings(design, engine.sample(LEAK_ROWS))
    for warning in warnings:
        log.warning(warning)
    notes = {
        "validation_rows_are": _validation_rows_are(design, settings),
        "linear_baseline": linear,
        "skipped_rows": census.skipped,
        "trials": found.trials,
        "table": table_notes(design, distinct_features(design, census)),
        "warnings": warnings,
    }
    return design, Plan(
        recipe=found.recipe,
        epochs=epochs,
        rows=census.rows,
        validation_rows=held,
        cutoff=cutoff,
        mean=true_mean(census, negatives_kept(settings)[0]),
        lanes=lanes_for(design, found.recipe, census, engine.threads),
        epoch_work=epoch_work,
        seals=engine.seals,
        notes=notes,
    )
