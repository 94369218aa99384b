"""Choose the ids that get a slot: those that are frequent enough, fresh enough, and fit."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmstream.config import Settings, bytes_of
from fmstream.errors import TooLargeError
from fmstream.kernels.blocks import Words
from fmstream.kernels.vocabulary import ABSENT, RARE_INDEX
from fmstream.state.parameters import Parameters, Pending
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import Keys, KeyTable, Vocabulary, fields_of, indices_of, rare_keys
from fmstream.system import in_units, usable_memory
from fmstream.training import heuristics
from fmstream.training.data.ids import Counts, IdCounts
from fmstream.training.epoch import Epoch

MEMORY_SHARE = 0.25  # Of all that the process may use, unless --memory says otherwise.
SLOT_OVERHEAD = 40  # Bytes beside a slot's weights: its key, its place in the index, its last day.
Days = NDArray[np.int32]


def memory_for(settings: Settings) -> int:
    if settings.memory:
        return bytes_of(settings.memory)
    copies = 1 + (settings.workers or 0)  # Local workers each hold one.
    return int(MEMORY_SHARE * usable_memory() / copies)


@dataclass(frozen=True)
class Admission:
    min_count: int
    memory: int  # Bytes.
    remembers: bool = False  # Whether to keep the counts of ids that have no slot yet.
    day: int | None = None  # In a store: that of these rows, counted from 1970,
    expire_after: int | None = None  # and the days after which an unseen id leaves at the latest.

    @staticmethod
    def of(settings: Settings, min_count: int) -> "Admission":
        return Admission(min_count, memory_for(settings), settings.room_to_grow)

    def are_stale(self, counts: Counts, last_seen: Days) -> NDArray[np.bool_]:
        """An id that was often seen is waited for longer."""
        ages = (self.day or 0) - last_seen
        is_stale: NDArray[np.bool_] = self.worth(counts, last_seen) < heuristics.STALE_COUNT
        return (is_stale & (ages > 0)) | (ages > (self.expire_after or math.inf))

    def worth(self, counts: Counts, last_seen: Days) -> Counts:
        """The count, halved for every so many days that the id was not seen."""
        ages = np.maximum((self.day or 0) - last_seen, 0).astype(np.float32)
        worth: Counts = counts * np.exp2(-ages / heuristics.ID_HALF_LIFE)
        return worth


@dataclass(frozen=True)
class Layout:
    """A table's slots, those most frequent in the rows to be learned first."""

    vocabulary: Vocabulary
    sources: Words  # Each one's slot in the earlier table, or ABSENT.
    counts: Counts  # With the earlier ones.
    last_seen: Days | None
    withheld: NDArray[np.bool_]  # Ids that only held-out rows make frequent enough.
    pending: Pending
    rare_shares: NDArray[np.float64]  # For each field, of its values in these rows.


def _are_ids(spec: ModelSpec, keys: Keys) -> NDArray[np.bool_]:
    """Bins, and the slots for rare ids, are kept whatever their counts."""
    is_hashed = np.array([field.hashed for field in spec.schema.fields])
    are_ids: NDArray[np.bool_] = is_hashed[fields_of(keys)] & (indices_of(keys) != RARE_INDEX)
    return are_ids


def slot_cost(spec: ModelSpec) -> int:
    """Bytes of --memory."""
    return spec.slot_size + SLOT_OVERHEAD


def _most_slots(spec: ModelSpec, admission: Admission, fixed: int) -> int:
    size = slot_cost(spec)
    most = (admission.memory - spec.pair_slots * spec.slot_size) // size
    if most < fixed:
        needed = in_units(admission.memory + (fixed - most) * size)
        raise TooLargeError(
            f"At rank {spec.rank} the columns need {needed} before any id has weights, and "
            f"--memory is {in_units(admission.memory)}. Raise --memory, or lower --rank."
        )
    return min(most, ABSENT // 2 - spec.pair_slots)


def _highest_first(values: Counts) -> NDArray[np.intp]:
    """To three digits, which sort far sooner. Ties keep their order."""
    return (~(values.view(np.uint32) >> 15).astype(np.uint16)).argsort(kind="stable")


def _still_pending(
    earlier: Pending, is_met: NDArray[np.bool_], new: Pending, admission: Admission, most: int
) -> Pending:
    keys, counts, last_seen = (np.append(a[~is_met], b) for a, b in zip(earlier, new, strict=True))  # type: ignore[index,call-overload]
    fresh = np.flatnonzero(~admission.are_stale(counts, last_seen))
    fresh = fresh[keys[fresh].argsort()]
    kept = fresh[_highest_first(admission.worth(counts, last_seen)[fresh])[:most]]
    return Pending(keys[kept], counts[kept], last_seen[kept])


def lay_out(
    spec: ModelSpec, ids: IdCounts, admission: Admission, earlier: Parameters | None = None
) -> Layout:
    """The slots with which to learn rows that have these ids, going on from an earlier table."""
    fields, today = len(spec.schema.fields), np.int32(admission.day or 0)
    sizes = spec.sizes[:fields]
    ids = ids.within(sizes)
    old = earlier.vocabulary if earlier else Vocabulary(rare_keys(fields), sizes)
    pending = earlier.pending if earlier else Pending()

    slots = old.find(ids.keys)
    is_known = slots != ABSENT
    evidence, is_met = ids.counts, np.zeros(len(pending.keys), bool)
    if len(pending.keys):
        places = KeyTable(pending.keys).find(ids.keys)
        was_seen = (places != ABSENT) & (ids.counts > 0)
        evidence = evidence.copy()
        evidence[was_seen] += pending.counts[places[was_seen]]
        is_met[places[was_seen]] = True
    least = np.array(
        [admission.min_count if f.hashed else 1 for f in spec.schema.fields], np.float32
    )
    least = least[fields_of(ids.keys)]
    is_new = ~is_known & (ids.counts > 0)
    earners = np.flatnonzero(is_new & (evidence >= least))

    # The earlier slots, and then the new ones.
    keys = np.append(old.keys, ids.keys[earners])
    old_now = np.bincount(slots[is_known], ids.counts[is_known], len(old)).astype(np.float32)
    now = np.append(old_now, ids.counts[earners])
    counts = np.append(old_now + earlier.counts if earlier else old_now, evidence[earners])
    withheld = np.append(
        np.zeros(len(old), bool), evidence[earners] - ids.held[earners] < least[earners]
    )
    last_seen = np.full(len(keys), today)
    if earlier and "last_seen" in earlier.buffers:
        last_seen[: len(old)] = np.where(old_now > 0, today, earlier.optional("last_seen"))

    are_ids = _are_ids(spec, keys)
    kept = np.flatnonzero(~(are_ids & admission.are_stale(counts, last_seen)))
    kept = kept[keys[kept].argsort()]  # So that the order of the rows decides nothing.
    most = _most_slots(spec, admission, int(np.count_nonzero(~are_ids)))
    if len(kept) > most:
        worth = np.where(are_ids, admission.worth(counts, last_seen), np.float32(np.inf))
        kept = kept[_highest_first(worth[kept])[:most]]

    # The rare slots get every value that has no slot, and their share of the one-off ids.
    totals = np.bincount(fields_of(ids.keys), ids.counts, fields)
    without_slot = totals - np.bincount(fields_of(keys)[kept], now[kept], fields)
    one_offs = kept[are_ids[kept] & (counts[kept] == 1) & (now[kept] == 1)]
    dropped_out = (
        np.bincount(fields_of(keys)[one_offs], minlength=fields) / heuristics.ONE_OFF_DROPOUT
    )
    rare_shares = (without_slot + now[old.rare_slots]) / np.maximum(totals, 1)
    for array in (now, counts):
        array[old.rare_slots] += np.maximum(without_slot, 0) + dropped_out
    # By powers of two, so that slots which share a cache line are mostly of one field.
    kept = kept[_highest_first((now[kept].view(np.uint32) >> 23 << 23).view(np.float32))]

    if admission.remembers:
        waiting = is_new & (evidence < least)
        new = Pending(ids.keys[waiting], evidence[waiting], np.full(waiting.sum(), today))
        room = min(max(heuristics.FEWEST_PENDING, 2 * len(kept)), most // 2)
        pending = _still_pending(pending, is_met, new, admission, room)
    return Layout(
        Vocabulary(keys[kept], sizes),
        np.where(kept < len(old) if earlier else False, kept, ABSENT).astype(np.uint32),
        counts[kept],
        None if admission.day is None else last_seen[kept],
        withheld[kept],
        pending if admission.remembers else Pending(),
        rare_shares,
    )


def slots_in_epoch(parameters: Parameters, slots: Words, epoch: Epoch | None) -> Words:
    """These slots, with their field's rare slot for any that sits this epoch out.

    An id that earns its slot only through held-out rows is rare until those are learned, and in
    validation, for which there is no epoch. And each epoch takes some of the ids that occur once
    for rare ones, so that the rare slot is learned even where every id has its own.
    """
    vocabulary = parameters.vocabulary
    sits_out = np.zeros(len(vocabulary), bool)
    if "withheld" in parameters.buffers and (epoch is None or epoch.cutoff < math.inf):
        sits_out |= parameters.optional("withheld") != 0
    if epoch:
        one_offs = np.flatnonzero(parameters.counts == 1)
        keys = vocabulary.keys[one_offs]
        draws = (keys ^ np.uint64(epoch.seed)) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)
        is_drawn = draws % np.uint64(heuristics.ONE_OFF_DROPOUT) == 0
        sits_out[one_offs[is_drawn & _are_ids(parameters.spec, keys)]] = True
    if not sits_out.any():
        return slots
    stand_ins = np.arange(len(vocabulary), dtype=np.uint32)
    stand_ins[sits_out] = vocabulary.rare_slots[vocabulary.fields[sits_out]]
    return stand_ins[slots]
