"""Everything about a model but its weights: features, family, and the layout of its table."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmstream.config import LossName, ModelName
from fmstream.errors import DamagedError, DataError
from fmstream.features.ids import HASH_VERSION
from fmstream.features.schema import Schema
from fmstream.kernels.blocks import ENTRY, Block
from fmstream.kernels.hashing import LOW_BITS
from fmstream.kernels.optimizers import HEAD
from fmstream.kernels.rows import Pairs
from fmstream.kernels.steps import padded
from fmstream.models import Family, family_named
from fmstream.objectives import Objective, objective_named
from fmstream.records import from_stored, to_stored
from fmstream.state import migration
from fmstream.state.file import TensorFile
from fmstream.state.vocabulary import Vocabulary, indices_of

MOST_RANK, LARGEST_REGION, MOST_PAIR_SLOTS = 1024, (1 << 32) - 1, 1 << 31
WHOLE_SPACE = 64  # Bits of a key.


@dataclass(frozen=True)
class ModelSpec:
    schema: Schema
    model: ModelName
    loss: LossName
    rank: int
    bits: int
    # The indices in each field's region, or 0 for all 2^48; and then the slots of Poly2's pairs.
    sizes: tuple[int, ...]
    groups: tuple[int, ...] = ()  # With interaction groups: the group of each field,
    meetings: tuple[tuple[int, int], ...] = ()  # and the pairs of groups that interact.
    label_shift: float = 0.0  # A score is label_shift + label_scale * (what the weights give).
    label_scale: float = 1.0
    salts: tuple[int, ...] = ()  # Poly2: what each field adds to its features' tokens.

    def __post_init__(self) -> None:
        """Kernels index arrays by all of these, unchecked."""
        fields, kind = len(self.schema.fields), family_named(self.model)
        if len(self.sizes) != fields + kind.hashes_pairs:
            raise ValueError("its sizes do not fit its fields")
        if not fields or not all(0 <= size <= LARGEST_REGION for size in self.sizes):
            raise ValueError("its sizes are out of range")
        if kind.hashes_pairs and not (
            0 < self.sizes[-1] <= MOST_PAIR_SLOTS and len(self.salts) == fields
        ):
            raise ValueError("its pairs' slots or salts are out of range")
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

    @property
    def pair_slots(self) -> int:
        return self.sizes[-1] if self.family.hashes_pairs else 0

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

    def pairs(self, vocabulary: Vocabulary) -> Pairs:
        """A token is the top 32 bits of a code, or its index in a region, plus its field's salt."""
        tokens = np.empty(0, np.uint32)
        if self.family.hashes_pairs:
            shifts = np.array([0 if size else LOW_BITS for size in vocabulary.sizes], np.uint64)
            salts = np.array([salt % 2**32 for salt in self.salts], np.uint32)
            tokens = (indices_of(vocabulary.keys) >> shifts[vocabulary.fields]).astype(np.uint32)
            tokens += salts[vocabulary.fields]
        return Pairs(tokens, len(vocabulary), self.pair_slots, len(self.schema.fields))

    def room_for_pairs(self, block: Block) -> int:
        """The words that kernels need to list the pairs of the block's longest row."""
        if not self.family.hashes_pairs:
            return 0
        longest, most = block.longest, self.family.most_features
        if most and longest > most:
            raise DataError(
                f"A row has {longest:,} features; --model {self.model} pairs at most "
                f"{most}. Use --model fm, or --cross for the pairs that matter."
            )
        return ENTRY * int(self.family.steps_per_row(longest))

    def to_stored(self) -> Any:
        return {"hash_version": self.schema.hash_version, **to_stored(self)}

    @staticmethod
    def of(file: TensorFile) -> "ModelSpec":
        stored = file.about.get("design")
        if not isinstance(stored, dict):
            raise DamagedError(f"{file.path} is not a model.")
        if (version := stored.get("hash_version")) not in range(1, HASH_VERSION + 1):
            raise DamagedError(f"{file.path} has hash version {version}. Upgrade fmstream.")
        try:
            stored = migration.spec_of(migration.with_hash_version(stored))
        except ValueError as error:
            raise DamagedError(f"{file.path} is damaged: {error}") from None
        return from_stored(ModelSpec, stored, file.path)


def packed_meets(meets: NDArray[np.float32]) -> NDArray[np.float32]:
    """The matrix with its rows padded for the kernels, and a last float for its accumulator."""
    rows = np.pad(meets, ((0, 0), (0, padded(len(meets)) - len(meets))))
    return np.append(rows, np.float32(0))
