"""When to save a run, and whether a saved run is the one being asked for."""

import json
import time
from collections.abc import Callable
from typing import Any

from fmstream.config import flag_of
from fmstream.errors import StoppedError
from fmstream.progress import Progress

CHECKPOINT_FILE = "checkpoint.safetensors"
USUAL_INTERVAL = 60.0
TIMES_ITS_COST = 50


class Checkpointer:
    """Saves when one is due, and when the user asks the run to stop."""

    def __init__(self, save: Callable[[], object], every: float | None, progress: Progress) -> None:
        self._save, self._every, self._progress = save, every, progress
        self._due = time.monotonic() + (USUAL_INTERVAL if every is None else every)

    def now(self) -> None:
        started = time.monotonic()
        with self._progress.phase("checkpoints"):
            self._save()
        cost = time.monotonic() - started
        every = max(USUAL_INTERVAL, TIMES_ITS_COST * cost) if self._every is None else self._every
        self._due = started + cost + every

    def if_due(self) -> None:
        stopping = self._progress.stop_requested
        if stopping or time.monotonic() >= self._due:
            self.now()
        if stopping:
            raise StoppedError(
                "Interrupted. The checkpoint is saved: the same command goes on from it."
            )


def as_stored(value: Any) -> Any:
    """The value as it comes back from a file, to compare with one that has."""
    return json.loads(json.dumps(value))


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How two runs' settings and inputs differ, in words."""
    found = [
        f"{flag_of(name)} was {before['settings'].get(name)}, and is now {value}"
        for name, value in now["settings"].items()
        if before["settings"].get(name) != value
    ]
    old, new = dict(before["inputs"]), dict(now["inputs"])
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            change = (
                "is new" if name not in old else "is gone" if name not in new else "has changed"
            )
            found.append(f"{name} {change}")
    return found or (["the inputs are in another order"] if before != now else [])
