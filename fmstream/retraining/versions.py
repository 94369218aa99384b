"""Write a published version's files, and read back the rows that it has yet to learn."""

import time
from typing import Any

from fmstream.errors import DamagedError
from fmstream.kernels.blocks import FIELD, HEADER, Block
from fmstream.retraining.ageing import occupancy
from fmstream.retraining.candidate import Candidate, Held
from fmstream.retraining.store import Store, Version
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.state import migration
from fmstream.state.file import Tensor, TensorFile, write_tensors
from fmstream.state.record import TrainingRecord
from fmstream.state.saved import SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.training.sizing import table_notes


def held_rows(store: Store, spec: ModelSpec) -> Held | None:
    if not store.live or not store.versions[-1].has_held_rows:
        return None
    file = TensorFile(store.held_path(store.live))
    schema = spec.schema
    try:
        records = file.array("records")
        records = migration.records_of(records, header=records.shape[-1] - schema.single_valued)
        rows = Block.of(records, file.array("entries"))
        fields = rows.entries[:, FIELD]
        if rows.width != HEADER + schema.single_valued or (fields >= len(schema.fields)).any():
            raise ValueError
        return Held(rows, float(file.about["negatives_kept"]))
    except (KeyError, IndexError, TypeError, ValueError):
        raise DamagedError(f"{file.path} is damaged: its rows do not fit the model.") from None


def write(candidate: Candidate, parent: SavedModel | None) -> dict[str, Any]:
    """Save the candidate as the next version, which a commit makes live. Returns its occupancy."""
    store, journal = candidate.store, candidate.journal
    parameters, held = candidate.parameters, candidate.held
    version, metrics = store.last_version + 1, Metrics(parameters.spec.objective)
    features, fullness = occupancy(parameters)
    validation: dict[str, float | int | str | None] | None = None
    if held:
        rows = {"records": Tensor.of(held.rows.records), "entries": Tensor.of(held.rows.entries)}
        write_tensors(store.held_path(version), rows, {"negatives_kept": held.negatives_kept})
        metrics.add(Scored.of(held.rows, parameters.scorer.scores(held.rows), held.negatives_kept))
        validation = {**metrics.summary(), "rows_are": "from the newest partition"}
    earlier = parent.training.rows if parent else 0
    training = TrainingRecord(
        rows=earlier + sum(entry.rows for entry in journal.entries),
        hyperparameters=journal.hyperparameters,
        table=table_notes(parameters.spec, features),
        validation=validation,
        curve=metrics.curve(),
        settings=candidate.settings.kept_by("model"),
        day=journal.day,
    )
    parameters.save(store.model_path(version), {"training": training})
    published = Version(version, time.time(), has_held_rows=held is not None)
    store.versions = [*store.versions, published][-candidate.settings.keep_versions :]
    store.last_version = version
    return fullness
