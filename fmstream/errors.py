"""Every failure that a user can act on, with its exit code."""

import difflib
import importlib.util
import re
from collections.abc import Iterable

# A URI's key and secret. The secret may hold slashes, and a Path leaves one slash of the two.
_CREDENTIALS = re.compile(r"(?:(?<=\w:/)|(?<=\w://))[^\s/:?]*:\S*@")


class FmstreamError(Exception):
    """Something else went wrong, such as a permission or the network."""

    exit_code = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(without_credentials(str(message)))


class ReadError(FmstreamError):
    """The disk or the network failed, or an input changed. The data may well be sound."""


class OutOfBoundsError(IndexError):
    """A bounds-checked kernel tried to leave an array: a bug, and so no FmstreamError."""


class UsageError(FmstreamError, ValueError):
    """A flag, a setting or a path is wrong."""

    exit_code = 2


class MissingExtraError(UsageError, ImportError):
    """An optional library is not installed."""

    @classmethod
    def of(cls, extra: str, purpose: str) -> "MissingExtraError":
        return cls(
            f"{purpose} needs the '{extra}' extra: in a clone of fmstream, "
            f"run pip install '.[{extra}]'."
        )


class DataError(FmstreamError, ValueError):
    """The data cannot be read as asked."""

    exit_code = 3


class DivergedError(FmstreamError):
    """Training blew up."""

    exit_code = 4


class DiskFullError(FmstreamError):
    """There is no room to write."""

    exit_code = 5


class TooLargeError(FmstreamError):
    """The table does not fit in memory."""

    exit_code = 6


class LockedError(FmstreamError):
    """Another run holds the folder."""

    exit_code = 7


class DamagedError(FmstreamError):
    """A model, checkpoint or store is damaged, or comes from a newer release."""

    exit_code = 8


class RefusedError(FmstreamError):
    """`update` set new data aside."""

    exit_code = 9


class RejectedError(FmstreamError):
    """The gate rejected the candidate model."""

    exit_code = 10


class StaleError(FmstreamError):
    """The live model is older than `--max-age`."""

    exit_code = 11


class ClusterError(FmstreamError):
    """The Dask cluster cannot be used."""

    exit_code = 12


class StoppedError(FmstreamError):
    """Interrupted by SIGTERM or Ctrl-C."""

    exit_code = 130


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("***@", text)


def refuse_credentials(location: str) -> None:
    """Locations are shown and recorded, so none may hold a secret."""
    if _CREDENTIALS.search(location):
        raise UsageError(
            f"{location}: a URI must not hold credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise MissingExtraError.of(extra, purpose)
