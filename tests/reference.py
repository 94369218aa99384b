"""Slow, obvious models in float64: every pair in a loop, and gradients by finite differences."""

import itertools
import math
import struct

import mmh3
import numpy as np

from fmstream.kernels.blocks import ENTRY_COUNT, HEADER, LABEL, WEIGHT

LOSS = {
    "logistic": lambda score, label: math.log1p(math.exp(score)) - label * score,
    "squared": lambda score, label: (score - label) ** 2 / 2,
    "poisson": lambda score, label: math.exp(score) - label * score,
}
LINEAR_FLOOR, FACTOR_FLOOR = 1.0, 1e-3


def slot_of(spec, field, code):
    return sum(spec.sizes[:field]) + (int(code) * spec.sizes[field] >> 32)


def features_of(spec, block, row):
    """(field, slot, value) for each feature, and for Poly2 each pair too."""
    found = [(f, slot_of(spec, f, c), 1.0) for f, c in enumerate(block.records[row, HEADER:])]
    first = int(block.records[:row, ENTRY_COUNT].sum())
    for code, bits, field in block.entries[first : first + block.records[row, ENTRY_COUNT]]:
        found.append((int(field), slot_of(spec, field, code), float(bits.view(np.float32))))
    if spec.model == "poly2":
        for (_, a, x), (_, b, y) in itertools.combinations(list(found), 2):
            code = mmh3.hash(struct.pack("<II", min(a, b), max(a, b)), 0, signed=False)
            found.append((-1, slot_of(spec, len(spec.sizes) - 1, code), x * y))
    return found


class Reference:
    """A float64 copy of a table."""

    def __init__(self, table):
        self.spec = spec = table.spec
        self.heads, self.factors = table.heads.astype(float), table.factors.astype(float)
        self.bias, count = table.bias.astype(float), len(spec.first_meets())
        self.meets = table.meets[:-1].reshape(count, -1)[:, :count].astype(float)
        self.meets_sum = float(table.meets[-1])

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

    def learn(self, block, row, hyperparameters):
        """One step of docs/models.md, at full warmth."""
        features = features_of(self.spec, block, row)
        label, weight = (float(block.column(word)[row]) for word in (LABEL, WEIGHT))

        def derivative(array, *places):
            losses = []
            for nudge in (1e-5, -2e-5, 1e-5):
                for place in places:
                    array[place] += nudge
                losses.append(weight * LOSS[self.spec.loss](self.score(features), label))
            return (losses[0] - losses[1]) / 2e-5

        def inertia(squares, floor, rate):
            roots = {"adagrad": (squares + floor) ** 0.5, "ftrl": squares**0.5 + floor**0.5}
            return roots.get(hyperparameters.optimizer, 1) / rate

        def stepped(values, gradient, resistance, l2, lasso, count):
            aim = values * resistance - gradient
            aim = aim * max(0, 1 - lasso / count / (np.linalg.norm(aim) or 1))
            return aim / (resistance + l2 / count**0.5 + hyperparameters.rare_l2 / count)

        stride, slope = self.spec.family.stride, derivative(self.bias, 0)
        gradients = [
            (
                slot,
                derivative(self.heads, (slot, 0)),
                np.array([derivative(self.factors, (slot, k)) for k in range(stride)]),
            )
            for _, slot, _ in features
        ]
        if self.spec.model == "fwfm":
            self._learn_meets(derivative, hyperparameters.linear_learning_rate)
        self.bias[1] += slope**2
        self.bias[0] -= slope / inertia(
            self.bias[1], LINEAR_FLOOR, hyperparameters.linear_learning_rate
        )
        for slot, linear, factors in gradients:
            head = self.heads[slot]
            head[1:] += linear**2, (factors**2).sum() / max(stride, 1), 1
            held = inertia(head[1], LINEAR_FLOOR, hyperparameters.linear_learning_rate)
            head[0] = stepped(
                head[0], linear, held, hyperparameters.linear_l2, hyperparameters.l1, head[3]
            )
            held = inertia(head[2], FACTOR_FLOOR, hyperparameters.learning_rate)
            cut = hyperparameters.group_lasso / head[3] ** 0.5
            self.factors[slot] = stepped(
                self.factors[slot], factors, held, hyperparameters.l2, cut, head[3]
            )

    def _learn_meets(self, derivative, rate):
        gradient, apart = np.zeros_like(self.meets), ~np.eye(len(self.meets), dtype=bool)
        for f, g in np.argwhere(apart):
            gradient[f, g] = derivative(self.meets, (f, g), (g, f))
        self.meets[apart] /= max(1, np.mean(self.meets[apart] ** 2)) ** 0.5
        self.meets -= gradient * rate / (1 + self.meets_sum) ** 0.5
        self.meets_sum += np.mean(gradient[apart] ** 2)
