"""How a column's lists are written: what separates their items, and what pads them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import as_text, is_text, mask_of, overlook
from fmstream.features.ids import Hashing, id_coder, id_codes
from fmstream.features.joined import PRINTED, SEPARATORS, split_cells
from fmstream.features.lists import Items, places_within, tags_of

if TYPE_CHECKING:
    from fmstream.features.infer.sample import ColumnSample

PADDINGS = ("0", "-1")
MOST_CELLS = 4096


def share_matching(texts: pa.Array, pattern: str) -> float:
    return float(mask_of(pc.match_substring_regex(texts, pattern)).mean()) if len(texts) else 0.0


def distinct_cells(texts: pa.Array) -> pa.Array:
    """Some of the distinct texts that are not empty, whatever their order."""
    cells = pc.ascii_trim_whitespace(texts.unique())
    cells = cells.filter(pc.greater(pc.binary_length(cells), 0))
    return cells.take(id_codes(cells, Hashing((0, 1)), overlook).argsort()[:MOST_CELLS])


def evident_separator(cells: pa.Array, marks: str = SEPARATORS[:-1]) -> str | None:
    """A mark that cuts distinct cells into lists of differing lengths, of items that recur."""
    for separator in marks:
        if share_matching(cells, rf"\x{ord(separator):02x}") >= 0.1:
            lengths, names, _ = tags_of(cells, separator)
            names = pc.ascii_trim_whitespace(names)
            if lengths.max() > 2:
                kept = ~mask_of(pc.is_in(names, pa.array(PADDINGS, names.type)))
                rows = np.repeat(np.arange(len(lengths)), lengths)
                if np.bincount(rows[~kept], minlength=1).max() > 1:
                    lengths = np.bincount(rows[kept], minlength=len(lengths))
            recurring = len(names.unique()) <= len(names) / 2
            if recurring and np.bincount(lengths).max() < 0.95 * len(lengths):
                return separator
    return None


def list_form(sample: ColumnSample) -> tuple[str, tuple[str, ...]]:
    """The separators, which are the column's own and those in none of its items; and the padding.

    Raises WrongTypeError if the column's type cannot hold tags.
    """
    own = _own_separator(distinct_cells(sample.text))
    lists = [
        tags_of(split_cells(array, own) if is_text(array.type) else array, None)
        for array in sample.filled
    ]
    texts = [as_text(items.names).unique() for items in lists if is_text(items.names.type)]
    texts = [pc.ascii_trim(names, " ") for names in texts]
    free = [
        mark
        for mark in SEPARATORS
        if not any(pc.match_substring(names, mark).true_count for names in texts)
    ]
    # A space that joins may as well pad another separator, so it is never tried first.
    separators = "".join(dict.fromkeys([*own.strip(" "), *free, *own]))
    return separators, tuple(item for item in PADDINGS if _may_pad(item, lists))


def _own_separator(cells: pa.Array) -> str:
    if not len(cells):
        return "\x02"  # Which no text holds by chance.
    if share_matching(cells, f"(?s)^{PRINTED}$") > 0.5:
        # Only NumPy prints no commas. Its texts are in quotes, and its numbers hold no spaces.
        return "," if share_matching(cells, """[,'"]""") else " "
    if evident := evident_separator(cells):
        return evident
    shares = {mark: share_matching(cells, rf"\x{ord(mark):02x}") for mark in SEPARATORS[:-1]}
    if any(shares.values()):
        return max(shares, key=lambda mark: shares[mark])
    return " " if share_matching(cells, " ") else ","


def _may_pad(item: str, lists: list[Items]) -> bool:
    """Whether the item is in no list, or else fills lists up from one end."""
    hashing = Hashing((0, 1))
    for lengths, names, _ in lists:
        found = id_codes(names, hashing, overlook) == id_coder(hashing)(item)
        if not found.any():
            continue
        rows = np.repeat(np.arange(len(lengths)), lengths)[found]
        counts, places = np.bincount(rows)[rows], places_within(lengths)[found]
        trails, leads = (places >= lengths[rows] - counts).all(), (places < counts).all()
        one_length = lengths[lengths > 0].min() == lengths.max() > 1
        fills = counts.max() > 1 and np.ptp(lengths[rows]) == 0
        if not ((fills and (trails or leads)) or (one_length and trails)):
            return False
    return True
