"""A list in one text, joined by a separator or printed in brackets (docs/hashing.md)."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.features.cells import as_text, mask_of, text_buffers
from fmstream.features.onnx_pieces import EDGE, Pieces

SEPARATORS = ",|;\t^\x02 "  # Hive joins with \x02. The space is last, as it often pads the others.
# Round brackets need a comma, as `(no genres listed)` is a tag.
PRINTED = r""" *(\[[^\]]*\]|\{[^}]*\}|\(([^),]*,[^)]*)?\)|[\[{(]['"].*['"],?[\]})]) *"""
NULLS = ("None", "null", "NULL", "nan", "NaN", "<NA>")
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_PRINTED = re.compile(PRINTED, re.DOTALL)
_QUOTED_ITEM = re.compile(rf"(?<!\w)(?:{_QUOTED})", re.DOTALL)  # Not the apostrophe of a word.
_SPACED_QUOTES = r""".*['"]\s+['"].*"""  # As NumPy prints texts.
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
# Lists whose quotes can simply be deleted. Python takes the other quoted ones apart.
_PLAIN_ITEM = r"""('[^'"\\,]*'|"[^'"\\,]*")"""
_PLAINLY_QUOTED = rf"^{_PLAIN_ITEM}(, ?{_PLAIN_ITEM})*$"
_INTRICATE = r"""['"\n]|np\.|""" + "|".join(NULLS)


def split_cell(text: str, separators: str) -> list[str]:
    if _PRINTED.fullmatch(text):
        return _printed_items(text.strip(" ")[1:-1], separators)
    for separator in separators:
        if separator in text:
            return text.split(separator)
    return [text]


def _printed_items(body: str, separators: str) -> list[str]:
    """`body` is what stands between the brackets."""
    body = _NUMPY_SCALAR.sub(r"\1", body).replace("\n", " ")
    bare = _QUOTED_ITEM.sub("", body)
    marks = "," + separators if bare.strip(" ") else " "  # NumPy puts just spaces between texts.
    mark = re.escape(next((mark for mark in marks if mark in bare), ","))
    found = re.findall(rf"(?s) *(?:({_QUOTED})(?= *{mark}| *$)|([^{mark}]+))", body)
    items = [_unquoted(quoted) if quoted else bare.strip(" ") for quoted, bare in found]
    return [
        item for item, (quoted, _) in zip(items, found, strict=True) if quoted or item not in NULLS
    ]


def _unquoted(item: str) -> str:
    if "\\" in item:
        # Escapes as JSON or Python writes them. Half of a surrogate pair cannot be encoded.
        with contextlib.suppress(ValueError, SyntaxError):
            text: str = json.loads(item) if item[0] == '"' else ast.literal_eval(item)
            return text.encode().decode()
    return item[1:-1]


def split_cells(array: pa.Array, separators: str) -> pa.Array:
    """`split_cell` of each text, as an array of lists."""
    texts = as_text(array)
    data, offsets = text_buffers(texts)
    content = data[offsets[0] : offsets[-1]].tobytes()
    present = [mark for mark in separators if mark.encode() in content]
    has_brackets = any(bracket in content for bracket in (b"[", b"{", b"("))
    if len(present) < 2 and not has_brackets:
        return _split(texts, present[0] if present else separators[0])
    joined = _rejoined(texts, present)
    if has_brackets:
        printed = _matching(texts, f"(?s)^{PRINTED}$")
        bodies = pc.utf8_slice_codeunits(pc.ascii_trim(texts.filter(printed), " "), 1, -1)
        joined = pc.replace_with_mask(joined, printed, _rejoined_bodies(bodies, separators))
    return _split(joined, EDGE)


def _split(texts: pa.Array, separator: str) -> pa.Array:
    """An empty text is a list of none."""
    empty = pc.equal(pc.binary_length(texts), 0)
    if empty.true_count:
        texts = pc.if_else(empty, None, texts)
    return pc.split_pattern(texts, separator)


def _matching(texts: pa.Array, pattern: str) -> np.ndarray:
    return mask_of(pc.match_substring_regex(texts, pattern))


def _rejoined(texts: pa.Array, separators: Iterable[str]) -> pa.Array:
    """The texts with EDGE in place of the first of the separators that each holds."""
    joined, left = texts, mask_of(texts.is_valid())
    for mark in separators:
        chosen = left & mask_of(pc.match_substring(texts, mark))
        if chosen.any():
            marked = pc.replace_substring(texts, mark + " ", EDGE) if mark != " " else texts
            joined = pc.if_else(chosen, pc.replace_substring(marked, mark, EDGE), joined)
            left = left & ~chosen
        if not left.any():
            break
    return joined


def _rejoined_bodies(bodies: pa.Array, separators: str) -> pa.Array:
    joined = _rejoined(bodies, "," + separators)
    intricate = _matching(bodies, _INTRICATE)
    if intricate.any():
        plain = _matching(bodies, _PLAINLY_QUOTED)
        unquoted = pc.replace_substring(pc.replace_substring(bodies, "'", ""), '"', "")
        joined = pc.if_else(plain, _rejoined(unquoted, ","), joined)
        rest = intricate & ~plain
        texts = [EDGE.join(_printed_items(b, separators)) for b in bodies.filter(rest).to_pylist()]
        joined = pc.replace_with_mask(joined, rest, pa.array(texts, bodies.type))
    return joined


def onnx_split(cells: Pieces, separators: str) -> Pieces:
    """It differs from `split_cell` in knowing no escapes, and no separators within quotes."""
    graph, printed = cells.graph, cells.matches(PRINTED)
    pieces = cells.with_texts(graph.trimmed(cells.texts)).without_ends("[{(", "]})", printed)
    pieces = pieces.split("\n", printed)
    spaced = graph.And(printed, cells.matches(_SPACED_QUOTES))
    for between in ("' '", '" "', "' \"", "\" '"):
        pieces = pieces.split(between, spaced)
    done = graph.And(printed, cells.matches(".*,.*"))
    pieces, done = pieces.split(",", done), graph.Or(done, spaced)
    done = graph.Or(done, cells.matches(rf" *[\[{{]({_QUOTED})[\]}}] *"))
    for mark in separators:
        holds = cells.matches(rf".*\x{ord(mark):02x}.*")
        pieces = pieces.split(mark, graph.And(holds, graph.Not(done)))
        done = graph.Or(done, holds)
    pieces = pieces.with_texts(graph.trimmed(pieces.texts))
    is_null = graph.And(graph.Gather(printed, pieces.rows), pieces.matches("|".join(NULLS)))
    pieces = pieces.with_texts(graph.Where(is_null, "", pieces.texts))
    return pieces.without_ends("'\"", "'\"", printed)
