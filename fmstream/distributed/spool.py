"""Results that wait on a worker's disk, and reach the driver a bounded helping at a time.

A gzip file or a row group cannot be split among tasks, and its size on disk does not bound its
rows. A spool is a task's result, so Dask makes it again if it is lost and frees it with its future.
"""

import os
import pickle
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import distributed

HELPING_BYTES = 4 << 20  # A helping ends with the item that passes this.
ATTEMPTS, PAUSE_SECONDS = 10, 1  # For the scheduler to notice that a worker is lost.


class Spool:
    def __init__(self, items: Iterable[Any]) -> None:
        folder = distributed.get_worker().local_directory
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = [0]
        for item in items:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._ends.append(self._file.tell())
        self._file.flush()

    def helping(self, first: int) -> tuple[list[bytes], int]:
        """Some pickled items from this one on, and how many the spool has."""
        items, count = [], len(self._ends) - 1
        for number in range(first, count):
            start, end = self._ends[number : number + 2]
            items.append(os.pread(self._file.fileno(), end - start, start))
            if end - self._ends[first] >= HELPING_BYTES:
                break
        return items, count


def _read(key: str, first: int, dask_worker: Any) -> tuple[list[bytes], int]:
    spool: Spool = dask_worker.data[key]
    return spool.helping(first)


def _helping(client: Any, future: Any, first: int) -> tuple[list[bytes], int]:
    """Not by a task, which would wait behind those that are scoring."""
    for _ in range(ATTEMPTS):
        if future.exception():
            future.result()
        holders = client.who_has([future]).get(future.key, [])[:1]
        for worker in holders:
            answer = client.run(_read, future.key, first, workers=[worker], on_error="return")
            if not isinstance(answer[worker], Exception):
                helping: tuple[list[bytes], int] = answer[worker]
                return helping
        time.sleep(PAUSE_SECONDS)
    raise OSError("a worker does not hand over its predictions")


def unspooled(client: Any, future: Any) -> Iterator[Any]:
    """The items of a future's Spool, in order."""
    taken, count = 0, 1
    while taken < count:
        items, count = _helping(client, future, taken)
        taken += len(items)
        yield from map(pickle.loads, items)
