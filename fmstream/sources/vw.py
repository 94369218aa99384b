"""Vowpal Wabbit's text, as `label`, `weight`, `tag` and a map for each namespace."""

import codecs
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fmstream.errors import DataError
from fmstream.kernels import vw
from fmstream.parallel import in_order
from fmstream.sources.batch import MOST_COLUMNS, Batch, Reader, Request, Survey, key_of, unset
from fmstream.sources.failures import retried
from fmstream.sources.lines import Chunk, LineReader, byte_order_mark
from fmstream.sources.listing import DataFile

ABOUT_ROWS = ("label", "weight", "tag")
UNNAMED = "features"  # The column of the namespace without a name.
FAULTS = {
    vw.NO_BAR: "no '|' starts the features.",
    vw.BAD_LABEL: "not 'label importance tag|...'. A tag touches the '|', or starts with '.",
    vw.BAD_IMPORTANCE: "the importance weight is negative, or too large.",
    vw.HAS_BASE: "a third number, the base of a residual regression, is not supported.",
    vw.BAD_SCALE: "what follows the ':' of a namespace is not a number.",
    vw.BAD_VALUE: "what follows the ':' of a feature is empty, infinite or only partly a number.",
}
JUDGED_LINES = 20
_EXAMPLE = re.compile(
    rb" *(?P<numbers>(?:[-+]?[.\d][-+.\deE]* +){0,3})(?:'[^\s|]* *|(?P<tag>[^\s|]+))?"
    rb"\|(?P<namespace>[^\s|:]*)(?P<rest>.*)"
)
_HAS_FEATURE = re.compile(rb"[ \t][^\s|]")
_CELL = re.compile(rb"\|[^\s|]*\|")  # As in delimited text; a namespace would be empty.

Census = dict[str, bool]  # Whether each namespace ever holds more than one feature of value 1.


class _Text:
    """Whole lines, padded for the kernels, and the namespaces that those have met in them."""

    def __init__(self, text: NDArray[np.uint8]) -> None:
        self.size, self.padded = len(text), unset(len(text) + vw.PADDING, np.uint8)
        self.padded[: self.size], self.padded[self.size :] = text, vw.SPACE
        most = min(self.size, vw.MOST_NAMESPACES)
        self._facts = np.zeros((most + 1, vw.NAMESPACE_FACTS), np.int64)
        self.table = np.zeros(1 << vw.SLOT_BITS, np.int16), self._facts

    @property
    def facts(self) -> NDArray[np.int64]:
        return self._facts[1 : 1 + self._facts[0, 0]]

    def namespaces(self, file: str) -> list[str]:
        _check_count(file, len(self.facts))
        spans = self.facts[:, [vw.NAME_START, vw.NAME_STOP]].tolist()
        return [self.padded[a:b].tobytes().decode(errors="backslashreplace") for a, b in spans]

    def slices(self, starts: NDArray[np.int32], stops: NDArray[np.int32]) -> pa.Array:
        """Strings, with null for an empty one."""
        offsets = np.append(np.int32(0), np.cumsum(stops - starts, dtype=np.int32))
        cells = self.padded[np.repeat(stops - offsets[1:], stops - starts) + np.arange(offsets[-1])]
        valid = np.packbits(stops > starts, bitorder="little")
        buffers = [*map(pa.py_buffer, (valid, offsets, cells))]
        return pa.Array.from_buffers(pa.binary(), len(starts), buffers)


def _check_count(file: str, namespaces: int) -> None:
    if namespaces > MOST_COLUMNS:
        raise DataError(
            f"{file} has more than the limit of {MOST_COLUMNS:,} namespaces. "
            "A word that touches a '|' is a namespace; put a space before a feature."
        )


def _joined(file: str, parts: Iterable[Census]) -> Census:
    whole: Census = {}
    for part in parts:
        whole |= {name: crowded or whole.get(name, False) for name, crowded in part.items()}
        _check_count(file, len(whole))
    return whole


def _exact_name(namespace: str) -> str:
    """For a namespace whose plain name is taken: column names match whatever their case."""
    return "|" + "".join(f"^{letter}" if letter.isupper() else letter for letter in namespace)


def _column_names(namespaces: Iterable[str]) -> list[str]:
    names = {name: name for name in ABOUT_ROWS}
    for namespace in sorted(namespaces, key=lambda name: (key_of(name), name.swapcase())):
        name = namespace or UNNAMED
        name = _exact_name(namespace) if key_of(name) in names else name
        names[key_of(name)] = name
    return list(names.values())


def _key_among(keys: Collection[str], namespace: str) -> str:
    exact, plain = key_of(_exact_name(namespace)), key_of(namespace or UNNAMED)
    return exact if exact in keys or plain in ABOUT_ROWS else plain


class VwReader(LineReader):
    line_ends = b"\n\r"
    not_features = (("weight", "importance weights, which weigh the rows"), ("tag", "tags of rows"))

    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        """Cells that are separated by bars must not pass for tags and namespaces."""
        lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
        lines = [line for line in lines[:JUDGED_LINES] if line.strip()]
        matches = [*map(_EXAMPLE.fullmatch, lines)]
        if not matches or not matches[0]:
            return False
        found = [match for match in matches if match and _HAS_FEATURE.search(match["rest"])]
        if any(match["numbers"] for match in found):
            return bool(matches[0]["numbers"] or matches[0] in found) and 2 * len(found) >= len(
                lines
            )
        if any(match["tag"] for match in found):
            # Then only a namespace that recurs tells the first line from a header.
            again = sum(match["namespace"] == matches[0]["namespace"] for match in found)
            if again < min(2, len(lines)):
                return False
        return matches[0] in found and not _CELL.search(lines[0]) and 2 * len(found) > len(lines)

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        mark = byte_order_mark(head)
        super().__init__(file, head, request.reading.encoding, mark)
        self._threads = request.threads
        whole_lines = head[: max(map(head.rfind, self.line_ends)) + 1]
        lines = whole_lines if self._body is None else head + b"\n"
        self._first_namespaces = self._namespaces_in(np.frombuffer(lines, np.uint8))
        self.names = _column_names(self._first_namespaces)

    def _namespaces_in(self, lines: NDArray[np.uint8]) -> Census:
        text = _Text(lines)
        vw.find_namespaces(text.padded, text.size, text.table)
        return dict(zip(text.namespaces(self.name), text.facts[:, vw.CROWDED] > 0, strict=True))

    @functools.cached_property
    def _namespaces(self) -> Census:
        """Any line may bring a new one, so this takes a pass over the file."""

        def search() -> Census:
            texts = (chunk.text for chunk in self._chunks(self._chunk_size(1)))
            return _joined(self.name, in_order(self._namespaces_in, texts, self._threads))

        return retried(self.name, search) if self._body is None else self._first_namespaces

    def survey(self, others: Iterable[Reader]) -> Survey:
        alike = (other for other in others if isinstance(other, VwReader))
        found = _joined(self.name, (r._namespaces for r in itertools.chain([self], alike)))
        names = _column_names(found)
        keys = {key_of(name) for name in names}
        lone = {_key_among(keys, name) for name, crowded in found.items() if not crowded}
        return Survey(names, open_ended=True, lone_ids=frozenset(lone))

    @property
    def has_fractional_labels(self) -> bool:  # type: ignore[override]
        first = next(self.loads(["label"]), None)
        labels = first().columns["label"].drop_null().to_numpy() if first else np.empty(0)
        return bool((labels % 1).any())

    def supplied(self, keys: Sequence[str]) -> list[str]:
        """A namespace that is never mentioned is empty, unless that goes for all that are asked."""
        asked = {key for key in keys if key not in self._file.partition and key[:1] != "("}

        def has_any(namespaces: Census) -> bool:
            return any(_key_among(asked, namespace) in asked for namespace in namespaces)

        if asked <= {*ABOUT_ROWS} or has_any(self._first_namespaces) or has_any(self._namespaces):
            return [key for key in keys if key in asked]
        return super().supplied(keys)

    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        text, first_line = _Text(chunk.text), chunk.first_line
        numbers, rows = np.empty((chunk.lines, 2)), np.empty((chunk.lines, vw.ROW_FACTS), np.int32)
        most = text.size // 2
        features = tuple(unset(most, kind) for kind in (np.int16, np.int32, np.int32, np.float32))
        count = vw.parse_examples(text.padded, text.size, text.table, numbers, rows, features)
        rows, (labels, weights) = rows[:count], numbers[:count].T.copy()
        faulty, lines = np.flatnonzero(rows[:, vw.FAULT]), rows[:, vw.LINE].copy()
        labels[faulty], weights[faulty] = np.nan, 1
        columns = self._maps(text, rows, features, [key for key in keys if key not in ABOUT_ROWS])
        columns |= {"label": pa.array(labels, from_pandas=True), "weight": pa.array(weights)}
        if "tag" in keys:
            columns["tag"] = _as_strings(text.slices(rows[:, vw.TAG_START], rows[:, vw.TAG_STOP]))
        return Batch(
            {key: columns[key] for key in keys},
            count,
            lambda row: f"{self.name}, line {first_line + lines[row]}",
            {row: FAULTS[rows[row, vw.FAULT]] for row in faulty.tolist()},
            weights=weights,
        )

    def _maps(
        self, text: _Text, rows: NDArray[np.int32], features: tuple[Any, ...], keys: list[str]
    ) -> dict[str, pa.Array]:
        places = {key: place for place, key in enumerate(keys)}
        owners = [places.get(_key_among(places, name), -1) for name in text.namespaces(self.name)]
        column_of = np.array([-1, *owners], np.int64)
        room = np.tile([1, 8], (len(keys) + 1, 1))  # The last is for what is left out.
        np.add.at(room, column_of[1:], text.facts[:, [vw.FEATURES, vw.BYTES]])
        firsts = np.cumsum(room, axis=0) - room
        (items, size), cursors = firsts[-1], firsts.copy()
        ends = unset(len(keys) * (len(rows) + 1), np.int32).reshape(len(keys), len(rows) + 1)
        offsets, values = unset(items, np.int32), unset(items, np.float32)
        names = unset(size, np.uint8)
        grouped = ends, offsets, names, values
        vw.group_by_column(
            text.padded, rows, len(rows), features, column_of, len(keys), cursors, grouped
        )
        maps, is_ascii = {}, text.padded.max() < 128
        for key, own in zip(keys, ends, strict=True):
            first, last = int(own[0]), int(own[-1])
            start, stop = offsets[first], offsets[last]
            own -= first
            offsets[first : last + 1] -= start
            buffers = None, pa.py_buffer(offsets[first : last + 1]), pa.py_buffer(names[start:stop])
            kind = pa.string() if is_ascii else pa.binary()
            texts = pa.Array.from_buffers(kind, last - first, buffers)
            texts = texts if is_ascii else _as_strings(texts)
            maps[key] = pa.MapArray.from_arrays(own, texts, values[first:last])
        return maps


def _as_strings(cells: pa.Array) -> pa.Array:
    """Bytes that are not UTF-8 stay bytes."""
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        return cells
