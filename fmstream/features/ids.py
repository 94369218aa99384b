"""Values of any type to the codes of their canonical text (docs/hashing.md).

Text is hashed in three places alone: `id_codes` for a batch, `id_coder` for a single value and
`onnx_id_codes` in an exported graph.
"""

import math
import re
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import (
    Reject,
    WrongTypeError,
    is_text,
    mask_of,
    raw_values,
    require_length,
    text_buffers,
    with_missing,
)
from fmstream.kernels.canonical import (
    MOST_EXPONENT,
    UUID_BYTES,
    UUID_LENGTH,
    hash_spellings,
    hash_uuid_bytes,
)
from fmstream.kernels.hashed_rows import Codes
from fmstream.kernels.hashing import LOW_BITS, Seeds, hash_integers, hash_texts, look_up

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

# Past these, a float cannot tell one whole number from the next.
EXACT_BELOW = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}
WHOLE_WITH_ZEROS = r"-?[0-9]+\.0+"
INEXACT = "is a float too large to be an exact id. Store the column as integers or text."
HASH_VERSION = 2
WHOLE_WITH_POINT = r"-?[0-9]+\.0*"
UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# As R, Java and NumPy print whole floats. With neither point nor plus, it may be a hex id.
WHOLE_WITH_EXPONENT = r"(0|-?[1-9])(\.0+[eE]\+?|[eE]\+)0?0|" + "|".join(
    rf"-?[1-9](\.[0-9]{{1,{power}}}0*[eE]\+?|[eE]\+){'0?' if power < 10 else ''}{power}"
    for power in range(1, MOST_EXPONENT + 1)
)
_WHOLE = {1: re.compile(WHOLE_WITH_ZEROS), 2: re.compile(WHOLE_WITH_POINT)}
_FLAGS = {1: {"true": "true", "false": "false"}, 2: {"true": "1", "false": "0"}}
_ANY_CASE = {word: "".join(f"[{c}{c.upper()}]" for c in word) for word in ("true", "false")}
_UUID, _WHOLE_WITH_EXPONENT = re.compile(UUID), re.compile(WHOLE_WITH_EXPONENT)
_TEXT_BYTES = re.compile(
    rb"([ -\x7f]|[\xc0-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xff][\x80-\xbf]{3})*"
)


class Hashing(NamedTuple):
    """How one column's values are hashed."""

    seeds: Seeds
    version: int = HASH_VERSION


def id_codes(array: pa.Array, hashing: Hashing, reject: Reject, out: Codes | None = None) -> Codes:
    kind, count = array.type, len(array)
    codes = np.empty(count, np.uint64) if out is None else out
    require_length(count, codes)
    seeds, version = hashing
    missing = missing_id_code(hashing)
    if array.null_count == count:
        codes[:] = missing
        return codes
    if is_text(kind) and version == 1:
        hash_texts(*text_buffers(array), count, seeds, codes)
    elif is_text(kind):
        hash_spellings(*text_buffers(array), count, seeds, np.empty(UUID_LENGTH, np.uint8), codes)
        if kind in (pa.binary(), pa.large_binary()):
            _hash_uuids(array, seeds, codes, certain=False)
    elif kind == pa.uuid() and version > 1:
        _hash_uuids(array.storage.cast(pa.binary()), seeds, codes, certain=True)
    elif isinstance(kind, pa.BaseExtensionType) and version > 1:
        return id_codes(array.storage, hashing, reject, codes)
    elif pa.types.is_dictionary(kind):
        if len(array.dictionary) > 2 * count or not is_text(kind.value_type):
            return id_codes(array.dictionary_decode(), hashing, reject, codes)
        known = id_codes(array.dictionary, hashing, reject)
        indices = array if kind.index_type == pa.int32() else array.indices.cast(pa.int32())
        look_up(known, len(known), raw_values(indices, np.int32), count, codes)
    elif (pa.types.is_integer(kind) and kind != pa.uint64()) or (
        kind == pa.bool_() and version > 1
    ):
        _hash_whole(raw_values(array.cast(pa.int64()), np.int64), seeds, codes)
    elif pa.types.is_floating(kind):
        _hash_floats(array, hashing, reject, codes)
    else:
        return id_codes(_text_of(array), hashing, reject, codes)
    return with_missing(array, codes, missing)


def id_coder(hashing: Hashing) -> Callable[[Any], int]:
    """From one Python value to its code. The coder raises ValueError for what is no id."""
    murmur, ((first, second), version) = mmh3.hash, hashing

    def code(value: Any) -> int:
        text = canonical_text(value, version)
        return murmur(text, first, False) << LOW_BITS | murmur(text, second, False) >> LOW_BITS

    return code


def missing_id_code(hashing: Hashing) -> int:
    """A missing value has the code of the empty text."""
    return id_coder(hashing)("")


def onnx_id_codes(graph: "Graph", texts: "Value", hashing: Hashing) -> "Value":
    texts, whole = graph.trimmed(texts), _WHOLE[hashing.version].pattern

    def hashed(values: "Value") -> "Value":
        return graph.code(*(graph.murmur(values, seed) for seed in hashing.seeds))

    def matching(pattern: str) -> "Value":
        return graph.RegexFullMatch(texts, pattern=pattern)

    def respelled() -> "Value":
        before_point = graph.first_part(texts, delimiter=".", maxsplit=1)
        codes = graph.Where(matching(whole), hashed(before_point), plain)
        for word, pattern in _ANY_CASE.items():
            codes = graph.Where(matching(pattern), id_coder(hashing)(word), codes)
        if hashing.version > 1:
            has_exponent, is_uuid = matching(WHOLE_WITH_EXPONENT), matching(UUID)
            numbers = graph.to_int64(graph.to_double(graph.Where(has_exponent, texts, "0")))
            codes = graph.Where(has_exponent, hashed(graph.to_text(numbers)), codes)
            lowered = graph.in_case(graph.Where(is_uuid, texts, "x"), "LOWER", locale="C")
            codes = graph.Where(is_uuid, hashed(lowered), codes)
        return codes

    # Most batches hold no text that has another spelling, and skip those nodes.
    plain = hashed(texts)
    unusual = matching("|".join([whole, *_ANY_CASE.values(), WHOLE_WITH_EXPONENT, UUID]))
    return graph.if_any(unusual, respelled, plain, whole=True)


def _hash_uuids(array: pa.Array, seeds: Seeds, codes: Codes, certain: bool) -> None:
    scratch = np.empty(UUID_LENGTH, np.uint8)
    hash_uuid_bytes(*text_buffers(array), len(array), int(certain), seeds, scratch, codes)


def _hash_whole(values: np.ndarray, seeds: Seeds, codes: Codes) -> None:
    hash_integers(values, len(values), seeds, np.empty(20, np.uint8), codes)


def _hash_floats(array: pa.Array, hashing: Hashing, reject: Reject, codes: Codes) -> None:
    values = raw_values(array.cast(pa.float64()), np.float64)
    values = np.where(mask_of(array.is_valid()), values, np.nan)
    exact = np.abs(values) < EXACT_BELOW[array.type.bit_width]
    reject(np.flatnonzero(np.isfinite(values) & ~exact), INEXACT)
    whole = exact & (values == np.trunc(values))
    _hash_whole(np.where(whole, values, 0).astype(np.int64), hashing.seeds, codes)
    if not whole.all():
        rest = np.flatnonzero(~whole)
        others = pc.if_else(pc.is_nan(array), None, array).take(rest)
        codes[rest] = id_codes(others.cast(pa.string()), hashing, reject)


def _text_of(array: pa.Array) -> pa.Array:
    if pa.types.is_nested(array.type):
        raise WrongTypeError(f"holds {array.type} where one value is expected")
    if pa.types.is_fixed_size_binary(array.type):
        return array.cast(pa.binary())
    text = array.cast(pa.string())
    if pa.types.is_decimal(array.type):
        # As a float would print: 1.50 is 1.5, and the 0E-8 of a long scale is 0.
        text = pc.replace_substring_regex(text, r"^0E.*", "0")
        text = pc.replace_substring_regex(text, r"(\.[0-9]*[1-9])0+$", r"\1")
    return text


def canonical_text(value: Any, version: int = HASH_VERSION) -> str | bytes:
    """The same rules for one Python value. Raises ValueError for what is no id."""
    if type(value) is str:
        text = value.strip(" ")
        if "." in text or "+" in text:
            if _WHOLE[version].fullmatch(text):
                return text.partition(".")[0]
            if version > 1 and _WHOLE_WITH_EXPONENT.fullmatch(text):
                return f"{float(text):.0f}"
        elif 3 < len(text) < 6:
            return _FLAGS[version].get(text.lower(), text)
        elif len(text) == UUID_LENGTH and version > 1 and _UUID.fullmatch(text):
            return text.lower()
        return text
    if type(value) is int:
        return str(value)
    if value is None:
        return ""
    if version > 1:
        if isinstance(value, bool | np.bool_):
            return str(int(value))
        if isinstance(value, uuid.UUID):
            return str(value)
        if type(value) is bytes and len(value) == UUID_BYTES and not _TEXT_BYTES.fullmatch(value):
            return str(uuid.UUID(bytes=value))
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        if float(value).is_integer():
            if abs(float(value)) >= EXACT_BELOW[getattr(value, "itemsize", 8) * 8]:
                raise ValueError(INEXACT)
            return str(int(value))
    if isinstance(value, bytes):
        return str(canonical_text(value.decode("latin-1"), version)).encode("latin-1")
    try:
        return canonical_text(_text_of(pa.array([value], from_pandas=True))[0].as_py(), version)
    except (WrongTypeError, pa.ArrowException):
        raise ValueError("is not a single value.") from None
