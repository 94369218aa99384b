"""Dask workers against one process."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
from harness import HEADLINE, ROWS, Bench, print_table

import fmstream
from fmstream.distributed import connection, merging
from fmstream.distributed.engine import ClusterEngine, _merged
from fmstream.distributed.pool import WorkerPool
from fmstream.training.learner import Learner


def scaling(bench: Bench) -> None:
    """Quality on 2M rows, and speed on 20M."""

    def loss(workers: int) -> tuple[Any, ...]:
        bench.train(bench.log(), *HEADLINE, "--threads", 1, *["--workers", workers] * bool(workers))
        return workers or "None", f"{bench.test_loss():.4f}"

    print_table(("Workers", "Test log loss"), map(loss, (0, 2, 4, 8)))
    train = partial(bench.train, bench.log(10 * ROWS), *HEADLINE, "--threads", 1, "--workers")
    times = bench.medians({workers: partial(train, workers) for workers in (1, 2)})
    print_table(
        ("One-thread workers", "20M rows, s", "Speed-up"),
        ((n, t.seconds, f"{times[1].seconds / t.seconds:.2f}x") for n, t in times.items()),
    )


def _size(merged: Any) -> tuple[int, int]:
    changes = merged.parts[0]
    return len(changes.slots), sum(
        array.nbytes for array in (changes.slots, *changes.values.values())
    )


def _summed(*changes: merging.Changes, averaged: bool = False) -> merging.Changes:
    """Without magnified steps, which `merges` turns off, these are the plain sum and mean."""
    for change in changes:
        pull = merging.MOST_PULL if averaged else merging.LEAST_PULL
        change.pulls = np.full((len(change.slots), 2), pull, np.float32)
    return merging.merge(*changes)


def _plain_steps() -> None:
    original = Learner.__init__
    Learner.__init__ = lambda *arguments, peers=1: original(*arguments)


def merges(bench: Bench) -> None:
    """The cost of a merge, and the rule against its plain rivals."""
    settings: dict[str, Any] = {"label": "label", "no_tune": True, "holdout": 0, "threads": 1}
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    rounds: list[tuple[Any, ...]] = []
    ask_shards, run, whole_round = WorkerPool.ask_shards, WorkerPool.run, ClusterEngine._round
    merged: list[Any] = []
    learned_at = [0.0]

    def learn_first(pool: WorkerPool, *arguments: Any, **named: Any) -> list[Any]:
        futures = ask_shards(pool, *arguments, **named)
        pool.gather([run(pool, w, bool, f) for w, f in zip(pool.holders, futures, strict=True)])
        learned_at[0] = time.perf_counter()
        return futures

    def noting(pool: WorkerPool, worker: str, function: Any, *inputs: Any, **options: Any) -> Any:
        future = run(pool, worker, function, *inputs, **options)
        merged.extend([(worker, future)] * (function is _merged))
        return future

    def timed_round(engine: ClusterEngine, *arguments: Any) -> Any:
        started, learned = time.perf_counter(), whole_round(engine, *arguments)
        seconds, pool = time.perf_counter() - learned_at[0], engine._pool
        slots, size = np.sum(pool.gather([run(pool, w, _size, f) for w, f in merged]), axis=0)
        rounds.append((learned.rows, int(slots), size / 1e6, learned_at[0] - started, seconds))
        merged.clear()
        return learned

    with (
        mock.patch.multiple(WorkerPool, ask_shards=learn_first, run=noting),
        mock.patch.object(ClusterEngine, "_round", timed_round),
    ):
        fmstream.train(bench.log(10 * ROWS), workers=2, bits=24, epochs=2, **settings)
    heading = ("Rows in the round", "Slots merged", "MB merged", "Learning, s", "Merging, s")
    print_table(heading, rounds[-1:])

    def rules() -> Iterator[tuple[str, str]]:
        rivals = {"Sum": _summed, "Mean": partial(_summed, averaged=True), "Ours": merging.merge}
        for name, rule in rivals.items():
            start = (
                connection.check_versions if name == "Ours" else lambda c, w: c.run(_plain_steps)
            )
            with (
                mock.patch("fmstream.distributed.engine.merge", rule),
                mock.patch.object(connection, "check_versions", start),
            ):
                try:
                    model = fmstream.train(bench.log(), workers=4, bits=20, epochs=3, **settings)
                    yield name, f"{model.evaluate(bench.test)['log_loss']:.4f}"
                except fmstream.errors.DivergedError:
                    yield name, "diverged"

    print_table(("Rule, with 4 workers", "Test log loss"), rules())
