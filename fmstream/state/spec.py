"""Everything about a model but its weights: features, family, and the layout of its table."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.config import LossName, ModelName
from fmstream.errors import DamagedError, DataError
from fmstream.features.schema import HASH_VERSION, Schema
from fmstream.kernels.blocks import Block
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.staging import Regions, Stage
from fmstream.kernels.steps import padded
from fmstream.models import Family, family_named
from fmstream.objectives import Objective, objective_named
from fmstream.records import from_stored, to_stored
from fmstream.state import migration
from fmstream.state.file import TensorFile

MOST_RANK, MOST_SLOTS = 1024, 1 << 31


@dataclass(frozen=True)
class ModelSpec:
    schema: Schema
    model: ModelName
    loss: LossName
    rank: int
    bits: int
    sizes: tuple[int, ...]  # The slots of each field, and then those of Poly2's pairs.
    groups: tuple[int, ...] = ()  # With interaction groups: the group of each field,
    meetings: tuple[tuple[int, int], ...] = ()  # and the pairs of groups that interact.
    label_shift: float = 0.0  # A score is label_shift + label_scale * (what the weights give).
    label_scale: float = 1.0

    def __post_init__(self) -> None:
        """Kernels index arrays by all of these, unchecked."""
        fields, kind = len(self.schema.fields), family_named(self.model)
        if len(self.sizes) != fields + kind.hashes_pairs:
            raise ValueError("its sizes do not fit its fields")
        if min(self.sizes, default=0) < 1 or self.slots > MOST_SLOTS:
            raise ValueError("its sizes are out of range")
        if not 0 <= self.rank <= MOST_RANK or bool(self.rank) != kind.has_factors:
            raise ValueError("its rank does not fit its model")
        if fields > (kind.most_fields or fields):
            raise ValueError("it has too many fields for its model")
        if self.groups and (self.model != "fm" or len(self.groups) != fields):
            raise ValueError("its groups do not fit its fields")
        if not all(0 <= group <= fields for group in self.groups):
            raise ValueError("its groups are out of range")
        if not all(0 <= g <= max(self.groups, default=-1) for pair in self.meetings for g in pair):
            raise ValueError("its meetings do not fit its groups")
        if not (math.isfinite(self.label_shift) and 0 < self.label_scale < math.inf):
            raise ValueError("its label's scale is out of range")

    @functools.cached_property
    def objective(self) -> Objective:
        return objective_named(self.loss)

    @functools.cached_property
    def family(self) -> Family:
        kind, fields = family_named("grouped" if self.groups else self.model), self.schema.fields
        groups = len(fields) if kind.groups_by_field else max(self.groups, default=0) + 1
        return kind(padded(self.rank), groups, sparse=self.schema.single_valued < len(fields))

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
        return 4 * (HEAD + self.family.stride)

    @functools.cached_property
    def group_of_field(self) -> NDArray[np.uint32]:
        fields = len(self.schema.fields)
        if self.family.groups_by_field:
            return np.arange(fields, dtype=np.uint32)
        return np.array(self.groups or [0] * fields, np.uint32)

    def first_meets(self) -> NDArray[np.float32]:
        """The weight of each pair of groups, before FwFM has learned any."""
        count = self.family.groups if self.family.weighs_pairs else 1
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
        longest, most = block.longest, self.family.most_features
        if most and longest > most:
            raise DataError(
                f"A row has {longest:,} features; --model {self.model} pairs at most "
                f"{most}. Use --model fm, or --cross for the pairs that matter."
            )
        return Stage.empty(longest, self.family.hashes_pairs, partitions)

    def to_stored(self) -> Any:
        return {"hash_version": HASH_VERSION, **to_stored(self)}

    @staticmethod
    def of(file: TensorFile) -> "ModelSpec":
        stored = file.about.get("design")
        if not isinstance(stored, dict):
            raise DamagedError(f"{file.path} is not a model.")
        if (version := stored.get("hash_version")) != HASH_VERSION:
            raise DamagedError(f"{file.path} has hash version {version}. Upgrade fmstream.")
        try:
            stored = migration.spec_of(stored)
        except ValueError as error:
            raise DamagedError(f"{file.path} is damaged: {error}") from None
        return from_stored(ModelSpec, stored, file.path)


def packed_meets(meets: NDArray[np.float32]) -> NDArray[np.float32]:
    """The matrix with its rows padded for the kernels, and a last float for its accumulator."""
    rows = np.pad(meets, ((0, 0), (0, padded(len(meets)) - len(meets))))
    return np.append(rows, np.float32(0))
