"""What every format yields, and what it must provide."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from fmstream.config import KeptReading, Reading
from fmstream.errors import DataError
from fmstream.system import usable_cores

MOST_COLUMNS = 10_000
BATCH_ROWS, BATCH_VALUES, BATCH_BYTES = 1 << 16, 1_400_000, 16 << 20


@functools.lru_cache(4 * MOST_COLUMNS)
def key_of(name: str) -> str:
    """Column names match whatever their case and padding."""
    return name.strip().casefold()


def rows_per_batch(rows: int, values: int, size: int) -> int:
    """How many rows make a batch, given the values and bytes that some `rows` hold."""
    limits = (BATCH_ROWS, BATCH_VALUES * rows // max(values, 1), BATCH_BYTES * rows // max(size, 1))
    return max(1, min(limits))


def unset(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array from Arrow's pool, which reuses memory that NumPy would fault in anew."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def decoded_size(array: pa.Array) -> int:
    """About the bytes that the cells would take without dictionaries, which batches share."""
    return int(array.nbytes + _growth(array))


def _growth(array: pa.Array) -> float:
    if isinstance(array, pa.DictionaryArray):
        entries = array.dictionary
        return float(entries.nbytes * (len(array) / max(len(entries), 1) - 1))
    if isinstance(array, pa.StructArray):
        return sum(map(_growth, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):
        return _growth(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
    return 0


def invalid_rows(array: pa.Array, attempt: Callable[[pa.Array], object]) -> list[int]:
    """The rows on which an Arrow function fails, found by halving, as Arrow does not say."""
    try:
        attempt(array)
    except pa.ArrowInvalid:
        if len(array) == 1:
            return [0]
        half = len(array) // 2
        later = invalid_rows(array[half:], attempt)
        return invalid_rows(array[:half], attempt) + [half + row for row in later]
    return []


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"{name} has {columns:,} columns; the limit is {MOST_COLUMNS:,}. "
            "Put sparse features in one map column, or in libsvm text."
        )


def check_lengths(columns: Mapping[str, pa.Array], rows: int, place: str) -> None:
    """Kernels write a code for each cell into room for `rows`."""
    for key, column in columns.items():
        if len(column) != rows:
            raise DataError(f"{place}: column '{key}' has {len(column):,} cells for {rows:,} rows.")


@dataclass(frozen=True)
class Batch:
    columns: dict[str, pa.Array]  # By key.
    rows: int
    locate: Callable[[int], str]  # Names a row's place, for messages.
    faults: dict[int, str] = field(default_factory=dict)  # Unreadable rows; their cells are null.
    weights: NDArray[np.float64] | None = None  # Of the rows, in a format that has its own.

    def __post_init__(self) -> None:
        check_lengths(self.columns, self.rows, "A batch")

    @functools.cached_property
    def size(self) -> int:
        return sum(map(decoded_size, self.columns.values()))

    def take(self, rows: NDArray[Any]) -> "Batch":
        """These rows, which must be in rising order."""
        if len(rows) == self.rows:
            return self
        indices, locate = pa.array(rows), self.locate
        places = np.flatnonzero(np.isin(rows, list(self.faults)) if self.faults else [])
        return Batch(
            {key: column.take(indices) for key, column in self.columns.items()},
            len(rows),
            lambda row: locate(int(rows[row])),
            {int(place): self.faults[rows[place]] for place in places},
            weights=None if self.weights is None else self.weights[rows],
        )


def merged(batches: Iterable[Batch]) -> list[Batch]:
    """Join neighbours that have the same types, so that small files share the cost of a batch."""
    runs = itertools.groupby(batches, lambda batch: [c.type for c in batch.columns.values()])
    return [_joined(list(run)) for _, run in runs]


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    starts = [0, *itertools.accumulate(batch.rows for batch in batches)]
    locators = [batch.locate for batch in batches]

    def locate(row: int) -> str:
        part = bisect.bisect(starts, row) - 1
        return locators[part](row - starts[part])

    return Batch(
        {key: pa.concat_arrays([b.columns[key] for b in batches]) for key in batches[0].columns},
        starts[-1],
        locate,
        {
            start + row: fault
            for start, batch in zip(starts, batches, strict=False)
            for row, fault in batch.faults.items()
        },
        weights=_joined_weights(batches),
    )


def _joined_weights(batches: list[Batch]) -> NDArray[np.float64] | None:
    if all(batch.weights is None for batch in batches):
        return None
    return np.concatenate([np.ones(b.rows) if b.weights is None else b.weights for b in batches])


# A batch's work that any thread may do. Formats do the rest, in order, while they yield these.
Load = Callable[[], Batch]


@dataclass(frozen=True)
class Request:
    """What a job knows about its columns before it opens a file."""

    reading: Reading
    label: str | None = None
    known: tuple[str, ...] = ()  # Names that mark a row as the header.
    headerless: tuple[str, ...] = ()  # The columns of a model's training files, if they had none.
    kept: KeptReading = field(default_factory=KeptReading)

    @functools.cached_property
    def threads(self) -> int:
        return self.reading.threads or usable_cores()


@dataclass(frozen=True)
class Survey:
    """The columns of a whole dataset."""

    names: list[str]
    open_ended: bool = False  # Any row may bring a new column, unseen by the user.
    lone_ids: frozenset[str] = frozenset()  # Keys of maps that never hold more than one plain id.


class Reader(ABC):
    """One open file or table. To add a format, subclass this and list it in `formats.py`."""

    name: str
    names: list[str]  # The columns, as the file spells them.
    headerless = False
    categoricals: frozenset[str] = frozenset()  # Columns that pandas wrote from a Categorical.
    has_fractional_labels = False  # In a format whose labels are amounts unless told otherwise.
    not_features: tuple[tuple[str, str], ...] = ()  # Columns about the rows, and what they hold.
    parts = 1  # How many pieces can be read without reading the others.

    @property
    @abstractmethod
    def rows(self) -> int:
        """May be an estimate."""

    def survey(self, others: Iterable["Reader"]) -> Survey:
        """The columns of a dataset that starts with this. Sparse text may add some anywhere."""
        return Survey(self.names)

    def supplied(self, keys: Sequence[str]) -> list[str]:
        """Those of these keys that can be read."""
        own = set(map(key_of, self.names))
        return [key for key in keys if key in own]

    @abstractmethod
    def loads(self, keys: Sequence[str], parts: range | None = None) -> Iterator[Load]:
        """Every row of these parts, in order."""

    def spots(self, keys: Sequence[str], places: Sequence[float], rows: int) -> Iterator[Load]:
        """About `rows` rows from each place, a share of the way through. May yield more."""
        return self.loads(keys)

    def check_names(self) -> None:
        check_width(self.name, len(self.names))
        keys = sorted(filter(None, map(key_of, self.names)))
        for key, following in itertools.pairwise(keys):
            if key == following:
                advice = (
                    "If it has no header, give --no-header." if key.isdigit() else "Rename one."
                )
                raise DataError(f"{self.name} has two columns named '{key}'. {advice}")
