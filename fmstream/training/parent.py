"""Resolve settings against the model that training goes on from.

What is left out stays as it was. What is given takes effect, or is refused by name.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Generic

from fmstream.config import KEPT, Settings, flag_of
from fmstream.errors import UsageError
from fmstream.features.infer.planning import ROLE_SETTINGS
from fmstream.features.schema import Role, Schema
from fmstream.sources.batch import key_of
from fmstream.sources.dataset import PERIOD, Dataset
from fmstream.state.parameters import Parameters
from fmstream.state.record import Hyperparameters
from fmstream.state.saved import SavedModel
from fmstream.state.vocabulary import Vocabulary
from fmstream.training import columns
from fmstream.training.consistency import AnySettings
from fmstream.training.data.ids import KeyedRows
from fmstream.training.data.stats import DatasetStats
from fmstream.training.hyperparameters import following
from fmstream.training.reshaping import reshaped, reshaped_spec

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
        self._given = given
        lists: dict[str, Any] = columns.remembered(given, self._earlier)
        self.settings = dataclasses.replace(given.over(self._earlier), **lists)
        # The model's own spec, for the rows that it will now be given.
        self.before = dataclasses.replace(model.spec, schema=_retargeted(model.spec.schema, given))
        schema = columns.without_ignored(self.before.schema, given, self.settings)
        for flag, reason in _conflicts(model, schema, given, self._earlier):
            raise UsageError(f"{flag}, but {reason}. {remedy}")
        # A given --group may name a new column, and so is checked once the data is at hand.
        self.spec = reshaped_spec(self.before, schema, type(given)().over(self._earlier))

    def add_columns(self, dataset: Dataset) -> None:
        """Complete the spec with the columns and crosses that the flags add."""
        schema = self.spec.schema
        if self._given.given & {*ROLE_SETTINGS, "cross", "ignore"}:
            schema = columns.with_added(schema, self._given, self.settings, dataset)
        self.spec = reshaped_spec(self.before, schema, self.settings)
        columns.announce(self.before.schema, schema)
        columns.name_left_out(schema, dataset)

    @property
    def has_new_fields(self) -> bool:
        return self.spec.schema.fields != self.before.schema.fields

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

    def vocabulary(self) -> Vocabulary:
        """The ids that the model knows, under this run's fields."""
        return self.parameters().vocabulary if self.has_new_fields else self.model.vocabulary

    def parameters(self, rows: KeyedRows | None = None) -> Parameters:
        """`rows` have the model's own fields. A change of fields keeps their mean prediction."""
        file, carries = self.model.file, self.hyperparameters().carries
        if not self.has_new_fields:
            return Parameters.load(file, carries, self.spec)
        earlier = Parameters.load(file, carries, self.before)
        return reshaped(earlier, self.spec, rows, self.model.training.rows)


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
        changes |= {"time": given.time, "newest": 0.0, "time_step": 1.0, "time_format": None}
    elif target.time == PERIOD:
        changes["time"] = None
    schema = dataclasses.replace(
        schema.with_target(**changes), roles=tuple(roles), reading=schema.reading.under(given)
    )
    return schema.respelled(given.decimal, given.time_format)


def _conflicts(
    model: SavedModel, schema: Schema, given: Settings, earlier: dict[str, Any]
) -> Iterator[Conflict]:
    spec = model.spec
    fixed = {"label": spec.schema.target.label, "model": spec.model, "loss": spec.loss}
    fixed |= {"rank": str(spec.rank), "bits": str(spec.bits)}
    for name in given.given & fixed.keys():
        if key_of(str(getattr(given, name))) != key_of(fixed[name]):
            yield f"{flag_of(name)} is {getattr(given, name)}", f"the model has {fixed[name]}"
    # Release 0.1.0 kept no settings, and the flags that made its stores are still given nightly.
    if "settings" in model.file.about["training"]:
        yield from _first_run_conflicts(given, earlier)
    yield from columns.role_conflicts(schema, given)


def _first_run_conflicts(given: Settings, earlier: dict[str, Any]) -> Iterator[Conflict]:
    if "tune_budget" in given.given and given.tune_budget != earlier.get("tune_budget", 1):
        yield f"--tune-budget is {given.tune_budget:g}", "the model's rates are not searched again"
