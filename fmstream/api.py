"""The Python interface. Each command of the CLI is one call into it."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.config import Reading, Settings, UpdateSettings
from fmstream.errors import DataError, UsageError, require_extra
from fmstream.export.destination import destination, name_of
from fmstream.features.encoder import Audit
from fmstream.files import local_path, replacing, write_text
from fmstream.progress import Progress
from fmstream.scoring import batch as batch_scoring
from fmstream.scoring.drift import Watch
from fmstream.scoring.online import Online
from fmstream.scoring.output import check_suffix, write_predictions
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import Dataset
from fmstream.sources.inputs import Data, locations_of, open_data
from fmstream.state.saved import STORE_FILE, SavedModel

Location: TypeAlias = str | os.PathLike[str]
Report: TypeAlias = dict[str, Any]  # What the command prints with --json.


class Model:
    """A trained model. Its methods are safe to call from several threads at once.

    Those that take data also take the reading settings, such as `encoding` or `threads`.
    """

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    def __repr__(self) -> str:
        spec = self._saved.spec
        return f"<fmstream.Model: {spec.model}, rank {spec.rank}, {len(self.columns)} columns>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._saved,)

    @property
    def columns(self) -> list[str]:
        """The columns that a row to be scored must have."""
        return list(self._saved.spec.schema.columns)

    @property
    def summary(self) -> Report:
        """The model's kind, its columns' roles, and how it was trained."""
        spec, training = self._saved.spec, self._saved.file.about["training"]
        return {
            "model": spec.model,
            "loss": spec.loss,
            "metric": self._metric,
            "rank": spec.rank,
            "label": spec.schema.target.label,
            "bytes": self._saved.file.size,
            "columns": [dataclasses.asdict(role) for role in spec.schema.roles],
            **{key: value for key, value in training.items() if key != "curve"},
        }

    @property
    def _metric(self) -> str:
        return self._saved.spec.objective.metric

    def _destination(
        self, out: Location, data: Data = None
    ) -> contextlib.AbstractContextManager[Path]:
        return destination(out, locations_of(data) or (), self._saved.file)

    @functools.cached_property
    def _online(self) -> Online:
        return Online(self._saved.scorer)

    def predict_one(self, row: Mapping[str, Any]) -> float:
        """Score one row. Numbers may be text, and None is a missing value."""
        return self._online.predict_one(row)

    def predict_candidates(
        self, context: Mapping[str, Any], candidates: Any
    ) -> NDArray[np.float64]:
        """Score a list of row dicts, or a table, each completed by the columns of `context`."""
        return self._online.predict_candidates(context, candidates)

    def _open(self, data: Data, reading: Reading) -> contextlib.AbstractContextManager[Dataset]:
        return open_data(data, batch_scoring.request_of(self._saved.spec.schema, reading))

    def _batches(
        self, dataset: Dataset, keep: Sequence[str], watch: Watch, progress: Progress
    ) -> Iterator[pa.RecordBatch]:
        reading = dataset.request.reading
        audit = Audit(reading.skip_bad_rows)
        if reading.on_cluster:
            from fmstream.distributed import scoring

            batches = scoring.predict_batches(self._saved, dataset, keep, audit, watch)
        else:
            batches = batch_scoring.predict_batches(self._saved.scorer, dataset, keep, audit, watch)
        # One batch behind, so that a small input that is refused prints no prediction.
        waiting: list[pa.RecordBatch] = []
        with progress.phase("predicting", dataset.estimated_rows):
            for batch in batches:
                progress.advance(batch.num_rows)
                yield from waiting
                waiting = [batch]
        audit.report()
        watch.conclude()
        yield from waiting

    def predict(
        self, data: Data, *, new_values: Sequence[str] = (), **reading: Any
    ) -> NDArray[np.float64]:
        """One prediction for each row, in order. A bad row that is passed over gives NaN.

        `new_values` are the columns that are meant to hold none of the values that training saw.
        """
        with self._open(data, Reading.of(**reading)) as dataset:
            batches = self._batches(dataset, (), Watch(self._saved, new_values), Progress())
            parts = [batch["prediction"].to_numpy(zero_copy_only=False) for batch in batches]
        return np.concatenate(parts) if parts else np.empty(0)

    def predict_to(
        self,
        data: Data,
        out: Location | None,
        keep: Sequence[str] = (),
        progress: Progress | None = None,
        *,
        new_values: Sequence[str] = (),
        on_drift: Callable[[Report], object] | None = None,
        **reading: Any,
    ) -> int:
        """Stream predictions to a Parquet or CSV file, or to standard output. Returns the rows.

        `on_drift` is given each way in which the data differs from the training data.
        """
        watch = Watch(self._saved, new_values, on_drift)
        name = "" if out is None else name_of(out)
        check_suffix(name)
        columns = ["prediction", *map(key_of, keep)]
        if len(set(columns)) < len(columns):
            raise UsageError("--keep names a column twice, or one called 'prediction'.")
        with contextlib.ExitStack() as stack:
            path = None if out is None else stack.enter_context(self._destination(out, data))
            dataset = stack.enter_context(self._open(data, Reading.of(**reading)))
            batches = self._batches(dataset, keep, watch, progress or Progress())
            return write_predictions(batches, path, name, dataset.first.name)

    def _evaluation(
        self,
        dataset: Dataset,
        by: str | None,
        target: dict[str, Any],
        progress: Progress,
        watch: Watch | None = None,
    ) -> batch_scoring.Evaluation:
        watch = watch or Watch(self._saved)
        reading, schema = dataset.request.reading, self._saved.spec.schema.with_target(**target)
        audit = Audit(reading.skip_bad_rows)
        with progress.phase("evaluating", dataset.estimated_rows):
            if reading.on_cluster:
                from fmstream.distributed import scoring

                found = scoring.evaluate(self._saved, schema, dataset, by, audit, watch)
            else:
                found = batch_scoring.evaluate(
                    self._saved.scorer, schema, dataset, by, audit, watch, progress
                )
        audit.report()
        if not found.overall.rows:
            raise DataError(f"{dataset.first.name} has no rows to evaluate.")
        return found

    def evaluate(
        self,
        data: Data,
        by: str | None = None,
        label: str | None = None,
        positive: str | None = None,
        progress: Progress | None = None,
        *,
        new_values: Sequence[str] = (),
        **reading: Any,
    ) -> Report:
        """Metrics, and with `by` those of each segment. `label` and `positive` say how this data
        spells the label, where it differs from the training data."""
        target: dict[str, Any] = {}
        if label:
            target["label"] = label
        if positive:
            target |= {"positive": positive, "negative": None}
        watch = Watch(self._saved, new_values)
        with self._open(data, Reading.of(**reading)) as dataset:
            found = self._evaluation(dataset, by, target, progress or Progress(), watch)
        drift = watch.conclude()
        return found.summary() | ({"drift": drift} if drift else {})

    def explain(self, data: Data, row: int | None = None, **reading: Any) -> Report:
        """Which columns and pairs matter; or the contributions to one row, counted from 0.

        A dict of single values is explained as one row.
        """
        from fmstream.insight import explanation

        if isinstance(data, Mapping) and not all(
            isinstance(v, list | np.ndarray) for v in data.values()
        ):
            data, row = [data], 0
        with self._open(data, Reading.of(**reading)) as dataset:
            if row is None:
                return explanation.overall(self._saved, dataset)
            return explanation.of_row(self._saved, dataset, row)

    def export(
        self, out: Location, precision: int = 32, data: Data = None, **reading: Any
    ) -> Report:
        """Write an `.onnx` graph, or else the compact serving file.

        Given data, the report has the loss before and after rounding to `precision` bits.
        """
        with self._destination(out, data) as path:
            if name_of(out).lower().endswith(".onnx"):
                report = self._export_onnx(path, precision, data)
            else:
                report = self._export_compact(path, precision, data, Reading.of(**reading))
        return {"path": os.fspath(out), **report}

    def _export_onnx(self, path: Path, precision: int, data: Data) -> Report:
        if precision != 32 or data is not None:
            raise UsageError("An ONNX export is float32: it takes no --precision and no DATA.")
        require_extra("onnx", "An ONNX export", "onnx")
        from fmstream.export.onnx_model import write_onnx

        return {"bytes": write_onnx(self._saved, path)}

    def _export_compact(self, path: Path, precision: int, data: Data, reading: Reading) -> Report:
        from fmstream.export.compact import write_compact

        write_compact(self._saved, path, precision)
        report: Report = {"bytes": path.stat().st_size, "precision": precision}
        if data is not None:
            name = self._metric
            with self._open(data, reading) as dataset:
                full = self._evaluation(dataset, None, {}, Progress()).summary()[name]
                rounded = load(path)._evaluation(dataset, None, {}, Progress()).summary()[name]
            report |= {f"{name}_before": full, name: rounded, "relative_cost": rounded / full - 1}
        return report

    def report(self, out: Location, data: Data = None, **reading: Any) -> None:
        """Write one self-contained HTML page. Its curves come from `data`, or from validation."""
        require_extra("report", "The report", "matplotlib", "jinja2")
        from fmstream.insight import page
        from fmstream.retraining.store import Store

        folder = self._saved.file.path.parent
        runs = Store.open(folder).overview()["runs"] if (folder / STORE_FILE).exists() else []
        with self._destination(out, data) as path:
            if data is None:
                page.write_report(self._saved, path, runs)
                return
            with self._open(data, Reading.of(**reading)) as dataset:
                metrics = self._evaluation(dataset, None, {}, Progress()).overall
                page.write_report(self._saved, path, runs, metrics, dataset)

    def save(self, path: Location) -> None:
        """Write the model's file, optimizer state included, where `load` can read it."""
        with self._destination(path) as target, replacing(target) as file:
            file.writelines(self._saved.file.content_pieces())


def load(path: Location, verify: bool = True) -> Model:
    """Open a `train` folder, a store's live model or a compact export.

    `verify=False` skips the checksum, and with it the only read of the optimizer's state.
    """
    return Model(SavedModel(local_path(path, "A model"), verify).read_weights())


def _check_spill_dir(settings: Settings) -> None:
    if settings.spill_dir:
        local_path(settings.spill_dir, "--spill-dir")


def train(
    data: Data,
    out: Location | None = None,
    *,
    config: Location | None = None,
    valid: Data = None,
    restart: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Model:
    """Train a model. Settings are the flags of `fmstream train`, with _ for -.

    With `out` the run is kept there, and can be resumed. Without it nothing stays on disk.
    """
    from fmstream.training import job

    names = None
    if valid is not None:
        names = locations_of(valid) or ["(in memory)"]
    chosen = Settings.of(config, valid=names, **settings)
    _check_spill_dir(chosen)
    with contextlib.ExitStack() as stack:
        folder = out
        if folder is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=chosen.spill_dir))
        job.train(data, local_path(folder, "--out"), chosen, restart, progress or Progress(), valid)
        return load(folder, verify=False)


def inspect(
    data: Data,
    *,
    config: Location | None = None,
    write_config: Location | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Report:
    """Each column's role and why, the table that it needs, and a config that fixes both."""
    from fmstream.training import job

    chosen = Settings.of(config, **settings)
    _check_spill_dir(chosen)
    if write_config is None:
        return job.inspect(data, chosen, progress or Progress())
    inputs = [*(locations_of(data) or ()), *(chosen.valid or ())]
    inputs += [os.fspath(path) for path in (config, chosen.warm_start) if path]
    with destination(write_config, inputs) as path:
        report = job.inspect(data, chosen, progress or Progress())
        write_text(path, report["config"])
    return report


def update(
    data: Data,
    store: Location,
    *,
    config: Location | None = None,
    dry_run: bool = False,
    accept: Sequence[str] = (),
    progress: Progress | None = None,
    **settings: Any,
) -> Report:
    """Learn what is new, check it, and publish. The report's `exit_code` is the command's."""
    from fmstream.retraining import update as retraining

    chosen = UpdateSettings.of(config, **settings)
    _check_spill_dir(chosen)
    folder = local_path(store, "--store")
    return retraining.update(data, folder, chosen, dry_run, accept, progress or Progress())


def history(store: Location) -> Report:
    """A store's runs, oldest first, its live version, and the partitions that are set aside."""
    from fmstream.retraining.store import Store

    return Store.existing(local_path(store, "A store")).overview()


def rollback(store: Location, before: str | None = None) -> Report:
    """Make the previous model live again, or the last one that had not learned `before`."""
    from fmstream.retraining.rollback import roll_back

    return roll_back(local_path(store, "A store"), before)
