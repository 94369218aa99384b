"""Compare the partitions on disk with those that were learned."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pyarrow import fs

from fmstream.config import UpdateSettings
from fmstream.errors import UsageError, nearest
from fmstream.retraining.partitions import Partition, reason_to_wait
from fmstream.retraining.store import Entry, Store
from fmstream.sources.listing import DataFile
from fmstream.training.data.digest import RowDigest

SKETCH = 32
MODULUS = 1 << 64


@dataclass
class Task:
    """Files to read, and then to learn unless they turn out to be old or bad."""

    partition: Partition
    files: list[DataFile]
    status: str  # "new", "late" or "rewritten"
    accepted: bool
    replaces: list[Entry]  # If rewritten: the entries that held its rows.


def outcome(
    partition: Partition, status: str, reason: str = "", rows: int = 0
) -> dict[str, object]:
    return {"partition": partition.name, "status": status, "reason": reason, "rows": rows}


def _is_removed(entry: Entry, file: DataFile) -> bool:
    """Whether the log of the file's table has removed any of the entry's, which stay on disk."""
    return file.table is not None and any(map(file.table.has_removed, entry.files))


def _is_gone(entry: Entry, file: DataFile) -> bool:
    return _is_removed(entry, file) or any(
        info.type == fs.FileType.NotFound for info in file.filesystem.get_file_info([*entry.files])
    )


def _task(partition: Partition, entries: list[Entry], store: Store, accepted: bool) -> Task | None:
    known = {path: mark for entry in entries for path, mark in entry.files.items()}
    new = [file for file in partition.files if known.get(file.path) != [file.size, file.modified]]
    if not new:
        return None
    changed = any(file.path in known for file in new)
    replaces = entries if changed or any(_is_removed(e, new[0]) for e in entries) else []
    if not replaces and (period := partition.period):
        # Where files of the same time have gone, these replace them: hours merged into a day, say.
        same_time = [
            e
            for e in store.ledger
            if e.period and e.period[0] < period[1] and period[0] < e.period[1]
        ]
        if any(_is_gone(entry, new[0]) for entry in same_time if entry.files):
            replaces = same_time
    if replaces:
        return Task(partition, partition.files, "rewritten", accepted, replaces)
    return Task(partition, new, "late" if entries else "new", accepted, [])


def _split(task: Task, entries: list[Entry]) -> list[Task]:
    """What a table's log shows to be appended since a rewrite is judged apart from the rewrite."""
    table = task.files[0].table
    if not table or not task.replaces:
        return [task]
    known = {path for entry in entries for path in entry.files}
    appended = table.appended() - known
    late = [file for file in task.files if file.path in appended]
    rest = [file for file in task.files if file.path not in appended]
    tasks = []
    if any(file.path not in known for file in rest):
        tasks.append(dataclasses.replace(task, files=rest))
    if late:
        partition = dataclasses.replace(task.partition, name=f"{task.partition.name} (appended)")
        tasks.append(Task(partition, late, "late", task.accepted, []))
    return tasks


def plan_update(
    partitions: list[Partition],
    store: Store,
    settings: UpdateSettings,
    accept: Sequence[str],
    now: float,
) -> tuple[list[Task], list[dict[str, object]]]:
    """The tasks in time order, and why the other unlearned partitions are not among them."""
    for pattern in accept:
        if not any(partition.is_named([pattern]) for partition in partitions):
            names = [partition.name for partition in partitions]
            raise UsageError(
                f"--accept: there is no partition '{pattern}'.{nearest(pattern, names)}"
            )
    entries: dict[str, list[Entry]] = defaultdict(list)
    for entry in store.ledger:
        entries[entry.key].append(entry)
    tasks, retries, others, uses_markers = [], [], [], False
    for partition in partitions:
        accepted, aside = partition.is_named(accept), store.aside.get(partition.key)
        task = _task(partition, entries[partition.key], store, accepted)
        if task and partition.is_named(settings.exclude):
            others.append(outcome(partition, "excluded", "--exclude"))
        elif task and aside and partition.marks.items() <= aside.files.items() and not accepted:
            others.append(outcome(partition, "set aside", aside.reason))
            retries += [task] * (aside.cause == "unreadable")  # Which may pass.
        elif task:
            if not accepted and (
                why := reason_to_wait(partition, task.files, uses_markers, settings, now)
            ):
                others.append(outcome(partition, "waiting", why))
            else:
                tasks += _split(task, entries[partition.key])
        uses_markers = uses_markers or any(
            file.marked_complete and not file.table for file in partition.files
        )
    if tasks:
        places = {partition.key: place for place, partition in enumerate(partitions)}
        tasks = sorted(tasks + retries, key=lambda task: places[task.partition.key])
    return tasks, others


def sketch_of(digest: RowDigest) -> list[int]:
    return [int(value) for value in np.unique(digest.least)[:SKETCH]]


def repeated_entries(task: Task, digest: RowDigest, ledger: list[Entry]) -> list[Entry]:
    """The entries whose rows are exactly these, in whatever files and order."""
    ledger = [entry for entry in ledger if entry.digest is not None]
    replaced = [entry for entry in task.replaces if entry.digest is not None]
    for group in (replaced, contained_entries(digest, ledger)):
        if group and sum(entry.digest or 0 for entry in group) % MODULUS == digest.total:
            return group
    starts, total = {0: 0}, 0
    for stop, entry in enumerate(ledger, 1):  # Any run of neighbours, by prefix sums.
        total = (total + (entry.digest or 0)) % MODULUS
        if (start := starts.get((total - digest.total) % MODULUS)) is not None:
            return ledger[start:stop]
        starts[total] = stop
    return []


def contained_entries(digest: RowDigest, ledger: list[Entry]) -> list[Entry]:
    """Entries with far more of their rows among these than rows that recur by nature explain."""
    values, counts = np.unique(digest.least, return_counts=True)
    recurring, present, ceiling = (
        1 - np.sum(counts == 1) / counts.sum(),
        set(values.tolist()),
        values[-1],
    )
    found = []
    for entry in ledger:
        probes = [value for value in entry.sketch or () if value <= ceiling]
        hits, usual = sum(value in present for value in probes), len(probes) * recurring
        if hits > usual + max(
            0.3 * (len(probes) - usual), 3 + 4 * (usual * (1 - recurring)) ** 0.5
        ):
            found.append(entry)
    return found


def overlapped_entries(task: Task, digest: RowDigest, ledger: list[Entry]) -> list[Entry]:
    """The entries that some of these rows were learned from already."""
    if task.replaces or task.accepted:
        return task.replaces
    period = task.partition.period
    # Rows of a later time are new rows, however much they look like old ones.
    earlier = [e for e in ledger if not (period and e.period and e.period[1] <= period[0])]
    contained = contained_entries(digest, earlier)
    # Rows that are also in files that still exist are of a kind that recurs.
    return contained if all(_is_gone(entry, task.files[0]) for entry in contained) else []
