"""DATA arguments to an ordered list of files: folders, globs, Hive partitions and S3."""

import fnmatch
import functools
import glob
import operator
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from fmstream.errors import DataError, UsageError, nearest
from fmstream.sources.batch import key_of

TEMPORARY = (".crc", ".tmp", ".temp", ".part", ".partial", ".inprogress", "._copying_", "~", "$")
TESTS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_LOCAL = fs.LocalFileSystem()
_DIGITS = re.compile(r"(\d+)")
_DATE = re.compile(
    r"(?<![\da-f])(?P<year>(?:19|20)\d\d)([-/_]?)(?P<month>[01]\d)\2(?P<day>[0-3]\d)"
    r"(?:[-/_T]?(?P<hour>[01]\d|2[0-3]))?(?![\da-f])"
)


@dataclass(frozen=True)
class DataFile:
    name: str  # As the user would write it.
    path: str  # Absolute, within the file system.
    size: int
    modified: int  # Nanoseconds.
    relative: str = ""  # The path below the folder that was listed, if one was.
    marked_complete: bool = False  # A _SUCCESS file lies beside it.
    filesystem: fs.FileSystem = field(default_factory=lambda: _LOCAL, compare=False)
    digest: str = ""  # Of a stream's copy, which only its content identifies.

    @property
    def partition(self) -> dict[str, str]:
        """The Hive keys in the path."""
        pairs = (part.partition("=") for part in self.path.split("/")[:-1] if "=" in part)
        return {
            key_of(unquote(key)): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, _, value in pairs
        }

    @functools.cached_property
    def period(self) -> tuple[datetime, timedelta] | None:
        """The day or hour, in UTC, that the Hive keys or the end of the path name."""
        keys = self.partition
        if {"year", "month", "day"} <= keys.keys():
            text = f"{keys['year']}-{keys['month']:0>2}-{keys['day']:0>2}"
        else:
            text = " ".join([*keys.values(), self.relative, *self.path.split("/")[:-3:-1]])
        if not (match := _DATE.search(text)):
            return None
        hour = match["hour"] or keys.get("hour") or keys.get("hr")
        try:
            day = (int(match[part]) for part in ("year", "month", "day"))
            start = datetime(*day, int(hour or 0), tzinfo=UTC)  # type: ignore[call-arg,misc,arg-type]
        except ValueError:
            return None
        return start, timedelta(hours=1 if hour else 24)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)


def natural(text: str) -> list[Any]:
    """A sort key that puts day=9 before day=10."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts


def list_files(location: str) -> list[DataFile]:
    """The data files at a path, glob or URI, by date and then by name, less hidden ones."""
    filesystem, scheme = _LOCAL, ""
    if location.startswith("s3://"):
        pattern, mark, options = location.removeprefix("s3://").partition("?")
        if "=" not in options:  # The mark is a wildcard.
            pattern, mark, options = pattern + mark + options, "", ""
        scheme, pattern = "s3://", pattern.rstrip("/")
        filesystem, _ = fs.FileSystem.from_uri(f"s3://{pattern.split('/')[0]}{mark}{options}")
    elif re.match(r"\w+://", location):
        raise UsageError(f"{location}: only local paths and s3:// URIs can be read.")
    else:
        pattern = os.path.abspath(os.path.expanduser(location))
    root, wanted = pattern, []
    info = filesystem.get_file_info(root)
    if info.type == fs.FileType.File:
        marked = filesystem.get_file_info(f"{os.path.dirname(root)}/_SUCCESS").is_file
        return [DataFile(location, root, info.size, info.mtime_ns, "", marked, filesystem)]
    if info.type == fs.FileType.NotFound:
        parts = pattern.split("/")
        fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), None)
        if fixed is None:
            raise UsageError(f"{location} does not exist.")
        root, wanted = "/".join(parts[:fixed]) or "/", parts[fixed:]
    shown = scheme + root if scheme or os.path.isabs(location) else os.path.relpath(root)
    found = sorted(_walk(filesystem, root, wanted), key=lambda info: natural(info.path))
    complete = {os.path.dirname(info.path) for info in found if info.base_name == "_SUCCESS"}
    files = []
    for info in found:
        relative = info.path[len(root) :].lstrip("/")
        parts = relative.split("/")
        if not _hidden(parts) and _matches(parts, wanted):
            marked = os.path.dirname(info.path) in complete
            name = f"{shown}/{relative}"
            files.append(
                DataFile(name, info.path, info.size, info.mtime_ns, relative, marked, filesystem)
            )
    periods = [file.period for file in files]
    if all(periods):
        files = [files[place] for place in sorted(range(len(files)), key=periods.__getitem__)]  # type: ignore[arg-type]
    return files


def _walk(filesystem: fs.FileSystem, root: str, wanted: list[str]) -> Iterator[fs.FileInfo]:
    """List below a folder, leaving out its subfolders that the glob's first part rules out."""
    narrow = bool(wanted) and wanted[0] != "**"
    selector = fs.FileSelector(root, recursive=not narrow, allow_not_found=True)
    for info in filesystem.get_file_info(selector):
        if info.is_file:
            yield info
        elif narrow and fnmatch.fnmatchcase(info.base_name, wanted[0]):
            yield from _walk(filesystem, info.path, wanted[1:])


def _hidden(parts: list[str]) -> bool:
    if parts[-1].lower().endswith(TEMPORARY):
        return True
    return any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in parts)


def _matches(parts: list[str], wanted: list[str]) -> bool:
    """Whether a glob matches the path or a folder above it."""
    if not wanted or not parts:
        return not wanted
    if wanted[0] == "**":
        return _matches(parts, wanted[1:]) or _matches(parts[1:], wanted)
    return fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])


def select(files: list[DataFile], tests: Sequence[str]) -> list[DataFile]:
    """The files whose partition keys pass every test, such as `date>=2026-01-01`."""
    for test in tests:
        match = re.fullmatch(rf"\s*(.+?)\s*({'|'.join(TESTS)})\s*(.*?)\s*", test)
        if not match:
            raise UsageError(f"--where '{test}' is not like date>=2026-01-01 or country=de.")
        key, passes, value = key_of(match[1]), TESTS[match[2]], natural(match[3])
        for file in files:
            if key not in file.partition:
                raise DataError(
                    f"--where '{test}': the path {file.name} has no folder '{key}=...'."
                    f"{nearest(key, file.partition)}"
                )
        files = [file for file in files if passes(natural(file.partition[key]), value)]
    return files
