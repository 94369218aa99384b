"""Words for yes and no. They are 1 and 0 only in a column of flags: elsewhere `F` is a grade."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fmstream.features.cells import is_text, overlook
from fmstream.features.ids import Hashing, id_coder, id_codes, missing_id_code
from fmstream.kernels.hashed_rows import Codes
from fmstream.sources.batch import MOST_COLUMNS

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

PAIRS = (("1", "0"), ("t", "f"), ("y", "n"), ("yes", "no"), ("on", "off"))


def _spellings(word: str) -> set[str]:
    return {word, word.upper(), word.title()}


def are_flags(arrays: list[pa.Array]) -> bool:
    """Whether each array holds nothing but one pair of words."""
    hashing = Hashing((0, 1))
    code_of = id_coder(hashing)
    pairs = [{*map(code_of, {"", *_spellings(yes), *_spellings(no)})} for yes, no in PAIRS]

    def fits(array: pa.Array) -> bool:
        found = set(np.unique(id_codes(array, hashing, overlook)).tolist())
        return any(found <= pair for pair in pairs)

    return bool(arrays) and all(
        not pa.types.is_nested(array.type) and fits(array[:64]) and fits(array) for array in arrays
    )


@functools.lru_cache(MOST_COLUMNS)
def _digit_codes(hashing: Hashing) -> dict[int, int]:
    """From the code of each word to that of its digit."""
    code_of = id_coder(hashing)
    return {
        code_of(spelling): code_of(digit)
        for pair in PAIRS[1:]
        for word, digit in zip(pair, PAIRS[0], strict=True)
        for spelling in _spellings(word)
    }


def unify(array: pa.Array, hashing: Hashing, codes: Codes) -> None:
    """Give the array's words the codes of their digits."""
    if not (is_text(array.type) or pa.types.is_dictionary(array.type)):
        return
    one, zero = map(id_coder(hashing), PAIRS[0])
    if ((codes == one) | (codes == zero) | (codes == missing_id_code(hashing))).all():
        return
    digits = _digit_codes(hashing)
    for code in digits.keys() & pa.array(codes).unique().to_pylist():
        np.putmask(codes, codes == code, np.uint64(digits[code]))


def flag_coder(hashing: Hashing) -> Callable[[Any], int]:
    code_of, digits = id_coder(hashing), _digit_codes(hashing)

    def code(value: Any) -> int:
        found = code_of(value)
        return digits.get(found, found)

    return code


def onnx_unified(graph: "Graph", codes: "Value", hashing: Hashing) -> "Value":
    for word, digit in sorted(_digit_codes(hashing).items()):
        codes = graph.Where(graph.Equal(codes, word), digit, codes)
    return codes
