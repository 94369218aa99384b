"""Rows to scores, from a model in training or from a saved one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Block
from fmstream.kernels.hashed_rows import HashedRows
from fmstream.kernels.rows import Weights
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.scoring import scorer, scratch_size
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import Vocabulary

Floats32 = NDArray[np.float32]


class Scorer:
    """Safe to share between threads."""

    def __init__(
        self, spec: ModelSpec, vocabulary: Vocabulary, weights: Weights, bias: float
    ) -> None:
        self.spec, self.vocabulary, self.regions = spec, vocabulary, vocabulary.regions
        self._weights, self._offset = weights, spec.label_shift + spec.label_scale * bias
        self._kernel = scorer(spec.family, saved=len(weights.scales) > 0)
        self.link = spec.objective.link

    def of_fields(self, fields: Sequence[int]) -> "Scorer":
        """A scorer of rows that hold only these fields."""
        part, chosen = copy.copy(self), list(fields)
        part.regions = [self.regions[field] for field in chosen]
        groups, scales = self._weights.groups[chosen], self._weights.scales[chosen]
        part._weights = self._weights._replace(groups=groups, scales=scales)
        return part

    def block_of(self, hashed: HashedRows) -> Block:
        return self.vocabulary.block_of(hashed, self.regions)

    def bound(
        self, block: Block, raw: Floats32, context: Floats32 | None = None
    ) -> tuple[Callable[[], int], Floats32]:
        """A call that scores the block's buffers into `raw`, and the context that it leaves."""
        scratch = aligned_zeros(scratch_size(self.spec.family), np.float32)
        given = (scratch, False) if context is None else (context, True)
        room = np.empty(self.spec.room_for_pairs(block), np.uint32)
        call = self._kernel.bind(self._weights, block, block.rows, room, scratch, *given, raw)
        return call, scratch

    def scores(self, block: Block) -> NDArray[np.float64]:
        """What the objective's link turns into predictions. The block holds this model's slots."""
        raw = np.empty(block.rows, np.float32)
        self.bound(block, raw)[0]()
        scores: NDArray[np.float64] = self.finish(raw.astype(np.float64))
        return scores

    def finish(self, raw: Any) -> Any:
        return self._offset + self.spec.label_scale * raw
