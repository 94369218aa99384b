"""Choose between this process and a cluster."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from fmstream.config import Reading, Settings
from fmstream.progress import Progress
from fmstream.sources.dataset import Dataset
from fmstream.state.spec import ModelSpec
from fmstream.training.data.shard import Shard
from fmstream.training.engine import Engine, LocalEngine

# (training data, validation data, design, settings, a folder for the spill)
Engines = Callable[[Dataset, Dataset | None, ModelSpec, Settings, Path], Engine]


@contextlib.contextmanager
def open_engines(reading: Reading, progress: Progress) -> Iterator[Engines]:
    def local(
        dataset: Dataset, valid: Dataset | None, spec: ModelSpec, settings: Settings, folder: Path
    ) -> Engine:
        return LocalEngine(Shard(dataset, valid, spec, settings, folder, progress), dataset.threads)

    if not reading.on_cluster:
        yield local
        return
    from fmstream.distributed.connection import connected
    from fmstream.distributed.engine import ClusterEngine

    with connected(reading) as client:
        yield functools.partial(ClusterEngine, client, progress)
