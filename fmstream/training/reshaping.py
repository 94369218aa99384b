"""Carry a model's spec, its weights and its held rows over to other fields."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from fmstream.config import Settings
from fmstream.errors import UsageError
from fmstream.features.schema import Field, Schema
from fmstream.kernels.blocks import (
    ENTRY,
    ENTRY_COUNT,
    FIELD,
    HEADER,
    ID,
    VALUE,
    Block,
)
from fmstream.kernels.optimizers import LINEAR
from fmstream.kernels.vocabulary import RARE_INDEX
from fmstream.state.file import row_slices
from fmstream.state.parameters import Parameters, Pending
from fmstream.state.spec import ModelSpec
from fmstream.state.vocabulary import Keys, Vocabulary, fields_of, indices_of, keys_of
from fmstream.training.columns import DROPPED, GONE
from fmstream.training.data.ids import KeyedRows
from fmstream.training.sizing import interaction_groups, outline, salt_of

DRAWN_FEATURES, MOST_DRAWN_ROWS, BISECTIONS, WIDEST_SHIFT = 1_000_000, 20_000, 40, 30.0
Groups = tuple[tuple[int, ...], tuple[tuple[int, int], ...]]


class FieldMap:
    """`old` and `new` are the numbers of the fields that both schemas have."""

    def __init__(self, before: Schema, after: Schema) -> None:
        numbers = {field: number for number, field in enumerate(after.fields)}
        self.places = np.array([numbers.get(field, -1) for field in before.fields])
        self.old = np.flatnonzero(self.places >= 0)
        self.new, self.dropped = self.places[self.old], np.flatnonzero(self.places < 0)
        self.added = np.setdiff1d(np.arange(len(after.fields)), self.new)

    def keys(self, keys: Keys) -> tuple[NDArray[np.intp], Keys]:
        """The places of the keys that stay, and what they become."""
        places = self.places[fields_of(keys)]
        kept = np.flatnonzero(places >= 0)
        return kept, keys_of(places[kept], indices_of(keys[kept]))


def _meetings_of(groups: Groups, fields: NDArray[np.intp]) -> list[bool]:
    """Whether each two of these fields interact, however their groups are numbered."""
    of_field, meetings = groups
    chosen = [of_field[field] for field in fields] if of_field else []
    return [(a, b) in meetings or (b, a) in meetings for a in chosen for b in chosen]


def _groups(before: ModelSpec, schema: Schema, settings: Settings) -> Groups:
    """A new field that no --group names meets nothing, as in a new model."""
    moved, count = FieldMap(before.schema, schema), len(schema.fields)
    if settings.group:
        # The flags may still name what has been dropped.
        gone = [role.column for role in schema.roles if role.reason in (DROPPED, GONE)]
        stand_ins = [Field(n, "tags", (n,), False) for n in gone if n not in schema.numbers]
        wider = dataclasses.replace(schema, fields=(*schema.fields, *stand_ins))
        groups, meetings = interaction_groups(wider, settings)
        had = _meetings_of((before.groups, before.meetings), moved.old)
        if _meetings_of((groups, meetings), moved.new) != had:
            raise UsageError("--group or --meet is given, but the model's groups are others.")
    elif before.groups:
        of_field = np.full(count, max(before.groups) + 1)
        of_field[moved.new] = np.array(before.groups)[moved.old]
        groups, meetings = tuple(of_field.tolist()), before.meetings
    else:
        return (), ()
    numbers = {group: number for number, group in enumerate(sorted(set(groups[:count])))}
    return (
        tuple(numbers[group] for group in groups[:count]),
        tuple((numbers[a], numbers[b]) for a, b in meetings if a in numbers and b in numbers),
    )


def reshaped_spec(before: ModelSpec, schema: Schema, settings: Settings) -> ModelSpec:
    """A new field has the whole index space, which takes nothing from the others' regions."""
    if schema.fields == before.schema.fields:
        if settings.given & {"group", "meet"}:
            _groups(before, schema, settings)
        return dataclasses.replace(before, schema=schema)
    outline(schema, dataclasses.replace(settings, group=()))  # Refuses too many fields.
    old = {field: number for number, field in enumerate(before.schema.fields)}
    sizes = [before.sizes[old[field]] if field in old else 0 for field in schema.fields]
    salts = []
    if before.salts:
        salts = [before.salts[old[f]] if f in old else salt_of(f.name) for f in schema.fields]
    groups, meetings = _groups(before, schema, settings)
    return dataclasses.replace(
        before,
        schema=schema,
        sizes=(*sizes, *before.sizes[len(old) :]),
        salts=tuple(salts),
        groups=groups,
        meetings=meetings,
    )


def reshaped_rows(rows: KeyedRows, before: Schema, after: Schema) -> KeyedRows:
    """In a new field, each row has a rare id or no entries."""
    if before.fields == after.fields:
        return rows
    moved, block = FieldMap(before, after), rows.block
    kept, keys = moved.keys(rows.keys)
    places = np.zeros(len(rows.keys), np.uint32)
    places[kept] = np.arange(len(kept))
    records = np.empty((block.rows, HEADER + after.single_valued), np.uint32)
    records[:, :HEADER] = block.records[:, :HEADER]
    single = moved.new < after.single_valued
    records[:, HEADER + moved.new[single]] = places[block.records[:, HEADER + moved.old[single]]]
    added = moved.added[moved.added < after.single_valued]
    records[:, HEADER + added] = len(keys) + np.arange(len(added))
    stays = moved.places[block.entries[:, FIELD]] >= 0
    entries = block.entries[stays]
    entries[:, ID], entries[:, FIELD] = places[entries[:, ID]], moved.places[entries[:, FIELD]]
    owners = np.repeat(np.arange(block.rows), block.records[:, ENTRY_COUNT])
    records[:, ENTRY_COUNT] = np.bincount(owners[stays], minlength=block.rows)
    keys = np.append(keys, keys_of(added, RARE_INDEX))
    return KeyedRows(Block.of(records, entries), keys, len(after.fields))


def _drawn_rows(parameters: Parameters, rows_learned: int) -> KeyedRows:
    """Stand-ins for real rows: each field's ids are drawn by their counts. Ids are slots."""
    schema, vocabulary = parameters.spec.schema, parameters.vocabulary
    random, counts = np.random.default_rng(0), parameters.counts.astype(np.float64)
    totals = np.bincount(vocabulary.fields, counts, len(schema.fields))
    per_row = totals / max(totals[0] if schema.single_valued else rows_learned, 1)
    rows = int(np.clip(DRAWN_FEATURES / max(per_row.sum(), 1), 1, MOST_DRAWN_ROWS))

    def draw(field: int, size: int) -> NDArray[np.intp]:
        slots = np.flatnonzero(vocabulary.fields == field)
        shares = counts[slots] / totals[field] if totals[field] else None
        return random.choice(slots, size, p=shares)

    records = np.zeros((rows, HEADER + schema.single_valued), np.uint32)
    lists, owners = [np.empty((0, ENTRY), np.uint32)], [np.empty(0, np.intp)]
    for number, field in enumerate(schema.fields):
        if field.single_valued:
            records[:, HEADER + number] = draw(number, rows)
        elif not field.has_signed_values:  # Those are zero on average.
            entries = np.empty((round(rows * per_row[number]), ENTRY), np.uint32)
            value = np.float32(max(per_row[number], 1) ** -0.5)
            entries[:, ID], entries[:, FIELD] = draw(number, len(entries)), number
            entries[:, VALUE] = value.view(np.uint32)
            lists.append(entries)
            owners.append(np.arange(len(entries)) % rows)
    owner = np.concatenate(owners)
    records[:, ENTRY_COUNT] = np.bincount(owner, minlength=rows)
    block = Block.of(records, np.concatenate(lists)[owner.argsort(kind="stable")])
    return KeyedRows(block, vocabulary.keys, len(schema.fields))


def _meets(parameters: Parameters) -> NDArray[np.float32]:
    return next(view for tensor, view in parameters.tensors() if tensor.name == "meets")


def _mean_interactions(
    earlier: Parameters, field: int, slots: NDArray[np.intp]
) -> NDArray[np.float32]:
    """What each of these slots gained, on average, from meeting a single-valued field."""
    spec, vocabulary = earlier.spec, earlier.vocabulary
    own = np.flatnonzero(vocabulary.fields == field)
    mean = earlier.counts[own] @ earlier.factors[own] / max(earlier.counts[own].sum(), 1)
    gains = np.empty(len(slots), np.float32)
    for rows in row_slices(len(slots), 4 * spec.slot_size):
        factors, fields = earlier.factors[slots[rows]], vocabulary.fields[slots[rows]]
        pairs = np.stack([factors, np.broadcast_to(mean, factors.shape)], axis=1)
        groups = spec.group_of_field[np.stack([fields, np.full_like(fields, field)], axis=1)]
        gains[rows] = spec.family.pair_weights(pairs, groups, _meets(earlier))[:, 0, 1]
    return gains


def _carried_over(earlier: Parameters, spec: ModelSpec, moved: FieldMap) -> Parameters:
    """A new field has only its rare slot, which is zero."""
    slots, keys = moved.keys(earlier.vocabulary.keys)
    keys = np.append(keys, keys_of(moved.added, RARE_INDEX))
    vocabulary = Vocabulary(keys, spec.sizes[: len(spec.schema.fields)])
    parameters = Parameters(spec, vocabulary, carries=earlier.buffers["carried"].size > 0)
    family, own = spec.family, len(slots)
    for name in ("heads", "carried"):
        old, new = earlier.buffers[name], parameters.buffers[name]
        new[:own], new[len(vocabulary) :] = old[slots], old[len(earlier.vocabulary) :]
    if "last_seen" in earlier.buffers:
        parameters.optional("last_seen")[:own] = earlier.optional("last_seen")[slots]
    old_factors = new_factors = np.arange(family.stride)
    if family.groups_by_field and not family.weighs_pairs:  # A slot has a vector for each field.
        old_factors, new_factors = (
            (fields[:, None] * family.width + np.arange(family.width)).ravel()
            for fields in (moved.old, moved.new)
        )
    for rows in row_slices(own, earlier.spec.slot_size):
        parameters.factors[:own][rows, new_factors] = earlier.factors[slots[rows]][:, old_factors]
    parameters.bias[:] = earlier.bias
    if family.groups_by_field and family.weighs_pairs:
        learned = _meets(earlier)[np.ix_(moved.old, moved.old)]
        _meets(parameters)[np.ix_(moved.new, moved.new)] = learned
        parameters.meets[-1] = earlier.meets[-1]
    waiting, keys = moved.keys(earlier.pending.keys)
    parameters.pending = Pending(
        keys, earlier.pending.counts[waiting], earlier.pending.last_seen[waiting]
    )
    if spec.rank:
        for field in moved.dropped[moved.dropped < earlier.spec.schema.single_valued]:
            parameters.heads[:own, LINEAR] += _mean_interactions(earlier, field, slots)
    return parameters


def reshaped(
    earlier: Parameters, spec: ModelSpec, rows: KeyedRows | None, rows_learned: int
) -> Parameters:
    """The same model with other fields. Its mean prediction on `rows` stays as it was.

    A dropped field is replaced by its mean: in the others' linear weights, and in the bias.
    """
    before, after = earlier.spec.schema, spec.schema
    parameters = _carried_over(earlier, spec, FieldMap(before, after))
    if rows:
        old, new = rows.under(earlier.vocabulary), reshaped_rows(rows, before, after)
        block = new.under(parameters.vocabulary)
    else:
        # The keys of the rows that stay are then the new table's own, in the order of its slots.
        rows = _drawn_rows(earlier, rows_learned)
        old, block = rows.block, reshaped_rows(rows, before, after).block
    link, scores = spec.objective.link, parameters.scorer.scores(block)
    wanted = link(earlier.scorer.scores(old)).mean()
    low, high = -WIDEST_SHIFT, WIDEST_SHIFT
    for _ in range(BISECTIONS):
        shift = (low + high) / 2
        if link(scores + shift * spec.label_scale).mean() < wanted:
            low = shift
        else:
            high = shift
    parameters.bias[LINEAR] += shift
    return parameters
