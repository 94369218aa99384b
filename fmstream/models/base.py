"""All that the rest of the code may ask of a model family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fmstream.kernels.steps import Reader, Steps

if TYPE_CHECKING:
    from fmstream.export.graph import Graph, Value


@dataclass(frozen=True)
class Family(ABC):
    """An instance holds all that the machine code of a model depends on."""

    width: int  # The rank, padded.
    groups: int  # The fields, if each is a group of its own.
    sparse: bool  # Whether rows have entries besides their single-valued fields.

    has_factors: ClassVar = True
    groups_by_field: ClassVar = False
    weighs_pairs: ClassVar = False  # Whether `meets` has a weight for each pair of groups.
    hashes_pairs: ClassVar = False  # Whether each pair of features is a feature too.
    most_fields: ClassVar[int | None] = None
    most_features: ClassVar[int | None] = None  # In a row.

    @staticmethod
    def default_rank(fields: int) -> int:
        return 16

    @property
    def stride(self) -> int:
        """Floats in a slot's factors."""
        return self.width

    @property
    def sums_size(self) -> int:
        """Floats in a row's partial sums."""
        return self.groups * self.stride

    @property
    def gradients_size(self) -> int:
        """Floats in a row's factor gradients."""
        return self.sums_size

    @property
    def has_small_sums(self) -> bool:
        """Whether partitions can exchange a row's sums for less than its features cost."""
        return self.groups <= 4 and not (self.groups_by_field or self.hashes_pairs)

    @property
    def shared_size(self) -> int:
        """Floats in the gradient of the weights outside the slots."""
        return 0

    def steps_per_row(self, features: float) -> float:
        """How many slots a row of so many features changes."""
        return features

    def work_per_row(self, features: float) -> float:
        """In updates of one feature's 16 factors."""
        return self.steps_per_row(features) * max(1, self.stride / 32)

    @abstractmethod
    def steps(self, read: Reader) -> Steps:
        """The family's part of the kernels."""

    @abstractmethod
    def pair_weights(self, v: np.ndarray, groups: np.ndarray, meets: np.ndarray) -> np.ndarray:
        """From (rows, features, stride) factors, the (rows, features, features) weights."""

    @abstractmethod
    def onnx_pairs(
        self, graph: "Graph", u: "Value", groups: "Value", meets: np.ndarray
    ) -> "Value | None":
        """Each row's pairwise terms, from (rows, features, stride) u and each feature's group."""
