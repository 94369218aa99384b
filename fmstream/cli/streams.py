"""The standard streams, any of which may be closed, full, or a pipe that nobody reads."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator

from fmstream.cli.views import printable
from fmstream.errors import FmstreamError
from fmstream.files import needing_room

STDIN, STDOUT, STDERR = range(3)


def _point_at_nothing(descriptor: int, flags: int) -> None:
    opened = os.open(os.devnull, flags)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)
    os.set_inheritable(descriptor, True)


def occupy_closed_streams() -> None:
    """A file that took a closed stream's number would receive what is printed.

    Input and output are opened the wrong way round, so that using them still fails.
    """
    for name, descriptor, flags, mode in (
        ("stdin", STDIN, os.O_WRONLY, "r"),
        ("stdout", STDOUT, os.O_RDONLY, "w"),
        ("stderr", STDERR, os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            _point_at_nothing(descriptor, flags)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def say(message: str) -> None:
    """A line on standard error. Work goes on if nobody can read it."""
    try:
        # Through whatever sys.stderr is now, so that a bar can move out of the way.
        print(printable(message), file=sys.stderr, flush=True)
    except OSError:
        _point_at_nothing(STDERR, os.O_WRONLY)


def flush_or_drop_output() -> None:
    """After a failure, so that Python does not report the same one again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        _point_at_nothing(STDOUT, os.O_WRONLY)


@contextlib.contextmanager
def writing_output() -> Iterator[None]:
    """End by SIGPIPE if the reader has gone, as other tools do, and fail if output is lost."""
    try:
        with needing_room("standard output"):
            yield
            sys.stdout.flush()
    except BrokenPipeError:
        # Only now: a connection to S3 or to a cluster that breaks must not end the process.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
        raise
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        raise FmstreamError(f"A standard stream is closed: {error.strerror}.") from None
