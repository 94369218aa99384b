"""Settings, declared once for the command line, TOML files and Python."""

import codecs
import dataclasses
import json
import math
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from fmstream.errors import UsageError, nearest, require_extra

ModelName = Literal["fm", "linear", "poly2", "fwfm", "ffm"]
LossName = Literal["logistic", "squared", "poisson"]
OptimizerName = Literal["adagrad", "sgd", "ftrl"]
FormatName = Literal["parquet", "csv", "jsonl", "libsvm", "libffm", "vw", "delta"]
QuotesName = Literal["doubled", "backslash", "none"]
Names = tuple[str, ...]
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

# What a later run keeps unless it is told otherwise, besides what the model itself shows.
# The rest say which data one run reads, how fast it works, and when it raises an alarm.
KEPT = {
    # By every run that goes on from the model.
    "model": (
        *("ignore", "categorical", "binned", "numeric", "timestamps", "tags", "text", "sparse"),
        *(
            "cross",
            "group",
            "meet",
            "bits",
            "memory",
            "min_count",
            "no_tune",
            "tune_budget",
            "room_to_grow",
        ),
        *("learning_rate", "l2", "linear_learning_rate", "linear_l2", "rare_l2"),
        *("keep_negatives", "sampled_negatives", "no_shuffle"),
    ),
    # By the next `train` from a `train` model, and by the next `update` of a store.
    "command": (
        *("epochs", "holdout", "label_delay", "settle", "half_life", "expire_after"),
        *("tolerance", "keep_versions"),
    ),
}
EITHER_OR = (("valid", "holdout"), ("no_tune", "tune_budget"))  # The first, if given, wins.
INCIDENTAL = (  # These leave the model as it is.
    *("threads", "checkpoint_every", "spill_dir", "spill_limit", "cluster", "workers"),
    *("label_delay", "settle", "max_age", "keep_versions", "exclude"),
)


def option(
    default: Any,
    metavar: str,
    help: str,
    low: float = -math.inf,
    high: float = math.inf,
    positive: bool = False,
) -> Any:
    """A setting. On the command line, a list whose metavar is COLS may be joined by commas."""
    limits = {"low": low, "high": high, "positive": positive}
    return dataclasses.field(default=default, metadata={"metavar": metavar, "help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read, and on how many cores. Every command that takes DATA has these."""

    format: FormatName | None = option(None, "", "The files' format. Default: told by content.")
    separator: str | None = option(
        None, "CHAR", "Cell separator, 'tab' or 'space'. Default: detected."
    )
    quotes: QuotesName | None = option(None, "", "How quotes are escaped. Default: detected.")
    encoding: str = option("utf-8", "NAME", "Encoding of text files.")
    no_header: bool = option(False, "", "Text files have no header: columns are c0, c1, ...")
    columns: Names = option((), "COLS", "Names for the columns of files that have no header.")
    decimal: Literal[".", ","] | None = option(None, "", "Decimal mark, where 1,234 is ambiguous.")
    time_format: str | None = option(None, "FORMAT", "How times are spelled, as in %d/%m/%Y %H:%M.")
    where: Names = option((), "TEST", "Keep Hive partitions that pass, as in 'date>=2026-01-01'.")
    skip_bad_rows: int = option(0, "N", "Go on past at most N bad rows, and count them.", low=0)
    threads: int | None = option(None, "N", "Default: the cores this process may use.", 1, 1024)
    workers: int | None = option(None, "N", "Start a local Dask cluster of N workers.", 1, 1024)
    cluster: str | None = option(None, "ADDRESS", "Join a running Dask scheduler.")

    # The names that the user gave, and those of them that came as flags and not in a config.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    flagged: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def options(cls) -> list[dataclasses.Field[Any]]:
        return [field for field in dataclasses.fields(cls) if field.metadata]

    @classmethod
    def of(cls, config: str | os.PathLike[str] | None = None, **given: Any) -> Self:
        """Settings from a TOML file and from keywords, which win. None means not given."""
        known = {field.name: field for field in cls.options()}
        filed = {key: value for key, value in _read_toml(config).items() if key in known}
        for key in given:
            if key not in known:
                raise UsageError(f"Unknown setting '{key}'.{nearest(key, known)}")
        flags = {key: value for key, value in given.items() if value is not None}
        values = _not_ruled_out(filed, flags) | flags
        checked = {key: _checked(known[key], value) for key, value in values.items()}
        return cls(**checked, given=frozenset(checked), flagged=frozenset(flags))

    def over(self, earlier: Mapping[str, Any]) -> Self:
        """These settings, with an earlier run's wherever none is given."""
        kept = {
            field.name: _checked(field, earlier[field.name])
            for field in self.options()
            if field.name in earlier.keys() - self.given and earlier[field.name] is not None
        }
        given = {name: getattr(self, name) for name in self.given}
        return dataclasses.replace(self, **_not_ruled_out(kept, given))

    def kept_by(self, keeper: Literal["model", "command"]) -> dict[str, Any]:
        """The settings that a later run keeps, where they are not the defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in self.options()
            if field.name in KEPT[keeper] and getattr(self, field.name) != field.default
        }

    @property
    def names_encoding(self) -> bool:
        return "encoding" in self.given or self.encoding != Reading.encoding

    @property
    def on_cluster(self) -> bool:
        return bool(self.workers or self.cluster)

    def __post_init__(self) -> None:
        if self.workers and self.cluster:
            raise UsageError("Give --workers or --cluster, not both.")
        if self.on_cluster:
            require_extra("dask", "--workers or --cluster", "distributed")
        if self.separator is not None and (
            len(SEPARATOR_NAMES.get(self.separator, self.separator).encode()) != 1
        ):
            raise UsageError(
                f"--separator is one character, 'tab' or 'space', not '{self.separator}'."
            )
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UsageError(f"--encoding: '{self.encoding}' is not a known encoding.") from None


@dataclass(frozen=True)
class KeptReading:
    """The reading options that a model was trained with. They serve where content leaves doubt."""

    format: FormatName | None = None
    separator: str | None = None
    quotes: QuotesName | None = None
    encoding: str | None = None

    def under(self, reading: Reading) -> "KeptReading":
        """These options, wherever `reading` gives none."""
        return KeptReading(
            reading.format or self.format,
            reading.separator or self.separator,
            reading.quotes or self.quotes,
            reading.encoding if reading.names_encoding else self.encoding,
        )


@dataclass(frozen=True, kw_only=True)
class Settings(Reading):
    """The settings of `train` and `inspect`."""

    label: str | None = option(None, "COL", "The column to predict.")
    positive: str | None = option(None, "VALUE", "The value of a text label that means 1.")
    weight: str | None = option(None, "COL", "The column of row weights.")
    views: str | None = option(None, "COL", "Rows are totals: the label counts clicks out of COL.")
    time: str | None = option(None, "COL", "Validate on the newest rows by COL.")

    ignore: Names = option((), "COLS", "Columns to leave out. Names here and below may hold *.")
    categorical: Names = option((), "COLS", "Columns to hash as ids.")
    binned: Names = option((), "COLS", "Numbers to bin. A column may be categorical too.")
    numeric: Names = option((), "COLS", "Numbers to use as values, standardised.")
    timestamps: Names = option((), "COLS", "Times to use as hour and weekday.")
    tags: Names = option((), "COLS", "Lists, or tags joined in one cell.")
    text: Names = option((), "COLS", "Free text, as case-folded words.")
    sparse: Names = option((), "COLS", "Maps or vectors, or two lists as INDICES:VALUES.")
    cross: Names = option((), "A:B", "Add the hashed cross of these columns.")
    group: Names = option((), "NAME=COLS", "Name a group of columns. Only groups then interact.")
    meet: Names = option((), "A:B", "Groups that interact. Default: every two different ones.")

    model: ModelName = option("fm", "", "The kind of model.")
    loss: LossName = option("logistic", "", "For clicks, for any numbers, or for counts.")
    optimizer: OptimizerName = option("adagrad", "", "How weights are updated.")
    rank: int | None = option(None, "N", "Factors per feature. Default: 16; for FFM, 4.", 1, 1024)
    memory: str | None = option(
        None,
        "SIZE",
        "The most for weights and their state, as in 2GB. Default: a quarter of the memory.",
    )
    min_count: int | None = option(
        None, "N", "An id gets weights of its own from N occurrences. Default: searched.", low=1
    )
    bits: int | None = option(
        None, "N", "Ids are hashed into 2^N indices. Default: 2^48 for each column.", 4, 64
    )
    epochs: int | None = option(None, "N", "The most passes. Default: 50, or 3 unvalidated.", low=1)
    valid: Names = option((), "DATA", "Validation data, which is never learned.")
    holdout: float | None = option(
        None,
        "SHARE",
        "Rows to validate on. Default: 0.1, or 0.25 of small data; at most 100,000 rows.",
        0,
        0.9,
    )
    learning_rate: float | None = option(None, "RATE", "Default: searched.", positive=True)
    l2: float | None = option(None, "PENALTY", "Default: searched.", low=0)
    linear_learning_rate: float | None = option(
        None, "RATE", "For linear weights. Default: --learning-rate, or searched.", positive=True
    )
    linear_l2: float | None = option(
        None, "PENALTY", "For linear weights. Default: --l2, or searched.", low=0
    )
    rare_l2: float | None = option(
        None, "PENALTY", "Holds back rare features. Default: 0 with --l2, or searched.", low=0
    )
    l1: float | None = option(
        None, "PENALTY", "Sets linear weights to zero. Default: the root of --group-lasso.", low=0
    )
    group_lasso: float = option(0.0, "PENALTY", "Sets whole factor vectors to zero.", low=0)
    no_tune: bool = option(False, "", "Take fixed defaults instead of searching.")
    tune_budget: float = option(1.0, "TIMES", "Multiplies the search's work.", positive=True)
    keep_negatives: float = option(
        1.0, "SHARE", "Learn from this share of the negatives.", high=1, positive=True
    )
    sampled_negatives: float = option(
        1.0, "SHARE", "The share of negatives that an upstream job kept.", high=1, positive=True
    )
    no_shuffle: bool = option(False, "", "Learn rows in the order of the files.")
    room_to_grow: bool = option(
        False, "", "Keep counts of ids too rare for weights, for a later run to add to."
    )
    warm_start: str | None = option(None, "MODEL", "Go on from this model, with its features.")
    seed: int = option(0, "N", "Seeds the shuffle, the holdout and the factors.", 0, 2**31 - 1)

    checkpoint_every: float | None = option(
        None, "SECONDS", "Default: 60, or longer if saving would take 2% of the time.", low=0
    )
    spill_dir: str | None = option(None, "DIR", "Where hashed rows wait. Default: in the output.")
    spill_limit: float | None = option(None, "GB", "Past this, read the data every epoch.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory is not None:
            bytes_of(self.memory)

    def that_shape_the_model(self) -> dict[str, Any]:
        names = (field.name for field in self.options())
        return {name: getattr(self, name) for name in names if name not in INCIDENTAL}


@dataclass(frozen=True, kw_only=True)
class UpdateSettings(Settings):
    """The settings of `update`."""

    label_delay: str = option("0s", "TIME", "Hold a partition back this long, as in 36h.")
    settle: str = option("10m", "TIME", "Without _SUCCESS, wait until files are this old.")
    max_age: str | None = option(None, "TIME", "Exit 11 when the live model is older than this.")
    half_life: float = option(
        7.0, "DAYS", "How fast the optimizer forgets old gradients.", positive=True
    )
    expire_after: int | None = option(None, "DAYS", "Forget ids unseen for this long.", low=1)
    tolerance: float = option(0.005, "SHARE", "How much worse a candidate may be.", low=0)
    keep_versions: int = option(7, "N", "Published models to keep.", low=2)
    exclude: Names = option((), "PARTITION", "Never learn or report this partition. May hold *.")


def bytes_of(size: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b?", size.strip().lower())
    if not match:
        raise UsageError(f"--memory takes a size such as 500MB or 2GB, not '{size}'.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(field: dataclasses.Field[Any]) -> Any:
    """A field's type, without its `| None`."""
    if typing.get_origin(field.type) in (typing.Union, types.UnionType):
        return typing.get_args(field.type)[0]
    return field.type


def to_toml(values: Mapping[str, Any]) -> str:
    """JSON spells strings, numbers and lists as TOML does, but for the character DEL."""
    return "".join(
        f"{key.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in values.items()
    ).replace("\x7f", "\\u007f")


def _not_ruled_out(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    ruled_out = {other for one, other in EITHER_OR if stronger.get(one)}
    return {name: value for name, value in weaker.items() if name not in ruled_out}


def _read_toml(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        with open(path, encoding="utf-8-sig") as file:
            values = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the config {path}: {error}") from None
    known = [field.name.replace("_", "-") for field in UpdateSettings.options()]
    for key in values:
        if key.replace("_", "-") not in known:
            raise UsageError(f"{path}: unknown key '{key}'.{nearest(key, known)}")
    return {key.replace("-", "_"): value for key, value in values.items()}


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    flag, kind, limits = flag_of(field.name), kind_of(field), field.metadata
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if kind == Names:
        if isinstance(value, Mapping):  # A TOML table of groups.
            value = [f"{name}={','.join(_checked(field, cols))}" for name, cols in value.items()]
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list | tuple) and all(isinstance(i, str | os.PathLike) for i in items):
            return tuple(map(os.fspath, items))
        raise UsageError(f"{flag} takes a list of names, not {type(value).__name__}.")
    if choices := typing.get_args(kind):
        if value not in choices:
            raise UsageError(f"{flag} is one of {', '.join(choices)}; not '{value}'.")
        return value
    if kind is str and isinstance(value, int):
        value = str(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise UsageError(f"{flag} takes a value of type {kind.__name__}, not {value!r}.")
    if kind in (int, float):
        for wrong, rule in (
            (not math.isfinite(value), "finite"),
            (limits["positive"] and value <= 0, "above 0"),
            (value < limits["low"], f"at least {limits['low']}"),
            (value > limits["high"], f"at most {limits['high']}"),
        ):
            if wrong:
                raise UsageError(f"{flag} must be {rule}, not {value}.")
    return kind(value)
