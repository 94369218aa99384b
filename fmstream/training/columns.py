"""The columns and crosses that flags add to a model that exists, or drop from it."""

import dataclasses
import fnmatch
from collections.abc import Iterable
from typing import Any

from fmstream.config import Settings, flag_of
from fmstream.errors import UsageError
from fmstream.features.infer.crossing import crossed_names
from fmstream.features.infer.planning import ROLE_SETTINGS, Columns, cross_of, plan
from fmstream.features.schema import Field, Role, Schema, in_field_order, with_distinct_names
from fmstream.progress import log
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import Dataset

DROPPED = "dropped by --ignore"
GONE = "dropped by --ignore, and no column of the data"


def _matching(pattern: str, keys: Iterable[str]) -> list[str]:
    key, keys = key_of(pattern), list(keys)
    return [key] if key in keys else fnmatch.filter(keys, key)


def _parts(name: str) -> frozenset[str]:
    """A cross is the same in any order."""
    return frozenset(map(key_of, name.split(":")))


def _crossed(schema: Schema, cross: Field) -> frozenset[str]:
    return frozenset(schema.field_named(part).key for part in cross.columns)


def remembered(given: Settings, earlier: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The lists of columns add up, less what a later flag takes back."""
    adding = (*ROLE_SETTINGS, "cross")
    dropped = set(map(_parts, given.ignore))
    added = {_parts(name) for setting in adding for name in getattr(given, setting)} - dropped
    lists = {}
    for setting in (*adding, "ignore"):
        taken_back = added if setting == "ignore" else dropped
        names = dict.fromkeys([*earlier.get(setting, ()), *getattr(given, setting)])
        lists[setting] = tuple(name for name in names if _parts(name) not in taken_back)
    return lists


def without_ignored(schema: Schema, given: Settings, resolved: Settings) -> Schema:
    """A name says more than a pattern, as when the roles were chosen."""
    features = set(map(key_of, schema.columns))
    named = {
        key
        for setting in ROLE_SETTINGS
        for name in getattr(resolved, setting)
        for key in (key_of(name), *_parts(name))
    }
    named -= set(map(key_of, given.ignore))
    keys = {key for pattern in given.ignore for key in _matching(pattern, features)} - named
    crosses = set(map(_parts, given.ignore))
    gone = [f for _, f, _ in schema.column_fields if keys.intersection(map(key_of, f.columns))]
    keys = {field.key for field in gone}
    gone += [
        field
        for field in schema.fields
        if field.is_cross
        and (_parts(":".join(_crossed(schema, field))) in crosses or _crossed(schema, field) & keys)
    ]
    if len(gone) == len(schema.fields):
        raise UsageError(f"--ignore {','.join(given.ignore)} leaves no columns to learn from.")
    return _with_roles(
        dataclasses.replace(schema, fields=tuple(f for f in schema.fields if f not in gone)),
        [Role(field.title, "ignored", GONE if field.is_cross else DROPPED) for field in gone],
    )


def _with_roles(schema: Schema, roles: list[Role]) -> Schema:
    if not roles:
        return schema
    new = {key_of(role.column): role for role in roles}
    old = [role for role in schema.roles if key_of(role.column) not in new]
    return dataclasses.replace(schema, roles=(*old, *new.values()))


def _new_names(
    schema: Schema, given: Settings, resolved: Settings, columns: Columns
) -> dict[str, tuple[str, ...]]:
    """For each role, the columns that it adds. A pattern adds none that was left out before."""
    used = {key_of(name) for name in (*schema.columns, *schema.target.keys)}
    used |= {key_of(":".join(field.columns)) for field in schema.fields}
    known = {key_of(role.column) for role in schema.roles}
    left_out = known | {
        key for pattern in resolved.ignore for key in _matching(pattern, map(key_of, columns.own))
    }
    new: dict[str, list[str]] = {role: [] for role in ROLE_SETTINGS}
    for role, names in new.items():
        for pattern in getattr(given, role):
            if key_of(pattern) in used or key_of(pattern) in map(key_of, given.ignore):
                continue
            if columns.has(pattern) or (role == "sparse" and ":" in pattern):
                names.append(pattern)
            elif key_of(pattern) in known:
                continue  # It was dropped, and has left the files.
            elif _matching(pattern, known):
                found = [name for name in columns.own if _matching(pattern, [key_of(name)])]
                names += [name for name in found if key_of(name) not in left_out]
            else:
                names += [n for n in columns.matching([pattern], role) if key_of(n) not in left_out]
    return {role: tuple(names) for role, names in new.items()}


def _with_fields(schema: Schema, new: list[Field]) -> Schema:
    if not new:
        return schema
    new = [dataclasses.replace(field, hash_version=schema.hash_version) for field in new]
    fields = with_distinct_names([*schema.fields, *new])
    for old, renamed in zip(schema.fields, fields, strict=False):
        if old != renamed:
            raise UsageError(f"The model has a field named '{old.name}'. Rename the new column.")
    return dataclasses.replace(schema, fields=in_field_order(fields))


def _with_crosses(schema: Schema, given: Settings) -> Schema:
    features = {field.key: field.columns[0] for _, field, _ in schema.column_fields}
    dropped = {key_of(role.column) for role in schema.roles if role.reason in (DROPPED, GONE)}
    settled = {_crossed(schema, field) for field in schema.fields if field.is_cross}
    ignored = set(map(_parts, given.ignore))
    # As when roles are chosen, a column is crossed by the field that has its name.
    fields = sorted((f for _, f, _ in schema.column_fields), key=lambda f: f.name not in f.columns)
    new = []
    for cross in given.cross:
        parts = crossed_names(cross, lambda name: key_of(name) in {*features, *dropped})
        keys = frozenset(
            k for part in map(key_of, parts) for k in _matching(part, features) or [part]
        )
        if keys not in settled and _parts(":".join(keys)) not in ignored and not keys & dropped:
            settled.add(keys)
            new.append(cross_of(cross, {features.get(key, key) for key in keys}, fields))
    roles = tuple(role for role in schema.roles if role.column not in {f.name for f in new})
    return _with_fields(dataclasses.replace(schema, roles=roles), new)


def with_added(schema: Schema, given: Settings, resolved: Settings, dataset: Dataset) -> Schema:
    """New columns are fitted to a sample of the dataset."""
    columns = Columns(dataset)
    names: dict[str, Any] = _new_names(schema, given, resolved, columns)
    if any(names.values()):
        only_these = dataclasses.replace(resolved, **names, ignore=("*",), cross=(), time=None)
        found = plan(dataset, only_these, role_selector=lambda *_: [])
        schema = _with_roles(
            _with_fields(schema, list(found.fields)),
            [role for role in found.roles if role.column in found.columns],
        )
    roles = tuple(
        dataclasses.replace(role, reason=GONE)
        if role.reason == DROPPED and not columns.has(role.column)
        else role
        for role in schema.roles
    )
    return _with_crosses(dataclasses.replace(schema, roles=roles), given)


def name_left_out(schema: Schema, dataset: Dataset) -> None:
    """A new namespace or field, unlike a new column of a table, is easily overlooked."""
    known = {key_of(role.column) for role in schema.roles} | {*schema.keys(labelled=True)}
    unknown = [name for name in dataset.survey.names if key_of(name) not in known]
    if unknown and dataset.survey.open_ended:
        log.warning(f"Not in the model, and left out: {', '.join(unknown)}. --sparse adds them.")


def announce(before: Schema, after: Schema) -> None:
    for verb, one, other in (("Adding", after, before), ("Dropping", before, after)):
        if titles := dict.fromkeys(f.title for f in one.fields if f not in other.fields):
            log.info(f"{verb} {', '.join(titles)}.")


def role_conflicts(schema: Schema, given: Settings) -> Iterable[tuple[str, str]]:
    """Each flag that would change the role of a column in use, and the role that it has."""
    roles: dict[str, list[str]] = {}
    for role in schema.roles:
        if role.role != "ignored":
            roles.setdefault(key_of(role.column), []).extend(role.role.split(" + "))
    features = set(map(key_of, schema.columns))
    for key in features - roles.keys():
        roles[key] = ["the values of a sparse column"]
    for name in ROLE_SETTINGS:
        for pattern in getattr(given, name):
            keys = [key_of(pattern)] if key_of(pattern) in roles else _matching(pattern, features)
            for key in sorted(key for key in keys if name not in roles[key]):
                has = " + ".join(roles[key])
                yield f"{flag_of(name)} {pattern} is given", f"'{key}' is {has} in the model"
