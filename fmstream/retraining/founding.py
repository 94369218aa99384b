"""A store's first table and recipe, chosen from some of its first partitions."""

import contextlib
import dataclasses
from pathlib import Path

from fmstream.config import UpdateSettings
from fmstream.model.table import Table
from fmstream.progress import Progress
from fmstream.retraining.ledger import Task
from fmstream.sources.dataset import PERIOD, Dataset, Piece
from fmstream.training.engines import Engines
from fmstream.training.preparation import make_bench, outline_for, surveyed, tuned_recipe
from fmstream.training.recipe import Recipe, default_recipe, fresh_table, true_mean
from fmstream.training.sizing import designed

MOST_PARTITIONS = 14


def found(
    tasks: list[Task],
    dataset: Dataset,
    engines: Engines,
    settings: UpdateSettings,
    scratch: Path,
    progress: Progress,
) -> tuple[Table, Recipe]:
    chosen = tasks[:: -(-len(tasks) // MOST_PARTITIONS)]
    dataset = dataset.with_pieces([Piece(file) for task in chosen for file in task.files])
    upstream = tasks[0].partition.sampled_negatives(settings.sampled_negatives)
    settings = dataclasses.replace(settings, sampled_negatives=upstream)
    design = outline_for(dataset, settings, progress)
    with contextlib.closing(engines(dataset, None, design, settings, scratch)) as engine:
        census = surveyed(engine, dataset, progress)
        design = designed(design, census, settings)
        recipe, _ = tuned_recipe(
            lambda: make_bench(engine, design, census, settings, None, 0, settings.epochs or 1),
            default_recipe(design, census, settings),
            design,
            census,
            settings,
            dataset.threads,
            progress,
        )
    if design.schema.target.time == PERIOD:  # From here on, partitions are read one at a time.
        design = dataclasses.replace(design, schema=design.schema.with_target(time=None))
    return fresh_table(
        design, recipe, true_mean(census, upstream * settings.keep_negatives)
    ), recipe
