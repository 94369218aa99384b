"""A store's files. Replacing store.json is the one step that commits a run.

model.safetensors              a link to the live version
versions/N.safetensors         a published model
versions/N.held.safetensors    the hashed rows that it was gated on, and has yet to learn
store.json                     the ledger, the history of runs, and a checksum of both
"""

import dataclasses
import json
import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import xxhash

from fmstream.errors import DamagedError, UsageError
from fmstream.files import PARTIAL, needing_room, read_json, sync_folder, write_text
from fmstream.state.file import TensorFile
from fmstream.state.saved import MODEL_FILE, STORE_FILE

STORE_FORMAT = 2
FIRST_WITH_CHECKSUM = 2
VERSION_FILE = re.compile(r"(\d{6}|[1-9]\d{6,})(\.held)?\.safetensors")
MOST_RUNS = 5000
RECENT = {"profile": 30, "sketch": 1000}  # How many of the last entries keep these large parts.

Files = dict[str, list[int]]  # Each path's size and time of modification.


@dataclass
class Entry:
    """Files that the live model has learned: a partition, or late files of one."""

    key: str
    name: str
    files: Files
    version: int  # The first model to have learned them.
    period: list[float] | None = None
    rows: int = 0
    negatives_kept: float = 1.0
    digest: int | None = None  # None if the files only repeat rows that other entries hold.
    sketch: list[int] | None = None
    profile: dict[str, Any] | None = None
    lacked: list[str] = field(default_factory=list)  # Added columns that it was too early for.


@dataclass
class EarlierColumns:
    """The schema that the store had up to a version, by which those entries' rows were hashed."""

    last_version: int
    schema: dict[str, Any]


@dataclass
class Quarantine:
    """A partition that is not learned until its files change or the user accepts it."""

    name: str
    files: Files
    reason: str
    cause: Literal["checks", "unreadable", "learned", "rollback"]


@dataclass
class Version:
    """A published model that is still kept."""

    version: int
    published: float  # Seconds since 1970.
    has_held_rows: bool


class GateFigures(TypedDict):
    rows: int
    loss: float
    live_loss: float
    calibration: float | None
    live_calibration: float | None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(kw_only=True)
class Run:
    """A line of `history`."""

    time: str = field(default_factory=_now)
    verdict: str
    version: int | None  # The one that the run made live.
    rows: int = 0
    learned: list[str]
    gate: GateFigures | None = None
    problems: list[str] = field(default_factory=list)


class Outcome(TypedDict):
    partition: str
    status: str
    reason: str
    rows: int


class RejectedReport(TypedDict):
    partitions: list[Outcome]
    gate: GateFigures
    verdict: str
    problems: list[str]
    exit_code: int


@dataclass
class Rejection:
    """A plan whose outcome the gate rejected, and the report to repeat until the plan changes."""

    plan: list[str]
    report: RejectedReport


@dataclass
class _Envelope:
    """What every store.json has, whatever its format."""

    format_version: Annotated[int, msgspec.Meta(ge=1)]


def _checksum(stored: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(stored, default=vars).encode())


def _damaged(folder: Path, cause: str) -> DamagedError:
    return DamagedError(
        f"{folder / STORE_FILE} is damaged or out of date: {cause}. Nothing was removed. Put back "
        f"the latest {STORE_FILE}, or update into a new --store with --warm-start {folder}."
    )


def _version_of(path: Path) -> int | None:
    """None for a name that a store never gives."""
    match = VERSION_FILE.fullmatch(path.name)
    return int(match[1]) if match else None


@dataclass
class Store:
    folder: Path
    versions: list[Version] = field(default_factory=list)  # Kept ones; the last is live.
    last_version: int = 0  # Numbers are never used twice.
    ledger: list[Entry] = field(default_factory=list)
    aside: dict[str, Quarantine] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    rejected: Rejection | None = None  # Of the last run only.
    settings: dict[str, Any] = field(default_factory=dict)  # Those that the next run keeps.
    earlier_columns: list[EarlierColumns] = field(default_factory=list)

    @staticmethod
    def open(folder: Path) -> "Store":
        """An empty store if there is none yet."""
        stored = read_json(folder / STORE_FILE)
        if stored is None:
            if os.path.lexists(folder / MODEL_FILE):
                raise UsageError(
                    f"{folder} holds a model but no {STORE_FILE}. Give another --store; "
                    "--warm-start makes a new store go on from a model."
                )
            return Store(folder)
        try:
            version = msgspec.convert(stored, _Envelope).format_version
            if version > STORE_FORMAT:
                raise DamagedError(f"{folder} has format {version}. Upgrade fmstream to read it.")
            checksum = stored.pop("checksum", None)
            if (checksum or version >= FIRST_WITH_CHECKSUM) and checksum != _checksum(stored):
                raise _damaged(folder, "its checksum does not match")
            store = msgspec.convert(stored | {"folder": folder}, Store)
        except msgspec.ValidationError as error:
            raise _damaged(folder, str(error)) from None
        store._check_records()
        return store

    @staticmethod
    def existing(folder: Path) -> "Store":
        if not (folder / STORE_FILE).is_file():
            raise UsageError(f"{folder} is not a store. `fmstream update` makes one.")
        return Store.open(folder)

    @property
    def live(self) -> int | None:
        return self.versions[-1].version if self.versions else None

    def model_path(self, version: int) -> Path:
        return self.folder / "versions" / f"{version:06}.safetensors"

    def held_path(self, version: int) -> Path:
        return self.model_path(version).with_suffix(".held.safetensors")

    def enter(self, entries: list[Entry], rewritten: set[str]) -> None:
        """A rewritten partition's entry stands in for the files that the partition had."""
        replaced = {entry.key for entry in entries} & rewritten
        for earlier in self.ledger:
            if earlier.key in replaced:
                earlier.files = {}
        self.ledger += entries
        for entry in entries:
            self.aside.pop(entry.key, None)

    def record(self, run: Run) -> None:
        self.runs = [*self.runs[1 - MOST_RUNS :], run]

    def commit(self) -> None:
        for part, count in RECENT.items():
            for entry in self.ledger[:-count]:
                setattr(entry, part, None)
        stored: dict[str, Any] = {"format_version": STORE_FORMAT}
        for member in dataclasses.fields(self):
            if member.name != "folder":
                stored[member.name] = getattr(self, member.name)
        stored["checksum"] = _checksum(stored)
        write_text(self.folder / STORE_FILE, json.dumps(stored, default=vars))
        self.settle()

    def _check_records(self) -> None:
        """The versions, the runs and the ledger tell one story, which a changed number breaks."""
        kept = [version.version for version in self.versions]
        lineage: list[int] = []  # The live version and its forebears, as far as the runs go back.
        published = [0]
        for run in self.runs:
            if (number := run.version) is not None:
                lineage = [earlier for earlier in lineage if earlier < number] + [number]
                published.append(number)
        has_every_run = len(self.runs) < MOST_RUNS
        if has_every_run:
            if kept != lineage[-len(kept) :]:
                raise _damaged(self.folder, f"its runs did not leave the versions {kept}")
            if self.last_version != max(published):
                raise _damaged(self.folder, f"its runs do not end at version {self.last_version}")
        if kept != sorted(set(kept)) or max(kept, default=0) > self.last_version:
            raise _damaged(self.folder, f"its versions {kept} are out of order")
        learned = {entry.version for entry in self.ledger}
        if not learned >= set(kept) or max(learned, default=0) > self.last_version:
            raise _damaged(self.folder, f"its ledger does not fit the versions {kept}")

    def _version_files(self) -> dict[Path, int]:
        numbers = {path: _version_of(path) for path in self.folder.glob("versions/*")}
        return {path: number for path, number in numbers.items() if number is not None}

    def check_current(self) -> None:
        """Refuse a store.json that is older than the files. Call it with the folder locked.

        A killed run may leave the next version's files, but never a link to them: the link moves
        only after the commit.
        """
        link, files = self.folder / MODEL_FILE, self._version_files()
        newest = max(files.values(), default=0)
        if link.is_symlink():
            linked = _version_of(link.readlink())
            if linked is None:
                raise self._foreign_model()
            if linked > self.last_version:
                raise _damaged(self.folder, f"it does not know version {linked}, which is live")
        elif link.exists():  # A copy of the store that followed links has a file here.
            checksum = TensorFile(link).checksum
            known = (path for path, number in files.items() if number <= self.last_version)
            if not any(TensorFile(path, verify=False).checksum == checksum for path in known):
                raise self._foreign_model()
        may_be_unfinished = os.path.lexists(link) or self.last_version == 0
        allowed = self.last_version + 1 if may_be_unfinished else self.last_version
        if newest > allowed:
            raise _damaged(self.folder, f"it does not know version {newest}, which is in versions/")

    def _foreign_model(self) -> DamagedError:
        return DamagedError(
            f"{self.folder / MODEL_FILE} is none of the versions in {STORE_FILE}. Nothing was "
            f"removed. Put back the latest {STORE_FILE}, or move that model out of the store."
        )

    def files_of(self, version: Version) -> list[Path]:
        paths = [self.model_path(version.version)]
        if version.has_held_rows:
            paths.append(self.held_path(version.version))
        return paths

    def settle(self) -> None:
        """Make the files agree with what is committed. Finishes a run that was killed."""
        self.check_current()
        link, spare = self.folder / MODEL_FILE, self.folder / f".{MODEL_FILE}.link"
        if self.live:
            for path in self.files_of(self.versions[-1]):
                if not path.exists():
                    raise DamagedError(
                        f"{path} is missing, though {STORE_FILE} has it as live. Nothing was "
                        f"removed. Put back that file or the latest {STORE_FILE}, or run "
                        f"`fmstream rollback {self.folder}`."
                    )
            target = self.model_path(self.live).relative_to(self.folder)
            if not link.is_symlink() or link.readlink() != target:
                spare.unlink(missing_ok=True)
                with needing_room(link):
                    spare.symlink_to(target)
                spare.replace(link)
                sync_folder(self.folder)
        kept = {version.version for version in self.versions}
        for path, number in self._version_files().items():
            if number not in kept:
                path.unlink()
        for partial in self.folder.glob(f"versions/.*{PARTIAL}"):
            partial.unlink()

    def overview(self) -> dict[str, Any]:
        return {
            "live": self.live,
            "versions": [version.version for version in self.versions],
            "runs": [dataclasses.asdict(run) for run in self.runs],
            "set_aside": {aside.name: aside.reason for aside in self.aside.values()},
        }
