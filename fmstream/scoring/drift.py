"""Compare the rows that are scored with the model's profile of its training rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fmstream.errors import DataError, UsageError, nearest
from fmstream.features.encoder import Encoded
from fmstream.features.schema import Field
from fmstream.kernels.blocks import FIELD, HEADER, ID, Block
from fmstream.progress import log
from fmstream.sources.batch import key_of
from fmstream.state.record import TAIL
from fmstream.state.saved import SavedModel

Drift = dict[str, Any]
FEWEST_ROWS = 50  # Fewer tell nothing.
LOOKED_AT = 512  # Rows of a batch, which are enough for shares.
LEAST_DRIFT, LEAST_ERRORS = 0.05, 4  # A share must rise by this and so many standard errors.
MOSTLY = 0.5
# What is counted for each field: rows with a value, values, new ones, and unusual ones.
FILLED, VALUES, NEW, UNUSUAL, COUNTS = range(5)
NO_CODE = np.iinfo(np.uint64).max
WORDING = {
    "missing": "is empty in {share:.0%} of the rows, against {expected:.0%} in training",
    "new": "has {share:.0%} new or rare values, against {expected:.0%} in training",
    "range": "has {share:.0%} of its values outside the range that was usual in training",
}


class Tally:
    """What some rows hold, by field. Those of batches and of workers add up."""

    def __init__(self, fields: int) -> None:
        self.rows, self.counts = 0, np.zeros((COUNTS, fields))
        self.examples: dict[int, set[int]] = {}  # Codes of a closed set's new values: two suffice.

    def merge(self, other: "Tally") -> None:
        self.rows, self.counts = self.rows + other.rows, self.counts + other.counts
        for number, codes in other.examples.items():
            known = self.examples.setdefault(number, set())
            if len(known) < 2:
                known |= codes


class Watch:
    """One pass over data. `look` may run on any thread, and its results go into `tally`."""

    def __init__(
        self,
        model: SavedModel,
        new_values: Sequence[str] = (),
        on_drift: Callable[[Drift], object] | None = None,
    ) -> None:
        """`new_values` are the columns whose values may all be new."""
        schema, training = model.spec.schema, model.training
        self._fields, self.tally = schema.fields, Tally(len(schema.fields))
        self._on_drift = on_drift
        self._excused = _keys_of(new_values, schema.columns)
        self._profiles = {
            schema.numbers[profile.field]: profile
            for profile in training.profile
            if profile.field in schema.numbers
        }
        self._closed = [
            number
            for number, profile in self._profiles.items()
            if profile.closed and self._fields[number].key not in self._excused
        ]
        self._rare_shares = {notes.field: notes.rare for notes in training.table.fields}
        self._rare_slots, single = model.vocabulary.rare_slots, schema.single_valued
        self._missing, self._low, self._high = np.full((3, single, 1), NO_CODE, np.uint64)
        for number, profile in self._profiles.items():
            if number < single:
                self._low[number], self._high[number] = profile.usual_codes or (0, NO_CODE)
                if (code := self._fields[number].missing_code) is not None:
                    self._missing[number] = code

    def look(self, encoded: Encoded, block: Block) -> Tally:
        """`block` holds the same rows, with the model's slots."""
        tally, good = Tally(len(self._fields)), np.flatnonzero(~encoded.findings.bad)
        if not self._profiles or not len(good):
            return tally
        tally.rows, step = len(good), len(good) // LOOKED_AT | 1
        tally.counts = self._counts(encoded, block, good, step)
        if step > 1 and self._all_new(tally):  # A stop rests on every row.
            tally.counts = self._counts(encoded, block, good, 1)
        for number in self._all_new(tally):
            codes = encoded.hashed.codes_of(number)
            if number < len(self._missing):
                codes = codes[good][codes[good] != self._missing[number]]
            tally.examples[number] = {int(codes.min()), int(codes.max())}
        return tally

    def _counts(self, encoded: Encoded, block: Block, good: np.ndarray, step: int) -> np.ndarray:
        """As estimated from every `step`th row."""
        fields, single, rows = len(self._fields), len(self._missing), good[::step]
        counts, codes = np.zeros((COUNTS, fields)), encoded.hashed.codes[:, rows]
        is_filled = codes != self._missing
        is_new = (block.records[rows, HEADER:] == self._rare_slots[:single]).T
        counts[FILLED, :single] = counts[VALUES, :single] = is_filled.sum(axis=1)
        counts[NEW, :single] = (is_filled & is_new).sum(axis=1)
        is_unusual = (codes < self._low) | (codes > self._high)
        counts[UNUSUAL, :single] = (is_filled & is_unusual).sum(axis=1)
        if single < fields:
            for number, entries in enumerate(encoded.hashed.lists, single):
                counts[FILLED, number] = np.count_nonzero(entries.lengths[rows])
            owners, slots = block.entries[::step, FIELD], block.entries[::step, ID]
            counts[VALUES] += np.bincount(owners, minlength=fields)
            counts[NEW] += np.bincount(owners[slots == self._rare_slots[owners]], minlength=fields)
        return counts * (len(good) / len(rows))

    def _all_new(self, tally: Tally) -> list[int]:
        values, new = tally.counts[VALUES], tally.counts[NEW]
        return [number for number in self._closed if 0 < new[number] == values[number]]

    def conclude(self) -> list[Drift]:
        """Stop if a closed set has no known value. Otherwise log the lesser drift, and list it."""
        tally = self.tally
        blind = [
            self._fields[number].columns[0]
            for number in self._all_new(tally)
            # One new value all through, such as a new market's, is no sign of a misreading.
            if tally.counts[FILLED, number] >= FEWEST_ROWS and len(tally.examples[number]) > 1
        ]
        if blind:
            names = ", ".join(f"'{name}'" for name in blind)
            subject = f"Column {names} has" if len(blind) == 1 else f"Columns {names} have"
            raise DataError(
                f"{subject} none of the values that training saw, in {tally.rows:,} rows. Check "
                "--encoding, the order of the columns, and the values' case and spelling. "
                f"If the values are meant to be new, give --new-values {','.join(blind)}."
            )
        found = [drift for number in self._profiles for drift in self._drift_of(number)]
        # A column with two roles is as empty in one as in the other.
        found = list({(drift["column"], drift["kind"]): drift for drift in found}.values())
        for drift in found:
            log.warning(f"Column '{drift['column']}' {WORDING[drift['kind']].format_map(drift)}.")
            if self._on_drift:
                self._on_drift(drift)
        return found

    def _drift_of(self, number: int) -> Iterator[Drift]:
        field, profile, rows = self._fields[number], self._profiles[number], self.tally.rows
        filled, values, new, unusual = self.tally.counts[:, number]
        if rows >= FEWEST_ROWS:
            yield from _risen(field, "missing", 1 - filled / rows, profile.missing, rows)
        if filled < FEWEST_ROWS or not values or field.key in self._excused:
            return
        if field.hashed:
            expected = max(profile.one_offs, self._rare_shares.get(field.name, 0.0))
            yield from _risen(field, "new", new / values, expected, filled)
        elif profile.usual_codes and unusual / values > MOSTLY:
            yield from _risen(field, "range", unusual / values, 2 * TAIL, filled)


def _risen(field: Field, kind: str, share: float, expected: float, rows: float) -> Iterator[Drift]:
    error = 0.5 / rows**0.5  # The most that a share's can be.
    if share > expected + LEAST_DRIFT + LEAST_ERRORS * error:
        shares = {"share": round(float(share), 4), "expected": round(expected, 4)}
        yield {"column": field.columns[0], "kind": kind, **shares}


def _keys_of(names: Sequence[str], columns: Sequence[str]) -> set[str]:
    names, known = [names] if isinstance(names, str) else names, set(map(key_of, columns))
    for name in names:
        if key_of(name) not in known:
            raise UsageError(
                f"--new-values: the model has no column '{name}'.{nearest(name, columns)}"
            )
    return set(map(key_of, names))
