"""Group a log's files into partitions, and tell when one is complete."""

import dataclasses
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow import fs

from fmstream.config import UpdateSettings, flag_of
from fmstream.errors import DataError, UsageError
from fmstream.retraining.store import Files
from fmstream.sources.listing import DataFile

RATE_FILE = "_SAMPLED_NEGATIVES"
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_of(settings: UpdateSettings, name: str) -> float:
    text = getattr(settings, name)
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text)):
        raise UsageError(f"{flag_of(name)} takes a time such as 90s, 10m, 36h or 2d, not '{text}'.")
    return float(match[1]) * SECONDS[match[2] or "s"]


def is_named(name: str, key: str, patterns: Sequence[str]) -> bool:
    """Whether a user's word means this partition: its name, its path or its date."""
    return any(
        fnmatch.fnmatchcase(key, pattern)
        or fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}")
        or pattern.endswith(f"/{name}")
        for pattern in (pattern.rstrip("/") for pattern in patterns)
    )


@dataclass
class Partition:
    key: str  # Its day or hour if the path tells one, and otherwise its path.
    name: str
    files: list[DataFile]
    period: list[float] | None  # Start and end, in Unix seconds.

    @property
    def marks(self) -> Files:
        return marks_of(self.files)

    def is_named(self, patterns: Sequence[str]) -> bool:
        return is_named(self.name, self.key, patterns)

    def sampled_negatives(self, default: float) -> float:
        """The share in a file beside the data, which the job that sampled it can write."""
        file = self.files[0]
        path = f"{os.path.dirname(file.path)}/{RATE_FILE}"
        if file.filesystem.get_file_info(path).type != fs.FileType.File:
            return default
        with file.filesystem.open_input_stream(path) as stream:
            text = stream.read(100).decode(errors="replace").strip()
        if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", text) or not 0 < float(text) <= 1:
            raise DataError(f"{path} holds '{text}', not a share above 0 and at most 1.")
        return float(text)


def padded(file: DataFile, keys: set[str]) -> DataFile:
    """The file, with an empty column for each of these keys that it lacks."""
    nulls = tuple((key, None) for key in sorted(keys))
    return dataclasses.replace(file, constants=nulls + file.constants)


def marks_of(files: list[DataFile]) -> Files:
    return {file.path: [file.size, file.modified] for file in files}


def partitions_of(files: list[DataFile]) -> list[Partition]:
    """In time order. Files with no date group by folder, or stand alone at the top of DATA."""
    groups: dict[str, list[DataFile]] = defaultdict(list)
    for file in files:
        folder, name = os.path.split(file.path)
        if file.period:
            start, length = file.period
            key = start.isoformat()[: 10 if length.days else 13]
        elif file.table:
            values = (f"{key}={value}" for key, value in file.constants if value is not None)
            key = "/".join([file.table.root, *values])
        else:
            key = folder if "/" in file.relative or name.startswith("part-") else file.path
        groups[key].append(file)
    partitions = []
    for key, members in groups.items():
        shown = [file.relative or file.name for file in members]
        folders = [os.path.dirname(name) for name in shown]
        is_lone = len(members) == 1 and not members[0].table
        name = shown[0] if is_lone else os.path.basename(key)
        if all(folders) and key != members[0].path and not os.path.isabs(shown[0]):
            name = os.path.commonpath(folders) or name
        period = None
        if members[0].period:
            start, length = members[0].period
            period = [start.timestamp(), (start + length).timestamp()]
            name = name if re.search(r"\d\d", name) else key
        partitions.append(Partition(key, name, members, period))
    if all(partition.period for partition in partitions):
        partitions.sort(key=lambda partition: partition.period or [])
    return partitions


def reason_to_wait(
    partition: Partition,
    new: list[DataFile],
    uses_markers: bool,
    settings: UpdateSettings,
    now: float,
) -> str | None:
    """`uses_markers`: earlier partitions have _SUCCESS, so one without it is half written."""
    unmarked = [file for file in new if not file.marked_complete]
    if unmarked and uses_markers:
        return "it has no _SUCCESS yet, and earlier partitions do"
    settle = seconds_of(settings, "settle")
    if settle and any(now - file.modified / 1e9 < settle for file in unmarked):
        return f"it has no _SUCCESS, and was written in the last {settings.settle} (--settle)"
    end = partition.period[1] if partition.period else max(file.modified for file in new) / 1e9
    if (delay := seconds_of(settings, "label_delay")) and now < end + delay:
        return f"its labels may arrive for {settings.label_delay} (--label-delay)"
    return None
