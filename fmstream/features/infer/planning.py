"""From a dataset and the user's settings to a Schema."""

import dataclasses
import fnmatch
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmstream.config import KeptReading, Settings, flag_of
from fmstream.errors import DataError, UsageError, nearest
from fmstream.features.cells import WrongTypeError, overlook
from fmstream.features.encoder import encode
from fmstream.features.infer.crossing import crossed_names
from fmstream.features.infer.roles import KINDS_OF_ROLE, Choice, choose, fields_of
from fmstream.features.infer.sample import ColumnSample
from fmstream.features.labels import label_words, row_times
from fmstream.features.schema import (
    Field,
    Role,
    Schema,
    Target,
    in_field_order,
    with_distinct_names,
)
from fmstream.parallel import in_order
from fmstream.progress import log
from fmstream.sources.batch import Batch, Request, key_of, merged
from fmstream.sources.dataset import PERIOD, Dataset
from fmstream.sources.tables import index_columns

SAMPLE_ROWS, SAMPLE_VALUES = 60_000, 1_300_000
MOST_TRIAL_COLUMNS = 100  # Columns times trials. Wider tables are judged column by column.
ONLY_LATER = "only later files have it"
LONE_ID_ROWS = 100_000  # Fewer say too little of what later rows will hold.
ROLE_SETTINGS = tuple(KINDS_OF_ROLE)

# Given a schema, the sample and some candidate schemas: which candidates clearly predict better?
RoleSelector = Callable[[Schema, list[Batch], list[Schema]], list[bool]]


def request_for(settings: Settings) -> Request:
    if not settings.label:
        raise UsageError("Name the column to predict with --label COL.")
    named = [name for role in ROLE_SETTINGS for name in getattr(settings, role)]
    return Request(settings, settings.label, (settings.label, *named))


class Columns:
    """A dataset's columns, found by the names and patterns that a user gives."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.own = dataset, dataset.survey.names
        partition = [key for key in dataset.pieces[0].partition if key != PERIOD]
        self._by_key = {key_of(name): name for name in [*partition, *self.own]}

    def one(self, name: str) -> str:
        self._dataset.require(self._dataset.pieces[0], self._dataset.first, [key_of(name)])
        if not self.has(name):  # Sparse text supplies any field, if only as empty.
            raise DataError(
                f"{self._dataset.first.name} has no column '{name}'.{nearest(name, self._by_key)}"
            )
        return self._by_key[key_of(name)]

    def has(self, name: str) -> bool:
        return key_of(name) in self._by_key

    def matching(self, patterns: Sequence[str], setting: str) -> list[str]:
        names = []
        for pattern in map(key_of, patterns):
            keys = [pattern] if self.has(pattern) else fnmatch.filter(self._by_key, pattern)
            if not keys:
                raise UsageError(
                    f"{flag_of(setting)}: {self._dataset.first.name} has no column "
                    f"'{pattern}'.{nearest(pattern, self._by_key)}"
                )
            names += [self._by_key[key] for key in keys]
        return names


def _given_roles(
    columns: Columns, settings: Settings
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The roles that the user forced, and the value list of each list of indices."""
    given: dict[str, list[str]] = {}
    partners = {}
    for role in ROLE_SETTINGS:
        for pattern in getattr(settings, role):
            if role == "sparse" and ":" in pattern and not columns.has(pattern):
                pattern, values = map(columns.one, pattern.split(":", 1))
                partners[pattern] = values
            for name in columns.matching([pattern], role):
                given[name] = list(dict.fromkeys([*given.get(name, []), role]))
    return given, partners


def _target(dataset: Dataset, columns: Columns, settings: Settings) -> Target:
    label, weight, views, time = (
        name and columns.one(name)
        for name in (settings.label, settings.weight, settings.views, settings.time)
    )
    periods = {piece.partition.get(PERIOD) for piece in dataset.pieces}
    if not time and len(periods) > 1 and None not in periods:
        time = PERIOD
    return Target(
        str(label), settings.loss, settings.positive, weight=weight, views=views, time=time
    )


def _negative_label(target: Target, batches: list[Batch]) -> str | None:
    """The commonest label besides --positive."""
    words = [label_words(b.columns[key_of(target.label)]).cast(pa.large_string()) for b in batches]
    counts = pa.concat_arrays(words).drop_null().value_counts()
    ranked = counts.field("values").take(
        pc.array_sort_indices(counts.field("counts"), "descending")
    )
    positive = label_words(pa.array([target.positive]))[0].as_py()
    others = [word for word in ranked[:4].to_pylist() if word not in (positive, "")]
    if len(others) > 1 and positive not in ranked.to_pylist():
        raise DataError(
            f"--positive '{target.positive}' is not among the values of '{target.label}', "
            f"which include {', '.join(map(repr, others))}."
        )
    return others[0] if others else None


def _with_spellings(target: Target, batches: list[Batch], settings: Settings) -> Target:
    def sample(*names: str | None) -> ColumnSample:
        arrays = [batch.columns[key_of(name)] for name in names if name for batch in batches]
        residuals = np.zeros(sum(map(len, arrays)))
        return ColumnSample(
            str(names[0]), arrays, residuals, len(residuals), settings.decimal, settings.time_format
        )

    return dataclasses.replace(
        target,
        decimal=sample(target.label, target.weight, target.views).mark,
        time_format=sample(target.time).time_format if target.time else None,
    )


def _left_out(dataset: Dataset, settings: Settings) -> list[Role]:
    """Report the columns that only later files have."""
    roles = []
    for name, file in dataset.later_columns().items():
        if not any(fnmatch.fnmatchcase(key_of(name), key_of(p)) for p in settings.ignore):
            log.warning(
                f"Column '{name}' is in {file} but not in {dataset.first.name}, so it is left "
                "out. To learn from it, train on the files that have it."
            )
            roles.append(Role(name, "ignored", ONLY_LATER))
    return roles


def _with_clock(schema: Schema, batches: list[Batch]) -> Schema:
    arrays = [batch.columns[key_of(str(schema.target.time))] for batch in batches]
    times = np.unique(np.concatenate([row_times(array, schema, overlook) for array in arrays]))
    times = times[np.isfinite(times)]
    step = float(np.diff(times).min()) if len(times) > 1 else 1.0
    return schema.with_target(newest=float(times[-1]) if len(times) else 0.0, time_step=step)


def cross_of(spec: str, names: set[str], fields: list[Field]) -> Field:
    """The cross of these columns. One with several fields is crossed by its first."""
    principal = {field.columns[0]: field for field in reversed(fields)}
    if len(names) < 2 or names - principal.keys():
        raise UsageError(f"--cross {spec}: name two or more feature columns, as in site:ad.")
    parts = sorted((principal[name] for name in names), key=lambda field: key_of(field.name))
    if sum(not part.single_valued for part in parts) > 1:
        raise UsageError(f"--cross {spec}: at most one column may be a list, map or value.")
    crossed = tuple(part.name for part in parts)
    return Field(":".join(crossed), "cross", crossed, all(p.single_valued for p in parts))


def _crosses(fields: list[Field], columns: Columns, settings: Settings) -> list[Field]:
    crosses = (
        cross_of(spec, set(columns.matching(crossed_names(spec, columns.has), "cross")), fields)
        for spec in settings.cross
    )
    return list(dict.fromkeys(crosses))


def plan(dataset: Dataset, settings: Settings, role_selector: RoleSelector) -> Schema:
    """Decide every column's role from a sample."""
    columns = Columns(dataset)
    target = _target(dataset, columns, settings)
    given, partners = _given_roles(columns, settings)
    # A name says more than a pattern, so `ignore = ["*"]` leaves the columns named for a role.
    named = {key_of(part) for role in ROLE_SETTINGS for part in getattr(settings, role)}
    named = (named | {*map(key_of, partners)}) - {*map(key_of, settings.ignore)}
    ignored = [n for n in columns.matching(settings.ignore, "ignore") if key_of(n) not in named]
    not_features = (*dataset.first.not_features, *index_columns(columns.own))
    aside = {name: what for name, what in not_features if name not in given}
    aside |= dict.fromkeys(ignored, "named by --ignore")
    aside |= {values: f"the values of {indices}" for indices, values in partners.items()}
    about = {target.label: "label", target.weight: "weight", target.views: "views"}
    names = [n for n in dict.fromkeys([*columns.own, *given]) if n not in aside and n not in about]
    if not names:
        raise DataError(f"{dataset.first.name} has no columns left to learn from.")
    keys = list(dict.fromkeys(map(key_of, [*names, *partners.values(), *target.keys])))
    batches, rows = dataset.sample(keys, min(SAMPLE_ROWS, max(2000, SAMPLE_VALUES // len(keys))))
    if not batches:
        raise DataError(f"{dataset.first.name} has no rows to learn from.")
    batches = merged(batches)
    if target.positive is not None:
        target = dataclasses.replace(target, negative=_negative_label(target, batches))
    target = _with_spellings(target, batches, settings)
    headerless = tuple(columns.own) if dataset.first.headerless else ()
    schema = Schema(
        (),
        target,
        (),
        settings.time_format,
        settings.decimal,
        headerless,
        KeptReading().under(settings),
    )
    labels = np.concatenate(
        [encode(schema.with_target(time=None), b, True).hashed.labels for b in batches]
    )
    residuals = labels - labels.mean()

    samples = {
        name: ColumnSample(
            name,
            [batch.columns[key_of(name)] for batch in batches],
            residuals.astype(np.float64),
            rows,
            settings.decimal,
            settings.time_format,
            named=name in given,
            is_time=name == target.time,
            was_categorical=name in dataset.first.categoricals,
        )
        for name in [*names, *partners.values()]
    }

    def decide(name: str) -> tuple[Choice, list[Field]]:
        try:
            sample = samples[name]
            if name in given:
                choice = Choice(given[name], "named by you")
            elif key_of(name) in dataset.survey.lone_ids and rows >= LONE_ID_ROWS:
                choice = Choice(["categorical"], "never more than one id")
            else:
                choice = choose(sample)
            return choice, fields_of(sample, choice.roles, samples.get(partners.get(name, "")))
        except WrongTypeError as error:
            raise DataError(
                f"{dataset.first.name}: column '{name}' {error}. Leave it out with --ignore."
            ) from None

    decided = dict(zip(names, in_order(decide, names, dataset.threads), strict=True))

    left_out = _left_out(dataset, settings)

    def assembled(decisions: dict[str, tuple[Choice, list[Field]]]) -> Schema:
        # Crosses name their parts, so those names are settled first.
        fields = with_distinct_names([field for _, found in decisions.values() for field in found])
        fields = with_distinct_names(fields + _crosses(fields, columns, settings))
        roles = [
            *(Role(name, role, "named by you") for name, role in about.items() if name),
            *(
                Role(n, " + ".join(c.roles), c.reason, samples[n].missing)
                for n, (c, _) in decisions.items()
            ),
            *(Role(name, "ignored", reason) for name, reason in aside.items() if name not in about),
            *left_out,
        ]
        return dataclasses.replace(
            schema,
            fields=in_field_order(fields),
            roles=tuple(roles),
        )

    both = Choice(["categorical", "binned"], "integers that do best as ids and bins together")
    doubtful = [name for name, (choice, _) in decided.items() if choice.doubtful]
    if doubtful and len(doubtful) * len(names) <= MOST_TRIAL_COLUMNS:
        changes = {name: (both, fields_of(samples[name], both.roles, None)) for name in doubtful}
        candidates = [assembled(decided | {name: changes[name]}) for name in doubtful]
        wins = role_selector(assembled(decided), batches, candidates)
        for name, won in zip(doubtful, wins, strict=True):
            if won:
                decided[name] = changes[name]
    schema = assembled(decided)
    return _with_clock(schema, batches) if target.time else schema
