"""Blocks to scores, from a training table or from a saved model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.kernels.blocks import Block
from fmstream.kernels.runtime.memory import aligned_zeros
from fmstream.kernels.scoring import scorer, scratch_size
from fmstream.kernels.staging import Regions, Weights
from fmstream.state.spec import ModelSpec

Floats32 = NDArray[np.float32]


class Scorer:
    """Safe to share between threads."""

    def __init__(self, spec: ModelSpec, weights: Weights, bias: float) -> None:
        self.spec, self._weights, self._regions = spec, weights, spec.regions
        self._offset = spec.label_shift + spec.label_scale * bias
        self._kernel = scorer(spec.family, saved=len(weights.index) > 0)
        self.link = spec.objective.link

    def of_fields(self, fields: Sequence[int]) -> "Scorer":
        """A scorer of blocks that hold only these fields."""
        part, chosen, (starts, sizes, _) = copy.copy(self), list(fields), self._regions
        part._regions = Regions(starts[chosen], sizes[chosen], 0)
        groups, scales = self._weights.groups[chosen], self._weights.scales[chosen]
        part._weights = self._weights._replace(groups=groups, scales=scales)
        return part

    def bound(
        self, block: Block, raw: Floats32, context: Floats32 | None = None
    ) -> tuple[Callable[[], int], Floats32]:
        """A call that scores the block's buffers into `raw`, and the context that it leaves."""
        scratch = aligned_zeros(scratch_size(self.spec.family), np.float32)
        given = (scratch, False) if context is None else (context, True)
        rows = (block, block.rows, self.spec.stage_for(block))
        return self._kernel.bind(self._weights, self._regions, *rows, scratch, *given, raw), scratch

    def scores(self, block: Block) -> NDArray[np.float64]:
        """What the objective's link turns into predictions."""
        raw = np.empty(block.rows, np.float32)
        self.bound(block, raw)[0]()
        scores: NDArray[np.float64] = self.finish(raw.astype(np.float64))
        return scores

    def finish(self, raw: Any) -> Any:
        return self._offset + self.spec.label_scale * raw
