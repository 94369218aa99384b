"""Make an earlier version live again."""

from pathlib import Path
from typing import Any

from fmstream.errors import DamagedError, UsageError, nearest
from fmstream.files import locked
from fmstream.retraining.partitions import is_named
from fmstream.retraining.store import Entry, Files, Quarantine, Run, Store
from fmstream.state.file import TensorFile


def _first_to_drop(store: Store, before: str | None) -> int:
    if before is None:
        return store.live or 0
    versions = [e.version for e in store.ledger if is_named(e.name, e.key, [before])]
    if not versions:
        names = [entry.name for entry in store.ledger]
        raise UsageError(f"--before: no learned partition is '{before}'.{nearest(before, names)}")
    return min(versions)


def _set_aside(store: Store, undone: Entry) -> None:
    files: Files = {}  # Every file that the partition has, as `update` will list them.
    for entry in store.ledger:
        if entry.key == undone.key:
            files |= entry.files
    reason = f"it was rolled back. To learn it again, give --accept {undone.name}."
    store.aside[undone.key] = Quarantine(undone.name, files, reason, "rollback")


def roll_back(folder: Path, before: str | None) -> dict[str, Any]:
    """A plain rollback sets the data of the undone version aside; `before` leaves it to replay."""
    Store.existing(folder)
    with locked(folder):
        store = Store.open(folder)
        store.check_current()
        first = _first_to_drop(store, before)
        kept = [version for version in store.versions if version.version < first]
        if not kept:
            raise UsageError(
                f"{folder} has no earlier version to go back to. Versions are pruned to "
                "--keep-versions; to start over, update into a new store."
            )
        for path in store.files_of(kept[-1]):
            if not path.exists():
                raise DamagedError(f"{path} is missing, so {folder} cannot go back to it.")
            TensorFile(path)  # A damaged one must not go live.
        undone = [entry for entry in store.ledger if entry.version >= first]
        if before is None:
            for entry in undone:
                _set_aside(store, entry)
        else:
            store.aside = {
                key: aside for key, aside in store.aside.items() if aside.cause != "learned"
            }
        store.ledger = [entry for entry in store.ledger if entry.version < first]
        store.versions, store.rejected = kept, None
        store.earlier_columns = [
            columns for columns in store.earlier_columns if columns.last_version < kept[-1].version
        ]
        names = list(dict.fromkeys(entry.name for entry in undone))
        store.record(Run(verdict="rolled back", version=store.live, learned=names))
        store.commit()
    return {"live": store.live, "unlearned": names, "replay": before is not None}
