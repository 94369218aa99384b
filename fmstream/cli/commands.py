"""The commands."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import fmstream
from fmstream.cli import views
from fmstream.cli.console import Console
from fmstream.cli.options import split_names, with_flags
from fmstream.cli.streams import say, writing_output
from fmstream.config import Reading, Settings, UpdateSettings
from fmstream.errors import UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_DATA_HELP = "Files, folders, globs, s3:// URIs, or - for standard input."
Data = Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA_HELP)]
MaybeData = Annotated[list[str] | None, typer.Argument(metavar="[DATA...]", help=_DATA_HELP)]
# Locations are text, since a Path would turn s3://b into s3:/b.
ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A train folder, a store or a compact export.")
]
StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The folder that update keeps.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="TOML settings. Flags win.")]
NewValues = Annotated[
    list[str] | None,
    typer.Option(metavar="COLS", help="Columns that are meant to hold only new values."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _show(report: dict[str, Any], as_json: bool, view: Callable[[dict[str, Any]], str]) -> None:
    text = json.dumps(report, allow_nan=False) if as_json else view(report)
    if text:
        with writing_output():
            print(text)


def _version(asked: bool) -> None:
    if asked:
        with writing_output():
            print(f"fmstream {fmstream.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train factorization machines out of core, straight from Parquet and CSV."""


@app.command()
def demo(
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to work.")] = "fmstream-demo",
    as_json: Json = False,
) -> None:
    """Generate a small click log, train on it and score it."""
    from fmstream.demo import run_demo

    _show(run_demo(out, Console()), as_json, views.demo)


@app.command()
@with_flags(Settings)
def inspect(
    data: Data,
    write_config: Annotated[
        str | None,
        typer.Option(
            "--write-config", "--out", metavar="FILE", help="Write the choices as a config."
        ),
    ] = None,
    config: Config = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Show each column's role and the table's size, without training."""
    report = fmstream.inspect(
        data, config=config, write_config=write_config, progress=Console(), **settings
    )
    _show(report, as_json, views.inspection)


@app.command()
@with_flags(Settings)
def train(
    data: Data,
    out: Annotated[str, typer.Option(metavar="DIR", help="For the model and its checkpoints.")],
    config: Config = None,
    restart: Annotated[bool, typer.Option("--restart", help="Drop an unfinished run.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Train a model. After a kill, the same command goes on."""
    console = Console()
    model = fmstream.train(data, out, config=config, restart=restart, progress=console, **settings)
    _show({"out": out, **model.summary, "seconds": console.seconds}, as_json, views.training)


@app.command()
@with_flags(Reading)
def predict(
    model: ModelPath,
    data: Data,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Parquet or CSV. Default: CSV on stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLS", help="Columns to carry through.")
    ] = None,
    new_values: NewValues = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write one prediction for each row, in order."""
    if as_json and not out:
        raise UsageError("--json needs --out: without it, the predictions go to standard output.")
    console = Console(bars=bool(out) or not sys.stdout.isatty())
    drift: list[dict[str, Any]] = []
    with writing_output():
        rows = fmstream.load(model).predict_to(
            data,
            out,
            split_names(keep),
            console,
            new_values=split_names(new_values),
            on_drift=drift.append,
            **reading,
        )
    if out:
        _show(
            {"rows": rows, "out": out} | ({"drift": drift} if drift else {}),
            as_json,
            "Wrote {rows:,} predictions to {out}".format_map,
        )


@app.command()
@with_flags(Reading)
def evaluate(
    model: ModelPath,
    data: Data,
    by: Annotated[
        str | None, typer.Option(metavar="COL", help="Also for each value of COL.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COL", help="If it has another name here.")
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="If it is spelled otherwise here.")
    ] = None,
    new_values: NewValues = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Measure a model on labelled data."""
    report = fmstream.load(model).evaluate(
        data, by, label, positive, Console(), new_values=split_names(new_values), **reading
    )
    _show(report, as_json, views.evaluation)


@app.command()
@with_flags(UpdateSettings)
def update(
    data: Data,
    store: Annotated[str, typer.Option(metavar="DIR", help="The first run creates it.")],
    config: Config = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan and change nothing.")
    ] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="PARTITION", help="Learn it although it was set aside."),
    ] = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Learn what is new, check it and publish: the command for cron."""
    in_cron = not sys.stderr.isatty()
    console = Console(quiet=in_cron)
    report = fmstream.update(
        data,
        store,
        config=config,
        dry_run=dry_run,
        accept=accept or (),
        progress=console,
        **settings,
    )
    if as_json or dry_run or not in_cron:
        _show(report, as_json, views.update)
    for problem in report["problems"]:
        say(f"fmstream: {problem}")
    raise typer.Exit(report["exit_code"])


@app.command()
def history(store: StorePath, as_json: Json = False) -> None:
    """List a store's runs, with their data, metrics and verdicts."""
    _show(fmstream.history(store), as_json, views.history)


@app.command()
def rollback(
    store: StorePath,
    before: Annotated[
        str | None,
        typer.Option(metavar="PARTITION", help="Rewind to before it, so that update replays it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make the previous published model live again."""
    _show(fmstream.rollback(store, before), as_json, views.rollback)


@app.command()
@with_flags(Reading)
def export(
    model: ModelPath,
    out: Annotated[str, typer.Option(metavar="FILE", help="NAME.onnx, or a compact file.")],
    data: MaybeData = None,
    precision: Annotated[int, typer.Option(metavar="32|16|8", help="Bits for each weight.")] = 32,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write a file to serve from. With DATA, show the loss that rounding costs."""
    _show(
        fmstream.load(model).export(out, precision, data or None, **reading), as_json, views.pairs
    )


@app.command()
@with_flags(Reading)
def explain(
    model: ModelPath,
    data: Data,
    row: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="One row, counted from 0.")
    ] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Show which columns and pairs matter, overall or for one row."""
    _show(fmstream.load(model).explain(data, row, **reading), as_json, views.explanation)


@app.command()
@with_flags(Reading)
def report(
    model: ModelPath,
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    data: MaybeData = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write one page of plots, from DATA or else from the validation rows."""
    fmstream.load(model).report(out, data or None, **reading)
    _show({"out": out}, as_json, "Wrote {out}".format_map)
