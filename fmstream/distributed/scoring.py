"""`predict` and `evaluate` on a cluster. The tasks keep no state, so Dask reruns lost ones."""

import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from fmstream.distributed.connection import cluster_errors, connected, threads_per_worker
from fmstream.distributed.repartition import units_of
from fmstream.distributed.spool import Spool, unspooled
from fmstream.features.encoder import Audit
from fmstream.features.schema import Schema
from fmstream.progress import Progress
from fmstream.scoring import batch as batch_scoring
from fmstream.scoring.drift import Tally, Watch
from fmstream.sources.dataset import Dataset, packed
from fmstream.state.saved import SavedModel


def _itself(model: SavedModel) -> SavedModel:
    return model


def _futures(
    client: Any, task: Callable[[Dataset, SavedModel], object], model: SavedModel, dataset: Dataset
) -> Iterator[Any]:
    """That of each part's task, in order. A few more run ahead."""
    threads, ahead = threads_per_worker(client, dataset.request.reading), 2 * len(client.nthreads())
    # A task's result, as Dask trims scattered data to one copy and cannot make that again.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        copies = client.submit(_itself, model, pure=False)
    pending: deque[Any] = deque()
    for pieces in packed(units_of(dataset)):
        part = dataset.with_pieces(pieces, threads)
        pending.append(client.submit(functools.partial(task, part), copies, pure=False))
        if len(pending) > ahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def _predicted(keep: Sequence[str], part: Dataset, model: SavedModel) -> Spool:
    """The batches, and last their audit and tally."""
    audit, watch = Audit(part.request.reading.skip_bad_rows), Watch(model)
    batches = batch_scoring.predict_batches(model.scorer, part, keep, audit, watch)
    return Spool(itertools.chain(batches, [audit, watch.tally]))


def predict_batches(
    model: SavedModel, dataset: Dataset, keep: Sequence[str], audit: Audit, watch: Watch
) -> Iterator[pa.RecordBatch]:
    with connected(dataset.request.reading) as client, cluster_errors():
        for future in _futures(client, functools.partial(_predicted, keep), model, dataset):
            for item in unspooled(client, future):
                if isinstance(item, Audit):
                    audit.merge(item)
                elif isinstance(item, Tally):
                    watch.tally.merge(item)
                else:
                    yield item


def _evaluated(
    schema: Schema, by: str | None, part: Dataset, model: SavedModel
) -> tuple[batch_scoring.Evaluation, Audit, Tally]:
    audit, watch = Audit(part.request.reading.skip_bad_rows), Watch(model)
    evaluation = batch_scoring.evaluate(model.scorer, schema, part, by, audit, watch, Progress())
    return evaluation, audit, watch.tally


def evaluate(
    model: SavedModel, schema: Schema, dataset: Dataset, by: str | None, audit: Audit, watch: Watch
) -> batch_scoring.Evaluation:
    def audited(future: Any) -> batch_scoring.Evaluation:
        evaluation: batch_scoring.Evaluation
        evaluation, theirs, tally = future.result()
        watch.tally.merge(tally)
        audit.merge(theirs)
        return evaluation

    with connected(dataset.request.reading) as client, cluster_errors():
        futures = _futures(client, functools.partial(_evaluated, schema, by), model, dataset)
        return functools.reduce(batch_scoring.Evaluation.merge, map(audited, futures))
