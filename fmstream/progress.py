"""What a long job tells its caller, and how its caller stops it."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fmstream.errors import StoppedError

log = logging.getLogger("fmstream")


class Progress:
    """Times the phases of a job. The CLI's subclass also draws them."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.stop_requested = False
        self._nested = 0.0

    @contextlib.contextmanager
    def phase(self, name: str, rows: int | None = None) -> Iterator[None]:
        """Charge the time inside, less that of inner phases, to `name`."""
        started, outer = time.perf_counter(), self._nested
        self._nested = 0.0
        try:
            yield
        finally:
            elapsed = time.perf_counter() - started
            self.seconds[name] += elapsed - self._nested
            self._nested = outer + elapsed

    def advance(self, rows: int) -> None:
        """More rows of the current phase are done."""

    def epoch_done(self, record: dict[str, Any], seconds: float) -> None:
        """An epoch's line of the history is known."""

    def stop_if_asked(self) -> None:
        if self.stop_requested:
            raise StoppedError("Interrupted. Run the same command again to go on.")

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Entered by a job that can stop at a safe point. Signals belong to the program that
        calls the library, so only the CLI's subclass catches any."""
        yield
