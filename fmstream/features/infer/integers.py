"""Tell integer ids from integer counts.

An id taken for a count loses all it knows, and a count taken for an id only learns slowly. So
an integer stays an id unless it is plainly a count, and a column that shows signs of being both
is given both roles.
"""

import re
from typing import NamedTuple

import numpy as np

from fmstream.features.infer.bins import MOST_BINS, Distribution

FEW_VALUES = 12
CLEARLY = 4.0  # Standard errors.
_ID_NAME = re.compile(r"(?i:(^|[\W_])(\w?id|ids|idx|key|code|zip|hash|sku)([\W_]|$))|[a-z]I[dD]$")


class Verdict(NamedTuple):
    is_id: bool
    is_count: bool
    reason: str
    doubtful: bool = False  # Whether a trial with interactions could still add the other role.


def named_like_an_id(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def judge(name: str, sample: Distribution) -> Verdict:
    if len(sample.values) <= FEW_VALUES:
        return Verdict(True, False, "few distinct integers")
    if named_like_an_id(name):
        return Verdict(True, False, "integers named like an id")
    smooth = _is_smooth(sample)
    if smooth and _is_shaped_like_counts(sample):
        if _values_matter(sample):
            return Verdict(True, True, "counts whose exact values matter too")
        return Verdict(False, True, "integers spread like counts", doubtful=True)
    if _order_matters(sample):
        return Verdict(True, True, "integers whose order tells of the label")
    if smooth and not _is_flat(sample):
        return Verdict(True, True, "integers that may be ids or a measurement")
    return Verdict(True, False, "integers spread like ids", doubtful=True)


def _is_smooth(sample: Distribution) -> bool:
    """Whether neighbours are about as frequent as each other. An id's are unrelated."""
    counts = sample.counts.astype(float)
    adjacent = np.diff(sample.values) == 1
    before = np.concatenate([[0], counts[:-1] * adjacent])
    after = np.concatenate([counts[1:] * adjacent, [0]])
    inner = np.ones(len(counts), bool)
    inner[[0, int(counts.argmax()), -1]] = False  # Counts pile up at zero and at a cap.
    # Any frequency between those of its two neighbours is in line with them.
    excess = np.maximum(counts - np.maximum(before, after), np.minimum(before, after) - counts)
    rough = np.maximum(excess - 2 * np.sqrt(counts), 0)
    return bool(rough[inner].sum() < 0.05 * counts[inner].sum())


def _is_flat(sample: Distribution) -> bool:
    gaps = np.diff([sample.quantile(share) for share in (0.02, 0.26, 0.5, 0.74, 0.98)])
    return bool(gaps.max() < 1.6 * gaps.min())


def _is_shaped_like_counts(sample: Distribution) -> bool:
    """A hump over a short range, or a lean towards zero with a tail shorter than Zipf's."""
    lowest, highest = sample.values[0], sample.quantile(0.99)
    if _is_flat(sample):
        return False
    if highest - lowest <= 200:
        return True
    others = np.delete(np.arange(len(sample.counts)), sample.counts.argmax())
    mass = np.cumsum(sample.counts[others])
    low, middle, high = sample.values[
        others[mass.searchsorted(mass[-1] * np.array([1, 5, 9]) / 10)]
    ]
    return bool(high - middle > 1.5 * (middle - low) and highest < 1000 * max(middle, 1))


def _values_matter(sample: Distribution) -> bool:
    """Whether values that share a bin differ in their labels by more than chance."""
    bins = sample.starts(MOST_BINS)
    # Rare values are pooled with their bin's other rare values: their chi-square is unreliable.
    frequent = np.flatnonzero(sample.counts >= 20)
    finer = np.unique(np.concatenate([bins, frequent, frequent + 1]))
    finer = finer[finer < len(sample.counts)]
    freedom = len(finer) - len(bins)
    excess = sample.explained(finer) - sample.explained(bins) - freedom
    return freedom > 0 and excess > CLEARLY * np.sqrt(2 * freedom) + 0.25 * freedom + 10


def _order_matters(sample: Distribution) -> bool:
    """Whether bins differ in their labels by more than the values within them account for."""
    bins = sample.starts(min(8, len(sample.values) // 4))
    # Each value counts about once, so that one frequent id cannot pass for a trend.
    weights = sample.counts / (sample.counts + 5.0)
    effects = sample.sums / sample.counts
    effects = (effects - np.average(effects, weights=weights)) * weights
    sums, noise = np.add.reduceat(effects, bins), np.add.reduceat(effects**2, bins)
    between = (sums**2 / np.maximum(noise, 1e-300)).sum()
    freedom = len(bins) - 1
    return freedom > 0 and between > freedom + CLEARLY * np.sqrt(2 * freedom)
