"""The kinds of field, one in each file, by the names under which models store them."""

from fmstream.features.kinds.base import Kind
from fmstream.features.kinds.bins import Bins
from fmstream.features.kinds.clock import HOUR, WEEKDAY
from fmstream.features.kinds.cross import CROSS
from fmstream.features.kinds.id import Id
from fmstream.features.kinds.sparse import Sparse
from fmstream.features.kinds.tags import Tags
from fmstream.features.kinds.value import ScaledValue
from fmstream.features.kinds.words import Words

KINDS: dict[str, Kind] = {
    "id": Id(),
    "bins": Bins(),
    "hour": HOUR,
    "weekday": WEEKDAY,
    "value": ScaledValue(),
    "tags": Tags(),
    "words": Words(),
    "sparse": Sparse(),
    "cross": CROSS,
}
