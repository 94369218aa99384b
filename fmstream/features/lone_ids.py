"""A map whose rows hold one id at most, as a column of ids. Such a field trains far faster."""

import numpy as np
import pyarrow as pa

from fmstream.features.cells import Reject, is_text, raw_values

NOT_LONE = "is not one id of value 1, as in training. Train with --sparse for this column."


def holds_named_ids(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.MapType) and is_text(kind.key_type)


def lone_ids(maps: pa.MapArray, reject: Reject) -> pa.Array:
    """An empty map gives the empty text, which is missing."""
    ends, names = raw_values(maps, np.int32, extra=1), maps.keys
    crowded = ends[1:] - ends[:-1] > 1
    valued = maps.items.to_numpy(zero_copy_only=False)[ends[0] : ends[-1]] != 1
    if crowded.any() or valued.any():
        crowded[ends.searchsorted(np.flatnonzero(valued) + ends[0], "right") - 1] = True
        reject(np.flatnonzero(crowded), NOT_LONE)
    width = np.int32 if names.type in (pa.string(), pa.binary()) else np.int64
    offsets = raw_values(names, width, extra=1).take(ends)
    buffers = [None, pa.py_buffer(offsets), names.buffers()[2]]
    return pa.Array.from_buffers(names.type, len(maps), buffers)
