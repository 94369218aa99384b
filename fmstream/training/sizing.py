"""From settings and a census to a ModelSpec: the table's size, its regions, and the groups."""

import dataclasses
import fnmatch
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from fmstream.config import Settings
from fmstream.errors import UsageError, nearest
from fmstream.features.schema import Schema
from fmstream.kernels.hashing import BIN_SHIFT
from fmstream.kernels.optimizers import OPTIMIZERS
from fmstream.models import family_named
from fmstream.sources.batch import key_of
from fmstream.state.parameters import check_memory, table_size
from fmstream.state.record import FieldNotes, TableNotes
from fmstream.state.spec import ModelSpec
from fmstream.system import usable_memory
from fmstream.training.data.stats import DatasetStats

FEWEST_BITS, MOST_BITS = 18, 31
FULLEST = 0.05
MEMORY_SHARE = 0.25  # Of all that the process may use, when the size is ours to choose.
BIN_SLOTS = 1 << (32 - BIN_SHIFT)
UNIQUE_SHARE, UNIQUE_ROWS = 0.9, 1000
# A store's table is for the years to come.
GROWTH, GROWN_BITS, GROWN_FLOOR = 4, 20, 2000


def carries(settings: Settings) -> bool:
    return OPTIMIZERS[settings.optimizer].carries and bool(settings.l1 or settings.group_lasso)


def _copies(settings: Settings) -> int:
    """Of the table on this machine: local workers each hold one."""
    return 1 + (settings.workers or 0)


def outline(schema: Schema, settings: Settings) -> ModelSpec:
    """The design without its regions. Refuses at once what could never be allocated."""
    fields, family = len(schema.fields), family_named(settings.model)
    if family.most_fields and fields > family.most_fields:
        raise UsageError(
            f"--model {settings.model} pairs at most {family.most_fields} fields; "
            f"the data has {fields}."
        )
    rank, bits = settings.rank or family.default_rank(fields), settings.bits or FEWEST_BITS
    regions = fields + family.hashes_pairs
    sizes = (max(1, (1 << bits) // regions),) * regions
    groups = interaction_groups(schema, settings)
    spec = ModelSpec(schema, settings.model, settings.loss, rank, bits, sizes, *groups)
    copies = _copies(settings)
    what = f"A table of 2^{bits} slots at rank {rank}"
    if copies > 1:
        what += f", in {copies} processes,"
    check_memory(copies * table_size(spec, carries(settings)), what)
    return spec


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


def distinct_features(spec: ModelSpec, stats: DatasetStats) -> NDArray[np.float64]:
    """How many features each region must hold."""
    fields = spec.schema.fields
    counts = np.where(
        [f.hashed for f in fields], stats.distinct, [f.most_codes or 0 for f in fields]
    )
    if spec.family.hashes_pairs:
        # A pair of fields has no more distinct pairs than the rows hold.
        per_row = np.array(
            [1 if f.single_valued else max(1, stats.entries / stats.rows) for f in fields]
        )
        pairs = np.minimum(np.outer(counts, counts), np.outer(per_row, per_row) * stats.rows)
        counts = np.append(counts, np.triu(pairs, 1).sum() + pairs.diagonal() @ (per_row > 1) / 2)
    return counts


def with_regions(spec: ModelSpec, stats: DatasetStats, settings: Settings) -> ModelSpec:
    """Give each field its region."""
    growing = settings.room_to_grow
    schema, counts = spec.schema, distinct_features(spec, stats)
    fixed = np.zeros(len(counts), np.int64)
    reasons = {}
    for number, field in enumerate(schema.fields):
        if not field.hashed:
            fixed[number] = 1 if field.most_codes == 1 else BIN_SLOTS
        elif (
            field.single_valued
            and not growing
            and counts[number] > UNIQUE_SHARE * stats.rows > UNIQUE_ROWS
        ):
            # Ids that never recur can only be memorised. In one slot they are harmless.
            fixed[number] = 1
            reasons[field.name] = "; its ids hardly recur, so they share one slot"
    wanted = np.where(fixed, 0, counts)
    bits = settings.bits or _fitting_bits(spec, wanted.sum(), fixed.sum(), settings)
    sizes = _regions(1 << bits, fixed, wanted + (GROWN_FLOOR if growing else 1))
    roles = [
        dataclasses.replace(r, reason=r.reason + reasons.get(r.column, "")) for r in schema.roles
    ]
    shift, scale = spec.objective.label_scaling(stats.mean, stats.variance)
    return dataclasses.replace(
        spec,
        schema=dataclasses.replace(schema, roles=tuple(roles)),
        bits=bits,
        sizes=sizes,
        label_shift=shift,
        label_scale=scale,
    )


def _fitting_bits(spec: ModelSpec, hashed: float, fixed: int, settings: Settings) -> int:
    growth, fewest = (GROWTH, GROWN_BITS) if settings.room_to_grow else (1, FEWEST_BITS)
    slot_size = table_size(spec, carries(settings)) // spec.slots
    affordable = int(math.log2(MEMORY_SHARE * usable_memory() / slot_size / _copies(settings)))
    roomy = max(fewest, math.ceil(math.log2(growth * hashed / FULLEST + fixed + 1)))
    return max(FEWEST_BITS, min(roomy, affordable, MOST_BITS))


def _regions(slots: int, fixed: NDArray[np.int64], wanted: NDArray[np.float64]) -> tuple[int, ...]:
    """Hashed fields share what is left by the square roots of their distinct counts.

    That makes the sum of the fields' collision rates least, and a row has one value of each.
    """
    if slots < 2 * len(fixed):
        raise UsageError(f"--bits {slots.bit_length() - 1} is too few for {len(fixed)} fields.")
    while 2 * np.maximum(fixed, 1).sum() > slots:
        fixed = (fixed + 1) // 2
    shares = np.where(fixed, 0, np.sqrt(wanted))
    sizes = np.maximum(fixed, 1)
    if shares.any():
        sizes += np.diff(
            (np.cumsum(shares) / shares.sum() * (slots - sizes.sum())).round(), prepend=0
        ).astype(np.int64)
    return tuple(sizes.tolist())


def collision_shares(spec: ModelSpec, counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """The expected share of each region's features that share their slot with another."""
    hashed = [*(field.hashed for field in spec.schema.fields), True][: len(spec.sizes)]
    shares: NDArray[np.float64] = -np.expm1(-np.maximum(counts - 1, 0) / spec.sizes) * hashed
    return shares


def table_notes(spec: ModelSpec, counts: NDArray[np.float64]) -> TableNotes:
    """`counts` has the distinct features of each region."""
    shares = collision_shares(spec, counts)
    names = [*(field.name for field in spec.schema.fields), "(pairs)"]
    counted = counts * (np.array(spec.sizes) > 1)
    regions = zip(names, counts.tolist(), spec.sizes, shares.tolist(), strict=False)
    return TableNotes(
        bits=spec.bits,
        memory=spec.slots * spec.slot_size,
        distinct=round(counted.sum()),
        collisions=round(float(shares @ counted / max(counted.sum(), 1)), 4),
        fields=[
            FieldNotes(name, round(n), size, round(share, 4)) for name, n, size, share in regions
        ],
    )
