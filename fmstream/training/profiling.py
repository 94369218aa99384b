"""Sum up each column from the counts of the scan, for scoring to check its data against."""

import re
from collections.abc import Sequence

import numpy as np

from fmstream.features.schema import Field, Schema
from fmstream.kernels.vocabulary import RARE_INDEX
from fmstream.state.record import TAIL, ColumnProfile
from fmstream.state.vocabulary import Vocabulary, fields_of, indices_of
from fmstream.training.data.ids import IdCounts

# A closed set is small (the world's countries fit), well sampled, and does not turn over.
MOST_CLOSED, FEWEST_OCCURRENCES, MOST_ONE_OFFS, MOST_TURNOVER = 256, 100, 0.01, 0.02
# Counts cannot tell thirty ads from thirty countries. Only the name says that more will come.
OPEN_NAME = re.compile(
    r"(^| )((user|item|movie|ad|product)?(id|uid|uuid|guid)|user|username|customer|client|visitor"
    r"|member|account|player|author|seller|session|request|order|query|ip|email|url|sku|ad|advert"
    r"|viewer|listener|reader|subscriber|buyer|shopper|guest|person|student|patient|cookie"
    r"|advertiser|adgroup|banner|campaign|creative|offer|item|product|article|post|video|movie"
    r"|song|track|listing|experiment|version|build|batch"
    # A short log has seen only part of the calendar.
    r"|date|dt|ds|day|week|month|year|time|hour|weekday|wday|dow|quarter|season|holiday|daypart"
    r"|(hour|day|weekday|week|month)(of[a-z]+|name|num))s?"
    r"( (name|code|key|hash|no|num|number|idx|index|\d+))?$"
)


def _has_open_name(column: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", column)
    return bool(OPEN_NAME.search(" ".join(words).lower()))


def _is_closed(profile: ColumnProfile, field: Field, schema: Schema) -> bool:
    # A column with a second role holds numbers or times, which mean something though they are new.
    roles = sum(other.key == field.key for _, other, _ in schema.column_fields)
    return (
        field.kind in ("id", "tags")
        and roles == 1
        and 2 <= profile.distinct <= MOST_CLOSED
        and profile.occurrences >= FEWEST_OCCURRENCES
        and profile.one_offs <= MOST_ONE_OFFS
        and profile.turnover <= MOST_TURNOVER
        and not _has_open_name(field.columns[0])
    )


def _usual_range(codes: np.ndarray, counts: np.ndarray) -> tuple[int, int] | None:
    if not counts.any():
        return None
    order = codes.argsort()
    reached = np.cumsum(counts[order]) / counts.sum()
    low, high = codes[order][reached.searchsorted([TAIL, 1 - TAIL])]
    return int(low), int(high)


def _share(part: float, whole: float) -> float:
    return round(float(part / whole), 6) if whole else 0.0


def column_profiles(
    schema: Schema,
    ids: IdCounts,
    rows: int,
    earlier: Sequence[ColumnProfile] = (),
    vocabulary: Vocabulary | None = None,
) -> list[ColumnProfile]:
    """Of the counted rows, and of those that gave the `earlier` profiles and their `vocabulary`."""
    before = {profile.field: profile for profile in earlier}
    sampled_missing = {role.column: role.missing for role in schema.roles}
    # Keys are grouped by field, whether one shard listed them or several were merged.
    starts = fields_of(ids.keys).searchsorted(np.arange(len(schema.fields) + 1))
    profiles = []
    for number, field, _ in schema.column_fields:
        own = slice(starts[number], starts[number + 1])
        codes, counts = indices_of(ids.keys[own]), ids.counts[own].astype(np.float64)
        held, missing = ids.held[own], sampled_missing.get(field.columns[0]) or 0.0
        if field.missing_code is not None:
            is_missing = codes == field.missing_code
            missing = counts[is_missing].sum() / rows
            counts, held = np.where(is_missing, 0, counts), np.where(is_missing, 0, held)
        old, is_new = ColumnProfile(field.name), counts > 0
        turnover = _share(held[held == counts].sum(), held.sum())
        if vocabulary is not None and field.name in before:
            old = before[field.name]
            is_new &= vocabulary.slots_of(ids.keys[own]) == vocabulary.rare_slots[number]
            # Halved, so that a set which was renamed once is soon closed again.
            turnover = max(_share(counts[is_new].sum(), counts.sum()), old.turnover / 2)
        is_listed, occurrences = codes != RARE_INDEX, old.occurrences + int(counts.sum())
        one_offs = counts[is_new & ((counts == 1) | ~is_listed)].sum()
        profile = ColumnProfile(
            field.name,
            rows=old.rows + rows,
            occurrences=occurrences,
            missing=_share(old.missing * old.rows + missing * rows, old.rows + rows),
            distinct=old.distinct + int((is_new & is_listed).sum() + ids.unlisted[number]),
            one_offs=_share(old.one_offs * old.occurrences + one_offs, occurrences),
            turnover=turnover,
        )
        if field.kind == "bins":
            ends = [*(old.usual_codes or ()), *(_usual_range(codes, counts) or ())]
            profile.usual_codes = (min(ends), max(ends)) if ends else None
        profile.closed = _is_closed(profile, field, schema)
        profiles.append(profile)
    return profiles
