"""All of a job's input, as one ordered stream of batches."""

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fmstream.errors import DataError, nearest
from fmstream.kernels.blocks import draw_uniform
from fmstream.parallel import in_order
from fmstream.sources.batch import (
    BATCH_BYTES,
    BATCH_VALUES,
    Batch,
    Load,
    Reader,
    Request,
    Survey,
    key_of,
    merged,
)
from fmstream.sources.failures import resumed, retried
from fmstream.sources.formats import open_reader
from fmstream.sources.listing import DataFile
from fmstream.sources.tables import TableReader

Result = TypeVar("Result")
Job = Iterator[list[Batch]]  # Read as it is iterated, in helpings of bounded size.

SMALL_FILE = 1 << 19  # Bytes. Such files are opened by the jobs, several to each.
JOB_BYTES, JOB_FILES = 2 << 20, 64
JOB_ROWS, JOB_VALUES = 1 << 18, 2 * BATCH_VALUES  # The most that a job merges.
BATCHES_IN_TURN = 64 << 20  # Bytes for each taker, from which whole batches come out even.
SPOTS, TEXT_SPOTS = 16, 128  # The row groups that a sample reads, or the places in text.
HUGE_FILE = 256 << 20
PERIOD = "(partition date)"  # The key of the column that holds `DataFile.period`.
WHOLE_SAMPLE_VALUES = 6_000_000  # Smaller data is sampled exactly, and so alike in every format.
WHOLE_SAMPLE_BYTES = 100 << 20
SAMPLE_BYTES, FEWEST_SAMPLED = 32 << 20, 100  # A sample of long rows has fewer of them.


class Piece(NamedTuple):
    """A file or a table, or some of a file's row groups."""

    source: DataFile | pa.Table
    parts: range | None = None
    share: float = 1.0  # Of the file's bytes, that are in those parts.
    turn: tuple[int, int] | None = None  # (n, count): only the nth of every `count` rows or runs.

    @property
    def size(self) -> int:
        whole = self.source.size if isinstance(self.source, DataFile) else self.source.nbytes
        return int(whole * self.share)

    @property
    def partition(self) -> dict[str, str]:
        """The columns that the path supplies."""
        if not isinstance(self.source, DataFile):
            return {}
        period = self.source.period
        return self.source.partition | ({PERIOD: period[0].isoformat()} if period else {})


class Dataset:
    def __init__(self, pieces: Sequence[Piece], request: Request) -> None:
        self.pieces, self.request = list(pieces), request
        self.threads = request.threads

    def with_pieces(self, pieces: Sequence[Piece], threads: int | None = None) -> "Dataset":
        reading = dataclasses.replace(self.request.reading, threads=threads or self.threads)
        return Dataset(pieces, dataclasses.replace(self.request, reading=reading))

    def open(self, piece: Piece) -> Reader:
        if isinstance(piece.source, DataFile):
            return open_reader(piece.source, self.request)
        reader = TableReader(piece.source)
        reader.check_names()
        return reader

    @functools.cached_property
    def first(self) -> Reader:
        """The file whose columns are the dataset's."""
        return self.open(self.pieces[0])

    @functools.cached_property
    def survey(self) -> Survey:
        """The columns. For sparse text, finding them may take a pass over the data."""
        return self.first.survey(map(self.open, self.pieces[1:]))

    @property
    def estimated_rows(self) -> int:
        total = sum(piece.size for piece in self.pieces)
        typical = max(self.pieces, key=lambda piece: piece.size)
        reader = self.first if typical is self.pieces[0] else self.open(typical)
        return round(reader.rows * total / max(typical.size, 1))

    def require(self, piece: Piece, reader: Reader, keys: Iterable[str]) -> list[str]:
        """The keys that the file itself must supply. Its path supplies the others."""
        keys = list(keys)
        wanted = reader.supplied(keys)
        own = set(wanted)
        for key in keys:
            if key not in own and key not in piece.partition:
                raise DataError(_missing_column(reader, key))
        if not wanted and not reader.names:
            raise DataError(f"{reader.name} has no named columns.")
        return wanted or [key_of(reader.names[0])]

    def _loads(
        self, piece: Piece, keys: Sequence[str], read: Callable[[Reader, list[str]], Iterator[Load]]
    ) -> Iterator[Load]:
        reader = self.open(piece)
        own = self.require(piece, reader, keys)

        def finished(load: Load) -> Batch:
            batch = retried(reader.name, load)
            if own == keys:
                return batch
            columns = {
                key: batch.columns[key]
                if key in own
                else pa.repeat(piece.partition[key], batch.rows)
                for key in keys
            }
            return dataclasses.replace(batch, columns=columns)

        for load in resumed(reader.name, lambda: read(reader, own)):
            yield functools.partial(finished, load)

    def _every_load(self, piece: Piece, keys: Sequence[str]) -> Iterator[Load]:
        loads = self._loads(piece, keys, lambda reader, own: reader.loads(own, piece.parts))
        if not piece.turn:
            return loads
        turn, count = piece.turn
        if piece.size > count * BATCHES_IN_TURN:
            return itertools.islice(loads, turn, None, count)

        def own_rows(load: Load) -> Batch:
            batch = load()
            return batch.take(np.arange(turn, batch.rows, count))

        return (functools.partial(own_rows, load) for load in loads)

    def _jobs(self, keys: Sequence[str]) -> Iterator[Job]:
        def several(pieces: list[Piece]) -> Job:
            return _helpings(load for piece in pieces for load in self._every_load(piece, keys))

        def one(load: Load) -> Job:
            yield [load()]

        for small, run in itertools.groupby(self.pieces, is_small):
            if small:
                yield from map(several, packed(run))
            else:
                for piece in run:
                    yield from map(one, self._every_load(piece, keys))

    def check(self, keys: Sequence[str]) -> None:
        """Fail now rather than hours in. Small files cost as much to check as to read."""
        large = [p for p in self.pieces[1:] if not is_small(p) and p.parts is None]
        for _ in in_order(lambda p: self.require(p, self.open(p), keys), large, self.threads):
            pass

    def map(self, keys: Sequence[str], work: Callable[[Batch], Result]) -> Iterator[Result]:
        """`work` of every batch that has rows, done on all threads and returned in order."""
        self.check(keys)
        lone = len(self.pieces) == 1 and self.pieces[0].size < SMALL_FILE

        def worked(batches: list[Batch]) -> list[Result]:
            return [work(batch) for batch in batches if batch.rows]

        def begun(job: Job) -> tuple[list[Result], Job]:
            return worked(next(job, [])), job

        for results, rest in in_order(begun, self._jobs(list(keys)), 1 if lone else self.threads):
            yield from results
            if (second := next(rest, None)) is not None:
                for later in in_order(worked, itertools.chain([second], rest), self.threads):
                    yield from later

    def sample(self, keys: Sequence[str], rows: int) -> tuple[list[Batch], int]:
        """About `rows` rows from across the data, and the number of rows in it, maybe estimated."""
        total, keys = self.estimated_rows, list(keys)
        small = sum(piece.size for piece in self.pieces) <= WHOLE_SAMPLE_BYTES
        if small and total * len(keys) <= WHOLE_SAMPLE_VALUES and len(self.pieces) <= 16 * SPOTS:
            return _thinned(self.map(keys, lambda batch: batch), rows)
        count = max(2 * SPOTS, min(16 * SPOTS, rows * len(self.pieces) // max(total, 1)))
        shares = _shares([piece.size for piece in self.pieces], count)
        threads = max(1, self.threads // len(shares))

        def sample_of(number: int) -> list[Batch]:
            piece, share = self.pieces[number], shares[number]
            wanted = math.ceil(rows * share)
            # Each file is entered at other places, as files are often sorted alike.
            shift = (0.5 + 0.618 * number) % 1

            def places(count: int) -> list[float]:
                return [(spot + shift) / count for spot in range(count)]

            def read(reader: Reader, own: list[str]) -> Iterator[Load]:
                if reader.parts > 1:  # Each is read whole, as its rows may be sorted.
                    parts = {int(at * reader.parts) for at in places(math.ceil(SPOTS * share))}
                    each = (reader.loads(own, range(part, part + 1)) for part in sorted(parts))
                    return itertools.chain.from_iterable(each)
                spots = max(2, round(TEXT_SPOTS * share))
                if len(shares) >= SPOTS and piece.size > HUGE_FILE:
                    spots = 1  # To reach a second place, a compressed file is read to its end.
                return reader.spots(own, places(spots), math.ceil(wanted / spots))

            batches = in_order(lambda load: load(), self._loads(piece, keys, read), threads)
            return _thinned(batches, wanted, first_draw=number * rows)[0]

        samples = in_order(sample_of, shares, min(self.threads, len(shares)))
        return _thinned(itertools.chain.from_iterable(samples), rows)[0], total

    def later_columns(self) -> dict[str, str]:
        """The columns that the first file lacks, each with a file that has it."""
        step = math.ceil(len(self.pieces) / (16 * SPOTS))
        others = self.pieces[:0:-step][::-1]
        known = {*map(key_of, self.first.names), *self.pieces[0].partition, ""}
        found = {}
        for reader in in_order(self.open, others, self.threads):
            for name in reader.names:
                if key_of(name) not in known:
                    known.add(key_of(name))
                    found[name] = reader.name
        return found


def _shares(sizes: list[int], most: int) -> dict[int, float]:
    """The pieces to sample, by number, with the share of the data that each stands for."""
    weights = np.maximum(sizes, 1) / np.maximum(sizes, 1).sum()
    if len(sizes) <= most:
        return dict(enumerate(weights.tolist()))
    hit = weights.cumsum().searchsorted((np.arange(most) + 0.5) / most)
    return {number: hits / most for number, hits in Counter(hit.tolist()).items()}


def is_small(piece: Piece) -> bool:
    return isinstance(piece.source, DataFile) and piece.size < SMALL_FILE


def packed(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    pack, size = [], 0
    for piece in pieces:
        pack.append(piece)
        size += piece.size
        if size >= JOB_BYTES or len(pack) == JOB_FILES:
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


def _helpings(loads: Iterable[Load]) -> Job:
    """Merge batches up to a size in memory, as their size on disk does not bound that."""
    batches: list[Batch] = []
    rows, size = 0, 0
    for load in loads:
        batch = load()
        held = sum(column.get_total_buffer_size() for column in batch.columns.values())
        rows, size = rows + batch.rows, size + held
        full = rows > JOB_ROWS or rows * len(batch.columns) > JOB_VALUES or size > BATCH_BYTES
        if batches and full:
            yield merged(batches)
            batches, rows, size = [], batch.rows, held
        batches.append(batch)
    if batches:
        yield merged(batches)


def _thinned(batches: Iterable[Batch], rows: int, first_draw: int = 0) -> tuple[list[Batch], int]:
    """The rows whose positions draw the least numbers, and how many rows there were."""
    kept: list[tuple[Batch, np.ndarray]] = []
    seen, ceiling = 0, 1.0

    def cut(slack: int) -> None:
        nonlocal ceiling
        drawn = np.concatenate([draws for _, draws in kept])
        size = sum(batch.size for batch, _ in kept)
        most = min(rows, max(FEWEST_SAMPLED, SAMPLE_BYTES * len(drawn) // max(size, 1)))
        if len(drawn) > most * slack:
            ceiling = np.partition(drawn, most)[most]
            for place, (batch, draws) in enumerate(kept):
                kept[place] = batch.take(np.flatnonzero(draws < ceiling)), draws[draws < ceiling]

    for batch in batches:
        draws = np.empty(batch.rows, np.float32)
        draw_uniform(first_draw + seen, batch.rows, 1, draws)
        seen += batch.rows
        kept.append((batch.take(np.flatnonzero(draws < ceiling)), draws[draws < ceiling]))
        cut(slack=2)
    if kept:
        cut(slack=1)
    return [batch for batch, _ in kept if batch.rows], seen


def _missing_column(reader: Reader, key: str) -> str:
    names = ", ".join(name[:30] for name in reader.names[:12]) + ", ..." * (len(reader.names) > 12)
    hint = nearest(key, map(key_of, reader.names))
    if not hint and any(re.fullmatch(r"[-+]?[\d.]+", name) for name in reader.names):
        hint = " If it has no header, give --no-header (columns are then c0, c1, ...) or --columns."
    return f"{reader.name} has no column '{key}'. It has: {names}.{hint}"
