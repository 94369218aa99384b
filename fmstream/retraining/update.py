"""`update`: plan, learn, gate and publish."""

import contextlib
import dataclasses
import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from fmstream.config import UpdateSettings
from fmstream.errors import (
    DamagedError,
    DivergedError,
    RefusedError,
    RejectedError,
    StaleError,
    UsageError,
)
from fmstream.files import locked
from fmstream.progress import Progress
from fmstream.retraining import gate, versions
from fmstream.retraining.bootstrap import found
from fmstream.retraining.candidate import Candidate, Journal
from fmstream.retraining.ledger import Task, outcome, plan_update
from fmstream.retraining.partitions import marks_of, partitions_of, seconds_of
from fmstream.retraining.store import Store
from fmstream.sources.dataset import Dataset, Piece
from fmstream.sources.inputs import Data, files_at, locations_of
from fmstream.sources.listing import select
from fmstream.state.file import TensorFile
from fmstream.state.parameters import Parameters
from fmstream.state.saved import SavedModel
from fmstream.training.checkpoints import CHECKPOINT_FILE
from fmstream.training.engines import open_engines
from fmstream.training.hyperparameters import Hyperparameters, fresh_parameters
from fmstream.training.job import request_for_training, spill_folder
from fmstream.training.preparation import inherited

Report = dict[str, Any]
REBUILD = "A store keeps its first features; docs/cron.md says how to rebuild one."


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
    settings = dataclasses.replace(settings, room_to_grow=True)
    with contextlib.nullcontext() if dry_run else locked(folder):
        store = Store.open(folder)
        if not dry_run:
            store.settle()
        files = {
            file.path: file
            for location in locations
            for file in files_at(location, store.live is None)
        }
        partitions = partitions_of(select([*files.values()], settings.where))
        accept = [accept] if isinstance(accept, str) else accept
        tasks, others = plan_update(partitions, store, settings, accept, time.time())
        report: Report = {"verdict": "nothing new", "problems": [], "exit_code": 0}
        report["partitions"] = [outcome(task.partition, task.status) for task in tasks]
        if dry_run:
            report["verdict"] = "dry run"
        elif tasks:
            report |= _run(store, tasks, settings, progress)
    handled = {partition["partition"] for partition in report["partitions"]}
    report["partitions"] += [other for other in others if other["partition"] not in handled]
    if not store.live and not dry_run and not report["exit_code"]:
        causes = "; ".join(f"{other['partition']}: {other['reason']}" for other in others[:3])
        _alarm(report, f"The store has no model yet, as no partition is ready. {causes}")
    if store.live and (age := time.time() - store.versions[-1]["published"]) > max_age:
        hours, limit = f"{age / 3600:.1f} hours", settings.max_age
        _alarm(report, f"The live model is {hours} old, past --max-age {limit}.")
    return report | {"live": store.live}


def _alarm(report: Report, problem: str) -> None:
    report["problems"] = [*report["problems"], problem]
    report["exit_code"] = report["exit_code"] or StaleError.exit_code


def _plan_digests(store: Store, tasks: list[Task], settings: UpdateSettings) -> list[str]:
    learning = (settings.half_life, settings.expire_after, settings.tolerance, settings.on_cluster)
    run = (store.live, store.last_version, settings.that_shape_the_model(), learning)
    parts = [run, *((marks_of(task.files), task.accepted) for task in tasks)]
    return [xxhash.xxh3_64_hexdigest(repr(part).encode()) for part in parts]


def _resumed(store: Store, plan: list[str]) -> tuple[Parameters, Journal] | None:
    """The checkpoint, if this run begins as the one that left it did."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        file = TensorFile(store.folder / CHECKPOINT_FILE)
        if file.about["plan"] == plan[: len(file.about["plan"])]:
            journal = Journal.from_json(file.about["journal"])
            return Parameters.load(file, journal.hyperparameters.carries), journal
    return None


def _run(store: Store, tasks: list[Task], settings: UpdateSettings, progress: Progress) -> Report:
    plan = _plan_digests(store, tasks, settings)
    if store.rejected and store.rejected["plan"] == plan:
        return dict(store.rejected["report"])
    source = store.model_path(store.live) if store.live else settings.warm_start
    parent = SavedModel(source) if source else None
    spec = inherited(parent, settings, REBUILD) if parent else None
    dataset = Dataset(
        [Piece(file) for task in tasks for file in task.files],
        request_for_training(spec, settings),
    )
    scratch = spill_folder(store.folder, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(progress.catching_signals())
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        engines = stack.enter_context(open_engines(settings, progress))
        held = None
        if resumed := _resumed(store, plan):
            parameters, journal = resumed
        elif parent and spec:
            training = parent.file.about["training"]
            hyperparameters = Hyperparameters(**training["recipe"]).following(settings)
            parameters = Parameters.load(parent.file, hyperparameters.carries)
            journal = Journal(hyperparameters, training.get("day"), True)
            parameters.spec, held = spec, versions.held_rows(store)
        else:
            parameters, hyperparameters = found(
                tasks, dataset, engines, settings, scratch, progress
            )
            journal = Journal(hyperparameters, None, False)
        candidate = Candidate(
            parameters, journal, held, store, dataset, engines, settings, scratch, progress
        )
        try:
            candidate.learn(tasks, plan)
        except DivergedError:
            (store.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
            raise
        report = _conclude(candidate, parent, tasks, plan)
    (store.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    return report


def _conclude(
    candidate: Candidate, parent: SavedModel | None, tasks: list[Task], plan: list[str]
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
        # A first model must at least match a constant.
        rival = parent or fresh_parameters(
            parameters.spec, journal.hyperparameters, (learned[-1].profile or {})["mean"]
        )
        tolerance = candidate.settings.tolerance
        report["gate"], reasons = gate.judge(
            parameters.scorer, rival.scorer, held.rows, held.negatives_kept, tolerance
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
        with candidate.progress.phase("saving"):
            report["occupancy"] = versions.write(candidate, parent)
    rewritten = {task.partition.key for task in tasks if task.replaces}
    store.enter(
        [entry for entry in journal.entries if entry.version <= store.last_version], rewritten
    )
    store.aside |= journal.aside
    report |= {"verdict": verdict, "problems": problems, "exit_code": code}
    store.rejected = {"plan": plan, "report": report} if reasons else None
    if learned or problems:
        facts = {
            "rows": sum(entry.rows for entry in learned),
            "learned": [entry.name for entry in learned],
        }
        version = store.live if verdict == "published" else None
        store.record(verdict, version=version, gate=report["gate"], problems=problems, **facts)
    if journal.entries or problems:
        store.commit()
    return dict(report)
