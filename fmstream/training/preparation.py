"""Everything between a dataset and the first epoch: roles, table, validation rows, search."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from fmstream.config import Settings
from fmstream.errors import DataError, DivergedError
from fmstream.features.infer.planning import plan
from fmstream.kernels.blocks import SPLIT_KEY
from fmstream.progress import Progress, log
from fmstream.sources.dataset import Dataset
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.admission import Layout, memory_for
from fmstream.training.consistency import checked
from fmstream.training.data.ids import IdCounts
from fmstream.training.data.stats import DatasetStats
from fmstream.training.engine import Engine
from fmstream.training.first_weights import fresh_parameters
from fmstream.training.heuristics import FEWEST_HELD, HOLDOUT_SHARE, MOST_HELD
from fmstream.training.hyperparameters import (
    default_hyperparameters,
    negatives_kept,
    true_mean,
)
from fmstream.training.leaks import LEAK_ROWS, leak_warnings
from fmstream.training.learner import Batching
from fmstream.training.parent import Parent
from fmstream.training.profiling import column_profiles
from fmstream.training.run import Findings
from fmstream.training.sizing import (
    completed,
    outline,
    table_notes,
)
from fmstream.training.start import Start
from fmstream.training.trainer import Schedule, Trainer
from fmstream.training.tuning import search
from fmstream.training.tuning.trials import TuningSet, role_selector


def with_loss_for(dataset: Dataset, settings: Settings) -> Settings:
    """Vowpal Wabbit's own default is the squared loss, so its files need no flag for that."""
    if settings.given & {"loss", "positive", "views"} or not dataset.first.has_fractional_labels:
        return settings
    log.info("The labels have fractions, so the loss is squared (--loss).")
    return checked(dataclasses.replace(settings, loss="squared"))


def outline_for(dataset: Dataset, settings: Settings, progress: Progress) -> ModelSpec:
    with progress.phase("choosing roles"):
        return outline(plan(dataset, settings, role_selector(settings, dataset.threads)), settings)


def scanned(engine: Engine, dataset: Dataset, progress: Progress) -> DatasetStats:
    with progress.phase("reading", dataset.estimated_rows):
        stats = engine.scan()
    if not stats.rows:
        raise DataError(f"{dataset.first.name} has no rows with a weight above zero.")
    return stats


def require_both_classes(spec: ModelSpec, stats: DatasetStats) -> None:
    if spec.objective.classifies and stats.mean in (0, 1):
        which, label = "positive" if stats.mean else "negative", spec.schema.target.label
        raise DataError(
            f"The label '{label}' has only one class: all {stats.rows:,} rows are {which}, so "
            "there is nothing to learn. Check --label and --positive, and any filter upstream."
        )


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
    """A bounded sample to try hyperparameters on. Without validation rows it sets its own aside."""
    rows, kept = search.sample_rows(spec, stats, settings), negatives_kept(settings)
    train = engine.sample(rows)
    if held:
        valid = engine.sample(max(rows // 3, 1000), held=True)
        train = train if cutoff is None else train.where(train.block.column(SPLIT_KEY) < cutoff)
    elif (own := holdout_cutoff(stats, 0.2)) is not None:
        newest = train.block.column(SPLIT_KEY) >= own
        train, valid, kept = train.where(~newest), train.where(newest), (kept[0], kept[0])
    else:
        return None
    if not (train.rows and valid.rows):
        return None
    mean = true_mean(stats, kept[0])
    return TuningSet(
        spec,
        train,
        valid,
        memory_for(settings),
        mean,
        epochs,
        held > 0,
        not settings.no_shuffle,
        kept,
    )


def tuned(
    tuning_set: Callable[[], TuningSet | None],
    spec: ModelSpec,
    stats: DatasetStats,
    ids: IdCounts,
    settings: Settings,
    threads: int,
    progress: Progress,
) -> search.Found:
    start = default_hyperparameters(spec, stats, ids.distinct.sum(), settings)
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
    schedule: Schedule,
    layout: Layout,
) -> float | None:
    """The validation loss of the same features without factors, at default rates."""
    sizes = spec.sizes[: len(spec.schema.fields)]
    linear = dataclasses.replace(
        spec, model="linear", rank=0, sizes=sizes, groups=(), meetings=(), salts=()
    )
    if linear == spec or tuning_set is None:
        return None
    plain = Settings(seed=settings.seed, min_count=schedule.hyperparameters.min_count)
    defaults = default_hyperparameters(linear, stats, len(layout.vocabulary), plain)
    if stats.rows <= search.sample_rows(spec, stats, settings):
        trials = dataclasses.replace(tuning_set, spec=linear, epochs=heuristics.MOST_EPOCHS)
        loss = trials.trial(defaults).loss
        return loss if math.isfinite(loss) else None
    once = dataclasses.replace(schedule, hyperparameters=defaults, epochs=1, held_out=None)
    trainer = Trainer(
        engine, once, lambda: fresh_parameters(linear, layout, defaults, tuning_set.mean)
    )
    with contextlib.suppress(DivergedError):
        trainer.run()
    return min(trainer.position.valid_losses, default=None)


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
    parent: Parent[Settings] | None,
    progress: Progress,
) -> tuple[Start, Findings]:
    stats = scanned(engine, dataset, progress)
    if not settings.room_to_grow:  # Otherwise this is one batch of many, as in `partial_fit`.
        require_both_classes(spec, stats)
    refits = stats.rows * search.work_per_row(spec, stats) <= heuristics.REFIT_WORK
    usual = heuristics.REFIT_SHARE if refits else HOLDOUT_SHARE
    cutoff = None if settings.valid else holdout_cutoff(stats, settings.holdout, usual)
    with progress.phase("validation"):
        held = engine.hold_out(cutoff or 0.0) if settings.valid or cutoff is not None else 0
    if settings.valid and not held:
        raise DataError(f"--valid {' '.join(settings.valid)} has no rows.")
    if not held and settings.holdout != 0:
        log.info(f"{stats.rows:,} rows are too few to validate on; all of them are learned.")
    epochs = settings.epochs or (heuristics.MOST_EPOCHS if held else heuristics.UNVALIDATED_EPOCHS)

    ids = engine.id_counts()
    spec = spec if parent else completed(spec, stats, ids.distinct, settings)

    @functools.cache
    def tuning_set() -> TuningSet | None:
        return make_tuning_set(engine, spec, stats, settings, cutoff, held, epochs)

    if parent:
        found = search.Found(parent.hyperparameters(stats), 0)
    else:
        found = tuned(tuning_set, spec, stats, ids, settings, dataset.threads, progress)
    schedule = Schedule(
        found.hyperparameters,
        epochs,
        stats.rows,
        held,
        cutoff,
        shuffle=not settings.no_shuffle,
        negatives_kept=negatives_kept(settings),
        batching=Batching.of(spec, stats.rows, stats.features_per_row(spec.schema), engine.threads),
        mean=true_mean(stats, negatives_kept(settings)[0]),
    )
    if cutoff is not None:
        schedule = dataclasses.replace(schedule, held_out="refit" if refits else "top-up")
    start = Start(engine, spec, schedule, settings, parent, ids)
    linear = None
    if held:
        with progress.phase("baseline"):
            linear = _linear_baseline(
                engine, tuning_set(), spec, stats, settings, schedule, start.layout
            )
    warnings = leak_warnings(spec, engine.sample(LEAK_ROWS))
    for warning in warnings:
        log.warning(warning)
    earlier = parent.model.training.profile if parent else []
    vocabulary = parent.vocabulary() if parent and earlier else None
    profile = column_profiles(spec.schema, ids, stats.rows, earlier, vocabulary)
    findings = Findings(
        validation_rows_are=_validation_rows_are(spec, settings),
        linear_baseline=linear,
        skipped_rows=stats.skipped,
        trials=found.trials,
        table=table_notes(spec, start.layout.vocabulary, ids.distinct, start.layout.rare_shares),
        warnings=warnings,
        profile=profile,
    )
    return start, findings
