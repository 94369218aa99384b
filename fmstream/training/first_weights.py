"""Fill a new layout's slots: from the earlier table, or with first weights."""

import math

import numpy as np

from fmstream.kernels.optimizers import LINEAR
from fmstream.kernels.vocabulary import ABSENT, NOISE, add_noise
from fmstream.state.file import row_slices
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.state.tensors import SHARED_BUFFERS, SLOT_BUFFERS
from fmstream.state.vocabulary import Vocabulary, rare_keys
from fmstream.training.admission import Layout


def _first_bias(spec: ModelSpec, mean: float) -> float:
    return (spec.objective.score_of(mean) - spec.label_shift) / spec.label_scale


def _table(spec: ModelSpec, layout: Layout, hyperparameters: Hyperparameters) -> Parameters:
    parameters = Parameters(spec, layout.vocabulary, hyperparameters.carries)
    parameters.pending = layout.pending
    if layout.last_seen is not None:
        parameters.optional("last_seen")[:] = layout.last_seen
    if layout.withheld.any():
        parameters.optional("withheld")[:] = layout.withheld
    return parameters


def _add_first_factors(parameters: Parameters, layout: Layout, used: Hyperparameters) -> None:
    """A rare slot starts at zero, so that until it is learned a new id adds nothing."""
    spec, family, vocabulary = parameters.spec, parameters.spec.family, layout.vocabulary
    # Each factor is the sum of two of these.
    noise = np.random.default_rng(used.seed).random(NOISE + family.stride, np.float32) - 0.5
    noise *= used.first_factors * math.sqrt(6)
    factor = np.arange(family.stride)
    is_real = (factor % max(family.width, 1) < spec.rank) & (factor < family.width * family.groups)
    is_new = layout.sources == ABSENT
    is_new[vocabulary.rare_slots] = False
    rows = (vocabulary.keys, len(vocabulary), is_new.view(np.uint8))
    add_noise(*rows, noise, is_real.astype(np.float32), family.stride, parameters.factors)


def fresh_parameters(
    spec: ModelSpec, layout: Layout, hyperparameters: Hyperparameters, mean: float
) -> Parameters:
    """A model that predicts the mean label."""
    parameters = _table(spec, layout, hyperparameters)
    parameters.bias[LINEAR] = _first_bias(spec, mean)
    parameters.counts[:] = layout.counts
    _add_first_factors(parameters, layout, hyperparameters)
    return parameters


def continued_parameters(
    earlier: Parameters, layout: Layout, hyperparameters: Hyperparameters
) -> Parameters:
    """An id that gets a slot starts from its field's rare slot, by which it was scored so far."""
    parameters = _table(earlier.spec, layout, hyperparameters)
    is_new, own = layout.sources == ABSENT, len(layout.vocabulary)
    rare = earlier.vocabulary.rare_slots[layout.vocabulary.fields]
    sources = np.where(is_new, rare, layout.sources)
    for name in SLOT_BUFFERS:
        old, new = earlier.buffers[name], parameters.buffers[name]
        if old.shape[1] == new.shape[1]:  # Only some optimizers carry a remainder.
            for rows in row_slices(own, old[:1].nbytes):
                new[:own][rows] = old.take(sources[rows], axis=0)
            new[own:] = old[len(earlier.vocabulary) :]
    for name in SHARED_BUFFERS:
        parameters.buffers[name][:] = earlier.buffers[name]
    for tensor, view in parameters.tensors():
        if tensor.buffer in SLOT_BUFFERS and not tensor.is_weight:
            view[:own][is_new] = 0
    parameters.counts[:] = layout.counts
    _add_first_factors(parameters, layout, hyperparameters)
    return parameters


def constant_parameters(
    spec: ModelSpec, hyperparameters: Hyperparameters, mean: float
) -> Parameters:
    """A model that knows no id yet."""
    fields = len(spec.schema.fields)
    vocabulary = Vocabulary(rare_keys(fields), spec.sizes[:fields])
    parameters = Parameters(spec, vocabulary, hyperparameters.carries)
    parameters.bias[LINEAR] = _first_bias(spec, mean)
    return parameters
