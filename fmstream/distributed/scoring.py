"""`predict` and `evaluate` on a cluster. The tasks keep no state, so Dask reruns lost ones."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from fmstream.distributed.connection import cluster_errors, connected, threads_per_worker
from fmstream.distributed.repartition import units_of
from fmstream.features.encoder import Audit
from fmstream.features.schema import Schema
from fmstream.progress import Progress
from fmstream.scoring import batch as batch_scoring
from fmstream.sources.dataset import Dataset, packed
from fmstream.state.saved import SavedModel
from fmstream.state.scorer import Scorer

Result = TypeVar("Result")
Work = Callable[[Scorer, Dataset, Audit], Result]


def _task(work: Work[Result], part: Dataset, model: SavedModel) -> tuple[Result, Audit]:
    audit = Audit(part.request.reading.skip_bad_rows)
    return work(model.scorer, part, audit), audit


def _in_order(
    work: Work[Result], model: SavedModel, dataset: Dataset, audit: Audit
) -> Iterator[Result]:
    reading = dataset.request.reading
    with connected(reading) as client, cluster_errors():
        threads, ahead = threads_per_worker(client, reading), 2 * len(client.nthreads())
        (copies,) = client.scatter([model], broadcast=True, hash=False)

        def submitted() -> Iterator[Any]:
            for pieces in packed(units_of(dataset)):
                part = dataset.with_pieces(pieces, threads)
                yield client.submit(functools.partial(_task, work, part), copies, pure=False)

        futures = submitted()
        pending = deque(itertools.islice(futures, ahead))
        while pending:
            result, theirs = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            audit.merge(theirs)
            yield result


def _predicted(keep: Sequence[str], scorer: Scorer, part: Dataset, audit: Audit) -> list[Any]:
    return list(batch_scoring.predict_batches(scorer, part, keep, audit))


def predict_batches(
    model: SavedModel, dataset: Dataset, keep: Sequence[str], audit: Audit
) -> Iterator[pa.RecordBatch]:
    for batches in _in_order(functools.partial(_predicted, keep), model, dataset, audit):
        yield from batches


def _evaluated(
    schema: Schema, by: str | None, scorer: Scorer, part: Dataset, audit: Audit
) -> batch_scoring.Evaluation:
    return batch_scoring.evaluate(scorer, schema, part, by, audit, Progress())


def evaluate(
    model: SavedModel, schema: Schema, dataset: Dataset, by: str | None, audit: Audit
) -> batch_scoring.Evaluation:
    parts = _in_order(functools.partial(_evaluated, schema, by), model, dataset, audit)
    return functools.reduce(batch_scoring.Evaluation.merge, parts)
