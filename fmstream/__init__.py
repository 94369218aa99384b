"""Out-of-core factorization machines for huge sparse data."""

from typing import TYPE_CHECKING, Any

from fmstream.errors import FmstreamError
from fmstream.version import __version__ as __version__

if TYPE_CHECKING:
    from fmstream.api import Model, history, inspect, load, rollback, train, update

__all__ = ["FmstreamError", "Model", "history", "inspect", "load", "rollback", "train", "update"]


def __getattr__(name: str) -> Any:
    # Late, so that `fmstream --help` does not wait for NumPy and Arrow.
    if name not in __all__:
        raise AttributeError(f"module 'fmstream' has no attribute {name!r}")
    from fmstream import api

    return getattr(api, name)
