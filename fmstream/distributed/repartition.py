"""Share a dataset out among workers."""

from fmstream.parallel import in_order
from fmstream.sources.dataset import Dataset, Piece, is_small
from fmstream.sources.listing import DataFile

UNEVEN = 1.1  # The most that one shard may hold, against an equal share.


def units_of(dataset: Dataset) -> list[Piece]:
    """The smallest pieces that can be read on their own, in order."""

    def split(piece: Piece) -> list[Piece]:
        if is_small(piece) or not isinstance(piece.source, DataFile):
            return [piece]
        parts = dataset.open(piece).parts
        return [Piece(piece.source, range(n, n + 1), 1 / parts) for n in range(parts)]

    return [unit for units in in_order(split, dataset.pieces, dataset.threads) for unit in units]


def repartition(dataset: Dataset, count: int, by_rows: bool, threads: int) -> list[Dataset]:
    """Whole files and row groups if those come out even. If not, some rows of each."""
    hands: list[list[Piece]] = [[] for _ in range(count)]
    sizes = [0] * count
    for unit in () if by_rows else units_of(dataset):
        lightest = sizes.index(min(sizes))
        hands[lightest].append(unit)
        sizes[lightest] += unit.size
    if not all(hands) or max(sizes) * count > UNEVEN * sum(sizes):
        hands = [[p._replace(turn=(n, count)) for p in dataset.pieces] for n in range(count)]
    return [dataset.with_pieces(hand, threads) for hand in hands]
