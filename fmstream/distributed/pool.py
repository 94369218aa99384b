"""The workers of one job: which holds which shard, and what happens when one is lost."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import distributed

from fmstream.distributed import replica
from fmstream.distributed.connection import (
    FAILURES,
    WORKER_SECONDS,
    check_versions,
    cluster_errors,
)
from fmstream.distributed.replica import Job, JobState, Lease, Replica
from fmstream.errors import ClusterError, FmstreamError
from fmstream.progress import log

Result = TypeVar("Result")
POLL_SECONDS = 0.25
MOST_ATTEMPTS = 6  # At one step. A step that kills every worker it is given must not go on.


class _WorkerLostError(Exception):
    pass


class WorkerPool:
    def __init__(self, client: Any, job: Job) -> None:
        self._client, self._job, self.job_state = client, job, JobState()
        self._leases: dict[str, Any] = {}
        self.holders: list[str] = [""] * len(job.datasets)  # The worker of each shard.

    @property
    def members(self) -> list[str]:
        return sorted(self._leases)

    def run(self, worker: str, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        return self._client.submit(function, *inputs, workers=[worker], pure=False, **options)

    def ask(self, worker: str, method: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Call a method of a worker's replica. `inputs` may be futures."""
        bound = functools.partial(replica.call, self._job.key, self.job_state, method, **named)
        return self.run(worker, bound, *inputs)

    def ask_shards(self, method: Callable[..., Any], **named: Any) -> list[Any]:
        return [self.ask(worker, method, n, **named) for n, worker in enumerate(self.holders)]

    def send(self, worker: str, value: Any) -> Any:
        return self._client.scatter([value], workers=[worker], hash=False)[0]

    def _check_members(self) -> None:
        if lost := self._leases.keys() - self._client.nthreads().keys():
            log.warning(
                f"Lost the worker {', '.join(sorted(lost))}. The others take its rows over."
            )
            self._leases = {w: lease for w, lease in self._leases.items() if w not in lost}
            raise _WorkerLostError

    def gather(self, futures: Sequence[Any], meanwhile: Callable[[], object] = bool) -> list[Any]:
        """Tasks are tied to their workers, so Dask would wait for ever for one that is lost."""
        while True:
            with contextlib.suppress(TimeoutError), self._client.as_current():
                distributed.wait(futures, timeout=POLL_SECONDS)
                return list(self._client.gather(futures))
            for future in futures:
                if future.status == "error":
                    future.result()
            meanwhile()
            self._check_members()

    def _recruit(self) -> None:
        """Give idle workers the shards that have none, or that share theirs."""
        if len(self._leases) == len(self.holders):
            return
        with contextlib.suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
        idle = sorted(self._client.nthreads().keys() - self._leases.keys())
        if idle := idle[: len(self.holders) - len(self._leases)]:
            check_versions(self._client, idle)
            job = self.send(idle[0], self._job)
            self._leases |= {worker: self.run(worker, Lease, job, actor=True) for worker in idle}
            self.gather([self.run(worker, bool, self._leases[worker]) for worker in idle])
        if not self._leases:
            raise ClusterError("The cluster has no workers left. Run the same command again.")
        for number, holder in enumerate(self.holders):
            freest = min(self.members, key=self.holders.count)
            spare = self.holders.count(holder) - self.holders.count(freest) > 1
            if holder not in self._leases or spare:
                if holder in self._leases:
                    self.gather([self.ask(holder, Replica.release, number)])
                self.holders[number] = freest

    def attempt(self, step: Callable[[], Result]) -> Result:
        """Do a step, and do it again with the workers that are left if one is lost."""
        with cluster_errors():
            for _ in range(MOST_ATTEMPTS):
                with contextlib.suppress(_WorkerLostError):
                    try:
                        self._recruit()
                        return step()
                    except FAILURES:
                        time.sleep(1)  # For the scheduler to notice.
                        self._check_members()
                        raise
        raise ClusterError(f"Workers were lost {MOST_ATTEMPTS} times at one step. Out of memory?")

    def dismiss(self) -> None:
        """Wait for the spills to close, unless the job has failed and its tasks may run on."""
        with contextlib.suppress(FmstreamError, *FAILURES), self._client.as_current():
            ended = [self.run(worker, replica.end, self._job.key) for worker in self._leases]
            distributed.wait(ended, timeout=2)
        self._leases = {}
