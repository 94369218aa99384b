"""Start a local Dask cluster or join a running one, and check that it can do the work."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import distributed

from fmstream.config import Reading
from fmstream.errors import ClusterError
from fmstream.system import usable_cores
from fmstream.version import __version__

CONNECT_SECONDS, WORKER_SECONDS = 10, 60
FAILURES = (OSError, distributed.KilledWorker, distributed.CancelledError)


def _start(stack: contextlib.ExitStack, workers: int) -> Any:
    cluster = distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,  # Tasks; each runs threads of its own.
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,  # Dask would pause a worker for its table, which it cannot spill.
        local_directory=stack.enter_context(tempfile.TemporaryDirectory()),
        silence_logs=logging.CRITICAL,
    )
    client = distributed.Client(stack.enter_context(cluster), set_as_default=False)
    # Ctrl-C must reach the driver alone, which needs the workers to save a checkpoint.
    stack.enter_context(client).run(os.setpgrp)
    return client


def _join(stack: contextlib.ExitStack, address: str) -> Any:
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(f"No Dask scheduler answers at {address}: {error}") from None
    try:
        stack.enter_context(client).wait_for_workers(1, timeout=WORKER_SECONDS)
    except TimeoutError:
        raise ClusterError(f"The Dask scheduler at {address} has no workers.") from None
    return client


def check_versions(client: Any, workers: list[str]) -> None:
    def version() -> str:  # Sent as code, since a worker may have no fmstream to find it in.
        return str(__import__("fmstream").__version__)

    found = client.run(version, workers=workers, on_error="return")
    for address, theirs in found.items():
        if theirs != __version__ and not isinstance(theirs, OSError):
            has = f"fmstream {theirs}" if isinstance(theirs, str) else f"no fmstream ({theirs})"
            raise ClusterError(
                f"The worker at {address} has {has}, and this is {__version__}. "
                "Install the same version on the scheduler and on every worker."
            )


def threads_per_worker(client: Any, reading: Reading) -> int:
    if reading.workers:
        return reading.threads or max(1, usable_cores() // reading.workers)
    return reading.threads or int(min(client.nthreads().values(), default=1))


@contextlib.contextmanager
def connected(reading: Reading) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if reading.workers:
            client = _start(stack, reading.workers)
        else:
            client = _join(stack, str(reading.cluster))
        with cluster_errors():
            check_versions(client, list(client.nthreads()))
        yield client


@contextlib.contextmanager
def cluster_errors() -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ClusterError(f"The cluster failed: {cause}. Run the same command again.") from None
