"""Text to numbers in an ONNX graph, as `numbers.to_numbers` reads it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from fmstream.features.numbers import CURRENCIES, DECIMAL_COMMA, DECIMAL_POINT, GROUPERS

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

# Cast fails on an exponent beyond a double's.
_PLAIN = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?|inf|infinity)"
_FORMATTED = (
    f"[-+−]?([{CURRENCIES}] *[-+−]?)?[\\d.,{GROUPERS}]+([eE][-+]?\\d+)?([ \u00a0]*[{CURRENCIES}%])?"
)
_MOST_MARKS = 6  # Of one sort in a cell.


def onnx_numbers(graph: Graph, cells: Value, are_text: bool, decimal: str | None) -> Value:
    """NaN for text that is no number."""
    if not are_text:
        return cells
    texts = graph.trimmed(cells)
    is_plain = graph.RegexFullMatch(texts, pattern=_PLAIN)
    if decimal == ",":
        is_plain = graph.And(is_plain, graph.Not(_matches(graph, texts, DECIMAL_COMMA)))
    plain = graph.to_double(graph.Where(is_plain, texts, "nan"))
    is_formatted = graph.And(graph.RegexFullMatch(texts, pattern=_FORMATTED), graph.Not(is_plain))

    def with_formatted() -> Value:
        return graph.Where(is_formatted, _formatted(graph, texts, decimal), plain)

    # ONNX cannot replace text, and splitting it is slow, so plain batches skip that.
    return graph.if_any(is_formatted, with_formatted, plain)


def _matches(graph: Graph, texts: Value, pattern: str) -> Value:
    return graph.RegexFullMatch(texts, pattern=f"(?i){pattern}")


def _formatted(graph: Graph, texts: Value, decimal: str | None) -> Value:
    divisor = graph.Where(_matches(graph, texts, ".*%"), 100.0, 1.0)
    for ornament in f"{CURRENCIES}{GROUPERS}% ":
        texts = _without(graph, texts, ornament)
    texts = _replaced(graph, texts, "−", "-")
    as_point, as_comma = (_matches(graph, texts, p) for p in (DECIMAL_POINT, DECIMAL_COMMA))
    if not decimal:
        ambiguous = graph.And(as_point, as_comma)
        divisor = graph.Where(ambiguous, np.nan, divisor)
    if decimal != ",":
        as_comma = graph.And(
            as_comma, graph.Not(graph.Or(as_point, _matches(graph, texts, _PLAIN)))
        )
    from_comma = _replaced(graph, _without(graph, texts, "."), ",", ".")
    texts = graph.Where(as_point, _without(graph, texts, ","), texts)
    texts = graph.Where(as_comma, from_comma, texts)
    numbers = graph.to_double(graph.Where(_matches(graph, texts, _PLAIN), texts, "nan"))
    return graph.Div(numbers, divisor)


def _parts(graph: Graph, texts: Value, mark: str, splits: int) -> list[Value]:
    # The added marks make every text split into the same number of parts.
    padded = graph.StringConcat(texts, mark * (splits + 1))
    parts = graph.StringSplit(padded, outputs=2, delimiter=mark, maxsplit=splits + 1)
    return [graph.Gather(parts, place, axis=-1) for place in range(splits + 1)]


def _without(graph: Graph, texts: Value, mark: str) -> Value:
    return functools.reduce(graph.StringConcat, _parts(graph, texts, mark, _MOST_MARKS))


def _replaced(graph: Graph, texts: Value, old: str, new: str) -> Value:
    """For the texts that hold `old` once."""
    before, after = _parts(graph, texts, old, 1)
    joined = graph.StringConcat(graph.StringConcat(before, new), after)
    return graph.Where(_matches(graph, texts, f"[^{old}]*{old}[^{old}]*"), joined, texts)
