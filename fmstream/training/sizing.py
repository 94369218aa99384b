"""From settings and dataset stats to a ModelSpec: the fields' regions, and the groups."""

import dataclasses
import fnmatch
import itertools

import mmh3
import numpy as np
from numpy.typing import NDArray

from fmstream.config import Settings
from fmstream.errors import UsageError, nearest
from fmstream.features.schema import Schema
from fmstream.kernels.hashing import BIN_SHIFT, CODE_BITS
from fmstream.models import family_named
from fmstream.sources.batch import key_of
from fmstream.state.record import FieldNotes, TableNotes
from fmstream.state.spec import LARGEST_REGION, WHOLE_SPACE, ModelSpec
from fmstream.state.vocabulary import Vocabulary
from fmstream.training.admission import memory_for
from fmstream.training.data.stats import DatasetStats

BIN_INDICES = 1 << (CODE_BITS - BIN_SHIFT)
# Poly2's pairs are too many to count, so they share slots by hash. These keep that rare.
SLOTS_PER_PAIR, FEWEST_PAIR_SLOTS, MOST_PAIR_SLOTS = 8, 1 << 16, 1 << 25
GROWTH = 4  # Room for the pairs that later runs will bring.


def salt_of(field_name: str) -> int:
    return mmh3.hash(key_of(field_name), 0, signed=False)


def outline(schema: Schema, settings: Settings) -> ModelSpec:
    """The spec, without what depends on all the rows."""
    fields, family = len(schema.fields), family_named(settings.model)
    if family.most_fields and fields > family.most_fields:
        raise UsageError(
            f"--model {settings.model} pairs at most {family.most_fields} fields; "
            f"the data has {fields}."
        )
    sizes: tuple[int, ...] = (0,) * fields
    salts: tuple[int, ...] = ()
    if family.hashes_pairs:
        sizes, salts = (*sizes, 1), tuple(salt_of(field.name) for field in schema.fields)
    rank, bits = settings.rank or family.default_rank(fields), settings.bits or WHOLE_SPACE
    groups = interaction_groups(schema, settings)
    return ModelSpec(schema, settings.model, settings.loss, rank, bits, sizes, *groups, salts=salts)


def interaction_groups(
    schema: Schema, settings: Settings
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    if not settings.group:
        return (), ()
    names = sorted({given.partition("=")[0].strip() for given in settings.group})
    group_of: dict[int, int] = {}
    for given in settings.group:
        name, _, patterns = given.partition("=")
        group = names.index(name.strip())
        for pattern in map(key_of, patterns.split(",")):
            titles = [key_of(f.title) for f in schema.fields]
            matched = [
                n for n, t in enumerate(titles) if t == pattern or fnmatch.fnmatch(t, pattern)
            ]
            if not matched:
                raise UsageError(
                    f"--group {given}: no feature column '{pattern}'.{nearest(pattern, titles)}"
                )
            for field in matched:
                if group_of.setdefault(field, group) != group:
                    raise UsageError(f"--group: '{titles[field]}' is in two groups.")
    meetings = [] if settings.meet else list(itertools.combinations(range(len(names)), 2))
    for given in settings.meet:
        sides = [side.strip() for side in given.split(":")]
        if len(sides) != 2 or not set(sides) <= set(names):
            raise UsageError(f"--meet {given}: name two of the groups {', '.join(names)}, as A:B.")
        meetings.append((names.index(sides[0]), names.index(sides[1])))
    # Fields in no group share a last one, which meets nothing.
    groups = tuple(group_of.get(field, len(names)) for field in range(len(schema.fields)))
    return groups, tuple(sorted(meetings or [(0, 0)]))


def _distinct_pairs(spec: ModelSpec, stats: DatasetStats, distinct: NDArray[np.float64]) -> float:
    """A pair of fields has no more distinct pairs than the rows hold."""
    listed = max(1, stats.entries / stats.rows)
    per_row = np.array([1 if field.single_valued else listed for field in spec.schema.fields])
    pairs = np.minimum(np.outer(distinct, distinct), np.outer(per_row, per_row) * stats.rows)
    return float(np.triu(pairs, 1).sum() + pairs.diagonal() @ (per_row > 1) / 2)


def completed(
    spec: ModelSpec, stats: DatasetStats, distinct: NDArray[np.float64], settings: Settings
) -> ModelSpec:
    """With the label's scale, the regions that --bits leaves, and slots for Poly2's pairs."""
    fixed = [0 if field.hashed else min(field.most_codes or 0, 2) for field in spec.schema.fields]
    fixed = [BIN_INDICES if codes > 1 else codes for codes in fixed]
    wanted, sizes = list(distinct + 1), [0] * len(spec.sizes)
    if spec.family.hashes_pairs:
        fixed, wanted = [*fixed, 0], [*wanted, _distinct_pairs(spec, stats, distinct) + 1]
    if 1 << spec.bits < len(sizes) << CODE_BITS:
        sizes = _regions(spec.bits, np.array(fixed), np.array(wanted))
    if spec.family.hashes_pairs:
        roomy = SLOTS_PER_PAIR * wanted[-1] * (GROWTH if settings.room_to_grow else 1)
        chosen = sizes[-1] or min(max(roomy, FEWEST_PAIR_SLOTS), MOST_PAIR_SLOTS)
        sizes[-1] = int(max(1, min(chosen, memory_for(settings) / 2 / spec.slot_size, 1 << 30)))
    shift, scale = spec.objective.label_scaling(stats.mean, stats.variance)
    return dataclasses.replace(spec, sizes=tuple(sizes), label_shift=shift, label_scale=scale)


def _regions(bits: int, fixed: NDArray[np.int64], wanted: NDArray[np.float64]) -> list[int]:
    """Hashed fields share what is left by the square roots of their distinct counts.

    That makes the sum of the fields' collision rates least, and a row has one value of each.
    """
    slots = 1 << bits
    if slots < 2 * len(fixed):
        raise UsageError(f"--bits {bits} is too few for {len(fixed)} fields.")
    while 2 * np.maximum(fixed, 1).sum() > slots:
        fixed = (fixed + 1) // 2
    shares = np.where(fixed, 0, np.sqrt(wanted))
    sizes = np.maximum(fixed, 1)
    if shares.any():
        sizes += np.diff(
            (np.cumsum(shares) / shares.sum() * (slots - sizes.sum())).round(), prepend=0
        ).astype(np.int64)
    return [min(size, LARGEST_REGION) for size in sizes.tolist()]


def table_notes(
    spec: ModelSpec,
    vocabulary: Vocabulary,
    distinct: NDArray[np.float64],
    rare: NDArray[np.float64],
) -> TableNotes:
    """For each field: its distinct values, and the share of its values that have no slot."""
    fields = spec.schema.fields
    indices = np.array([size or 1 << CODE_BITS for size in vocabulary.sizes], float)
    # The expected share of a field's ids that share their index with another.
    shares = -np.expm1(-np.maximum(distinct - 1, 0) / indices) * [field.hashed for field in fields]
    slots = np.bincount(vocabulary.fields, minlength=len(fields)) - 1
    return TableNotes(
        bits=spec.bits,
        slots=len(vocabulary) + spec.pair_slots,
        memory=(len(vocabulary) + spec.pair_slots) * spec.slot_size,
        distinct=round(distinct.sum()),
        collisions=round(float(shares @ distinct / max(distinct.sum(), 1)), 4),
        fields=[
            FieldNotes(
                field.name,
                round(distinct[n]),
                int(slots[n]),
                round(float(shares[n]), 4),
                round(float(rare[n]), 4),
            )
            for n, field in enumerate(fields)
        ],
    )
