"""Free text, as a list of its case-folded words."""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import as_text
from fmstream.features.kinds.tags import Tags
from fmstream.features.lists import Items, tags_of

if TYPE_CHECKING:
    from fmstream.features.infer.sample import ColumnSample
    from fmstream.features.onnx_pieces import Pieces
    from fmstream.features.schema import Field

# Listed, rather than a class of Unicode's, since an ONNX graph splits at one mark at a time.
MARKS = string.whitespace + string.punctuation.replace("_", "") + "\xa0¡¿«»–—‘’“”„…\u3000、。，！？"
_BETWEEN_WORDS = "[" + "".join(rf"\x{{{ord(mark):x}}}" for mark in MARKS) + "]+"
_ASCII_WORD = re.compile(f"[^{re.escape(MARKS)}]+")


def words_of(array: pa.Array) -> Items:
    """The words of each text, or of all the texts in each list. Some may be empty."""
    cells = tags_of(array, None)
    # Through upper case, so that letters with two lower cases, as sigma has, become one.
    folded = pc.utf8_lower(pc.utf8_upper(as_text(cells.names)))
    words = tags_of(pc.split_pattern_regex(folded, _BETWEEN_WORDS), None)
    ends = np.append(0, np.cumsum(words.lengths))[np.cumsum(cells.lengths)]
    return Items(np.diff(ends, prepend=0), words.names)


class Words(Tags):
    def fit(
        self, field: Field, sample: ColumnSample, roles: list[str], values: ColumnSample | None
    ) -> Field:
        for array in sample.arrays:
            tags_of(array, None)  # Raises if the column's type cannot hold texts.
        return field

    def items(self, field: Field, arrays: list[pa.Array]) -> Items:
        return words_of(arrays[0])

    def row_items(self, field: Field) -> Callable[[Any], list[Any]]:
        def items(value: Any) -> list[Any]:
            if type(value) is not str or not value.isascii():  # Python folds a few letters apart.
                raise TypeError
            return _ASCII_WORD.findall(value.lower())

        return items

    def onnx_items(self, field: Field, cells: Pieces) -> Pieces:
        texts = cells.texts
        for case in ("UPPER", "LOWER"):
            texts = cells.graph.in_case(texts, case, locale="C.UTF-8")
        words = cells.with_texts(texts)
        for mark in reversed(MARKS):  # Spaces come last, while there are few pieces to go over.
            words = words.split(mark)
        return words
