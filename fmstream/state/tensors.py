"""Every tensor of a model, declared once. Saving, exports, merging and ageing loop over these.

In memory a tensor is a view of a *buffer*, which is laid out for the kernels.
"""

from typing import Literal, NamedTuple

import numpy as np

from fmstream.kernels.optimizers import COUNT, FACTOR_SUM, LINEAR, LINEAR_SUM

SLOT_BUFFERS = ("heads", "factors", "carried")  # Each has a row for each slot.
# So have these, in a store and in an unfinished run. `training/admission.py` explains them.
OPTIONAL_BUFFERS = {"last_seen": np.int32, "withheld": np.int8}
SHARED_BUFFERS = ("bias", "meets")  # Each has one row.


class Declared(NamedTuple):
    name: str
    buffer: str
    columns: int | slice
    # A weight is needed to score. The others are the optimizer's state, which exports drop.
    is_weight: bool = False
    # How the changes of a cluster's shards merge: added, or scaled as steps of these weights are.
    merges: Literal["added", "as linear", "as factors"] = "added"
    fades: bool = False  # With the age of a store.

    @property
    def per_slot(self) -> bool:
        return self.buffer not in SHARED_BUFFERS


TENSORS = (
    Declared("factors", "factors", slice(None), is_weight=True, merges="as factors"),
    Declared("linear", "heads", LINEAR, is_weight=True, merges="as linear"),
    Declared("linear_squares", "heads", LINEAR_SUM, fades=True),
    Declared("factor_squares", "heads", FACTOR_SUM, fades=True),
    Declared("counts", "heads", COUNT),
    Declared("carried", "carried", slice(None)),
    Declared("last_seen", "last_seen", 0),
    Declared("withheld", "withheld", 0),
    Declared("bias", "bias", LINEAR, is_weight=True, merges="as linear"),
    Declared("bias_squares", "bias", LINEAR_SUM, fades=True),
    Declared("rows_learned", "bias", COUNT),
    Declared("meets", "meets", slice(-1), is_weight=True, merges="as factors"),
    Declared("meets_squares", "meets", -1, fades=True),
)
