"""Losses. To add one, write its functions and list it in LOSSES and in `config.LossName`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from fmstream.kernels.runtime.jit import inline


class Loss(NamedTuple):
    value: Callable[[Any, Any], Any]  # (score, label), in kernels
    slope: Callable[[Any, Any], Any]  # The derivative of `value` in the score.
    link: Callable[[Any], Any]  # Scores to predictions, for floats and arrays.
    binary: bool  # Labels are shares in [0, 1]; other labels are standardised.


@inline
def _logistic(score: Any, label: Any) -> Any:
    """log(1 + exp(score)) - label * score, in a form that cannot overflow."""
    return math.log(f32(1) + math.exp(-abs(score))) + max(score, f32(0)) - label * score


@inline
def _logistic_slope(score: Any, label: Any) -> Any:
    return f32(1) / (f32(1) + math.exp(-score)) - label


def _sigmoid(score: Any) -> Any:
    if isinstance(score, float):
        return 1 / (1 + math.exp(-max(score, -700.0)))
    return 1 / (1 + np.exp(-np.maximum(score, -700.0)))


@inline
def _squared(score: Any, label: Any) -> Any:
    return f32(0.5) * (score - label) * (score - label)


@inline
def _squared_slope(score: Any, label: Any) -> Any:
    return score - label


LOSSES = {
    "logistic": Loss(_logistic, _logistic_slope, _sigmoid, binary=True),
    "squared": Loss(_squared, _squared_slope, lambda score: score, binary=False),
}
