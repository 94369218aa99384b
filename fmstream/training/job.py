"""`train` and `inspect`, from the user's data to the files in the output folder."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from fmstream.config import Settings, to_toml
from fmstream.errors import DamagedError, DataError, DivergedError, UsageError
from fmstream.features.infer.planning import ROLE_SETTINGS, request_for
from fmstream.files import locked, read_json, write_text
from fmstream.progress import Progress, log
from fmstream.scoring.batch import request_of
from fmstream.sources.batch import Request
from fmstream.sources.dataset import Dataset
from fmstream.sources.inputs import Data, fingerprint, open_data
from fmstream.state.file import TensorFile
from fmstream.state.saved import MODEL_FILE, STORE_FILE, SavedModel
from fmstream.state.spec import ModelSpec
from fmstream.training.checkpoints import CHECKPOINT_FILE, as_stored, differences
from fmstream.training.engines import open_engines
from fmstream.training.leaks import leak_warnings
from fmstream.training.preparation import (
    LEAK_ROWS,
    inherited,
    outline_for,
    prepare,
    scanned,
    table_notes,
)
from fmstream.training.sizing import distinct_features, with_regions
from fmstream.training.trainer import Run

RUN_FILE, CONFIG_FILE = "run.json", "config.toml"
KEEPS_FEATURES = "A warm start keeps the model's features."


def request_for_training(inherited: ModelSpec | None, settings: Settings) -> Request:
    return request_of(inherited.schema, settings) if inherited else request_for(settings)


def spill_folder(out: Path, settings: Settings) -> Path:
    """A folder of the run's own, since it is removed with all that is in it."""
    if settings.spill_dir is None:
        return out.absolute() / ".spill"
    name = xxhash.xxh3_64_hexdigest(str(out.resolve()).encode())
    return Path(settings.spill_dir).absolute() / f"fmstream-spill-{name}"


@contextlib.contextmanager
def _scratch(out: Path, settings: Settings) -> Iterator[Path]:
    """The spill's folder, which outlives the run only if a checkpoint refers to it."""
    folder, note = spill_folder(out, settings), out / ".spill-dir"
    earlier = Path(note.read_text()) if note.exists() else folder
    for stale in {earlier, out.absolute() / ".spill"} - {folder}:
        if stale.name.startswith(("fmstream-spill-", ".spill")):
            shutil.rmtree(stale, ignore_errors=True)
    shutil.rmtree(folder / "streams", ignore_errors=True)
    if settings.spill_dir:
        write_text(note, str(folder))
    try:
        yield folder
    finally:
        if not (out / CHECKPOINT_FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            for path in (note, *out.glob("best-*.safetensors")):
                path.unlink(missing_ok=True)


def _is_finished(out: Path, identity: dict[str, Any]) -> bool:
    with contextlib.suppress(DamagedError, FileNotFoundError):
        run = read_json(out / RUN_FILE)
        if run and run["fingerprint"] == identity:
            return bool(TensorFile(out / MODEL_FILE).checksum == run["checksum"])
    return False


def _checkpoint_of(out: Path, identity: dict[str, Any]) -> TensorFile | None:
    if not (out / CHECKPOINT_FILE).exists():
        return None
    try:
        checkpoint = TensorFile(out / CHECKPOINT_FILE)
    except DamagedError as error:
        raise DamagedError(f"{error} Give --restart to train from the start.") from None
    if changes := differences(checkpoint.about["fingerprint"], identity):
        raise UsageError(
            f"{out} holds an unfinished run that differs: {'; '.join(changes[:5])}"
            f"{'; ...' * (len(changes) > 5)}. Give --restart to drop it, or run it as it was."
        )
    return checkpoint


def _identity(
    settings: Settings, dataset: Dataset, valid: Dataset | None, parent: SavedModel | None
) -> Any:
    inputs = list(fingerprint(dataset).items())
    inputs += (
        [(f"--valid {name}", mark) for name, mark in fingerprint(valid).items()] if valid else []
    )
    inputs += [("the --warm-start model", parent.file.checksum)] if parent else []
    # A cluster's checkpoint counts rounds and one process's counts windows, so they do not mix.
    shaping = settings.that_shape_the_model() | {"cluster": settings.on_cluster}
    return as_stored({"settings": shaping, "inputs": inputs})


def train(
    data: Data, out: Path, settings: Settings, restart: bool, progress: Progress, valid: Data = None
) -> bool:
    """Leave a finished model in `out`. Returns False if it was there already."""
    parent = SavedModel(settings.warm_start) if settings.warm_start else None
    spec = inherited(parent, settings, KEEPS_FEATURES) if parent else None
    if parent and parent.file.path.resolve() == (out / MODEL_FILE).resolve():
        raise UsageError(
            "--warm-start and --out must differ, or a rerun would learn the data twice."
        )
    if (out / STORE_FILE).exists():
        raise UsageError(f"{out} is a store, which only `update` writes. Give another --out.")
    request = request_for_training(spec, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(out))
        scratch = stack.enter_context(_scratch(out, settings))
        dataset = stack.enter_context(open_data(data, request, scratch / "streams"))
        if settings.valid:
            unfiltered = dataclasses.replace(
                request, reading=dataclasses.replace(settings, where=())
            )
            valid = list(settings.valid) if valid is None else valid
            valid = stack.enter_context(open_data(valid, unfiltered, scratch / "streams"))
        identity = _identity(settings, dataset, valid, parent)
        if restart:
            (out / CHECKPOINT_FILE).unlink(missing_ok=True)
        checkpoint = _checkpoint_of(out, identity)
        if not restart and not checkpoint and _is_finished(out, identity):
            return False
        stack.enter_context(progress.catching_signals())
        if checkpoint:
            spec = ModelSpec.from_json(checkpoint.about["design"])
        spec = spec or outline_for(dataset, settings, progress)
        if valid:
            valid.require(
                valid.pieces[0], valid.first, spec.schema.with_target(time=None).keys(True)
            )
        engines = stack.enter_context(open_engines(settings, progress))
        engine = stack.enter_context(
            contextlib.closing(engines(dataset, valid, spec, settings, scratch))
        )
        if checkpoint:
            plan, at = Run.plan_in(checkpoint), checkpoint.about["position"]
            log.info(
                f"Resuming from the checkpoint: epoch {at['epoch'] + 1}, row {at['learned'][0]:,}."
            )
            with progress.phase("reading", plan.rows):
                engine.resume(plan.spill_checksums)
                if plan.validation_rows:
                    engine.hold_out(plan.cutoff or 0.0)
        else:
            spec, plan = prepare(engine, dataset, spec, settings, parent, progress)
        run = Run(engine, spec, plan, settings, out, identity, progress)
        try:
            parameters = run.finish(checkpoint)
            with progress.phase("saving"):
                checksum = parameters.save(
                    out / MODEL_FILE, {"training": run.record()}, plan.hyperparameters.lasso
                )
        except (DivergedError, DataError):
            # The same command would only fail again, and a mended one should need no --restart.
            (out / CHECKPOINT_FILE).unlink(missing_ok=True)
            raise
        write_text(out / CONFIG_FILE, config_text(spec, settings, plan.hyperparameters.tuned()))
        write_text(out / RUN_FILE, json.dumps({"fingerprint": identity, "checksum": checksum}))
        (out / CHECKPOINT_FILE).unlink(missing_ok=True)
    return True


def config_text(spec: ModelSpec, settings: Settings, tuned: dict[str, float]) -> str:
    """The given settings and all that was chosen, as a file for --config."""
    defaults = Settings().that_shape_the_model()
    values = {k: v for k, v in settings.that_shape_the_model().items() if v != defaults[k]}
    for role in ROLE_SETTINGS:
        if role != "sparse":
            values[role] = [r.column for r in spec.schema.roles if role in r.role.split(" + ")]
    values["sparse"] = [":".join(f.columns) for f in spec.schema.fields if f.kind == "sparse"]
    values |= {"time_format": spec.schema.time_format, "bits": spec.bits, **tuned}
    return to_toml({key: value for key, value in values.items() if value not in (None, [])})


def inspect(data: Data, settings: Settings, progress: Progress) -> dict[str, Any]:
    """What `train` would decide about the columns and the table, from the same full pass."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=settings.spill_dir)))
        dataset = stack.enter_context(open_data(data, request_for(settings), scratch))
        spec = outline_for(dataset, settings, progress)
        engines = stack.enter_context(open_engines(settings, progress))
        engine = stack.enter_context(
            contextlib.closing(engines(dataset, None, spec, settings, scratch))
        )
        stats = scanned(engine, dataset, progress)
        spec = with_regions(spec, stats, settings)
        return {
            "rows": stats.rows,
            "mean_label": stats.mean,
            "columns": [dataclasses.asdict(role) for role in spec.schema.roles],
            "table": table_notes(spec, distinct_features(spec, stats)),
            "warnings": leak_warnings(spec, engine.sample(LEAK_ROWS)),
            "config": config_text(spec, settings, {}),
        }
