"""A store's files. Replacing store.json is the one step that commits a run.

model.safetensors              a link to the live version
versions/N.safetensors         a published model
versions/N.held.safetensors    the hashed rows that it was gated on, and has yet to learn
store.json                     the ledger, and the history of runs
"""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from fmstream.errors import DamagedError, UsageError
from fmstream.files import needing_room, read_json, sync_folder, write_text
from fmstream.state.file import FORMAT_VERSION
from fmstream.state.saved import MODEL_FILE, STORE_FILE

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


@dataclass
class Quarantine:
    """A partition that is not learned until its files change or the user accepts it."""

    name: str
    files: Files
    reason: str
    cause: Literal["checks", "unreadable", "learned", "rollback"]


@dataclass
class Store:
    folder: Path
    versions: list[dict[str, Any]] = field(default_factory=list)  # Kept ones; the last is live.
    last_version: int = 0  # Numbers are never used twice.
    ledger: list[Entry] = field(default_factory=list)
    aside: dict[str, Quarantine] = field(default_factory=dict)
    runs: list[dict[str, Any]] = field(default_factory=list)
    rejected: dict[str, Any] | None = None  # The last plan, if the gate rejected its outcome.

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
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise DamagedError(f"{folder} has format {version}. Upgrade fmstream to read it.")
            stored["ledger"] = [Entry(**entry) for entry in stored["ledger"]]
            stored["aside"] = {key: Quarantine(**aside) for key, aside in stored["aside"].items()}
            return Store(folder, **stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{folder / STORE_FILE} is damaged: {error!r}") from None

    @staticmethod
    def existing(folder: Path) -> "Store":
        if not (folder / STORE_FILE).is_file():
            raise UsageError(f"{folder} is not a store. `fmstream update` makes one.")
        return Store.open(folder)

    @property
    def live(self) -> int | None:
        return self.versions[-1]["version"] if self.versions else None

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

    def record(self, verdict: str, **facts: Any) -> None:
        run: dict[str, Any]
        run = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "verdict": verdict}
        run |= {"version": None, "rows": 0, "learned": [], "gate": None, "problems": [], **facts}
        self.runs = [*self.runs[1 - MOST_RUNS :], run]

    def commit(self) -> None:
        for part, count in RECENT.items():
            for entry in self.ledger[:-count]:
                setattr(entry, part, None)
        state = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}
        text = json.dumps({"format_version": FORMAT_VERSION, **state}, default=vars)
        write_text(self.folder / STORE_FILE, text)
        self.settle()

    def settle(self) -> None:
        """Make the files agree with what is committed. Finishes a run that was killed."""
        link, spare = self.folder / MODEL_FILE, self.folder / f".{MODEL_FILE}.link"
        if self.live:
            target = self.model_path(self.live).relative_to(self.folder)
            if not link.is_symlink() or link.readlink() != target:
                spare.unlink(missing_ok=True)
                with needing_room(link):
                    spare.symlink_to(target)
                spare.replace(link)
                sync_folder(self.folder)
        kept = {
            path(v["version"]) for v in self.versions for path in (self.model_path, self.held_path)
        }
        for path in set(self.folder.glob("versions/*[0-9].*safetensors*")) - kept:
            path.unlink()

    def overview(self) -> dict[str, Any]:
        return {
            "live": self.live,
            "versions": [version["version"] for version in self.versions],
            "runs": self.runs,
            "set_aside": {aside.name: aside.reason for aside in self.aside.values()},
        }
