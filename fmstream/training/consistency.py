"""Refuse settings that cannot all take effect."""

from typing import TypeVar

from fmstream.config import Settings, flag_of
from fmstream.errors import UsageError
from fmstream.models import family_named
from fmstream.objectives import objective_named
from fmstream.training.hyperparameters import SEARCHED, given_values

AnySettings = TypeVar("AnySettings", bound=Settings)
OF_FACTORS = ("learning_rate", "l2")  # Each also stands in for its `linear_` relative.


def checked(settings: AnySettings) -> AnySettings:
    """Call it once they are resolved against a parent's, which count too."""
    unfactored = not family_named(settings.model).has_factors
    logistic_only = {
        "positive": settings.positive,
        "views": settings.views,
        "keep-negatives": settings.keep_negatives < 1,
        "sampled-negatives": settings.sampled_negatives < 1,
    }
    conflicts = {
        f"--group-lasso needs factors, and --model {settings.model} has none: use --l1": (
            unfactored and settings.group_lasso
        ),
        f"--rank needs factors, and --model {settings.model} has none": unfactored
        and settings.rank,
        "--tune-budget scales the search, which --no-tune turns off": (
            settings.no_tune and settings.tune_budget != 1
        ),
        f"--group works with --model fm, not {settings.model}": settings.group
        and settings.model != "fm",
        "--meet needs --group": settings.meet and not settings.group,
        "Give --valid or --holdout, not both": settings.valid and settings.holdout,
        "Give --views or --positive, not both": settings.views and settings.positive,
        "--keep-negatives cannot sample totals (--views)": settings.views
        and settings.keep_negatives < 1,
        **{
            f"--{flag} needs --loss logistic, not {settings.loss}": given
            and not objective_named(settings.loss).classifies
            for flag, given in logistic_only.items()
        },
    }
    for message, holds in conflicts.items():
        if holds:
            raise UsageError(f"{message}.")
    _check_flags_act(settings, unfactored)
    return settings


def _check_flags_act(settings: Settings, unfactored: bool) -> None:
    """Refuse a flag that finer settings, such as a recorded config's, leave nothing to do."""
    fixed = given_values(settings)
    if unfactored:
        for name in sorted(settings.flagged.intersection(OF_FACTORS)):
            finer = f"linear_{name}"
            if fixed[finer] != fixed[name]:
                raise UsageError(
                    f"{flag_of(name)} would do nothing: --model {settings.model} has only linear "
                    f"weights, and {flag_of(finer)} is {fixed[finer]:g}. Give that flag instead."
                )
    scales_search = "tune_budget" in settings.flagged and settings.tune_budget != 1
    unset = set(SEARCHED) - fixed.keys()
    if unfactored:
        unset -= set(OF_FACTORS)
    if scales_search and not unset:
        raise UsageError(
            "--tune-budget scales the search, but every rate and penalty is set. Leave some out."
        )
