"""What becomes of a cell that a field of numbers or times cannot read."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fmstream.features.cells import Reject, overlook
from fmstream.features.numbers import NOT_A_NUMBER
from fmstream.features.times import NOT_A_TIME, NOT_UNIX
from fmstream.progress import log

if TYPE_CHECKING:
    from fmstream.features.schema import Field

_EXPECTED = {NOT_A_NUMBER: "numbers", NOT_A_TIME: "times", NOT_UNIX: "times"}


def reject_of(field: Field, reject: Reject) -> Reject:
    """Junk is a bad row only in a role that the user named. A doubtful spelling always is."""
    if field.lenient:
        return overlook
    if not field.inferred:
        return reject

    def unless_junk(rows: NDArray[Any], reason: str) -> None:
        if reason not in _EXPECTED:
            reject(rows, reason)
        elif len(rows):
            _warn_once(field.columns[0], _EXPECTED[reason])

    return unless_junk


@functools.cache
def _warn_once(column: str, expected: str) -> None:
    log.warning(
        f"Column '{column}' has cells that are not {expected}, and they count as missing. "
        "To read the column as ids, train with --categorical."
    )
