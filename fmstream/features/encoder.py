"""The one path from a dataset to hashed rows, for training, scoring and everything else."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from dataclasses import field as attribute
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.features.cells import Reject, WrongTypeError, pooled, require_length
from fmstream.features.kinds.base import MultiValued, SingleValued
from fmstream.features.kinds.cross import CROSS
from fmstream.features.labels import read_labels
from fmstream.features.lone_ids import holds_named_ids, lone_ids
from fmstream.features.schema import Schema
from fmstream.kernels.blocks import (
    HEADER,
    LABEL,
    LABEL_REST,
    SPLIT_KEY,
    WEIGHT,
)
from fmstream.kernels.hashed_rows import HashedRows
from fmstream.progress import log
from fmstream.sources.batch import Batch, key_of
from fmstream.sources.dataset import Dataset

Result = TypeVar("Result")
LONGEST_SHOWN = 60  # Characters of a cell, in a message.


@dataclass
class Findings:
    """What was wrong with a batch."""

    bad: NDArray[np.bool_]
    first_row: int | None = None
    first_fault: str = ""
    negatives: dict[int, str] = attribute(default_factory=dict)  # Where a label is first 0, and -1.

    def note(self, rows: NDArray[Any], describe: Callable[[int], str]) -> None:
        if len(rows):
            self.bad[rows] = True
            if self.first_row is None or rows[0] < self.first_row:
                self.first_row, self.first_fault = int(rows[0]), describe(int(rows[0]))


@dataclass
class Encoded:
    batch: Batch
    hashed: HashedRows  # A row for each of the batch's, bad ones too.
    findings: Findings

    @property
    def usable(self) -> HashedRows:
        """The rows that count: not bad, and of some weight."""
        return self.hashed.where(~self.findings.bad & (self.hashed.column(WEIGHT) > 0))


@contextlib.contextmanager
def naming_column(batch: Batch, name: str) -> Iterator[None]:
    try:
        yield
    except (WrongTypeError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        cause = error if isinstance(error, WrongTypeError) else f"cannot be converted: {error}"
        raise DataError(f"{batch.locate(0)} and on: column '{name}' {cause}.") from None


def _shown(cell: pa.Scalar) -> str:
    if not cell.is_valid:
        return "an empty cell"
    if hasattr(cell, "as_buffer"):
        text = cell.as_buffer().to_pybytes().decode(errors="replace")
    else:
        text = str(cell)
    if len(text) > LONGEST_SHOWN:
        text = text[:LONGEST_SHOWN] + "..."
    return repr(text)


def encode(schema: Schema, batch: Batch, labelled: bool) -> Encoded:
    findings = Findings(np.zeros(batch.rows, bool))
    findings.note(np.array(sorted(batch.faults)), lambda r: f"{batch.locate(r)}: {batch.faults[r]}")

    def column(name: str) -> tuple[pa.Array, Reject]:
        array = batch.columns[key_of(name)]
        require_length(batch.rows, array)
        return array, lambda rows, reason: findings.note(
            rows, lambda r: f"{batch.locate(r)}, column '{name}': {_shown(array[r])} {reason}"
        )

    words = pooled(HEADER, batch.rows)
    codes = pooled(schema.single_valued, 2 * batch.rows).view(np.uint64)
    header = words.view(np.float32)
    header[:], header[WEIGHT] = 0, 1
    if labelled:
        with naming_column(batch, schema.target.label):
            labels, header[WEIGHT], header[SPLIT_KEY], first = read_labels(schema, column)
        if batch.weights is not None and not schema.target.weight:
            header[WEIGHT] *= batch.weights
        header[LABEL] = labels
        header[LABEL_REST] = labels - header[LABEL]
        findings.negatives = {no: batch.locate(row) for no, row in first.items()}
    # By field number. A single-valued field's codes are written straight into `codes`.
    fields: dict[int, Any] = dict(enumerate(codes))
    for number, field, kind in schema.column_fields:
        array, reject = column(field.columns[0])
        with naming_column(batch, field.columns[0]):
            if isinstance(kind, SingleValued):
                if holds_named_ids(array.type):
                    array = lone_ids(array, reject)
                kind.write_codes(field, schema, array, reject, fields[number])
            elif isinstance(kind, MultiValued):
                arrays = [column(name)[0] for name in field.columns]
                fields[number] = kind.entries(field, schema, arrays, reject)
    for number, parts in schema.crosses:
        if number < schema.single_valued:
            CROSS.write_codes([fields[part] for part in parts], fields[number])
        else:
            fields[number] = CROSS.entries([fields[part] for part in parts])
    lists = [fields[number] for number in range(schema.single_valued, len(schema.fields))]
    return Encoded(batch, HashedRows(words, codes, lists), findings)


class Audit:
    """Holds a whole stream to the rules that no single batch can break."""

    def __init__(self, allowed: int) -> None:
        self.allowed, self.skipped = allowed, 0
        self._first_fault = ""
        self._negatives: dict[int, str] = {}

    def review(self, findings: Findings) -> None:
        bad = int(findings.bad.sum()) if findings.first_fault else 0
        self._absorb(bad, findings.first_fault, findings.negatives)

    def merge(self, other: "Audit") -> "Audit":
        self._absorb(other.skipped, other._first_fault, other._negatives)
        return self

    def _absorb(self, bad: int, fault: str, negatives: dict[int, str]) -> None:
        self.skipped, self._first_fault = self.skipped + bad, self._first_fault or fault
        if bad and not self.allowed:
            raise DataError(f"{fault} (--skip-bad-rows N passes over bad rows.)")
        if self.skipped > self.allowed:
            raise DataError(
                f"More than {self.allowed:,} bad rows (--skip-bad-rows). "
                f"The first: {self._first_fault}"
            )
        self._negatives = negatives | self._negatives
        if len(self._negatives) == 2:
            raise DataError(
                f"The label is 0 at {self._negatives[0]} but -1 at {self._negatives[-1]}. "
                "Labels are 0 and 1, or -1 and 1, not all three."
            )

    def report(self) -> None:
        if self.skipped:
            log.warning(f"Bad rows skipped: {self.skipped:,}. The first: {self._first_fault}")


def encode_all(
    dataset: Dataset,
    schema: Schema,
    labelled: bool,
    audit: Audit,
    work: Callable[[Encoded], Result],
    extra: tuple[str, ...] = (),
) -> Iterator[Result]:
    """`work` of each encoded batch, in order. The batch also holds the `extra` columns."""

    def job(batch: Batch) -> tuple[Findings, Result]:
        encoded = encode(schema, batch, labelled)
        return encoded.findings, work(encoded)

    keys = list(dict.fromkeys([*schema.keys(labelled), *map(key_of, extra)]))
    for findings, result in dataset.map(keys, job):
        audit.review(findings)
        yield result
