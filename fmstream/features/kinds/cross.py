"""Two or more fields as one: their codes are hashed pair by pair, from the left.

At most one part is multi-valued. Each of its entries is then crossed, and keeps its value.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import mmh3
import pyarrow as pa

from fmstream.features.cells import cell_text, require_length
from fmstream.features.kinds.base import Kind, Namer, OnnxItems, Pairs
from fmstream.kernels.hashed_rows import Codes, Entries
from fmstream.kernels.hashing import LOW_BITS, cross_codes

if TYPE_CHECKING:
    from fmstream.export.graph import Graph
    from fmstream.features.schema import Field, Schema

WORD = 0xFFFFFFFF
_pack_pair = struct.Struct("<II").pack


class Cross(Kind):
    """Its forms take what the same forms of its parts gave."""

    def most_codes(self, field: Field) -> None:
        return None

    def title(self, field: Field) -> str:
        return field.name

    def check(self, field: Field, schema: Schema) -> None:
        if len(field.columns) < 2:
            raise ValueError("crosses fewer than two fields")
        for name in field.columns:
            if name not in schema.numbers or schema.field_named(name).is_cross:
                raise ValueError(f"crosses '{name}', which is not the field of a column")
        multi_valued = [
            name for name in field.columns if not schema.field_named(name).single_valued
        ]
        if len(multi_valued) > 1:
            raise ValueError("crosses more than one multi-valued field")
        if field.single_valued != (not multi_valued):
            raise ValueError("disagrees with its parts on being single-valued")

    def namer(self, field: Field, schema: Schema, row: Mapping[str, pa.Array]) -> Namer:
        text = ":".join(cell_text(row[schema.field_named(name).key][0]) for name in field.columns)
        return lambda code: text

    def write_codes(self, parts: list[Codes], out: Codes) -> None:
        require_length(len(out), *parts)
        out[:] = parts[0]
        for part in parts[1:]:
            cross_codes(out, part, len(out))

    def entries(self, parts: list[Codes | Entries]) -> Entries:
        many = next(part for part in parts if isinstance(part, Entries))
        codes = many.codes.copy()
        for_each_entry = [
            part.codes if isinstance(part, Entries) else part.repeat(many.lengths) for part in parts
        ]
        self.write_codes(for_each_entry, codes)
        return many._replace(codes=codes)

    def of_row(self, parts: list[Any]) -> int | Pairs:
        for place, part in enumerate(parts):
            if type(part) is list:
                before, after = parts[:place], parts[place + 1 :]
                return [(_row_code([*before, code, *after]), value) for code, value in part]
        return _row_code(parts)

    def onnx(self, graph: Graph, parts: list[OnnxItems]) -> OnnxItems:
        codes, values = parts[0]
        for part in parts[1:]:
            tops = [graph.Div(code, 1 << LOW_BITS) for code in (codes, part.codes)]
            lows = [graph.Mod(code, WORD + 1) for code in (codes, part.codes)]
            high, low = graph.hash_pair(tops[0], tops[1], 0), graph.hash_pair(lows[0], lows[1], 1)
            codes = graph.code(high, low)
            values = graph.Mul(values, part.values)
        return OnnxItems(codes, values)


def _row_code(codes: list[int]) -> int:
    code = codes[0]
    for other in codes[1:]:
        high = mmh3.hash(_pack_pair(other >> LOW_BITS, code >> LOW_BITS), 0, False)
        low = mmh3.hash(_pack_pair(other & WORD, code & WORD), 1, False)
        code = high << LOW_BITS | low >> LOW_BITS
    return code


CROSS = Cross()
