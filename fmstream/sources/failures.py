"""Tell bad data from a failure to fetch it, which may pass and so is tried again."""

import contextlib
import itertools
import lzma
import re
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

from fmstream.errors import DataError, ReadError

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.6)  # Seconds before each further attempt.
# Arrow raises OSError for damaged content too. Only the text says that the system or S3 failed.
_FROM_STORAGE = re.compile(r"\[errno \d+\]|AWS Error", re.IGNORECASE)
_FROM_UNPACKING = (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Name the file in whatever Arrow raises about it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, *_FROM_UNPACKING) as error:
        if isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())
        kind = (
            ReadError if isinstance(error, OSError) and _FROM_STORAGE.search(cause) else DataError
        )
        raise kind(f"{name} cannot be read: {cause}") from None


def retried(name: str, read: Callable[[], Result]) -> Result:
    """The AWS SDK does not retry a read that is smaller than the error's own text."""
    for pause in PAUSES:
        with contextlib.suppress(ReadError), blaming(name):
            return read()
        time.sleep(pause)
    with blaming(name):
        return read()


def resumed(name: str, read: Callable[[], Iterator[Result]]) -> Iterator[Result]:
    """Like `retried`, for a stream: it is begun again, and what it has given is passed over."""
    given, stream = 0, None

    def following() -> list[Result]:
        nonlocal stream
        current, stream = stream or itertools.islice(read(), given, None), None
        items = list(itertools.islice(current, 1))
        stream = current  # A stream that raised is spent, and is not kept.
        return items

    while items := retried(name, following):
        given += 1
        yield items[0]
