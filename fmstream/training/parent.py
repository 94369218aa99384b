"""Resolve settings against the model that training goes on from.

What is left out stays as it was. What is given takes effect, or is refused by name.
"""

import dataclasses
import fnmatch
from collections.abc import Iterator
from typing import Any, Generic

from fmstream.config import KEPT, Settings, flag_of
from fmstream.errors import UsageError
from fmstream.features.infer.planning import ROLE_SETTINGS
from fmstream.features.schema import Role, Schema
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import PERIOD
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.saved import SavedModel
from fmstream.training.consistency import AnySettings
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import following
from fmstream.training.sizing import interaction_groups

ABOUT_A_ROW = ("label", "weight", "views")
Conflict = tuple[str, str]  # What was given, and what the model has.


class Parent(Generic[AnySettings]):
    def __init__(
        self, model: SavedModel, given: AnySettings, remedy: str, kept: dict[str, Any] | None = None
    ) -> None:
        """`remedy` tells how to get what this model cannot take. `kept` are a store's settings,
        which stand in for those of the command that made the model."""
        self.model, self._earlier = model, _settings_of(model)
        if kept is not None:
            own = {k: v for k, v in self._earlier.items() if k not in KEPT["command"]}
            self._earlier = own | {k: v for k, v in kept.items() if k in KEPT["command"]}
        for flag, reason in _conflicts(model, given, self._earlier):
            raise UsageError(f"{flag}, but {reason}. {remedy}")
        self.settings = given.over(self._earlier)
        self.spec = dataclasses.replace(model.spec, schema=_retargeted(model.spec.schema, given))

    @property
    def has_new_weights(self) -> bool:
        before, now = self.model.spec.schema.target, self.spec.schema.target
        return (before.weight, before.views) != (now.weight, now.views)

    def hyperparameters(self, stats: DatasetStats | None = None) -> Hyperparameters:
        """With `stats`, the unit of weights follows those rows, if the weights have changed."""
        resolved = following(self.model.training.hyperparameters, self.settings)
        if stats and self.has_new_weights:
            return dataclasses.replace(resolved, mean_weight=stats.mean_weight)
        return resolved

    def changed(self) -> list[str]:
        """The given settings that would make a later model differ from this one."""
        unchanged = type(self.settings)().over(self._earlier)
        names = self.settings.given & {*self._earlier, *KEPT["model"], "l1", *ABOUT_A_ROW, "time"}
        return sorted(n for n in names if getattr(self.settings, n) != getattr(unchanged, n))

    def parameters(self) -> Parameters:
        return Parameters.load(self.model.file, self.hyperparameters().carries, self.spec)


def _settings_of(model: SavedModel) -> dict[str, Any]:
    spec, used = model.spec, model.training.hyperparameters
    schema, target = spec.schema, spec.schema.target
    shown = {
        **{name: getattr(target, name) for name in (*ABOUT_A_ROW, "positive")},
        **{name: getattr(used, name) for name in ("optimizer", "seed", "group_lasso")},
        "time": None if target.time == PERIOD else target.time,
        "time_format": schema.time_format,
        "decimal": schema.decimal,
        "model": spec.model,
        "loss": spec.loss,
        "rank": spec.rank or None,
        # Unless it is the one that the group lasso implies, and so follows it.
        "l1": None if used.l1 == used.group_lasso**0.5 else used.l1,
    }
    return model.training.settings | {k: v for k, v in shown.items() if v is not None}


def _retargeted(schema: Schema, given: Settings) -> Schema:
    target, roles = schema.target, list(schema.roles)
    changes: dict[str, Any] = {}
    for name in ("weight", "views"):
        column = getattr(given, name)
        if column is not None and key_of(column) != key_of(getattr(target, name) or ""):
            changes[name] = column or None  # An empty name says that there is no such column now.
            roles = [role for role in roles if role.role != name]
            if column:
                roles.append(Role(column, name, "named by you"))
    if given.positive and given.positive != target.positive:
        changes |= {"positive": given.positive, "negative": None}
    if given.time and key_of(given.time) != key_of(target.time or ""):
        changes |= {"time": given.time, "newest": 0.0, "time_step": 1.0}
    elif target.time == PERIOD:
        changes["time"] = None
    return dataclasses.replace(
        schema.with_target(**changes),
        roles=tuple(roles),
        time_format=given.time_format or schema.time_format,
        decimal=given.decimal or schema.decimal,
    )


def _conflicts(model: SavedModel, given: Settings, earlier: dict[str, Any]) -> Iterator[Conflict]:
    spec = model.spec
    fixed = {"label": spec.schema.target.label, "model": spec.model, "loss": spec.loss}
    fixed |= {"rank": str(spec.rank), "bits": str(spec.bits)}
    for name in given.given & fixed.keys():
        if key_of(str(getattr(given, name))) != key_of(fixed[name]):
            yield f"{flag_of(name)} is {getattr(given, name)}", f"the model has {fixed[name]}"
    # Release 0.1.0 kept no settings, and the flags that made its stores are still given nightly.
    if "settings" in model.file.about["training"]:
        yield from _first_run_conflicts(given, earlier)
    yield from _role_conflicts(spec.schema, given, given.over(earlier))
    groups = (spec.groups, spec.meetings)
    if (given.group or given.meet) and interaction_groups(
        spec.schema, given.over(earlier)
    ) != groups:
        yield "--group or --meet is given", "the model's groups are others"


def _first_run_conflicts(given: Settings, earlier: dict[str, Any]) -> Iterator[Conflict]:
    if "tune_budget" in given.given and given.tune_budget != earlier.get("tune_budget", 1):
        yield f"--tune-budget is {given.tune_budget:g}", "the model's rates are not searched again"


def _role_conflicts(schema: Schema, given: Settings, resolved: Settings) -> Iterator[Conflict]:
    roles: dict[str, list[str]] = {}
    for role in schema.roles:
        roles.setdefault(key_of(role.column), []).extend(role.role.split(" + "))
    features = set(map(key_of, schema.columns))

    def matching(pattern: str) -> list[str]:
        key = key_of(pattern)
        return [key] if key in roles else fnmatch.filter(features, key)

    def in_model(key: str) -> str:
        return f"'{key}' is {' + '.join(roles[key])} in the model"

    pairs = {key_of(":".join(field.columns)) for field in schema.fields if not field.is_cross}
    for name in ROLE_SETTINGS:
        for pattern in getattr(given, name):
            flag = f"{flag_of(name)} {pattern} is given"
            if name == "sparse" and key_of(pattern) in pairs:
                continue
            if not matching(pattern) and not fnmatch.filter(roles, key_of(pattern)):
                yield flag, "the model has no such column"
            yield from ((flag, in_model(k)) for k in matching(pattern) if name not in roles[k])

    # A name says more than a pattern, as when the roles were chosen.
    named = {
        key_of(p) for n in ROLE_SETTINGS for c in getattr(resolved, n) for p in (c, *c.split(":"))
    }
    named -= set(map(key_of, given.ignore))
    for pattern in given.ignore:
        for key in sorted(features.intersection(matching(pattern)) - named):
            yield f"--ignore {pattern} is given", in_model(key)

    column_of = {field.name: field.key for field in schema.fields}
    crosses = [{column_of[part] for part in f.columns} for f in schema.fields if f.is_cross]
    for cross in given.cross:
        if {key for part in cross.split(":") for key in matching(part) or [part]} not in crosses:
            yield f"--cross {cross} is given", "the model has no such cross"
