"""When to save a run, and whether a saved run is the one being asked for."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from fmstream.config import Settings, flag_of
from fmstream.errors import StoppedError
from fmstream.progress import Progress
from fmstream.records import to_stored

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


@dataclass(frozen=True)
class Fingerprint:
    """All that decides the model that a run makes."""

    settings: dict[str, Any]
    inputs: list[tuple[str, str]]  # For each, something that changes when it does.

    @staticmethod
    def of(settings: Settings, inputs: list[tuple[str, str]]) -> "Fingerprint":
        # A cluster's checkpoint counts rounds and one process's counts windows, so they do not mix.
        shaping = settings.that_shape_the_model() | {"cluster": settings.on_cluster}
        return Fingerprint(to_stored(shaping), inputs)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(self))

    def first(self, inputs: int) -> "Fingerprint":
        return Fingerprint(self.settings, self.inputs[:inputs])

    def differences(self, before: "Fingerprint") -> list[str]:
        """In words. A setting that `before` lacks is newer than it, and was at its default."""
        earlier = to_stored(Settings().that_shape_the_model()) | before.settings
        found = [
            f"{flag_of(name)} was {earlier.get(name)}, and is now {value}"
            for name, value in self.settings.items()
            if earlier.get(name) != value
        ]
        old, new = dict(before.inputs), dict(self.inputs)
        for name in sorted(old.keys() | new.keys()):
            if name not in old:
                found.append(f"{name} is new")
            elif name not in new:
                found.append(f"{name} is gone")
            elif old[name] != new[name]:
                found.append(f"{name} has changed")
        if not found and before.inputs != self.inputs:
            found.append("the inputs are in another order")
        return found
