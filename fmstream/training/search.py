"""Search for the rates and penalties that the user left unset.

A compass search on a logarithmic scale. It is bounded by counted work, never by the clock, so
it repeats exactly on any machine and thread count. The penalties fall with a feature's count
and the rates with its gradients, so what wins on a sample carries over to all the rows.
"""

import dataclasses
import functools
from typing import NamedTuple

from fmstream.config import Settings
from fmstream.model.design import Design
from fmstream.parallel import in_order
from fmstream.progress import Progress
from fmstream.training.census import Census
from fmstream.training.recipe import Recipe, given_values
from fmstream.training.trials import Bench, Outcome

# Work is counted in updates of one feature's 16 factors.
SAMPLE_WORK, SEARCH_WORK, ROW_WORK = 16e6, 2.4e9, 5
MOST_TRIALS = 48
STEPS = (4.0, 2.0)
LEAST_GAIN = 1e-4  # Of the loss, for a move to be made.
FARTHEST = 300  # Times its default, in either direction.


class Found(NamedTuple):
    recipe: Recipe
    trials: int


def work_per_row(design: Design, census: Census) -> float:
    features, shape = design.schema.dense + census.entries / census.rows, design.shape
    if shape.pairs:
        return ROW_WORK + features * (features + 1) / 2
    pairing = shape.groups**2 * shape.rank / 64 if shape.family in ("fwfm", "ffm") else 0
    return ROW_WORK + pairing + features * max(1, shape.stride / 32)


def sample_rows(design: Design, census: Census, settings: Settings) -> int:
    return max(1000, int(SAMPLE_WORK * settings.tune_budget**0.5 / work_per_row(design, census)))


def free_names(design: Design, settings: Settings) -> list[str]:
    names = ["l2", "learning_rate"] if design.rank else []
    names += ["rare_l2", "linear_learning_rate", "linear_l2"]
    return (
        [] if settings.no_tune else [name for name in names if name not in given_values(settings)]
    )


def _hopeless(incumbent: Outcome, losses: list[float]) -> bool:
    """Whether a trial would still lose if its last epoch's gain went on for a few more."""
    if len(losses) < 3:
        return False
    return losses[-1] - 4 * max(losses[-2] - losses[-1], 0) > incumbent.loss * 1.001


def search(
    bench: Bench,
    start: Recipe,
    census: Census,
    settings: Settings,
    threads: int,
    progress: Progress,
) -> Found:
    names, bench = free_names(bench.design, settings), bench.compacted()
    epoch_work = (bench.train.rows + bench.valid.rows / 3) * work_per_row(bench.design, census)
    tried = {start: bench.trial(start)}
    best = start

    def affordable() -> bool:
        spent = epoch_work * sum(len(outcome.losses) for outcome in tried.values())
        budget = settings.tune_budget
        return spent < SEARCH_WORK * budget and len(tried) < MOST_TRIALS * budget

    def moved(name: str, factor: float) -> Recipe:
        value, default = float(f"{getattr(best, name) * factor:.3g}"), getattr(start, name)
        within = default / FARTHEST <= value <= default * FARTHEST
        return dataclasses.replace(best, **{name: value}) if within else best  # type: ignore[arg-type]

    def improve(name: str, factors: tuple[float, float]) -> float | None:
        """Try two moves side by side. Returns the factor of the one that won."""
        nonlocal best
        progress.stop_if_asked()
        rivals = {moved(name, factor): factor for factor in factors}
        new = [recipe for recipe in rivals if recipe not in tried]
        trial = functools.partial(bench.trial, hopeless=functools.partial(_hopeless, tried[best]))
        tried.update(zip(new, in_order(trial, new, min(threads, 2)), strict=True))
        winner = min(rivals, key=lambda recipe: tried[recipe].loss)
        if not tried[winner].loss < tried[best].loss * (1 - LEAST_GAIN):
            return None
        best = winner
        return rivals[winner]

    for step in STEPS + (2**0.5,) * (settings.tune_budget > 1):
        waiting = list(names)
        while waiting and affordable():
            name = waiting.pop(0)
            if factor := improve(name, (step, 1 / step)):
                while affordable() and improve(name, (factor, factor**2)):
                    pass
                # The others' best values may have moved with this one.
                waiting += [other for other in names if other != name and other not in waiting]
    return Found(best, len(tried))
