"""Everything between a dataset and the first epoch: roles, table, validation rows, recipe."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fmstream.config import Settings, flag_of
from fmstream.errors import DataError, UsageError
from fmstream.features.infer.planning import ROLE_SETTINGS, plan
from fmstream.kernels.blocks import SPLIT_KEY
from fmstream.progress import Progress, log
from fmstream.scoring.metrics import loss_name
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import PERIOD, Dataset
from fmstream.state.saved import SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import Engine
from fmstream.training.hyperparameters import (
    Hyperparameters,
    default_hyperparameters,
    fresh_parameters,
    true_mean,
)
from fmstream.training.leaks import leak_warnings
from fmstream.training.learner import Epoch, partitions_for
from fmstream.training.sizing import collision_shares, distinct_features, outline, with_regions
from fmstream.training.trainer import REFIT_WORK, Plan, negatives_kept
from fmstream.training.tuning import search
from fmstream.training.tuning.trials import TuningSet, role_selector

HOLDOUT_SHARE, MOST_HELD, FEWEST_HELD = 0.1, 200_000, 30
REFIT_SHARE = 0.25  # Small data needs more rows to judge by, and gets them back in the refit.
MOST_EPOCHS, UNVALIDATED_EPOCHS = 50, 3
LEAK_ROWS = 8000


def outline_for(dataset: Dataset, settings: Settings, progress: Progress) -> ModelSpec:
    with progress.phase("choosing roles"):
        return outline(plan(dataset, settings, role_selector(settings, dataset.threads)), settings)


def inherited(model: SavedModel, settings: Settings, remedy: str) -> ModelSpec:
    """The design of a model that training goes on from. Settings may not contradict it."""
    spec, defaults = model.spec, Settings()
    schema, target = spec.schema, spec.schema.target
    fixed = {"label": target.label, "model": spec.model, "loss": spec.loss, "bits": spec.bits}
    fixed |= {"rank": spec.rank} if spec.rank else {}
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
    return dataclasses.replace(spec, schema=schema.with_target(**changes))


def scanned(engine: Engine, dataset: Dataset, progress: Progress) -> DatasetStats:
    with progress.phase("reading", dataset.estimated_rows):
        stats = engine.scan()
    if not stats.rows:
        raise DataError(f"{dataset.first.name} has no rows with a weight above zero.")
    return stats


def table_notes(spec: ModelSpec, counts: np.ndarray) -> dict[str, Any]:
    """`counts` has the distinct features of each region."""
    shares = collision_shares(spec, counts)
    names = [field.name for field in spec.schema.fields] + ["(pairs)"] * spec.shape.pairs
    counted = counts * (np.array(spec.sizes) > 1)
    return {
        "bits": spec.bits,
        "memory": spec.slots * spec.slot_size,
        "distinct": round(counted.sum()),
        "collisions": round(float(shares @ counted / max(counted.sum(), 1)), 4),
        "fields": [
            {"field": name, "distinct": round(count), "slots": size, "collisions": round(share, 4)}
            for name, count, size, share in zip(
                names, counts.tolist(), spec.sizes, shares.tolist(), strict=True
            )
        ],
    }


def holdout_cutoff(
    stats: DatasetStats, share: float | None, usual: float = HOLDOUT_SHARE
) -> float | None:
    """None if no rows are held out: none were asked for, or there are too few to judge by."""
    if share is None:
        share = min(usual, MOST_HELD / stats.rows)
    cutoff = stats.cutoff(share)
    held = np.count_nonzero(stats.split_keys >= cutoff)
    return cutoff if held * stats.key_step >= FEWEST_HELD and held < len(stats.split_keys) else None


def make_tuning_set(
    engine: Engine,
    spec: ModelSpec,
    stats: DatasetStats,
    settings: Settings,
    cutoff: float | None,
    held: int,
    epochs: int,
) -> TuningSet | None:
    """A bounded sample to try recipes on. Without validation rows it sets its own aside."""
    rows, kept = search.sample_rows(spec, stats, settings), negatives_kept(settings)
    train = engine.sample(rows)
    if held:
        valid = engine.sample(max(rows // 3, 1000), held=True)
        train = train if cutoff is None else train.where(train.column(SPLIT_KEY) < cutoff)
    elif (own := holdout_cutoff(stats, 0.2)) is not None:
        newest = train.column(SPLIT_KEY) >= own
        train, valid, kept = train.where(~newest), train.where(newest), (kept[0], kept[0])
    else:
        return None
    if not (train.rows and valid.rows):
        return None
    mean = true_mean(stats, kept[0])
    return TuningSet(spec, train, valid, mean, epochs, held > 0, not settings.no_shuffle, kept)


def tuned_hyperparameters(
    tuning_set: Callable[[], TuningSet | None],
    start: Hyperparameters,
    spec: ModelSpec,
    stats: DatasetStats,
    settings: Settings,
    threads: int,
    progress: Progress,
) -> search.Found:
    with progress.phase("searching"):
        if search.free_names(spec, settings) and (rows := tuning_set()):
            return search.search(rows, start, stats, settings, threads, progress)
    return search.Found(start, 0)


def _linear_baseline(
    engine: Engine,
    tuning_set: TuningSet | None,
    spec: ModelSpec,
    stats: DatasetStats,
    settings: Settings,
    cutoff: float | None,
) -> float | None:
    """The validation loss of the same features without factors, at default rates."""
    if spec.model == "linear" or tuning_set is None:
        return None
    sizes = spec.sizes[: len(spec.schema.fields)]
    linear = dataclasses.replace(spec, model="linear", rank=0, sizes=sizes, groups=(), meetings=())
    hyperparameters = default_hyperparameters(linear, stats, Settings(seed=settings.seed))
    if stats.rows <= search.sample_rows(spec, stats, settings):
        loss = (
            dataclasses.replace(tuning_set, spec=linear, epochs=MOST_EPOCHS)
            .trial(hyperparameters)
            .loss
        )
    else:
        kept = negatives_kept(settings)
        cut = math.inf if cutoff is None else cutoff
        engine.load(fresh_parameters(linear, hyperparameters, tuning_set.mean), hyperparameters, 1)
        for _ in engine.steps(
            Epoch.of(0, settings.seed, tuning_set.shuffle, cutoff=cut, negatives_kept=kept[0])
        ):
            pass
        loss = engine.validate(kept[1]).summary()[loss_name(spec.binary)]
    return loss if math.isfinite(loss) else None


def _validation_rows_are(spec: ModelSpec, settings: Settings) -> str:
    time = spec.schema.target.time
    if settings.valid:
        return "given by --valid"
    return f"the newest by {time.strip('()')}" if time else "drawn at random"


def prepare(
    engine: Engine,
    dataset: Dataset,
    spec: ModelSpec,
    settings: Settings,
    parent: SavedModel | None,
    progress: Progress,
) -> tuple[ModelSpec, Plan]:
    stats = scanned(engine, dataset, progress)
    spec = spec if parent else with_regions(spec, stats, settings)
    epoch_work = stats.rows * search.work_per_row(spec, stats)
    usual = REFIT_SHARE if epoch_work <= REFIT_WORK else HOLDOUT_SHARE
    cutoff = None if settings.valid else holdout_cutoff(stats, settings.holdout, usual)
    with progress.phase("validation"):
        held = engine.hold_out(cutoff or 0.0) if settings.valid or cutoff is not None else 0
    if settings.valid and not held:
        raise DataError(f"--valid {' '.join(settings.valid)} has no rows.")
    if not held and settings.holdout != 0:
        log.info(f"{stats.rows:,} rows are too few to validate on; all of them are learned.")
    epochs = settings.epochs or (MOST_EPOCHS if held else UNVALIDATED_EPOCHS)
    benches: list[TuningSet | None] = []

    def tuning_set() -> TuningSet | None:
        benches[:] = benches or [
            make_tuning_set(engine, spec, stats, settings, cutoff, held, epochs)
        ]
        return benches[0]

    if parent:
        found = search.Found(
            Hyperparameters(**parent.file.about["training"]["recipe"]).following(settings), 0
        )
    else:
        start = default_hyperparameters(spec, stats, settings)
        found = tuned_hyperparameters(
            tuning_set, start, spec, stats, settings, dataset.threads, progress
        )
    with progress.phase("baseline"):
        linear = (
            _linear_baseline(engine, tuning_set(), spec, stats, settings, cutoff) if held else None
        )
    warnings = leak_warnings(spec, engine.sample(LEAK_ROWS))
    for warning in warnings:
        log.warning(warning)
    notes = {
        "validation_rows_are": _validation_rows_are(spec, settings),
        "linear_baseline": linear,
        "skipped_rows": stats.skipped,
        "trials": found.trials,
        "table": table_notes(spec, distinct_features(spec, stats)),
        "warnings": warnings,
    }
    return spec, Plan(
        hyperparameters=found.hyperparameters,
        epochs=epochs,
        rows=stats.rows,
        validation_rows=held,
        cutoff=cutoff,
        mean=true_mean(stats, negatives_kept(settings)[0]),
        partitions=partitions_for(spec, found.hyperparameters, stats, engine.threads),
        epoch_work=epoch_work,
        spill_checksums=engine.spill_checksums,
        notes=notes,
    )
