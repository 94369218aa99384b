"""The rates and penalties of a run, and their defaults."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from fmstream.config import Settings
from fmstream.kernels.optimizers import LINEAR, OPTIMIZERS
from fmstream.state.parameters import Parameters
from fmstream.state.spec import ModelSpec
from fmstream.training.data.stats import DatasetStats

SEARCHED = ("learning_rate", "linear_learning_rate", "l2", "linear_l2", "rare_l2")


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: str
    seed: int
    learning_rate: float
    linear_learning_rate: float
    l2: float
    linear_l2: float
    rare_l2: float
    l1: float
    group_lasso: float
    first_factors: float  # Their standard deviation.
    mean_weight: float  # Weights are divided by it, so that their unit does not matter.
    epoch_rows: int  # Over which the group lasso rises to its full strength.

    @property
    def lasso(self) -> bool:
        return bool(self.l1 or self.group_lasso)

    @property
    def carries(self) -> bool:
        return self.lasso and OPTIMIZERS[self.optimizer].carries

    def tuned(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in SEARCHED}

    def following(self, settings: Settings) -> "Hyperparameters":
        """This recipe, with whatever the user has set."""
        l1 = math.sqrt(settings.group_lasso) if settings.l1 is None else settings.l1
        return dataclasses.replace(
            self,
            optimizer=settings.optimizer,
            seed=settings.seed,
            l1=l1,
            group_lasso=settings.group_lasso,
            **given_values(settings),
        )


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
    spec: ModelSpec, stats: DatasetStats, settings: Settings
) -> Hyperparameters:
    """A step moves every feature of a row, so rates fall with the root of their number."""
    features = max(1.0, spec.schema.dense + stats.energy / stats.rows)
    # A list is one feature to the score, but each of its items takes steps of its own.
    items = max(features, spec.schema.dense + stats.mass / stats.rows)
    steps = features * (features + 1) / 2 if spec.shape.pairs else features
    rate = 1 / math.sqrt(steps) * (1 if OPTIMIZERS[settings.optimizer].adaptive else 0.1)
    # Gradients shrink with the variance of a rare label, and penalties must shrink with them.
    strength = min(1.0, 6 * stats.variance) if spec.binary else 1.0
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
        mean_weight=_rounded(stats.weight / stats.rows),
        epoch_rows=stats.rows,
    )
    return hyperparameters.following(settings)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def true_mean(stats: DatasetStats, negatives_kept: float) -> float:
    """The mean label before negatives were sampled."""
    if negatives_kept == 1:
        return stats.mean
    return stats.mean / (stats.mean + (1 - stats.mean) / negatives_kept)


def fresh_parameters(spec: ModelSpec, hyperparameters: Hyperparameters, mean: float) -> Parameters:
    """A model that predicts the mean label."""
    parameters = Parameters(spec, hyperparameters.carries)
    if spec.binary:
        rate = min(max(mean, 1e-6), 1 - 1e-6)
        parameters.bias[LINEAR] = math.log(rate / (1 - rate))
    return parameters
