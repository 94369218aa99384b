"""Progress on stderr: a bar on a terminal, a few plain lines elsewhere."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from fmstream.cli.streams import say
from fmstream.progress import Progress, log

PATIENCE = 0.3  # Seconds of a phase before its bar appears.


class LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class Console(Progress):
    def __init__(self, bars: bool = True, quiet: bool = False) -> None:
        super().__init__()
        self._draws = bars and sys.stderr.isatty()
        self._bar = _Bar("", None)
        self._has_heading = False
        if quiet:
            log.setLevel(logging.WARNING)

    @contextlib.contextmanager
    def phase(self, name: str, rows: int | None = None) -> Iterator[None]:
        outer = self._bar
        if rows is not None:
            self._bar = _Bar(name, rows)
        try:
            with super().phase(name, rows):
                yield
        finally:
            if rows is not None:
                self._bar.close()
                self._bar = outer

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn SIGTERM and Ctrl-C into a request, which the job honours at a safe point."""

        def request_stop(*_: object) -> None:
            self.stop_requested = True

        with contextlib.ExitStack() as restore:
            for number in (signal.SIGTERM, signal.SIGINT):
                earlier = signal.signal(number, request_stop)
                restore.callback(signal.signal, number, earlier)
            yield

    def advance(self, rows: int) -> None:
        if self._draws:
            self._bar.advance(rows)

    def epoch_done(self, record: dict[str, Any], seconds: float) -> None:
        losses = {key.replace("_", " "): record[key] for key in record if "_" in key}
        if not self._has_heading:
            log.info("epoch" + "".join(f"{name:>12}" for name in (*losses, "rows/s")))
            self._has_heading = True
        cells = ("undefined" if value is None else f"{value:.5f}" for value in losses.values())
        rate = f"{record['rows'] / seconds:,.0f}"
        log.info(f"{record['epoch']:>5}" + "".join(f"{cell:>12}" for cell in (*cells, rate)))


class _Bar:
    def __init__(self, name: str, total: int | None) -> None:
        self._name, self._total, self._done = name, total, 0
        self._started = time.monotonic()
        self._display: Any = None

    def advance(self, rows: int) -> None:
        self._done += rows
        elapsed = time.monotonic() - self._started
        if self._total is None or elapsed < PATIENCE:
            return
        display = self._display or self._open()
        total = max(self._total, self._done)  # The total may be an estimate.
        display.update(
            display.task_ids[0], completed=self._done, total=total, rate=self._done / elapsed
        )

    def _open(self) -> Any:
        from rich import console, progress

        self._display = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            "{task.fields[rate]:,.0f} rows/s",
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._display.add_task(self._name, total=self._total, rate=0)
        self._display.start()
        return self._display

    def close(self) -> None:
        if self._display:
            self._display.stop()
