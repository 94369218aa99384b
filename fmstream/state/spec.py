"""Everything about a model but its weights: features, kind, and the layout of its table."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.errors import DamagedError, DataError
from fmstream.features.schema import HASH_VERSION, Schema
from fmstream.kernels.blocks import Block
from fmstream.kernels.families import Shape, padded
from fmstream.kernels.losses import LOSSES
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.staging import Regions, Stage

MOST_PAIRED_FEATURES = 500


@dataclass(frozen=True)
class ModelSpec:
    schema: Schema
    model: str
    loss: str
    rank: int
    bits: int
    sizes: tuple[int, ...]  # The slots of each field, and then those of Poly2's pairs.
    groups: tuple[int, ...] = ()  # With interaction groups: the group of each field,
    meetings: tuple[tuple[int, ...], ...] = ()  # and the pairs of groups that interact.
    label_shift: float = 0.0  # A score is label_shift + label_scale * (what the weights give).
    label_scale: float = 1.0

    @functools.cached_property
    def shape(self) -> Shape:
        fields = len(self.schema.fields)
        groups = fields if self.model in ("fwfm", "ffm") else max(self.groups, default=0) + 1
        family = "grouped" if self.groups else self.model
        return Shape(family, padded(self.rank), groups, self.schema.dense < fields)

    @functools.cached_property
    def regions(self) -> Regions:
        sizes = np.array(self.sizes, np.uint32)
        return Regions(np.cumsum(sizes, dtype=np.uint32) - sizes, sizes, len(self.schema.fields))

    @property
    def slots(self) -> int:
        return sum(self.sizes)

    @property
    def slot_size(self) -> int:
        """Bytes in training."""
        return 4 * (HEAD + self.shape.stride)

    @property
    def binary(self) -> bool:
        return LOSSES[self.loss].binary

    @functools.cached_property
    def group_of_field(self) -> NDArray[np.uint32]:
        return np.array(self.groups or range(len(self.schema.fields)), np.uint32)

    def first_meets(self) -> NDArray[np.float32]:
        """The weight of each pair of groups, before FwFM has learned any."""
        count = self.shape.groups if self.shape.family in ("grouped", "fwfm") else 1
        meets = np.full((count, count), not self.groups, np.float32)
        for one, other in self.meetings:
            meets[one, other] = meets[other, one] = 1
        return meets

    def slots_of(self, fields: Any, codes: NDArray[np.uint32]) -> NDArray[np.int64]:
        starts, sizes, _ = self.regions
        slots: NDArray[np.int64] = (codes * sizes[fields].astype(np.int64) >> 32) + starts[fields]
        return slots

    def fields_of(self, slots: NDArray[Any]) -> NDArray[np.int64]:
        fields: NDArray[np.int64] = self.regions.starts.searchsorted(slots, "right") - 1
        return fields

    def stage_for(self, block: Block, partitions: int = 1) -> Stage:
        longest = block.longest
        if self.shape.pairs and longest > MOST_PAIRED_FEATURES:
            raise DataError(
                f"A row has {longest:,} features; --model poly2 pairs at most "
                f"{MOST_PAIRED_FEATURES}. Use --model fm, or --cross for the pairs that matter."
            )
        return Stage.empty(longest, self.shape.pairs, partitions)

    def to_json(self) -> dict[str, Any]:
        return {"hash_version": HASH_VERSION, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "ModelSpec":
        values: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in stored.items()}
        if (version := values.pop("hash_version")) != HASH_VERSION:
            raise DamagedError(
                f"The model has hash version {version}. Upgrade fmstream to read it."
            )
        values["meetings"] = tuple(map(tuple, stored["meetings"]))
        values["schema"] = Schema.from_json(stored["schema"])
        return ModelSpec(**values)


def packed_meets(meets: NDArray[np.float32]) -> NDArray[np.float32]:
    """The matrix with its rows padded for the kernels, and a last float for its accumulator."""
    rows = np.pad(meets, ((0, 0), (0, padded(len(meets)) - len(meets))))
    return np.append(rows, np.float32(0))
