"""Draw the rows to validate on, so that copies of a row fall on one side.

A row draws by the hash of its features. Where features have few combinations their repeats are
natural, and holding out whole combinations would judge the model on a task that it never meets.
So a combination that keeps recurring draws by position from then on.
"""

from numpy import int64 as i64
from numpy import uint64 as u64

from fmstream.kernels.runtime.jit import kernel
from fmstream.kernels.runtime.simd import Pointer

# A combination's words in the table of recent ones, where a newcomer takes the place it hashes to.
HASH, COUNT, FIRST_LABEL, VARIED, WORDS = range(5)
PLACES = 1 << 15
# Repeats that count as copies. Copies have one label, so labels that vary end the doubt sooner.
MOST_COPIES, MOST_VARIED_COPIES = 32, 4


@kernel
def draw_by_features(
    recent: Pointer, hashes: Pointer, labels: Pointer, rows: int, seed: int, draws: Pointer
) -> int:
    """Replace `draws`, which are by position, except where repeats are natural."""
    for row in range(rows):
        at = WORDS * i64(hashes[row] & u64(PLACES - 1))
        if recent[at + HASH] != hashes[row]:
            recent[at + HASH], recent[at + FIRST_LABEL] = hashes[row], u64(labels[row])
            recent[at + COUNT], recent[at + VARIED] = u64(0), u64(0)
        recent[at + COUNT] += u64(1)
        recent[at + VARIED] |= recent[at + FIRST_LABEL] ^ u64(labels[row])
        most = MOST_VARIED_COPIES if recent[at + VARIED] else MOST_COPIES
        if i64(recent[at + COUNT]) <= most:
            mixed = (hashes[row] ^ u64(seed)) * u64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> u64(32))) * u64(0xD6E8FEB86659FD93)
            draws[row] = i64(mixed >> u64(40)) * 2.0**-24
    return 0
