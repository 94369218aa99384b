"""A run's settings and choices, as a file that is safe to give to --config with other data."""

import fnmatch

from fmstream.config import Settings, to_toml
from fmstream.features.infer.planning import ONLY_LATER, ROLE_SETTINGS
from fmstream.features.schema import Schema
from fmstream.sources.batch import key_of
from fmstream.state.record import Hyperparameters
from fmstream.state.spec import ModelSpec
from fmstream.training.columns import GONE
from fmstream.training.hyperparameters import searched_names

# These name one run's inputs. With other data they would hide rows, or bring stale ones.
OF_ONE_RUN = ("where", "valid", "warm_start")


def config_text(spec: ModelSpec, settings: Settings, used: Hyperparameters | None = None) -> str:
    """The table's size is left out unless it was given: it must follow the data."""
    defaults, schema = Settings().that_shape_the_model(), spec.schema
    values = {k: v for k, v in settings.that_shape_the_model().items() if v != defaults[k]}
    for name in ROLE_SETTINGS:
        values[name] = [role.column for role in schema.roles if name in role.role.split(" + ")]
    sparse = [f for f in schema.fields if not f.is_cross and f.columns[0] in values["sparse"]]
    values["sparse"] = [":".join(field.columns) for field in sparse]
    # From the model, since a warm start has its parent's whether or not they were named again.
    values["ignore"] = _ignored(schema, settings)
    column_of = {field.name: field.columns[0] for field in schema.fields}
    crosses = [field.columns for field in schema.fields if field.is_cross]
    values["cross"] = [":".join(column_of[part] for part in parts) for parts in crosses]
    values["time_format"] = schema.time_format
    if used:
        values |= {name: getattr(used, name) for name in searched_names(spec)}
        values["tune_budget"] = None  # Nothing is left to search.
    values = {name: value for name, value in values.items() if value not in (None, [])}
    notes = to_toml({name: values.pop(name) for name in OF_ONE_RUN if name in values})
    return to_toml(values) + "".join(f"# This run had {line}\n" for line in notes.split("\n")[:-1])


def _ignored(schema: Schema, settings: Settings) -> list[str]:
    """The given patterns, which also hold for other data, and the ignored columns beyond them."""
    # A new model would refuse to ignore what is no column.
    gone = {key_of(role.column) for role in schema.roles if role.reason in (GONE, ONLY_LATER)}
    gone_parts = [set(key.split(":")) for key in gone]
    patterns = [name for name in settings.ignore if set(key_of(name).split(":")) not in gone_parts]
    covered = gone | {key_of(name) for name in (*patterns, *schema.columns)}
    columns = {key_of(role.column): role.column for role in schema.roles if role.role == "ignored"}
    for pattern in patterns:
        covered.update(fnmatch.filter(columns, key_of(pattern)))
    return [*patterns, *(name for key, name in columns.items() if key not in covered)]
