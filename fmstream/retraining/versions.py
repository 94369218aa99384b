"""Write a published version's files, and read back the rows that it has yet to learn."""

import time
from typing import Any

import numpy as np

from fmstream.errors import DamagedError
from fmstream.kernels.blocks import FIELD, HEADER, ID, Block
from fmstream.retraining.candidate import Candidate, Held
from fmstream.retraining.store import Store, Version
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.state import migration
from fmstream.state.file import Tensor, TensorFile, write_tensors
from fmstream.state.record import TableNotes, TrainingRecord
from fmstream.state.saved import SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import fields_of
from fmstream.training.admission import (
    memory_for,
    slot_cost,
)
from fmstream.training.data.ids import KeyedRows


def held_rows(store: Store, spec: ModelSpec) -> Held | None:
    if not store.live or not store.versions[-1].has_held_rows:
        return None
    file = TensorFile(store.held_path(store.live))
    schema, fields = spec.schema, len(spec.schema.fields)
    try:
        if "keys" in file:
            block, keys = Block.of(file.array("records"), file.array("entries")), file.array("keys")
        else:
            block, keys = migration.held_rows(file)
        ids = np.append(block.records[:, HEADER:], block.entries[:, ID])
        named: np.ndarray = np.append(fields_of(keys), block.entries[:, FIELD])
        fits = block.width == HEADER + schema.single_valued and keys.dtype == np.uint64
        if not fits or (ids >= len(keys)).any() or (named >= fields).any():
            raise ValueError
        return Held(KeyedRows(block, keys, fields), float(file.about["negatives_kept"]))
    except (KeyError, IndexError, TypeError, ValueError):
        raise DamagedError(f"{file.path} is damaged: its rows do not fit the model.") from None


def write(candidate: Candidate, parent: SavedModel | None) -> dict[str, Any]:
    """Save the candidate as the next version, which a commit makes live. Returns its occupancy."""
    store, journal = candidate.store, candidate.journal
    parameters, held = candidate.parameters, candidate.held
    version, metrics = store.last_version + 1, Metrics(parameters.spec.objective)
    assert journal.table
    validation: dict[str, float | int | str | None] | None = None
    if held:
        arrays = {"records": held.rows.block.records, "entries": held.rows.block.entries}
        rows = {name: Tensor.of(a) for name, a in (arrays | {"keys": held.rows.keys}).items()}
        block = held.rows.under(parameters.vocabulary)
        write_tensors(store.held_path(version), rows, {"negatives_kept": held.negatives_kept})
        metrics.add(Scored.of(block, parameters.scorer.scores(block), held.negatives_kept))
        validation = {**metrics.summary(), "rows_are": "from the newest partition"}
    earlier = parent.training.rows if parent else 0
    training = TrainingRecord(
        rows=earlier + sum(entry.rows for entry in journal.entries),
        hyperparameters=journal.hyperparameters,
        table=journal.table,
        validation=validation,
        curve=metrics.curve(),
        settings=candidate.settings.kept_by("model"),
        day=journal.day,
        profile=journal.profile,
    )
    parameters.save(store.model_path(version), {"training": training})
    published = Version(version, time.time(), has_held_rows=held is not None)
    store.versions = [*store.versions, published][-candidate.settings.keep_versions :]
    store.last_version = version
    return _occupancy(journal.table, memory_for(candidate.settings), parameters.spec)


def _occupancy(table: TableNotes, memory: int, spec: ModelSpec) -> dict[str, Any]:
    """The share of --memory that is in use, overall and by the field with the most slots."""
    fullest, share = max(table.fields, key=lambda field: field.slots), slot_cost(spec) / memory
    return {
        "slots": table.slots,
        "overall": table.slots * share,
        "field": fullest.field,
        "fullest": fullest.slots * share,
    }
