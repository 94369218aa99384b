"""`predict` and `evaluate` on a cluster. The tasks keep no state, so Dask reruns lost ones."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from fmstream.features.encoder import Audit
from fmstream.features.schema import Schema
from fmstream.model import prediction
from fmstream.model.saved import SavedModel
from fmstream.model.scorer import Scorer
from fmstream.progress import Progress
from fmstream.sources.dataset import Dataset, packed
from fmstream.training.cluster.connection import cluster_errors, connected, threads_per_worker
from fmstream.training.cluster.dealing import units_of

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
    return list(prediction.predict_batches(scorer, part, keep, audit))


def predict_batches(
    model: SavedModel, dataset: Dataset, keep: Sequence[str], audit: Audit
) -> Iterator[pa.RecordBatch]:
    for batches in _in_order(functools.partial(_predicted, keep), model, dataset, audit):
        yield from batches


def _evaluated(
    schema: Schema, by: str | None, scorer: Scorer, part: Dataset, audit: Audit
) -> prediction.Evaluation:
    return prediction.evaluate(scorer, schema, part, by, audit, Progress())


def evaluate(
    model: SavedModel, schema: Schema, dataset: Dataset, by: str | None, audit: Audit
) -> prediction.Evaluation:
    parts = _in_order(functools.partial(_evaluated, schema, by), model, dataset, audit)
    return functools.reduce(prediction.Evaluation.merge, parts)
