"""Tell whether a task's rows were learned already, under today's columns or earlier ones.

A row's hash covers the model's fields, so each entry is compared under the fields that it had.
"""

from dataclasses import dataclass

from fmstream.errors import DataError
from fmstream.features.encoder import Audit, encode_all
from fmstream.features.schema import Schema
from fmstream.records import from_stored
from fmstream.retraining import checks, ledger
from fmstream.retraining.ledger import Task
from fmstream.retraining.store import Entry, Store
from fmstream.sources.dataset import Dataset
from fmstream.state.saved import STORE_FILE
from fmstream.training.data.digest import RowDigest


@dataclass
class Era:
    """Entries that were learned with the same fields."""

    schema: Schema
    entries: list[Entry]


def eras_of(store: Store, live: Schema, schema: Schema, new: list[Entry]) -> list[Era]:
    """Oldest first. The last has `schema`, and ends with this run's entries."""
    eras, first = [], 0
    for earlier in store.earlier_columns:
        entries = [e for e in store.ledger if first < e.version <= earlier.last_version]
        eras.append(Era(from_stored(Schema, earlier.schema, store.folder / STORE_FILE), entries))
        first = earlier.last_version
    entries = [entry for entry in store.ledger if entry.version > first]
    if live.fields == schema.fields:
        return [*eras, Era(schema, entries + new)]
    return [*eras, Era(live, entries), Era(schema, new)]


def _precedes(entry: Entry, task: Task) -> bool:
    period = task.partition.period
    return bool(period and entry.period and entry.period[1] <= period[0])


def earlier_digests(task: Task, dataset: Dataset, eras: list[Era]) -> list[tuple[Era, RowDigest]]:
    """Each costs a pass, so eras that ended well before the task's date are passed over."""
    found, later = [], len(eras[-1].entries)
    for era in reversed(eras[:-1]):
        is_near = later < checks.HISTORY or not all(_precedes(e, task) for e in era.entries)
        later += len(era.entries)
        if era.entries and is_near:
            digest, audit = RowDigest(), Audit(dataset.request.reading.skip_bad_rows)
            try:
                for hashed in encode_all(dataset, era.schema, True, audit, lambda e: e.usable):
                    digest.add(hashed)
            except DataError:
                continue  # What cannot be read with those columns was not learned with them.
            if len(digest.least):
                found.append((era, digest))
    return found


def repeated(task: Task, digests: list[tuple[Era, RowDigest]], rows: int | None) -> list[Entry]:
    """The entries whose rows are the task's. `rows` is their number, if it is known."""
    for era, digest in digests:
        if same := ledger.repeated_entries(task, digest, era.entries):
            return same
    # Hashes under different fields do not add up, so a merger across a change is told by samples.
    parts = [found for era, d in digests if (found := ledger.contained_entries(d, era.entries))]
    entries = [entry for part in parts for entry in part]
    return entries if len(parts) > 1 and sum(entry.rows for entry in entries) == rows else []


def overlapped(task: Task, digests: list[tuple[Era, RowDigest]]) -> list[Entry]:
    for era, digest in digests:
        if entries := ledger.overlapped_entries(task, digest, era.entries):
            return entries
    return []


def history_of(eras: list[Era]) -> list[checks.Profile]:
    """How well a model did with a column that is gone is no measure for one without it."""
    profiles, fields = [], set(eras[-1].schema.fields)
    for era in eras:
        void = {} if fields.issuperset(era.schema.fields) else {"skill": None}
        profiles += [entry.profile | void for entry in era.entries if entry.profile]
    return checks.recent(profiles)


def columns_not_due(task: Task, eras: list[Era]) -> set[str]:
    """The keys of added columns that no partition before this one had. It may lack them too."""
    keys = set(eras[-1].schema.keys(False))
    added = keys - keys.intersection(*(era.schema.keys(False) for era in eras))
    for key in sorted(added):
        for era in reversed(eras):
            if key not in era.schema.keys(False):
                break
            for entry in era.entries:
                is_earlier = not task.partition.period or _precedes(entry, task)
                if is_earlier and entry.digest is not None and key not in entry.lacked:
                    added.discard(key)
    return added
