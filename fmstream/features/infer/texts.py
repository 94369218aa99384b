"""Recognise a column of text that holds lists or free text."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from fmstream.errors import DataError
from fmstream.features.infer.integers import named_like_an_id
from fmstream.features.joined import PRINTED
from fmstream.features.kinds.words import words_of
from fmstream.features.list_forms import distinct_cells, evident_separator, share_matching
from fmstream.features.lists import places_within, tags_of

Found = tuple[str, str]  # A role, and the reason for it.
FEWEST_TEXTS = 30
_ONE_NUMBER = r"^[-+−$€£¥]? ?(\d+|\d{1,3}([,. ]\d{2,3})+)([.,]\d+)?([eE][-+]?\d+)? ?[$€£¥%]?$"
# Not `item_ids`, which may be lists, nor `bid` and `sku_price`, which may be fractions.
_ONE_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|code|sku))$|[a-z]I[dD]$")
_FRACTION = r"\d\.\d*[1-9]"


def listed_role(name: str, texts: pa.Array, decimal: str | None) -> Found | None:
    """`decimal` is the mark that the user gave. Times must have been ruled out."""
    if not share_matching(texts[:: max(1, len(texts) // 1024)], r"[,|;\t^\x02 \[{]"):
        return None
    cells = distinct_cells(texts)
    if share_matching(cells, f"(?s)^{PRINTED}$") > 0.8:
        return _printed_role(cells)
    if _are_codes(name, cells):
        return "categorical", "codes with a comma"
    with_digits = cells.filter(pc.match_substring_regex(cells, r"\d"))
    if 2 * len(with_digits) > len(cells) and share_matching(with_digits, _ONE_NUMBER) > 0.98:
        return _role_of_numbers(name, with_digits, decimal)
    if separator := evident_separator(cells):
        return "tags", f"tags joined by {separator!r}"
    found = _spaced_role(cells, len(texts.unique()) / len(texts))
    # A column named for ids may hold lists of them, but no prose.
    return None if found and found[0] == "text" and named_like_an_id(name) else found


def _are_codes(name: str, cells: pa.Array) -> bool:
    """Whether the comma is part of a name, as in `iPhone10,3`, or in `12,6` as a single id."""
    with_commas = cells.filter(pc.match_substring(cells, ","))
    if share_matching(with_commas, r"^[A-Za-z]+\d+,\d+$") > 0.9:
        return True
    return bool(_ONE_ID_NAME.search(name)) and share_matching(with_commas, r"^\d+,\d+$") == 1


def _printed_role(cells: pa.Array) -> Found | None:
    if share_matching(cells, r"""^\{\s*("[^"]*"|'[^']*'|\d+)\s*:""") > 0.5:
        return None  # Objects.
    if share_matching(cells, r"^.[-+\d.eE,\s]*.$") == 1 and share_matching(cells, _FRACTION) > 0.5:
        return "sparse", "a vector in brackets"
    return "tags", "lists in brackets"


def _role_of_numbers(name: str, cells: pa.Array, decimal: str | None) -> Found | None:
    """Cells such as `12,7` or `101 120` are numbers, unless they show signs of being lists."""
    for mark in " " if decimal else ", ":
        if share_matching(cells, rf"^(0|[1-9]\d*)({mark}(0|[1-9]\d*))*$") < 1:
            continue
        lengths, names, _ = tags_of(cells, mark)
        later = places_within(lengths) > 0
        heads, tails = (set(names.filter(side).to_pylist()) for side in (~later, later))
        # The parts of numbers are not drawn from the same few values.
        if len(tails) < 5 or len(heads & tails) < 0.8 * len(heads | tails):
            continue
        # Fractions are printed with a fixed number of digits, or else with no zeros at the end.
        uneven = len(set(map(len, tails))) > 1 and any(tail[1:].endswith("0") for tail in tails)
        if uneven or mark == " " or lengths.max() > 2:
            return "tags", f"tags joined by {mark!r}"
        if lengths.min() == 1 and "0" not in heads:
            raise DataError(
                f"Column '{name}': is '{cells[int(lengths.argmax())]}' a list or a number? "
                f"Say with --tags {name}, or with --decimal , or --decimal ."
            )
    return None


def _spaced_role(cells: pa.Array, distinct_share: float) -> Found | None:
    """Names such as `New York` stay ids: they recur, and their words seldom combine anew."""
    if len(cells) < FEWEST_TEXTS or share_matching(cells, r"\S\s+\S") < 0.3:
        return None
    items = pc.ascii_split_whitespace(cells).flatten()
    words = words_of(cells).names
    vocabulary = len(words.unique())
    uneven = evident_separator(cells, " ") is not None
    if share_matching(items, r"[\d_]") > 0.8:
        is_list = uneven or (share_matching(cells, r"^(\S+ ){3}") > 0.9 and distinct_share > 0.3)
        recurring = len(items.unique()) <= len(items) / 2
        return ("tags", "tags joined by ' '") if is_list and recurring else None
    combined = uneven and len(cells) > 1.5 * vocabulary
    if combined or (distinct_share > 0.3 and vocabulary <= 0.6 * len(words)):
        return "text", "free text"
    return None
