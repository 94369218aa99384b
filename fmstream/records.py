"""Typed records to and from the JSON values that files hold."""

from typing import Any, TypeVar

import msgspec

from fmstream.errors import DamagedError

Record = TypeVar("Record")


def to_stored(record: object) -> Any:
    """The record as it comes back from a file: dicts, lists, numbers and text."""
    return msgspec.json.decode(msgspec.json.encode(record))


def from_stored(kind: type[Record], stored: Any, source: object) -> Record:
    """`source` names the file, for the error."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise DamagedError(f"{source} is damaged: {str(error).rstrip('.')}.") from None
