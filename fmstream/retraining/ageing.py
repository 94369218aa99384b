"""Keep a model able to learn for years: old gradients fade."""

import numpy as np

from fmstream.state.parameters import Parameters
from fmstream.training import heuristics

LONGEST_GAP = 3  # Half-lives. After a long pause the rates are not those of a new model.


def fade(parameters: Parameters, days: int, half_life: float) -> None:
    """Shrink the sums of squared gradients, so that rates level off instead of dying away."""
    factor = 0.5 ** min(days / half_life, LONGEST_GAP)
    for tensor, view in parameters.tensors():
        if tensor.fades:
            view *= factor


def bridge_pause(parameters: Parameters, days: int) -> None:
    """No id was seen during a long pause, and that is no reason to forget them all."""
    if days > heuristics.LONGEST_PAUSE:
        shift_last_seen(parameters, days - heuristics.LONGEST_PAUSE)


def shift_last_seen(parameters: Parameters, days: int) -> None:
    if "last_seen" in parameters.buffers:
        parameters.optional("last_seen")[:] += days
        pending = parameters.pending
        parameters.pending = pending._replace(last_seen=pending.last_seen + np.int32(days))
