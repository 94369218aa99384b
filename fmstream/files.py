"""Writes that survive a crash, and the lock on an output folder."""

import contextlib
import errno
import fcntl
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fmstream.errors import DamagedError, DiskFullError, LockedError, UsageError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL = ".fmstream-partial"
DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def is_uri(location: str | os.PathLike[str]) -> bool:
    """One slash is enough, since `Path` turns s3://b into s3:/b."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(location)))


def local_path(location: str | os.PathLike[str], what: str) -> Path:
    if is_uri(location):
        raise UsageError(f"{what} must be a local path, and {location} is a URI.")
    return Path(location)


def is_stream(path: Path) -> bool:
    """Whether this is a device, a pipe or an open descriptor, which cannot be replaced."""
    if os.path.abspath(path).startswith(DESCRIPTORS):
        return True
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def needing_room(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise DiskFullError(
            f"No room to write {path} ({os.strerror(error.errno)}). Earlier files are intact: "
            "free some space and run the same command again."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write, fsync, rename: readers find the whole old file or the whole new one."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file to write.")
    with needing_room(path):
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with _successor(path, partial) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


@contextlib.contextmanager
def _successor(path: Path, partial: Path) -> Iterator[BinaryIO]:
    """A new file at `partial`, with the owner and the mode of the one at `path`."""
    try:
        old = path.stat()
    except FileNotFoundError:
        with partial.open("wb") as file:
            yield file
        return
    # Private from the start: whoever opened it before the change of mode could go on reading.
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        # Only root may give a file away, and some file systems have no owners or modes.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(file.fileno(), owner, group)
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        yield file


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder, and clear what a killed run half wrote. The system frees a dead run's lock."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder to write in.")
    with needing_room(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockedError(f"Another run is using {folder}. Try again when it ends.") from None
        for partial in folder.glob(f".*.safetensors.*{PARTIAL}"):
            partial.unlink()
        yield
