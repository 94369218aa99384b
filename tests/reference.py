"""Slow, obvious models in float64: every pair in a loop, and gradients by finite differences."""

import itertools
import math
import struct
from collections import Counter, defaultdict

import mmh3
import numpy as np

from fmstream.features.encoder import encode
from fmstream.kernels.blocks import ENTRY_COUNT, HEADER, WEIGHT
from fmstream.sources.tables import batch_of
from fmstream.training import heuristics

LOSS = {
    "logistic": lambda score, label: math.log1p(math.exp(score)) - label * score,
    "squared": lambda score, label: (score - label) ** 2 / 2,
    "poisson": lambda score, label: math.exp(score) - label * score,
}
CURVATURE = {
    "logistic": lambda score, label: math.exp(score) / (1 + math.exp(score)) ** 2,
    "squared": lambda score, label: 1,
    "poisson": lambda score, label: max(math.exp(score), label),
}
LINEAR_FLOOR, FACTOR_FLOOR = 1.0, 1e-3


def block_of(table, data):
    """An Arrow table's rows, with the slots of these parameters."""
    batch = batch_of(data.to_batches()[0], None, "", 0)
    return table.vocabulary.block_of(encode(table.spec.schema, batch, True).hashed)


def token_of(table, slot):
    field, index = divmod(int(table.vocabulary.keys[slot]), 2**48)
    return ((index if table.spec.sizes[field] else index >> 16) + table.spec.salts[field]) % 2**32


def features_of(table, block, row):
    """(field, slot, value) for each feature, and for Poly2 each pair too."""
    found = [(field, int(slot), 1.0) for field, slot in enumerate(block.records[row, HEADER:])]
    first = int(block.records[:row, ENTRY_COUNT].sum())
    for slot, bits, field in block.entries[first : first + block.records[row, ENTRY_COUNT]]:
        found.append((int(field), int(slot), float(bits.view(np.float32))))
    if table.spec.model == "poly2":
        for (_, a, x), (_, b, y) in itertools.combinations(list(found), 2):
            tokens = sorted([token_of(table, a), token_of(table, b)])
            code = mmh3.hash(struct.pack("<II", *tokens), 0, signed=False)
            found.append((-1, len(table.vocabulary) + (code * table.spec.sizes[-1] >> 32), x * y))
    return found


def shortened(values, by):
    return values * max(0, 1 - by / (np.linalg.norm(values) or 1))


class Sums:
    """What a batch adds up for one slot, or for the bias."""

    linear = factors = linear_curvature = factor_curvature = occurrences = 0


class Reference:
    """A float64 copy of a table."""

    def __init__(self, table):
        self.table, self.spec, self.vocabulary = table, table.spec, table.vocabulary
        self.heads, self.factors = table.heads.astype(float), table.factors.astype(float)
        self.bias, count = table.bias.astype(float), len(self.spec.first_meets())
        self.meets = table.meets[:-1].reshape(count, -1)[:, :count].astype(float)
        self.meets_sum = float(table.meets[-1])
        self.damped = set()  # Whether it was, for each step so far.

    def score(self, features):
        spec, rank = self.spec, self.spec.family.width
        total = self.bias[0] + sum(self.heads[slot, 0] * x for _, slot, x in features)
        for (f, a, x), (g, b, y) in itertools.combinations(features, 2) if rank else ():
            left, right, weight = self.factors[a], self.factors[b], 1
            if spec.model == "ffm":
                left, right = left[g * rank :][:rank], right[f * rank :][:rank]
            elif spec.model == "fwfm":
                weight = self.meets[f, g]
            elif spec.groups:
                weight = self.meets[spec.groups[f], spec.groups[g]]
            total += weight * (left @ right) * x * y
        return total

    def _pull(self, features):
        """The mean, over the groups, of the squared length of what a group's factors meet."""
        family = self.spec.family
        sums = np.zeros((family.groups, family.stride))
        for field, slot, x in features if family.stride else ():
            sums[self.spec.group_of_field[field]] += self.factors[slot] * x
        if self.spec.model == "fwfm" or self.spec.groups:
            sums = self.meets @ sums
        if self.spec.model == "ffm" and not family.sparse:  # No field meets itself.
            for field in range(family.groups):
                sums[field, field * family.width :][: family.width] = 0
        return (sums**2).sum() / family.groups

    def _add_row(self, features, label, weight, times, slots, bias, meets):
        def derivative(array, *places):
            losses = []
            for nudge in (1e-5, -2e-5, 1e-5):
                for place in places:
                    array[place] += nudge
                losses.append(LOSS[self.spec.loss](self.score(features), label))
            return times * weight * (losses[0] - losses[1]) / 2e-5

        curvature = times * weight * CURVATURE[self.spec.loss](self.score(features), label)
        curvature *= 1 + sum(abs(x) for _, _, x in features)
        bias.linear += derivative(self.bias, 0)
        bias.linear_curvature += curvature
        for slot in {slot for _, slot, _ in features}:
            slots[slot].linear += derivative(self.heads, (slot, 0))
            places = [(slot, k) for k in range(self.spec.family.stride)]
            slots[slot].factors += np.array([derivative(self.factors, place) for place in places])
        for _, slot, x in features:
            slots[slot].occurrences += times
            slots[slot].linear_curvature += curvature * abs(x)
            slots[slot].factor_curvature += curvature * abs(x) * self._pull(features)
        if self.spec.model == "fwfm":
            for f, g in itertools.permutations(range(len(meets)), 2):
                meets[f, g] += derivative(self.meets, (f, g), (g, f))

    def learn(self, block, rows, used, scale=1.0):
        """One step of docs/models.md for a batch of rows, with the rates times `scale`."""
        spec = self.spec
        slots, bias, meets = defaultdict(Sums), Sums(), np.zeros_like(self.meets)
        labels = (block.labels - spec.label_shift) / spec.label_scale
        weights = block.column(WEIGHT).astype(float) / (used.mean_weight * used.loss_unit)
        for row, times in Counter(rows).items():
            features = features_of(self.table, block, row)
            self._add_row(features, labels[row], weights[row], times, slots, bias, meets)

        def inertia(squares, floor, rate, least):
            roots = {"adagrad": (squares + floor) ** 0.5, "ftrl": squares**0.5 + floor**0.5}
            own = roots.get(used.optimizer, 1) / (rate * scale)
            self.damped.add(least > own)
            return max(own, least)

        def linear_inertia(squares, sums):
            least = heuristics.DAMPING * sums.linear_curvature
            return inertia(squares, LINEAR_FLOOR, used.linear_learning_rate, least)

        def stepped(values, gradient, held, l2, lasso, count, occurrences):
            aim = shortened(values * held - gradient, lasso * occurrences / count)
            return aim / (held + occurrences * (l2 / count**0.5 + used.rare_l2 / count))

        if spec.model == "fwfm":
            self._step_meets(meets, used.linear_learning_rate * scale)
        self.bias[1] += bias.linear**2
        self.bias[0] -= bias.linear / linear_inertia(self.bias[1], bias)
        onset = min(1, self.bias[3] / used.epoch_rows)
        self.bias[3] += len(rows)
        for slot, sums in slots.items():
            head = self.heads[slot]
            head[1] += sums.linear**2
            head[2] += (sums.factors**2).sum() / max(spec.family.stride, 1)
            if slot >= len(self.vocabulary):  # Only pairs were not counted before training.
                head[3] += sums.occurrences
            seen = (max(head[3], 1), sums.occurrences)
            held = linear_inertia(head[1], sums)
            head[0] = stepped(head[0], sums.linear, held, used.linear_l2, used.l1, *seen)
            least = heuristics.FACTOR_DAMPING * sums.factor_curvature
            held = inertia(head[2], FACTOR_FLOOR, used.learning_rate, least)
            cut = onset * used.group_lasso / seen[0] ** 0.5
            self.factors[slot] = stepped(
                self.factors[slot], sums.factors, held, used.l2, cut, *seen
            )

    def _step_meets(self, gradient, rate):
        apart = ~np.eye(len(self.meets), dtype=bool)
        self.meets_sum += np.mean(gradient[apart] ** 2)
        self.meets[apart] /= max(1, np.mean(self.meets[apart] ** 2)) ** 0.5
        self.meets -= gradient * rate / (1 + self.meets_sum) ** 0.5
