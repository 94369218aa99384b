"""A store's first parameters and hyperparameters, chosen from some of its first partitions."""

import contextlib
import dataclasses
from pathlib import Path

from fmstream.config import UpdateSettings
from fmstream.progress import Progress
from fmstream.retraining.ledger import Task
from fmstream.sources.dataset import PERIOD, Dataset, Piece
from fmstream.state.parameters import Parameters
from fmstream.training.engines import Engines
from fmstream.training.first_weights import (
    constant_parameters,
)
from fmstream.training.hyperparameters import (
    Hyperparameters,
    true_mean,
)
from fmstream.training.preparation import (
    make_tuning_set,
    outline_for,
    require_both_classes,
    scanned,
    tuned,
)
from fmstream.training.sizing import completed

MOST_PARTITIONS = 14


def bootstrap(
    tasks: list[Task],
    dataset: Dataset,
    engines: Engines,
    settings: UpdateSettings,
    scratch: Path,
    progress: Progress,
) -> tuple[Parameters, Hyperparameters]:
    chosen = tasks[:: -(-len(tasks) // MOST_PARTITIONS)]
    dataset = dataset.with_pieces([Piece(file) for task in chosen for file in task.files])
    upstream = tasks[0].partition.sampled_negatives(settings.sampled_negatives)
    settings = dataclasses.replace(settings, sampled_negatives=upstream)
    spec = outline_for(dataset, settings, progress)
    with contextlib.closing(engines(dataset, None, spec, settings, scratch)) as engine:
        stats = scanned(engine, dataset, progress)
        require_both_classes(spec, stats)
        ids = engine.id_counts()
        spec = completed(spec, stats, ids.distinct, settings)
        hyperparameters, _ = tuned(
            lambda: make_tuning_set(engine, spec, stats, settings, None, 0, settings.epochs or 1),
            spec,
            stats,
            ids,
            settings,
            dataset.threads,
            progress,
        )
    if spec.schema.target.time == PERIOD:  # From here on, partitions are read one at a time.
        spec = dataclasses.replace(spec, schema=spec.schema.with_target(time=None))
    mean = true_mean(stats, upstream * settings.keep_negatives)
    return constant_parameters(spec, hyperparameters, mean), hyperparameters
