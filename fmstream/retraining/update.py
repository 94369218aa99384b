"""`update`: plan, learn, gate and publish."""

import contextlib
import dataclasses
import math
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import xxhash

from fmstream.config import UpdateSettings, flag_of
from fmstream.errors import (
    DamagedError,
    DataError,
    DivergedError,
    RefusedError,
    RejectedError,
    StaleError,
    UsageError,
)
from fmstream.features.infer.planning import Columns
from fmstream.files import locked
from fmstream.progress import Progress, log
from fmstream.records import from_stored, to_stored
from fmstream.retraining import gate, versions
from fmstream.retraining.bootstrap import bootstrap
from fmstream.retraining.candidate import Candidate, Held, Journal
from fmstream.retraining.ledger import Task, outcome, plan_update
from fmstream.retraining.partitions import marks_of, partitions_of, seconds_of
from fmstream.retraining.store import EarlierColumns, RejectedReport, Rejection, Run, Store
from fmstream.sources.dataset import Dataset, Piece
from fmstream.sources.inputs import Data, files_at, locations_of
from fmstream.sources.lakes import Lake
from fmstream.sources.listing import once_each, select
from fmstream.state.file import TensorFile, is_tensor_file
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.state.scorer import Scorer
from fmstream.training.checkpoints import CHECKPOINT_FILE, Fingerprint
from fmstream.training.consistency import checked
from fmstream.training.engines import open_engines
from fmstream.training.first_weights import constant_parameters
from fmstream.training.job import request_for_training
from fmstream.training.output_folder import spill_folder
from fmstream.training.parent import Parent
from fmstream.training.reshaping import reshaped_rows

Report = dict[str, Any]
REBUILD = "docs/cron.md says how to rebuild a store."


def update(
    data: Data,
    folder: Path,
    settings: UpdateSettings,
    dry_run: bool,
    accept: Sequence[str],
    progress: Progress,
) -> Report:
    locations = locations_of(data)
    if locations is None or "-" in locations:
        raise UsageError("update keeps a ledger of files, so it needs paths and not a stream.")
    if settings.valid:
        raise UsageError("update validates on the newest rows, and takes no --valid.")
    max_age = seconds_of(settings, "max_age") if settings.max_age else math.inf
    with contextlib.nullcontext() if dry_run else locked(folder):
        store = Store.open(folder)
        _check_checkpoint(folder)
        if not dry_run:
            store.settle()
        parent = _parent_of(store, settings)
        settings = checked(parent.settings if parent else settings)
        settings = dataclasses.replace(settings, room_to_grow=True)
        lakes: dict[str, Lake] = {}
        files = [file for at in locations for file in files_at(at, lakes, store.live is None)]
        partitions = partitions_of(select(once_each(files), settings.where))
        accept = [accept] if isinstance(accept, str) else accept
        tasks, others = plan_update(partitions, store, settings, accept, time.time())
        report: Report = {"verdict": "nothing new", "problems": [], "exit_code": 0}
        report["partitions"] = [outcome(task.partition, task.status) for task in tasks]
        if dry_run:
            report["verdict"] = "dry run"
        elif tasks:
            report |= _run(store, tasks, parent, settings, progress)
        if not dry_run and report["verdict"] != "rejected":
            _keep_settings(store, settings)
        if (
            report["verdict"] in ("nothing new", "refused")
            and parent
            and (changed := parent.changed())
        ):
            flags = ", ".join(map(flag_of, changed))
            log.warning(f"Nothing was learned, so the next update must be given {flags} again.")
    handled = {partition["partition"] for partition in report["partitions"]}
    report["partitions"] += [other for other in others if other["partition"] not in handled]
    if not store.live and not dry_run and not report["exit_code"]:
        causes = "; ".join(f"{other['partition']}: {other['reason']}" for other in others[:3])
        _alarm(report, f"The store has no model yet, as no partition is ready. {causes}")
    if store.live and (age := time.time() - store.versions[-1].published) > max_age:
        hours, limit = f"{age / 3600:.1f} hours", settings.max_age
        _alarm(report, f"The live model is {hours} old, past --max-age {limit}.")
    return report | {"live": store.live}


def _alarm(report: Report, problem: str) -> None:
    report["problems"] = [*report["problems"], problem]
    report["exit_code"] = report["exit_code"] or StaleError.exit_code


def _origin(settings: UpdateSettings) -> str:
    return os.path.abspath(settings.warm_start) if settings.warm_start else ""


def _kept(store: Store, settings: UpdateSettings) -> dict[str, Any]:
    """The store's own settings, and the model that its first run went on from, if that is known."""
    kept: dict[str, Any] = to_stored(settings.kept_by("command"))
    origin = store.settings.get("warm_start") if store.live else _origin(settings)
    return kept if origin is None else kept | {"warm_start": origin}


def _check_checkpoint(folder: Path) -> None:
    """An update removes its checkpoint, so that must be its own."""
    path = folder / CHECKPOINT_FILE
    if path.exists() and path.stat().st_size:
        with contextlib.suppress(DamagedError):
            if not is_tensor_file(path) or "journal" not in TensorFile(path, False).about:
                raise UsageError(f"{path} is not an update's. Move it, or give another --store.")


def _parent_of(store: Store, given: UpdateSettings) -> Parent[UpdateSettings] | None:
    """Its checksum is verified only once there is something to learn."""
    began_with = store.settings.get("warm_start")
    if store.live and began_with is not None and _origin(given) not in ("", began_with):
        origin = f"went on from {began_with}" if began_with else "began without one"
        raise UsageError(
            f"--warm-start is {given.warm_start}, but the store {origin}. "
            "Only a store's first run can take it: give another --store."
        )
    if store.live:
        return Parent(
            SavedModel(store.model_path(store.live), False), given, REBUILD, store.settings
        )
    if given.warm_start:
        return Parent(SavedModel(given.warm_start), given, REBUILD, store.settings)
    return None


def _keep_settings(store: Store, settings: UpdateSettings) -> None:
    kept = _kept(store, settings)
    if store.live and kept != store.settings:
        store.settings, store.versions = kept, store.versions[-settings.keep_versions :]
        store.commit()


def _fingerprint(store: Store, tasks: list[Task], settings: UpdateSettings) -> Fingerprint:
    inputs = [("the store", repr((store.live, store.last_version)))]
    for task in tasks:
        marks = repr((marks_of(task.files), task.accepted))
        inputs.append((task.partition.key, xxhash.xxh3_64_hexdigest(marks.encode())))
    return Fingerprint.of(settings, inputs)


def _resumed(store: Store, wanted: Fingerprint) -> tuple[Parameters, Journal] | None:
    """The checkpoint, if this run begins as the one that left it did."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        file = TensorFile(store.folder / CHECKPOINT_FILE)
        begun = from_stored(Fingerprint, file.about.get("fingerprint"), file.path)
        if begun == wanted.first(len(begun.inputs)):
            journal = from_stored(Journal, file.about.get("journal"), file.path)
            return Parameters.load(file, journal.hyperparameters.carries), journal
    return None


def _add_columns(parent: Parent[UpdateSettings], tasks: list[Task], dataset: Dataset) -> None:
    """From the newest partition that can be opened. The others are set aside in their turn."""
    for task in reversed(tasks):
        newest = dataset.with_pieces([*map(Piece, task.files)])
        try:
            Columns(newest)
        except DataError:
            continue
        parent.add_columns(newest)
        return


def _going_on(store: Store, parent: Parent[UpdateSettings]) -> tuple[Parameters, Held | None]:
    """The live model and the rows that it has yet to learn, with this run's columns."""
    held = versions.held_rows(store, parent.before)
    if not held:
        return parent.parameters(), None
    rows = reshaped_rows(held.rows, parent.before.schema, parent.spec.schema)
    return parent.parameters(held.rows), Held(rows, held.negatives_kept)


def _rival(candidate: Candidate, parent: Parent[UpdateSettings] | None, mean: float) -> Scorer:
    """The live model, less any column that is dropped. A first model must match a constant."""
    if not parent:
        used = candidate.journal.hyperparameters
        return constant_parameters(candidate.parameters.spec, used, mean).scorer
    if parent.has_new_fields:
        return _going_on(candidate.store, parent)[0].scorer
    return parent.model.scorer


def _run(
    store: Store,
    tasks: list[Task],
    parent: Parent[UpdateSettings] | None,
    settings: UpdateSettings,
    progress: Progress,
) -> Report:
    fingerprint = _fingerprint(store, tasks, settings)
    plan = [fingerprint.digest]
    if store.rejected and store.rejected.plan == plan:
        return dict(store.rejected.report)
    if parent:
        parent.model = SavedModel(parent.model.file.path)
    dataset = Dataset(
        [Piece(file) for task in tasks for file in task.files],
        request_for_training(parent, settings),
    )
    scratch = spill_folder(store.folder, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(progress.catching_signals())
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        engines = stack.enter_context(open_engines(settings, progress))
        held = None
        if resumed := _resumed(store, fingerprint):
            parameters, journal = resumed
            if parent:
                parent.spec = parameters.spec
        elif parent:
            _add_columns(parent, tasks, dataset)
            parameters, held = _going_on(store, parent)
            journal = Journal(parent.hyperparameters(), parent.model.training.day, trained=True)
            journal.has_new_weights = parent.has_new_weights
            journal.profile = parent.model.training.profile
        else:
            parameters, first = bootstrap(tasks, dataset, engines, settings, scratch, progress)
            journal = Journal(first, None, trained=False)
        live = (parent.before if parent else parameters.spec).schema
        candidate = Candidate(
            parameters, journal, held, store, dataset, engines, settings, scratch, progress, live
        )
        try:
            candidate.learn(tasks, fingerprint)
        except DivergedError:
            (store.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
            raise
        report = _conclude(candidate, parent, tasks, plan)
    (store.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    return report


def _conclude(
    candidate: Candidate, parent: Parent[UpdateSettings] | None, tasks: list[Task], plan: list[str]
) -> Report:
    """Gate the candidate, and commit what came of the run."""
    store, journal = candidate.store, candidate.journal
    parameters, held = candidate.parameters, candidate.held
    learned = [entry for entry in journal.entries if entry.digest is not None]
    problems = [f"Set aside {aside.name}: {aside.reason}" for aside in journal.aside.values()]
    report: Report = {"partitions": journal.outcomes, "gate": None}
    verdict, code = ("refused", RefusedError.exit_code) if problems else ("nothing new", 0)
    reasons: list[str] = []
    if learned and held:
        rival = _rival(candidate, parent, (learned[-1].profile or {})["mean"])
        tolerance = candidate.settings.tolerance
        report["gate"], reasons = gate.judge(
            parameters.scorer, rival, held.rows, held.negatives_kept, tolerance
        )
    if reasons:
        verdict, code = "rejected", RejectedError.exit_code
        problems.append(
            f"The gate rejected the candidate: {'; '.join(reasons)}. "
            "Its data is tried again when more arrives."
        )
        report["partitions"] = [
            o | {"status": "not learned"} if o["status"] == "learned" else o
            for o in journal.outcomes
        ]
    elif learned:
        verdict = "published"
        store.settings = _kept(store, candidate.settings)
        if store.live and parent and parent.has_new_fields:
            store.earlier_columns.append(
                EarlierColumns(store.live, to_stored(parent.before.schema))
            )
        with candidate.progress.phase("saving"):
            report["occupancy"] = versions.write(candidate, parent.model if parent else None)
    entered = {entry.name for entry in journal.entries}
    rewritten = {t.partition.key for t in tasks if t.replaces and t.partition.name in entered}
    store.enter(
        [entry for entry in journal.entries if entry.version <= store.last_version], rewritten
    )
    store.aside |= journal.aside
    report |= {"verdict": verdict, "problems": problems, "exit_code": code}
    store.rejected = Rejection(plan, cast(RejectedReport, report)) if reasons else None
    if learned or problems:
        run = Run(
            verdict=verdict,
            version=store.live if verdict == "published" else None,
            rows=sum(entry.rows for entry in learned),
            learned=[entry.name for entry in learned],
            gate=report["gate"],
            problems=problems,
        )
        store.record(run)
    if journal.entries or problems:
        store.commit()
    return dict(report)
