"""Score a dataset: predictions in order, and metrics overall or by segment."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fmstream.config import Reading
from fmstream.errors import DataError
from fmstream.features.cells import as_text, raw_values
from fmstream.features.encoder import Audit, Encoded, encode_all
from fmstream.features.schema import Schema
from fmstream.progress import Progress
from fmstream.scoring.drift import Tally, Watch
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.sources.batch import Request, key_of
from fmstream.sources.dataset import Dataset
from fmstream.state.scorer import Scorer

MOST_SEGMENTS = 2000
SEGMENT_BUCKETS = 1 << 14


def request_of(schema: Schema, reading: Reading) -> Request:
    label = schema.target.label
    return Request(reading, label, (label, *schema.columns), schema.headerless, schema.reading)


def as_read(schema: Schema, dataset: Dataset) -> Schema:
    """Scoring has no use for the time of a row, and its files may have spellings of their own."""
    reading = dataset.request.reading
    return schema.respelled(reading.decimal, reading.time_format).with_target(time=None)


def predict_batches(
    scorer: Scorer, dataset: Dataset, keep: Sequence[str], audit: Audit, watch: Watch
) -> Iterator[pa.RecordBatch]:
    """The kept columns and `prediction`, which is null for a bad row that is passed over."""

    def predict(encoded: Encoded) -> tuple[pa.RecordBatch, Tally]:
        block = scorer.block_of(encoded.hashed)
        predictions = scorer.link(scorer.scores(block))
        valid = np.packbits(~encoded.findings.bad, bitorder="little")
        buffers = [pa.py_buffer(valid), pa.py_buffer(predictions)]
        column = pa.Array.from_buffers(pa.float64(), len(predictions), buffers)
        kept = [encoded.batch.columns[key_of(name)] for name in keep]
        batch = pa.RecordBatch.from_arrays([*kept, column], [*keep, "prediction"])
        return batch, watch.look(encoded, block)

    schema = as_read(scorer.spec.schema, dataset)
    for batch, tally in encode_all(dataset, schema, False, audit, predict, tuple(keep)):
        watch.tally.merge(tally)
        yield batch


class Evaluation(NamedTuple):
    overall: Metrics
    segments: dict[str, Metrics]

    def merge(self, other: "Evaluation") -> "Evaluation":
        self.overall.merge(other.overall)
        for name, metrics in other.segments.items():
            self.segments[name] = (
                metrics.merge(self.segments[name]) if name in self.segments else metrics
            )
        return self

    def summary(self) -> dict[str, Any]:
        ranked = sorted(self.segments.items(), key=lambda item: (-item[1].rows, item[0]))
        segments = [{"segment": name, **metrics.summary()} for name, metrics in ranked]
        return self.overall.summary() | ({"segments": segments} if segments else {})


def evaluate(
    scorer: Scorer,
    schema: Schema,
    dataset: Dataset,
    by: str | None,
    audit: Audit,
    watch: Watch,
    progress: Progress,
) -> Evaluation:
    def score(encoded: Encoded) -> tuple[Scored, dict[str, np.ndarray], Tally]:
        block = scorer.block_of(encoded.hashed)
        scored = Scored.of(block, scorer.scores(block))
        good = np.flatnonzero(~encoded.findings.bad)
        if len(good) < block.rows:
            scored = Scored(*(values[good] for values in scored))
        members = _segments(encoded.batch.take(good).columns[key_of(by)], by) if by else {}
        return scored, members, watch.look(encoded, block)

    objective = scorer.spec.objective
    overall, segments = evaluation = Evaluation(Metrics(objective), {})
    extra = (by,) if by else ()
    schema = as_read(schema, dataset)
    for scored, members, tally in encode_all(dataset, schema, True, audit, score, extra):
        watch.tally.merge(tally)
        overall.add(scored)
        _check_count(len(segments.keys() | members.keys()), str(by))
        for name, rows in members.items():
            if name not in segments:
                segments[name] = Metrics(objective, SEGMENT_BUCKETS)
            segments[name].add(Scored(*(values[rows] for values in scored)))
        progress.advance(len(scored.scores))
    return evaluation


def _check_count(count: int, by: str) -> None:
    if count > MOST_SEGMENTS:
        raise DataError(f"--by {by} gives more than the limit of {MOST_SEGMENTS:,} segments.")


def _segments(column: pa.Array, by: str) -> dict[str, np.ndarray]:
    """The rows of each value."""
    if pa.types.is_nested(column.type):
        raise DataError(f"--by {by} needs one value in each row, not {column.type}.")
    cells = as_text(column).fill_null("").dictionary_encode()
    _check_count(len(cells.dictionary), by)
    places = raw_values(cells.indices, np.int32).astype(np.uint16)
    groups = np.split(places.argsort(kind="stable"), np.cumsum(np.bincount(places))[:-1])
    members: dict[str, np.ndarray] = {}
    for cell, rows in zip(cells.dictionary, groups, strict=False):
        name = cell.as_buffer().to_pybytes().decode(errors="replace").strip(" ")
        members[name] = np.append(members[name], rows) if name in members else rows
    return members
