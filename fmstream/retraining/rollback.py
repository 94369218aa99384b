"""Make an earlier version live again."""

from pathlib import Path
from typing import Any

from fmstream.errors import UsageError, nearest
from fmstream.files import locked
from fmstream.retraining.partitions import is_named
from fmstream.retraining.store import Quarantine, Store
from fmstream.state.file import TensorFile


def _first_to_drop(store: Store, before: str | None) -> int:
    if before is None:
        return store.live or 0
    versions = [e.version for e in store.ledger if is_named(e.name, e.key, [before])]
    if not versions:
        names = [entry.name for entry in store.ledger]
        raise UsageError(f"--before: no learned partition is '{before}'.{nearest(before, names)}")
    return min(versions)


def roll_back(folder: Path, before: str | None) -> dict[str, Any]:
    """A plain rollback sets the data of the undone version aside; `before` leaves it to replay."""
    Store.existing(folder)
    with locked(folder):
        store = Store.open(folder)
        first = _first_to_drop(store, before)
        kept = [version for version in store.versions if version["version"] < first]
        if not kept:
            raise UsageError(
                f"{folder} has no earlier version to go back to. Versions are pruned to "
                "--keep-versions; to start over, update into a new store."
            )
        TensorFile(store.model_path(kept[-1]["version"]))  # A damaged one must not go live.
        undone = [entry for entry in store.ledger if entry.version >= first]
        for entry in undone:
            if before is None:
                # With every file that the partition has, as `update` will list them.
                files = {
                    p: m for e in store.ledger if e.key == entry.key for p, m in e.files.items()
                }
                reason = f"it was rolled back. To learn it again, give --accept {entry.name}."
                store.aside[entry.key] = Quarantine(entry.name, files, reason, "rollback")
        if before is not None:
            store.aside = {
                key: aside for key, aside in store.aside.items() if aside.cause != "learned"
            }
        store.ledger = [entry for entry in store.ledger if entry.version < first]
        store.versions, store.rejected = kept, None
        names = list(dict.fromkeys(entry.name for entry in undone))
        store.record("rolled back", version=store.live, learned=names)
        store.commit()
    return {"live": store.live, "unlearned": names, "replay": before is not None}
