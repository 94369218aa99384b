"""How a model was trained, as its file records it. Equal runs give equal records."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from fmstream.config import OptimizerName
from fmstream.kernels.optimizers import OPTIMIZERS

TAIL = 0.05  # Of a binned column's values, on either side of its usual range.
Code = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: OptimizerName
    seed: int
    learning_rate: float
    linear_learning_rate: float
    l2: float
    linear_l2: float
    rare_l2: float
    l1: float
    group_lasso: float
    first_factors: float  # Their standard deviation.
    mean_weight: float  # Weights are divided by it, so that their unit does not matter.
    epoch_rows: int  # Over which the group lasso rises to its full strength.
    min_count: int = 1  # The occurrences from which an id gets a slot.
    loss_unit: float = 1.0  # See `Objective.loss_unit`.

    @property
    def lasso(self) -> bool:
        return bool(self.l1 or self.group_lasso)

    @property
    def carries(self) -> bool:
        return self.lasso and OPTIMIZERS[self.optimizer].carries


class EpochRecord(msgspec.Struct, omit_defaults=True):
    epoch: int
    rows: int
    train_loss: float
    valid_loss: float | None = None
    valid_auc: float | None = None


class FieldNotes(msgspec.Struct):
    field: str
    distinct: int
    slots: int
    collisions: float
    rare: float = 0.0  # The share of its values that have no slot of their own.


class TableNotes(msgspec.Struct):
    bits: int
    memory: int
    distinct: int
    collisions: float
    fields: list[FieldNotes]
    slots: int = 0


class ColumnProfile(msgspec.Struct):
    """What training saw in one field of a column."""

    field: str
    rows: int = 0
    occurrences: int = 0  # Of values that are not missing. A list has several in a row.
    missing: float = 0.0  # The share of rows.
    distinct: int = 0
    one_offs: float = 0.0  # The share of occurrences whose value was seen once.
    turnover: float = 0.0  # The share, in the newest rows, whose value no earlier row had.
    usual_codes: tuple[Code, Code] | None = None  # The first and last bin, leaving out the tails.
    closed: bool = False  # Whether later data is expected to hold the same values.


class TrainingRecord(msgspec.Struct):
    rows: int
    hyperparameters: Hyperparameters = msgspec.field(name="recipe")
    table: TableNotes
    validation: dict[str, float | int | str | None] | None  # Its keys depend on the objective.
    curve: dict[str, list[float]]
    epochs: list[EpochRecord] = []
    warnings: list[str] = []
    profile: list[ColumnProfile] = []
    settings: dict[str, Any] = {}  # Those that a later run keeps unless it is told otherwise.
    skipped_rows: int = 0
    negatives_kept: float = 1.0
    trials: int = 0
    best_epoch: int = 0
    day: int | None = None  # In a store: that of the newest data learned, counted from 1970.
