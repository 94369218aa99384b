"""Texts cut into pieces in an ONNX graph, which can match and split text but not edit it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value

EDGE = "\x1f"  # Marks where a text starts or ends, so that a split can take off just that end.


@dataclass(frozen=True)
class Pieces:
    """The pieces of all rows in one dimension, since padding would multiply with each split."""

    graph: Graph
    texts: Value
    rows: Value  # Each piece's row, in rising order.
    count: Value  # Of rows, with shape (1).

    @staticmethod
    def of(graph: Graph, cells: Value) -> Pieces:
        count = graph.Shape(cells, end=1)
        rows = graph.Range(0, graph.Squeeze(count), 1)
        return Pieces(graph, graph.Reshape(cells, [-1]), rows, count)

    def matches(self, pattern: str) -> Value:
        return self.graph.RegexFullMatch(self.texts, pattern=f"(?s){pattern}")

    def with_texts(self, texts: Value) -> Pieces:
        return replace(self, texts=texts)

    def split(self, delimiter: str, in_rows: Value | None = None) -> Pieces:
        """Empty pieces are dropped. `in_rows` says for each row whether to split it."""
        graph, texts = self.graph, self.texts
        if in_rows is not None:
            chosen = graph.Gather(in_rows, self.rows)
            whole, texts = graph.Where(chosen, "", texts), graph.Where(chosen, texts, "")
        # The extra text keeps the result one column wide when all the others are empty.
        texts = graph.Concat(texts, np.array(["x"], object), axis=0)
        parts = graph.Slice(graph.StringSplit(texts, outputs=2, delimiter=delimiter), [0], [-1])
        if in_rows is not None:
            parts = graph.Concat(graph.Unsqueeze(whole, [1]), parts, axis=1)
        places = graph.NonZero(graph.Not(graph.Equal(parts, "")))
        rows = graph.Gather(self.rows, graph.Gather(places, 0))
        return replace(self, texts=graph.GatherND(parts, graph.Transpose(places)), rows=rows)

    def without_ends(self, opening: str, closing: str, in_rows: Value) -> Pieces:
        """Take `opening` off the start of the pieces that have it, and `closing` off the end."""
        graph = self.graph
        marked = graph.StringConcat(graph.StringConcat(EDGE, self.texts), EDGE)
        pieces = self.with_texts(graph.Where(graph.Gather(in_rows, self.rows), marked, self.texts))
        for delimiter in (*(EDGE + m for m in opening), *(m + EDGE for m in closing), EDGE):
            pieces = pieces.split(delimiter)
        return pieces

    def by_row(self, codes: Value, missing: int) -> Value:
        """The pieces' codes with shape (rows, items), filled up with `missing`."""
        graph = self.graph
        ones = graph.Expand(1, graph.Shape(self.rows))
        zeros = graph.Expand(0, self.count)
        lengths = graph.ScatterElements(zeros, self.rows, ones, reduction="add")
        starts = graph.Gather(graph.CumSum(lengths, 0, exclusive=1), self.rows)
        places = graph.Sub(graph.CumSum(ones, 0, exclusive=1), starts)
        width = graph.ReduceMax(graph.Concat(lengths, [1], axis=0))
        size = graph.Mul(self.count, width)
        flat = graph.Add(graph.Mul(self.rows, width), places)
        filled = graph.ScatterElements(graph.Expand(missing, size), flat, codes)
        return graph.Reshape(filled, graph.Concat(self.count, width, axis=0), allowzero=1)
