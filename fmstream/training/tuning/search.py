"""Search for the rates, penalties and least count that the user left unset.

A compass search on a logarithmic scale. It is bounded by counted work, never by the clock, so
it repeats exactly on any machine and thread count. The penalties fall with a feature's count
and the rates with its gradients, so what wins on a sample mostly carries over to all the rows.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from fmstream.config import Settings, UpdateSettings
from fmstream.parallel import in_order
from fmstream.progress import Progress
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training import heuristics
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import given_values, searched_names
from fmstream.training.tuning.trials import Outcome, TuningSet, beats

Move = tuple[str, ...]  # Settings that change together.


class Found(NamedTuple):
    hyperparameters: Hyperparameters
    trials: int


def work_per_row(spec: ModelSpec, stats: DatasetStats) -> float:
    return heuristics.ROW_WORK + spec.family.work_per_row(stats.features_per_row(spec.schema))


def sample_rows(spec: ModelSpec, stats: DatasetStats, settings: Settings) -> int:
    return max(
        1000, int(heuristics.SAMPLE_WORK * settings.tune_budget**0.5 / work_per_row(spec, stats))
    )


def free_names(spec: ModelSpec, settings: Settings) -> list[str]:
    if settings.no_tune:
        return []
    return [name for name in searched_names(spec) if name not in given_values(settings)]


def _hopeless(incumbent: Outcome, losses: list[float]) -> bool:
    """Whether a trial is behind, and would lose if its last epoch's gain went on for a few more."""
    if len(losses) < 3 or losses[-1] < min(incumbent.losses[: len(losses)]):
        return False
    return losses[-1] - 4 * max(losses[-2] - losses[-1], 0) > incumbent.loss * 1.001


def _penalised(
    tuning_set: TuningSet, hyperparameters: Hyperparameters, incumbent: Outcome | None = None
) -> Outcome:
    """A trial, with its loss raised a little if it needs very many epochs."""
    losses, row_losses, loss = tuning_set.trial(
        hyperparameters, lambda so_far: incumbent is not None and _hopeless(incumbent, so_far)
    )
    doublings = (
        math.log2(max(len(losses) / heuristics.FREE_EPOCHS, 1)) if tuning_set.stops_early else 0
    )
    return Outcome(
        losses,
        row_losses * (1 + heuristics.EPOCH_PENALTY * doublings),
        loss * (1 + heuristics.EPOCH_PENALTY * doublings),
    )


def _for_all_rows(found: Hyperparameters, start: Hyperparameters, share: float) -> Hyperparameters:
    """A sample has less evidence for each id, and so asks for stronger penalties than all rows."""
    if share >= heuristics.WHOLE_SAMPLE:
        return found
    weaker = {}
    for name in ("l2", "linear_l2", "rare_l2"):
        chosen, default = getattr(found, name), getattr(start, name)
        if chosen > default:
            weaker[name] = float(f"{default * (chosen / default) ** share:.3g}")
    return dataclasses.replace(found, **weaker)  # type: ignore[arg-type]


def search(
    tuning_set: TuningSet,
    start: Hyperparameters,
    stats: DatasetStats,
    settings: Settings,
    threads: int,
    progress: Progress,
) -> Found:
    names = free_names(tuning_set.spec, settings)
    epoch_work = (tuning_set.train.rows + tuning_set.valid.rows / 3) * work_per_row(
        tuning_set.spec, stats
    )
    tried = {start: _penalised(tuning_set, start)}
    best = start

    def affordable() -> bool:
        spent = epoch_work * sum(len(outcome.losses) for outcome in tried.values())
        budget = settings.tune_budget
        return (
            spent < heuristics.SEARCH_WORK * budget and len(tried) < heuristics.MOST_TRIALS * budget
        )

    def moved(names: Move, factor: float) -> Hyperparameters:
        if names == ("min_count",):
            least = min(max(round(best.min_count * factor), 1), heuristics.MOST_MIN_COUNT)
            return dataclasses.replace(best, min_count=least)
        changes = {}
        for name in names:
            default = getattr(start, name)
            is_rate = "rate" in name
            reach = heuristics.FARTHEST_RATE if is_rate else heuristics.FARTHEST_PENALTY
            lowest, highest = default / reach, default * reach
            if isinstance(settings, UpdateSettings):
                weakest = default / heuristics.WEAKEST_IN_STORE
                lowest, highest = (lowest, default) if is_rate else (weakest, highest)
            value = min(max(getattr(best, name) * factor, lowest), highest)
            changes[name] = float(f"{value:.3g}")
        return dataclasses.replace(best, **changes)  # type: ignore[arg-type]

    def improve(move: Move, factors: tuple[float, float]) -> float | None:
        """Try two steps side by side. Returns the factor of the one that won."""
        nonlocal best
        progress.stop_if_asked()
        candidates = {moved(move, factor): factor for factor in factors}
        new = [hyperparameters for hyperparameters in candidates if hyperparameters not in tried]
        trial = functools.partial(_penalised, tuning_set, incumbent=tried[best])
        tried.update(zip(new, in_order(trial, new, min(threads, 2)), strict=True))
        winner = min(candidates, key=lambda hyperparameters: tried[hyperparameters].loss)
        if not beats(
            tried[winner], tried[best], heuristics.LEAST_MOVE_ERRORS, heuristics.LEAST_MOVE_GAIN
        ):
            return None
        best = winner
        return candidates[winner]

    # A long first stride in all penalties crosses the plateau on which factors stay at zero.
    penalties = tuple(name for name in names if "l2" in name)
    improve(penalties, (heuristics.FIRST_STRIDE, 1 / heuristics.FIRST_STRIDE**2))
    moves: list[Move] = [(name,) for name in names]
    finer = (2**0.5,) if settings.tune_budget > 1 else ()
    for step in heuristics.STRIDES + finer:
        waiting = list(moves)
        while waiting and affordable():
            move = waiting.pop(0)
            if factor := improve(move, (step, 1 / step)):
                while affordable() and improve(move, (factor, factor**2)):
                    pass
                # The others' best values may have moved with this one.
                waiting += [other for other in moves if other != move and other not in waiting]
    return Found(_for_all_rows(best, start, tuning_set.train.rows / stats.rows), len(tried))
