"""Many columns of one-off ids leave numbers for the frequent ids that come later."""

import numpy as np
import pytest
from test_counter import counted

from fmstream.kernels.vocabulary import RARE_INDEX


@pytest.mark.parametrize("keeps_one_offs", [False, True])
def test_a_late_frequent_id_is_kept_beside_many_columns_of_one_offs(keeps_one_offs):
    fields = np.random.default_rng(0).integers(RARE_INDEX, size=(30, 30_000))
    fields[:, 25_000::5] = 7
    for counts, _ in counted(fields, 32 << 20, keeps_one_offs):
        assert counts[7] == 1000
