"""Choose one column's role, and fit its fields, from a sample of its cells."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.ids import EXACT_BELOW
from fmstream.features.infer import integers, times
from fmstream.features.infer.sample import ColumnSample
from fmstream.features.infer.texts import listed_role
from fmstream.features.kinds import KINDS
from fmstream.features.kinds.base import ColumnKind
from fmstream.features.lists import is_list
from fmstream.features.schema import Field

KINDS_OF_ROLE = {
    "categorical": ["id"],
    "binned": ["bins"],
    "numeric": ["value"],
    "timestamps": ["hour", "weekday"],
    "tags": ["tags"],
    "text": ["words"],
    "sparse": ["sparse"],
}
_VERSION_NAME = re.compile(r"(?i)(version|firmware|(^|[\W_])ver)([\W_]?(name|number|no|code))?$")


@dataclass
class Choice:
    roles: list[str]  # The names of settings: categorical, binned, numeric, timestamps, ...
    reason: str
    doubtful: bool = False


def choose(column: ColumnSample) -> Choice:
    kinds = [array.type for array in column.filled]
    if not kinds:
        return Choice(["categorical"], "empty in the sample")
    if nested := [kind for kind in kinds if pa.types.is_nested(kind)]:
        items = nested[0].value_type if is_list(nested[0]) else pa.float64()
        if pa.types.is_floating(items) or pa.types.is_struct(items):
            return Choice(["sparse"], "a map or a vector")
        return Choice(["tags"], "a list")
    if any(pa.types.is_timestamp(kind) or pa.types.is_date(kind) for kind in kinds):
        return Choice(["timestamps"], "times")
    if pa.uuid() in kinds:
        return Choice(["categorical"], "UUIDs")
    if any(kind == pa.bool_() or pa.types.is_fixed_size_binary(kind) for kind in kinds):
        return Choice(["categorical"], "flags" if pa.bool_() in kinds else "bytes")
    if len(column.text):
        # Versions like 12.11.20 pass for dates.
        if _VERSION_NAME.search(column.name) and column.share_matching(r"^\d+(\.\d+){2}$") > 0.5:
            return Choice(["categorical"], "version numbers")
        if times.are_written_times(column):
            return Choice(["timestamps"], "times")
        if listed := listed_role(column.name, column.text, column.decimal):
            return Choice([listed[0]], listed[1])
        if (
            column.share_matching(
                r"^[-+−$€£¥]{0,2}[\d.,'’\s\x{a0}\x{202f}]+(e[-+]?\d+|E[-+]?\d+)?.?$"
            )
            < 0.7
        ):
            return Choice(["categorical"], "text")
        if column.share_matching(r"^-?0\d+$"):
            return Choice(["categorical"], "digits with leading zeros")
    is_coded = column.was_categorical or any(pa.types.is_dictionary(a.type) for a in column.arrays)
    if is_coded and all(map(pa.types.is_integer, kinds)):
        return Choice(["categorical"], "a Categorical of integers")
    return _choose_for_numbers(column)


def _are_versions(column: ColumnSample) -> bool:
    """Whether cells like 4.4.2 show that 12.1 and 12.10 are names."""
    dotted = pc.match_substring_regex(column.text, r"^\s*\d+(\.\d+){2}")
    return bool(pc.sum(dotted, min_count=0).as_py() > 0.001 * len(column.text))


def _choose_for_numbers(column: ColumnSample) -> Choice:
    numbers, sample = column.numbers, column.distribution
    read = np.count_nonzero(~np.isnan(numbers))
    typed = [array.type for array in column.filled]
    whole = np.array_equal(sample.values, np.trunc(sample.values))
    if column.ambiguous >= max(column.junk, 1):
        return Choice(["binned"], "numbers with commas")  # Reading them stops with the question.
    if column.junk and column.mark != "," and _are_versions(column):
        return Choice(["categorical"], "version numbers")
    if column.junk <= 0.2 * read and (roles := times.roles_of_numeric_times(column)):
        return Choice(roles, "times written as numbers")
    if column.junk > (0.02 if whole else 0.2) * read:
        return Choice(["categorical"], "text and numbers")
    if not whole:
        return Choice(["binned"], "numbers with fractions")
    largest = np.abs(numbers[~np.isnan(numbers)]).max(initial=0)
    if largest >= EXACT_BELOW[64]:
        if all(map(pa.types.is_floating, typed)) and not integers.named_like_an_id(column.name):
            return Choice(["binned"], "huge floats")
        if len(column.text) == 0 or column.share_matching(r"^[-+]?\d{16}|^\d+e\d{3}"):
            return Choice(["categorical"], "integers too long to be measurements")
    verdict = integers.judge(column.name, sample)
    inexact = any(pa.types.is_floating(t) and largest >= EXACT_BELOW[t.bit_width] for t in typed)
    if inexact and not integers.named_like_an_id(column.name):
        return Choice(["binned"], "huge floats")
    roles = []
    if verdict.is_id:
        roles.append("categorical")
    if verdict.is_count:
        roles.append("binned")
    return Choice(roles, verdict.reason, verdict.doubtful)


def fields_of(column: ColumnSample, roles: list[str], values: ColumnSample | None) -> list[Field]:
    """`values` is the second list of a sparse pair."""
    fields = []
    for role in roles:
        name = column.name if role == roles[0] else f"{column.name} ({role})"
        for kind_name in KINDS_OF_ROLE[role]:
            kind = KINDS[kind_name]
            assert isinstance(kind, ColumnKind)
            bare = Field(name, kind_name, (column.name,), kind.single_valued)
            fields.append(kind.fit(bare, column, roles, values))
    return fields
