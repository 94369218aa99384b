"""Notice a column that gives the label away. It is reported and kept: only the user can know."""

import numpy as np

from fmstream.kernels.blocks import HEADER
from fmstream.state.spec import ModelSpec
from fmstream.training.data.ids import KeyedRows

SUSPICIOUS = 0.9  # Of the label's variance.
LEAK_ROWS = 8000


def leak_warnings(spec: ModelSpec, rows: KeyedRows) -> list[str]:
    """Predict each row's label from the other rows that share its value in one column."""
    sample, labels = rows.block, rows.block.labels
    if len(labels) < 50 or not labels.var():
        return []
    labels -= labels.mean()
    warnings = []
    for number, field in enumerate(spec.schema.fields[: spec.schema.single_valued]):
        values = np.unique(sample.records[:, HEADER + number], return_inverse=True)[1]
        others = np.bincount(values)[values] - 1
        guesses = (np.bincount(values, labels)[values] - labels) / np.maximum(others, 1)
        explained = 1 - ((labels - guesses) ** 2).mean() / labels.var()
        if explained > SUSPICIOUS:
            warnings.append(
                f"Column '{field.name}' alone explains {explained:.0%} of the label, and may give "
                "it away. It is kept: if it is not known at prediction time, give --ignore."
            )
    return warnings
