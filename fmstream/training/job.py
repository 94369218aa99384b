"""`train` and `inspect`, from the user's data to the files in the output folder."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from fmstream.config import Settings
from fmstream.errors import DamagedError, DataError, DivergedError, UsageError
from fmstream.features.infer.planning import request_for
from fmstream.files import locked
from fmstream.progress import Progress, log
from fmstream.records import to_stored
from fmstream.scoring.batch import request_of
from fmstream.sources.batch import Request
from fmstream.sources.dataset import Dataset
from fmstream.sources.inputs import Data, fingerprint, open_data
from fmstream.state.file import TensorFile
from fmstream.state.saved import MODEL_FILE, SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.training import output_folder
from fmstream.training.admission import Admission, lay_out
from fmstream.training.checkpoints import CHECKPOINT_FILE, Fingerprint
from fmstream.training.consistency import checked
from fmstream.training.engine import Engine
from fmstream.training.engines import open_engines
from fmstream.training.hyperparameters import default_hyperparameters
from fmstream.training.leaks import LEAK_ROWS, leak_warnings
from fmstream.training.learner import Batching
from fmstream.training.parent import Parent
from fmstream.training.preparation import outline_for, prepare, scanned, with_loss_for
from fmstream.training.recorded_config import config_text
from fmstream.training.run import Run, RunState
from fmstream.training.sizing import completed, table_notes
from fmstream.training.start import Start

KEEPS_FEATURES = "Train without --warm-start to change that."


def request_for_training(parent: Parent[Any] | None, settings: Settings) -> Request:
    return request_of(parent.spec.schema, settings) if parent else request_for(settings)


def _parent_of(out: Path, settings: Settings) -> Parent[Settings] | None:
    if not settings.warm_start:
        return None
    model = SavedModel(settings.warm_start)
    if model.file.path.resolve() == (out / MODEL_FILE).resolve():
        raise UsageError(
            "--warm-start and --out must differ, or a rerun would learn the data twice."
        )
    return Parent(model, settings, KEEPS_FEATURES)


def _fingerprint(
    given: Settings, dataset: Dataset, valid: Dataset | None, parent: Parent[Settings] | None
) -> Fingerprint:
    inputs = list(fingerprint(dataset).items())
    if valid:
        inputs += [(f"--valid {name}", mark) for name, mark in fingerprint(valid).items()]
    if parent:
        inputs.append(("the --warm-start model", parent.model.file.checksum))
    return Fingerprint.of(given, inputs)


def _checkpoint_of(out: Path, wanted: Fingerprint) -> TensorFile | None:
    if not (out / CHECKPOINT_FILE).exists():
        return None
    try:
        checkpoint = TensorFile(out / CHECKPOINT_FILE)
        changes = wanted.differences(RunState.of(checkpoint).fingerprint)
    except DamagedError as error:
        raise DamagedError(f"{error} Give --restart to train from the start.") from None
    if changes:
        shown = changes if len(changes) <= 5 else [*changes[:5], "..."]
        raise UsageError(
            f"{out} holds an unfinished run that differs: {'; '.join(shown)}. "
            "Give --restart to drop it, or run it as it was."
        )
    return checkpoint


def _resume(
    engine: Engine, spec: ModelSpec, state: RunState, out: Path, progress: Progress
) -> None:
    at, schedule = state.position, state.schedule
    log.info(f"Resuming from the checkpoint: epoch {at.epoch + 1}, row {at.learned.rows:,}.")
    with progress.phase("reading", schedule.rows):
        if state.spill_checksums is None:
            output_folder.adopt_best(out, at.best.epoch)
            features = engine.scan().features_per_row(spec.schema)
            batching = Batching.of(spec, schedule.rows, features, engine.threads)
            state.schedule = dataclasses.replace(schedule, batching=batching)
        else:
            engine.resume(state.spill_checksums)
        if schedule.validation_rows:
            engine.hold_out(schedule.cutoff or 0.0)


def train(
    data: Data, out: Path, given: Settings, restart: bool, progress: Progress, valid: Data = None
) -> bool:
    """Leave a finished model in `out`. Returns False if it was there already."""
    parent = _parent_of(out, given)
    settings = checked(parent.settings if parent else given)
    request = request_for_training(parent, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(out))
        output_folder.check_owned(out)
        scratch = stack.enter_context(output_folder.scratch_folder(out, settings))
        dataset = stack.enter_context(open_data(data, request, scratch / "streams"))
        dataset = output_folder.without_own_files(dataset, out)
        if settings.valid:
            unfiltered = dataclasses.replace(
                request, reading=dataclasses.replace(settings, where=())
            )
            valid = list(settings.valid) if valid is None else valid
            valid = stack.enter_context(open_data(valid, unfiltered, scratch / "streams"))
        settings = settings if parent else with_loss_for(dataset, settings)
        wanted = _fingerprint(given, dataset, valid, parent)
        if restart:
            (out / CHECKPOINT_FILE).unlink(missing_ok=True)
        checkpoint = _checkpoint_of(out, wanted)
        if not restart and not checkpoint and output_folder.is_finished(out, wanted):
            return False
        stack.enter_context(progress.catching_signals())
        if parent:
            parent.add_columns(dataset)
            spec = parent.spec
        elif checkpoint:
            spec = ModelSpec.of(checkpoint)
        else:
            spec = outline_for(dataset, settings, progress)
        if valid:
            keys = spec.schema.with_target(time=None).keys(True)
            valid.require(valid.pieces[0], valid.first, keys)
        engines = stack.enter_context(open_engines(settings, progress))
        engine = stack.enter_context(
            contextlib.closing(engines(dataset, valid, spec, settings, scratch))
        )
        if checkpoint:
            state = RunState.of(checkpoint)
            _resume(engine, spec, state, out, progress)
            start = Start(engine, spec, state.schedule, settings, parent)
        else:
            start, findings = prepare(engine, dataset, spec, settings, parent, progress)
            state = RunState(wanted, start.schedule, findings)
        used, run = state.schedule.hyperparameters, Run(engine, state, settings, out, progress)
        try:
            parameters = run.finish(start.parameters, checkpoint)
            parameters.buffers.pop("withheld", None)
            with progress.phase("saving"):
                about = {"training": run.record(settings)}
                checksum = parameters.save(out / MODEL_FILE, about, used.lasso)
        except (DivergedError, DataError):
            # The same command would only fail again, and a mended one should need no --restart.
            (out / CHECKPOINT_FILE).unlink(missing_ok=True)
            raise
        finished = output_folder.FinishedRun(wanted, checksum)
        output_folder.mark_finished(out, finished, config_text(start.spec, settings, used))
    return True


def inspect(data: Data, settings: Settings, progress: Progress) -> dict[str, Any]:
    """What `train` would decide about the columns and the table, from the same full pass."""
    parent = None
    if settings.warm_start:
        parent = Parent(SavedModel(settings.warm_start), settings, KEEPS_FEATURES)
    settings = checked(parent.settings if parent else settings)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=settings.spill_dir)))
        request = request_for_training(parent, settings)
        dataset = stack.enter_context(open_data(data, request, scratch))
        if parent:
            parent.add_columns(dataset)
        settings = settings if parent else with_loss_for(dataset, settings)
        spec = parent.spec if parent else outline_for(dataset, settings, progress)
        engines = stack.enter_context(open_engines(settings, progress))
        engine = stack.enter_context(
            contextlib.closing(engines(dataset, None, spec, settings, scratch))
        )
        stats = scanned(engine, dataset, progress)
        ids = engine.id_counts()
        spec = spec if parent else completed(spec, stats, ids.distinct, settings)
        if parent:
            used, earlier = parent.hyperparameters(), parent.parameters()
        else:
            used, earlier = default_hyperparameters(spec, stats, ids.distinct.sum(), settings), None
        layout = lay_out(spec, ids, Admission.of(settings, used.min_count), earlier)
        return {
            "rows": stats.rows,
            "mean_label": stats.mean,
            "columns": to_stored(spec.schema.roles),
            "table": to_stored(
                table_notes(spec, layout.vocabulary, ids.distinct, layout.rare_shares)
            ),
            "warnings": leak_warnings(spec, engine.sample(LEAK_ROWS)),
            "config": config_text(spec, settings),
        }
