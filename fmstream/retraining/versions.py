"""Write a published version's files, and read back the rows that it has yet to learn."""

import dataclasses
import time
from typing import Any

from fmstream.kernels.blocks import Block
from fmstream.retraining.ageing import occupancy
from fmstream.retraining.candidate import Candidate, Held
from fmstream.retraining.store import Store
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.state.file import Tensor, TensorFile, write_tensors
from fmstream.state.saved import SavedModel
from fmstream.training.preparation import table_notes


def held_rows(store: Store) -> Held | None:
    if not store.live or not store.versions[-1]["has_held_rows"]:
        return None
    file = TensorFile(store.held_path(store.live))
    return Held(
        Block.of(file.array("records"), file.array("entries")), file.about["negatives_kept"]
    )


def write(candidate: Candidate, parent: SavedModel | None) -> dict[str, Any]:
    """Save the candidate as the next version, which a commit makes live. Returns its occupancy."""
    store, journal = candidate.store, candidate.journal
    parameters, held = candidate.parameters, candidate.held
    version, metrics = store.last_version + 1, Metrics(parameters.spec.loss)
    features, fullness = occupancy(parameters)
    validation = None
    if held:
        rows = {"records": Tensor.of(held.rows.records), "entries": Tensor.of(held.rows.entries)}
        write_tensors(store.held_path(version), rows, {"negatives_kept": held.negatives_kept})
        metrics.add(Scored.of(held.rows, parameters.scorer.scores(held.rows), held.negatives_kept))
        validation = metrics.summary() | {"rows_are": "from the newest partition"}
    earlier = parent.file.about["training"]["rows"] if parent else 0
    training: dict[str, Any] = {
        "rows": earlier + sum(entry.rows for entry in journal.entries),
        "day": journal.day,
        "recipe": dataclasses.asdict(journal.hyperparameters),
        "epochs": [],
        "validation": validation,
        "curve": metrics.curve(),
        "table": table_notes(parameters.spec, features),
        "warnings": [],
    }
    parameters.save(store.model_path(version), {"training": training})
    published = {"version": version, "published": time.time(), "has_held_rows": held is not None}
    store.versions = [*store.versions, published][-candidate.settings.keep_versions :]
    store.last_version = version
    return fullness
