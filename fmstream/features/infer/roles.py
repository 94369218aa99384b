"""Choose one column's role, and fit its fields, from a sample of its cells."""

import functools
from dataclasses import dataclass
from dataclasses import field as attribute

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.errors import DataError
from fmstream.features.cells import WrongTypeError, as_text, decoded, is_text, mask_of, overlook
from fmstream.features.ids import EXACT_BELOW
from fmstream.features.infer import integers
from fmstream.features.infer.bins import Distribution
from fmstream.features.lists import is_list, pairs_of, tags_of
from fmstream.features.numbers import NOT_A_NUMBER, Floats, to_numbers
from fmstream.features.schema import Field
from fmstream.features.times import ISO, ambiguity, spellings_of

TAG_SEPARATORS = ",|;"
GLANCE = 256  # Cells that are enough to rule a kind of text out.
LARGE_SPARSE_VALUE = 10


@dataclass
class Choice:
    roles: list[str]  # The names of settings: categorical, binned, numeric, timestamps, ...
    reason: str
    doubtful: bool = False


@dataclass
class ColumnSample:
    name: str
    arrays: list[pa.Array]  # One for each run of files that agree on types.
    residuals: Floats
    rows: int  # In the whole data.
    decimal: str | None
    spelling: str | None  # Of its times. `choose` may find it.
    junk: int = attribute(default=0, init=False)  # Cells that `numbers` could not read,
    ambiguous: int = attribute(default=0, init=False)  # and those of them that are like 1,234.

    @functools.cached_property
    def filled(self) -> list[pa.Array]:
        return [decoded(array) for array in self.arrays if array.null_count < len(array)]

    @functools.cached_property
    def text(self) -> pa.Array:
        """The cells that are text, and not empty."""
        parts = [
            as_text(array).cast(pa.large_string()) for array in self.filled if is_text(array.type)
        ]
        return pa.concat_arrays(parts or [pa.array([], pa.large_string())]).drop_null()

    @functools.cached_property
    def glance(self) -> pa.Array:
        spread = np.linspace(0, len(self.text) - 1, min(GLANCE, len(self.text))).astype(np.int64)
        cells = pc.ascii_trim_whitespace(self.text.take(spread))
        return cells.take(
            np.flatnonzero(mask_of(pc.match_substring_regex(cells, r"\d|.{5}|[,|;]")))
        )

    @functools.cached_property
    def numbers(self) -> Floats:
        def count(rows: np.ndarray, reason: str) -> None:
            if reason == NOT_A_NUMBER:
                self.junk += len(rows)
            else:
                self.ambiguous += len(rows)

        return np.concatenate([to_numbers(array, self.decimal, count) for array in self.arrays])

    @functools.cached_property
    def distribution(self) -> Distribution:
        return Distribution(self.numbers, self.residuals)

    @property
    def missing(self) -> float:
        return sum(array.null_count for array in self.arrays) / len(self.residuals)

    def share_matching(self, pattern: str) -> float:
        matches = mask_of(pc.match_substring_regex(self.glance, pattern))
        return float(matches.mean()) if len(matches) else 0.0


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
    if any(kind == pa.bool_() or pa.types.is_fixed_size_binary(kind) for kind in kinds):
        return Choice(["categorical"], "flags" if pa.bool_() in kinds else "bytes")
    if len(column.text):
        if _are_times(column):
            return Choice(["timestamps"], "times")
        if (
            column.share_matching(r"^[-+−$€£¥]?[\d.,'’\s\x{a0}\x{202f}]+(e[-+]?\d+|E[-+]?\d+)?.?$")
            < 0.7
        ):
            return _choose_for_text(column, "text")
        if column.share_matching(r"^-?0\d+$"):
            return Choice(["categorical"], "digits with leading zeros")
    return _choose_for_numbers(column)


def _are_times(column: ColumnSample) -> bool:
    if column.share_matching(ISO) > 0.9:
        return True
    if column.share_matching(r"^\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{2,4}( .*)?$") < 0.9:
        return False
    if column.spelling:
        return bool(
            pc.strptime(column.glance, column.spelling, "s", error_is_null=True).null_count
            < GLANCE // 2
        )
    cells = pc.ascii_trim_whitespace(column.text.unique())
    spellings = spellings_of(cells.filter(pc.match_substring_regex(cells, r"\d")))
    if len(spellings) > 1:
        raise DataError(f"Column '{column.name}': '{cells[0]}' {ambiguity(spellings)}")
    column.spelling = spellings[0] if spellings else None
    return bool(spellings)


def _choose_for_text(column: ColumnSample, reason: str) -> Choice:
    if separator := tag_separator(column):
        return Choice(["tags"], f"tags joined by '{separator}'")
    return Choice(["categorical"], reason)


def tag_separator(column: ColumnSample) -> str | None:
    """A mark that cuts the cells into lists of differing lengths, of items that recur."""
    for separator in TAG_SEPARATORS:
        if column.share_matching(f"[{separator}]") >= 0.1:
            cells = column.text[:4096].unique()
            lengths, names, _ = tags_of(cells, separator)
            recurring = len(pc.ascii_trim_whitespace(names).unique()) <= len(names) / 2
            if recurring and np.bincount(lengths).max() < 0.95 * len(lengths):
                return separator
    return None


def _choose_for_numbers(column: ColumnSample) -> Choice:
    numbers, sample = column.numbers, column.distribution
    read = np.count_nonzero(~np.isnan(numbers))
    typed = [array.type for array in column.filled]
    whole = np.array_equal(sample.values, np.trunc(sample.values))
    if column.ambiguous >= max(column.junk, 1):
        return Choice(["binned"], "numbers with commas")  # Reading them stops with the question.
    if column.junk > (0.02 if whole else 0.2) * read:
        return _choose_for_text(column, "text and numbers")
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
    roles = ["categorical"] * verdict.is_id + ["binned"] * verdict.is_count
    return Choice(roles, verdict.reason, verdict.doubtful)


def fields_of(column: ColumnSample, roles: list[str], values: "ColumnSample | None") -> list[Field]:
    """`values` is the second list of a sparse pair."""
    name, source, fields = column.name, (column.name,), []
    for role in roles:
        title = name if role == roles[0] else f"{name} ({role})"
        if role == "categorical":
            fields.append(Field(title, "id", source))
        elif role == "binned":
            edges, lenient = column.distribution.edges(column.rows), "categorical" in roles
            fields.append(Field(title, "bins", source, edges=edges, lenient=lenient))
        elif role == "numeric":
            center, scale = _standardisation(column.distribution)
            fields.append(Field(title, "value", source, False, center=center, scale=scale))
        elif role == "timestamps":
            fields.append(Field(f"{name} (hour)", "hour", source))
            fields.append(Field(f"{name} (weekday)", "weekday", source))
        elif role == "tags":
            for array in column.arrays:
                tags_of(array, None)
            fields.append(Field(title, "tags", source, False, separator=_any_separator(column)))
        else:
            pair = (name, values.name) if values else source
            fields.append(Field(title, "sparse", pair, False, squash=_is_large(column, values)))
    return fields


def _standardisation(sample: Distribution) -> tuple[float, float]:
    if len(sample.values) < 2:
        return 0.0, max(1.0, float(np.abs(sample.values).max(initial=0)))
    low, high = sample.quantile(0.001), sample.quantile(0.999)
    usual = np.clip(sample.sorted, low, high) if low < high else sample.sorted
    size = float(np.abs(usual).max())  # Squares of the values themselves could overflow.
    return float((usual / size).mean()) * size, float((usual / size).std()) * size


def _any_separator(column: ColumnSample) -> str | None:
    if not len(column.text):
        return None
    shares = {mark: column.share_matching(f"[{mark}]") for mark in TAG_SEPARATORS}
    commonest = max(shares, key=shares.__getitem__)
    spaced = " " if column.share_matching(" ") else ","
    return tag_separator(column) or (commonest if shares[commonest] else spaced)


def _is_large(column: ColumnSample, values: ColumnSample | None) -> bool:
    others = values.arrays if values else [None] * len(column.arrays)
    for array, other in zip(column.arrays, others, strict=True):
        items: pa.Array = pairs_of(array, other).values
        if is_text(items.type):
            raise WrongTypeError(f"holds {array.type}, whose values are not numbers")
        if (np.abs(to_numbers(items, None, overlook)) > LARGE_SPARSE_VALUE).any():
            return True
    return False
