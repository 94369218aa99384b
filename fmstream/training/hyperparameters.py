"""The rates and penalties of a run, and their defaults."""

import dataclasses
import math
from typing import Any

from fmstream.config import Settings
from fmstream.kernels.optimizers import OPTIMIZERS
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.data.stats import DatasetStats

SEARCHED = ("l2", "learning_rate", "min_count", "rare_l2", "linear_learning_rate", "linear_l2")


def searched_names(spec: ModelSpec) -> tuple[str, ...]:
    """The settings that the search may choose for this model, in the order that it tries them."""
    return SEARCHED if spec.family.has_factors else SEARCHED[2:]


def following(hyperparameters: Hyperparameters, settings: Settings) -> Hyperparameters:
    """With whatever the user has set."""
    return dataclasses.replace(
        hyperparameters,
        optimizer=settings.optimizer,
        seed=settings.seed,
        l1=math.sqrt(settings.group_lasso) if settings.l1 is None else settings.l1,
        group_lasso=settings.group_lasso,
        **given_values(settings),
    )


def negatives_kept(settings: Settings) -> tuple[float, float]:
    """The share of negatives that the training rows have, and that the validation rows have."""
    kept = settings.keep_negatives * settings.sampled_negatives
    return kept, settings.sampled_negatives if settings.valid else kept


def given_values(settings: Settings) -> dict[str, Any]:
    """--learning-rate and --l2 also settle their finer relatives, unless those are given too."""
    implied = {
        "linear_learning_rate": settings.learning_rate,
        "linear_l2": settings.l2,
        "rare_l2": None if settings.l2 is None else 0.0,
    }
    values = {name: getattr(settings, name) for name in SEARCHED}
    values = {name: implied.get(name) if value is None else value for name, value in values.items()}
    return {name: value for name, value in values.items() if value is not None}


def default_hyperparameters(
    spec: ModelSpec, stats: DatasetStats, distinct: float, settings: Settings
) -> Hyperparameters:
    """A step moves every feature of a row, so rates fall with the root of their number."""
    features = max(1.0, spec.schema.single_valued + stats.energy / stats.rows)
    # A list is one feature to the score, but each of its items takes steps of its own.
    items = max(features, spec.schema.single_valued + stats.mass / stats.rows)
    steps = spec.family.steps_per_row(features)
    rate = 1 / math.sqrt(steps) * (1 if OPTIMIZERS[settings.optimizer].adaptive else 0.1)
    strength = spec.objective.penalty_scale(stats.mean, stats.variance)
    # With few rows for each feature, factors would overfit before the linear weights had settled.
    evidence = min(1.0, stats.rows / (25_000 * features)) ** 0.25
    first_factors = 0.01 * min(1, math.sqrt(40 / features))
    if settings.group_lasso:  # Which would cut such small ones before they could grow.
        first_factors = 0.2 / math.sqrt(features)
    hyperparameters = Hyperparameters(
        optimizer=settings.optimizer,
        seed=settings.seed,
        learning_rate=_rounded(0.25 * rate * evidence),
        linear_learning_rate=_rounded(0.8 * rate * math.sqrt(features / items)),
        l2=_rounded(0.28 * items ** (1 / 3) * strength),
        linear_l2=_rounded(0.5 * strength),
        rare_l2=_rounded(0.6 * features * strength),
        l1=0.0,
        group_lasso=0.0,
        first_factors=first_factors * (16 / max(spec.rank, 16)) ** 0.25,
        mean_weight=stats.mean_weight,
        epoch_rows=stats.rows,
        min_count=1 if distinct <= heuristics.FEW_IDS else heuristics.LARGE_MIN_COUNT,
        loss_unit=_rounded(spec.objective.loss_unit(stats.mean)),
    )
    return following(hyperparameters, settings)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def true_mean(stats: DatasetStats, negatives_kept: float) -> float:
    """The mean label before negatives were sampled."""
    if negatives_kept == 1:
        return stats.mean
    return stats.mean / (stats.mean + (1 - stats.mean) / negatives_kept)
