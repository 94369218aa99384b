"""DATA arguments to an ordered list of files: folders, globs, Hive partitions and S3."""

import dataclasses
import fnmatch
import functools
import glob
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from fmstream.errors import DataError, UsageError, nearest, refuse_credentials
from fmstream.progress import log
from fmstream.sources.batch import key_of
from fmstream.sources.delta import Constants, Snapshot
from fmstream.sources.lakes import Lake

TEMPORARY = (".crc", ".tmp", ".temp", ".part", ".partial", ".inprogress", "._copying_", "~", "$")
TABLE_FILES = (".parquet", ".orc", ".avro")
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
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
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
    target: str = ""  # The path past any links.
    constants: Constants = ()  # Columns that have one value in the file, unless it holds them.
    table: Snapshot | None = field(default=None, compare=False, repr=False)  # Its Delta table.

    @property
    def partition(self) -> dict[str, Any]:
        """The Hive keys in the path, and the constants."""
        keys, constants = _hive_keys(self.path.split("/")[:-1]), dict(self.constants)
        return constants | keys | {k: v for k, v in constants.items() if v is not None}

    @property
    def real_path(self) -> str:
        return self.target or self.path

    @functools.cached_property
    def period(self) -> tuple[datetime, timedelta] | None:
        """The day or hour, in UTC, that the Hive keys or the end of the path name.

        Folders below DATA come first. Above it, only the Hive keys that lead straight to it count.
        """
        *folders, name = self.path.split("/")
        depth = len(folders) - self.relative.count("/")
        below = _hive_keys(folders[depth:]) | {k: v for k, v in self.constants if v is not None}
        leading = itertools.takewhile(lambda part: "=" in part, reversed(folders[:depth]))
        keys = dict(reversed(_hive_keys(reversed([*leading])).items())) | below
        texts = [_date_text(below), "/".join(folders[depth:]), _date_text(keys)]
        if not self.table:  # Whose files have random names.
            texts += [self.relative, name, folders[-1]]
        if not (match := _DATE.search(" ".join(texts))):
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


def _hive_keys(folders: Iterable[str]) -> dict[str, str]:
    pairs = (part.partition("=") for part in folders if "=" in part)
    return {
        key_of(unquote(key)): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, _, value in pairs
    }


def _date_text(keys: dict[str, str]) -> str:
    if {"year", "month", "day"} <= keys.keys():
        return f"{keys['year']}-{keys['month']:0>2}-{keys['day']:0>2}"
    return " ".join(keys.values())


def natural(text: str) -> list[Any]:
    """A sort key that puts day=9 before day=10."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts


def list_files(location: str, lakes: dict[str, Lake] | None = None) -> list[DataFile]:
    """The data files at a path, glob or URI, by date and then by name, less hidden ones.

    Calls that share `lakes` share their connections, and see one version of each table.
    """
    lake, scheme, pattern = _resolved(location, {} if lakes is None else lakes)
    filesystem, root, wanted = lake.filesystem, pattern, []
    info = filesystem.get_file_info(root)
    if info.type == fs.FileType.File:
        folder = os.path.dirname(root)
        marked = filesystem.get_file_info(f"{folder}/_SUCCESS").is_file
        files = [_file_of(info, lake, location, "", marked)]
        return _as_logged(files, lake, folder, []) if root.endswith(TABLE_FILES) else files
    if info.type == fs.FileType.NotFound:
        parts = pattern.split("/")
        fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), None)
        if fixed is None:
            raise UsageError(f"{location} does not exist.")
        root, wanted = "/".join(parts[:fixed]) or "/", parts[fixed:]
    shown = scheme + root if scheme or os.path.isabs(location) else os.path.relpath(root)
    # The log is read first, so that a commit during the listing cannot look like a lost file.
    tables = [lake.snapshot(table) for table in lake.roots(root, [])]
    found = sorted(_walk(filesystem, root, wanted), key=lambda info: natural(info.path))
    complete = {os.path.dirname(info.path) for info in found if info.base_name == "_SUCCESS"}

    def is_wanted(path: str) -> bool:
        parts = path[len(root) :].lstrip("/").split("/")
        return not _hidden(parts) and _matches(parts, wanted)

    files = []
    for info in found:
        if info.is_file and is_wanted(info.path):
            _check_key(scheme, info.path)
            relative = info.path[len(root) :].lstrip("/")
            marked = os.path.dirname(info.path) in complete
            files.append(_file_of(info, lake, f"{shown}/{relative}", relative, marked))
    listed = {file.path for file in files}
    for table in tables or map(lake.snapshot, _holding(lake.roots(root, found), files)):
        for path in table.files:
            if path not in listed and path.startswith(f"{root}/") and is_wanted(path):
                raise DataError(f"The Delta table {table.uri} has lost its file {path}.")
    files = _as_logged(once_each(files), lake, root, found)
    periods = [file.period for file in files]
    if all(periods):
        files = [files[place] for place in sorted(range(len(files)), key=periods.__getitem__)]  # type: ignore[arg-type]
    return files


def _file_of(info: fs.FileInfo, lake: Lake, name: str, relative: str, marked: bool) -> DataFile:
    path, size, modified = info.path, info.size, info.mtime_ns
    target = lake.real_path(path)
    return DataFile(name, path, size, modified, relative, marked, lake.filesystem, target=target)


def _resolved(location: str, lakes: dict[str, Lake]) -> tuple[Lake, str, str]:
    """The file system, its scheme, and the absolute path or glob within it."""
    if not re.match(r"\w+://", location):
        lake = lakes.setdefault("", Lake(_LOCAL))
        return lake, "", os.path.abspath(os.path.expanduser(location))
    if not location.startswith("s3://"):
        raise UsageError(f"{location}: only local paths and s3:// URIs can be read.")
    refuse_credentials(location)
    pattern, mark, options = location.removeprefix("s3://").partition("?")
    if "=" not in options:  # The mark is a wildcard.
        pattern, mark, options = pattern + mark + options, "", ""
    pattern = pattern.rstrip("/")
    _check_key("s3://", pattern)
    bucket = f"s3://{pattern.split('/')[0]}{mark}{options}"
    if bucket not in lakes:
        lakes[bucket] = Lake(fs.FileSystem.from_uri(bucket)[0], "s3://", options)
    return lakes[bucket], "s3://", pattern


def _check_key(scheme: str, path: str) -> None:
    if scheme and "//" in path:
        raise DataError(f"{scheme}{path}: Arrow cannot open a key with '//' in it. Rename it.")


def _holding(roots: list[str], files: list[DataFile]) -> list[str]:
    return [root for root in roots if any(file.path.startswith(f"{root}/") for file in files)]


def _as_logged(
    files: list[DataFile], lake: Lake, folder: str, below: list[fs.FileInfo]
) -> list[DataFile]:
    """Of the files that lie in a table, keep those that its log names, in the log's order."""
    roots = lake.roots(folder, below)
    # A link may lead into a table from outside it.
    for target in {os.path.dirname(f.real_path) for f in files if f.real_path != f.path}:
        roots += lake.roots(target, [])
    for root in dict.fromkeys(roots):
        inside, others = {}, []
        for file in files:
            path = file.path if file.path.startswith(f"{root}/") else file.real_path
            if file.table or not path.startswith(f"{root}/"):
                others.append(file)
            else:
                inside[path] = file
        if inside:
            table = lake.snapshot(root)
            # A file that the log names is committed, and so complete.
            files = others + [
                dataclasses.replace(
                    inside[path], marked_complete=True, constants=constants, table=table
                )
                for path, constants in table.files.items()
                if path in inside
            ]
    return files


def once_each(files: list[DataFile]) -> list[DataFile]:
    """One name for each file: a dated one, and then the one that is most like its real path."""

    def merit(file: DataFile) -> tuple[bool, int]:
        own, real = (reversed(path.split("/")) for path in (file.path, file.real_path))
        return file.period is not None, sum(map(operator.eq, own, real))

    best: dict[str, DataFile] = {}
    for file in files:
        rival = best.setdefault(file.real_path, file)
        if rival is not file and merit(file) > merit(rival):
            best[file.real_path] = file
    if len(best) < len(files):
        log.info(f"Files that are named or linked twice, and read once: {len(files) - len(best)}.")
    return [best.pop(file.real_path) for file in files if best.get(file.real_path) is file]


def _walk(filesystem: fs.FileSystem, root: str, wanted: list[str]) -> Iterator[fs.FileInfo]:
    """List below a folder, without entering subfolders that the glob's first part rules out."""
    narrow = bool(wanted) and wanted[0] != "**"
    selector = fs.FileSelector(root, recursive=not narrow, allow_not_found=True)
    for info in filesystem.get_file_info(selector):
        yield info
        if narrow and not info.is_file and fnmatch.fnmatchcase(info.base_name, wanted[0]):
            yield from _walk(filesystem, info.path, wanted[1:])


def _hidden(parts: list[str]) -> bool:
    if parts[-1].lower().endswith(TEMPORARY):
        return True
    return any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts)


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
        key, sign, value = key_of(match[1]), match[2], match[3]
        for file in files:
            if file.partition.get(key) is None:
                raise DataError(
                    f"--where '{test}': the path {file.name} has no folder '{key}=...'."
                    f"{nearest(key, file.partition.keys() - {key})}"
                )
        files = [file for file in files if _passes(file.partition[key], sign, value)]
    return files


def _passes(own: str, sign: str, value: str) -> bool:
    if _NUMBER.fullmatch(own) and _NUMBER.fullmatch(value):
        return bool(TESTS[sign](Decimal(own), Decimal(value)))
    if not own and sign not in ("=", "!="):  # A missing value is neither less nor more.
        return False
    return bool(TESTS[sign](natural(own), natural(value)))
