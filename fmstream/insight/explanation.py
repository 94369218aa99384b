"""Which columns and pairs matter, by their real names."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fmstream.errors import DataError, UsageError
from fmstream.features.encoder import Audit, Encoded, encode, encode_all
from fmstream.features.kinds import KINDS
from fmstream.features.schema import Schema
from fmstream.insight.terms import Features, terms
from fmstream.kernels.blocks import ENTRY_COUNT
from fmstream.scoring.batch import as_read
from fmstream.sources.batch import Batch
from fmstream.sources.dataset import Dataset
from fmstream.state.saved import SavedModel

MOST_FEATURES = 1000  # In a row. Its pairs are listed one by one.
SAMPLE_ROWS, SAMPLE_PAIRS, PAIRS_AT_ONCE = 10_000, 2e7, 1e6
MOST_PAIRS = 1000  # Of columns, in a report.


def importance(model: SavedModel, chunks: Iterable[Features]) -> dict[str, Any]:
    """A term's importance is its standard deviation over the rows."""
    fields = model.spec.schema.fields
    names = list(dict.fromkeys(field.title for field in fields))
    belongs = np.eye(len(names))[[names.index(field.title) for field in fields]]
    # Each column's terms alone on the diagonal, pairs above it, and a last row of totals.
    rows, sums = 0, np.zeros((2, len(names) + 1, len(names)))
    for features in chunks:
        linear, pairs = terms(model, features)
        member = belongs[features.fields]
        met = member.swapaxes(1, 2) @ pairs @ member
        alone = (linear[:, :, None] * member).sum(axis=1) + met.diagonal(axis1=1, axis2=2)
        met = np.triu(met + met.swapaxes(1, 2), 1)
        totals = alone + met.sum(axis=1) + met.sum(axis=2)
        values = np.concatenate(
            [met + alone[:, None] * np.eye(len(names)), totals[:, None]], axis=1
        )
        rows += len(values)
        sums += np.stack([values.sum(axis=0), (values**2).sum(axis=0)])
    if not rows:
        raise DataError(f"There are no rows to explain with at most {MOST_FEATURES:,} features.")
    spread = np.sqrt(np.maximum(sums[1] / rows - (sums[0] / rows) ** 2, 0)).tolist()
    columns = [
        {"column": name, "importance": spread[-1][n], "alone": spread[n][n]}
        for n, name in enumerate(names)
    ]
    met_columns = [
        {"columns": [names[one], names[other]], "importance": spread[one][other]}
        for one, other in itertools.combinations(range(len(names)), 2)
        if spread[one][other]
    ]

    def ranked(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(entries, key=lambda entry: -entry["importance"])

    return {"rows": rows, "columns": ranked(columns), "pairs": ranked(met_columns)[:MOST_PAIRS]}


def _rows_for(pairs: float, features: int) -> int:
    return max(1, int(pairs / max(features, 1) ** 2))


def overall(model: SavedModel, dataset: Dataset | None) -> dict[str, Any]:
    """From a sample of the data or, without data, from rows drawn by the model's own counts."""
    spec, fields = model.spec, len(model.spec.schema.fields)
    rows = min(SAMPLE_ROWS, max(100, _rows_for(SAMPLE_PAIRS, fields)))
    if dataset is None:
        drawn, step = Features.imagined(model, rows), _rows_for(PAIRS_AT_ONCE, fields)
        parts = (
            Features(*(array[at : at + step] for array in drawn)) for at in range(0, rows, step)
        )
        return importance(model, parts)

    def chunks() -> Iterator[Features]:
        schema = as_read(spec.schema, dataset)
        audit = Audit(dataset.request.reading.skip_bad_rows)
        for batch in dataset.sample(schema.keys(False), rows)[0]:
            encoded = encode(schema, batch, False)
            audit.review(encoded.findings)
            block = model.scorer.block_of(encoded.usable)
            block = block.where(
                block.records[:, ENTRY_COUNT] + schema.single_valued <= MOST_FEATURES
            )
            step = _rows_for(PAIRS_AT_ONCE, max(block.longest, fields))
            yield from (Features.of(block.part(at, at + step)) for at in range(0, block.rows, step))

    return importance(model, chunks())


def _feature_names(schema: Schema, encoded: Encoded) -> list[str]:
    """`field=value` for each feature of a one-row batch."""
    fields = schema.fields
    namers = [KINDS[field.kind].namer(field, schema, encoded.batch.columns) for field in fields]
    return [
        f"{field.name}={namers[number](code)}"
        for number, field in enumerate(fields)
        for code in encoded.hashed.codes_of(number).tolist()
    ]


def _find_row(dataset: Dataset, schema: Schema, row: int) -> Batch:
    seen, audit = 0, Audit(dataset.request.reading.skip_bad_rows)
    for batch in encode_all(dataset, schema, False, audit, lambda encoded: encoded.batch):
        if 0 <= row - seen < batch.rows:
            return batch.take(np.array([row - seen]))
        seen += batch.rows
    raise UsageError(f"--row {row}: the data has {seen:,} rows, counted from 0.")


def of_row(model: SavedModel, dataset: Dataset, row: int) -> dict[str, Any]:
    """The bias and the contributions add up to the score."""
    schema = as_read(model.spec.schema, dataset)
    encoded = encode(schema, _find_row(dataset, schema, row), False)
    Audit(0).review(encoded.findings)
    block = model.scorer.block_of(encoded.hashed)
    if block.longest > MOST_FEATURES:
        raise DataError(
            f"Row {row} has more than the {MOST_FEATURES:,} features that explain takes."
        )
    names = _feature_names(schema, encoded)
    (linear,), (pairs,) = terms(model, Features.of(block))
    parts = [([name], value) for name, value in zip(names, linear.tolist(), strict=True)]
    parts += [([names[i], names[j]], float(pairs[i, j])) for i, j in np.argwhere(pairs)]
    score = float(model.scorer.scores(block)[0])
    return {
        "row": row,
        "prediction": model.scorer.link(score),
        "score": score,
        "bias": model.scorer.finish(0.0),
        "contributions": [
            {"features": features, "contribution": value}
            for features, value in sorted(parts, key=lambda part: -abs(part[1]))
        ],
    }
