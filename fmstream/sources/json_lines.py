"""JSON Lines: an object on each line. Its keys, and their types, may change from line to line."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json as pjson

from fmstream.errors import DataError
from fmstream.sources.batch import Batch, Request, check_width, key_of
from fmstream.sources.failures import retried
from fmstream.sources.lines import NOT_TEXT, Chunk, LineReader, byte_order_mark
from fmstream.sources.listing import DataFile
from fmstream.sources.tables import batch_of

SURVEYED = 16 << 20  # Bytes in which keys are looked for, unless one that is needed is not there.
_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{[ \t]*(?:\}|"(?:[^"\\\n]|\\.)*"\s*:)')
_MAP = pa.map_(pa.string(), pa.float64())

Path = tuple[str, ...]  # The keys that lead to a value in nested objects.
Record = dict[str, Any]


def _record(line: bytes) -> Record | str:
    """The line's object, or what is wrong with it."""
    try:
        record = json.loads(line.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return NOT_TEXT
    except (ValueError, RecursionError):
        record = None
    return record if isinstance(record, dict) else "not one whole JSON object."


def _records(text: bytes) -> list[Record]:
    return [record for record in map(_record, text.splitlines()) if isinstance(record, dict)]


def _leaves(record: Record, maps: set[str], above: Path = ()) -> Iterator[tuple[Path, Any]]:
    for name, value in record.items():
        path = (*above, name)
        if isinstance(value, dict) and _key(path) not in maps:
            yield from _leaves(value, maps, path)
        else:
            yield path, value


def _key(path: Path) -> str:
    return key_of(".".join(path))


def _maps(records: list[Record], known: set[str], above: Path = ()) -> Iterator[str]:
    """Objects of numbers whose keys differ from row to row are maps, if no member is known."""
    nested: dict[str, list[Record]] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, dict):
                nested.setdefault(name, []).append(value)
    for name, objects in nested.items():
        key = _key((*above, name))
        numbers = all(type(x) in (int, float) for one in objects for x in one.values())
        varied = len({frozenset(one) for one in objects if one}) != 1
        if numbers and varied and not any(other.startswith(f"{key}.") for other in known):
            yield key
        else:
            yield from _maps(objects, known, (*above, name))


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _column(values: list[Any]) -> pa.Array:
    """Mixed types, such as 41 and "n/a", mean what their text means."""
    kinds = set(map(type, values)) - {type(None)}
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        if kinds == {dict}:
            return pa.array([list((value or {}).items()) for value in values], _MAP)
        if len(kinds) == 1 or kinds == {int, float}:
            return pa.array(values)
    if list in kinds:
        lists = (value if isinstance(value, list) else [value] for value in values)
        texts = [[_text(item) for item in items if item is not None] for items in lists]
        return pa.array(texts, pa.list_(pa.string()))
    return pa.array([*map(_text, values)], pa.string())


def _fields(types: dict[Path, pa.DataType]) -> list[pa.Field]:
    fields = []
    for name in dict.fromkeys(path[0] for path in types):
        members = {path[1:]: kind for path, kind in types.items() if path[0] == name}
        fields.append(pa.field(name, members[()] if () in members else pa.struct(_fields(members))))
    return fields


class JsonLinesReader(LineReader):
    """The members of a nested object are columns named `object.member`, as in Parquet."""

    @staticmethod
    def recognises(file: DataFile, head: bytes) -> bool:
        return _START.match(head) is not None

    def __init__(self, file: DataFile, head: bytes, request: Request) -> None:
        mark = byte_order_mark(head)
        super().__init__(file, head, request.reading.encoding, mark)
        records, known = _records(head), set(map(key_of, request.known))
        if not records:
            raise DataError(f"{self.name} is not JSON Lines: no line is one whole JSON object.")
        self._maps = known | set(_maps(records, known))
        cells: dict[Path, list[Any]] = {}
        for record in records:
            for path, value in _leaves(record, self._maps):
                cells.setdefault(path, []).append(value)
        # Arrow is told the types, as it would take text for times and long ids for floats.
        self._types = {path: _column(values).type for path, values in cells.items()}
        self._paths = dict.fromkeys(cells)
        self._surveyed = self._body is not None
        self._needed = {key for key in known if "*" not in key} - {key_of(request.label or "")}

    def _survey(self, needed: set[str], least: int) -> None:
        """Look for more keys: in the first `least` bytes, and then until the needed are found."""
        seen = 0
        for chunk in self._chunks(self._chunk_size(1)):
            if seen >= least and needed <= set(map(_key, self._paths)):
                return
            seen += len(chunk.text)
            shapes = set()
            for record in _records(chunk.text.tobytes()):
                if (shape := tuple(record)) not in shapes or dict in map(type, record.values()):
                    shapes.add(shape)
                    self._paths.update((path, None) for path, _ in _leaves(record, self._maps))
        self._surveyed = True

    def _find(self, needed: set[str], least: int = 0) -> None:
        if not self._surveyed and (least or needed - set(map(_key, self._paths))):
            retried(self.name, lambda: self._survey(needed, least))

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        self._find(self._needed, SURVEYED)
        # An object that is null in some rows is no column beside its members.
        parents = {path[:depth] for path in self._paths for depth in range(1, len(path))}
        paths = (path for path in self._paths if path not in parents)
        return list({_key(path): ".".join(path) for path in paths}.values())

    def check_names(self) -> None:
        """Only the first rows' keys: the others cost a survey, which reading does not need."""
        check_width(self.name, len(self._paths))

    def supplied(self, keys: Sequence[str]) -> list[str]:
        self._find(set(keys) - self._file.partition.keys())
        own = set(map(_key, self._paths))
        return [key for key in keys if key in own]

    def parse(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        """Trust Arrow when each line gives a row of the first rows' types."""
        paths = [path for path in list(self._paths) if _key(path) in keys]
        types = {path: self._types.get(path, pa.string()) for path in paths}
        if len(types) == len(keys) and _MAP not in types.values():
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                table = pjson.read_json(
                    pa.BufferReader(pa.py_buffer(chunk.text)),
                    pjson.ReadOptions(use_threads=False, block_size=len(chunk.text) + 1),
                    pjson.ParseOptions(pa.schema(_fields(types)), False, "ignore"),
                )
                table.validate(full=True)
                if table.num_rows == chunk.lines:
                    (records,) = table.combine_chunks().to_batches()
                    columns, first = batch_of(records, keys, "", 0).columns, chunk.first_line
                    return Batch(columns, chunk.lines, lambda n: f"{self.name}, line {first + n}")
        return self._parse_carefully(chunk, keys)

    def _parse_carefully(self, chunk: Chunk, keys: Sequence[str]) -> Batch:
        cells: dict[str, list[Any]] = {key: [] for key in keys}
        lines: list[int] = []
        faults, maps = {}, self._maps | set(keys)
        for number, line in enumerate(chunk.text.tobytes().splitlines(), chunk.first_line):
            if not line.strip():
                continue
            record = _record(line)
            if isinstance(record, str):
                faults[len(lines)], record = record, {}
            row = {_key(path): value for path, value in _leaves(record, maps)}
            for key, values in cells.items():
                values.append(row.get(key))
            lines.append(number)
        columns = {key: _column(values) for key, values in cells.items()}
        return Batch(columns, len(lines), lambda row: f"{self.name}, line {lines[row]}", faults)
