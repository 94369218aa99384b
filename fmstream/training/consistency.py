"""Refuse settings that cannot all take effect."""

from typing import TypeVar

from fmstream.config import Settings
from fmstream.errors import UsageError
from fmstream.models import family_named
from fmstream.objectives import objective_named

AnySettings = TypeVar("AnySettings", bound=Settings)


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
    return settings
