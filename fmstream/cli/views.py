"""Reports as text for people."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fmstream.system import in_units

Report = dict[str, Any]
SHOWN = 15  # Rows of a ranking.


def printable(text: str) -> str:
    """Text from the data must not move the cursor or restyle the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cell(value: Any) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, float):
        is_moderate = value == 0 or 1e-3 <= abs(value) < 1e6
        return f"{value:.5f}" if is_moderate else f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return printable(str(value))


def table(heading: Sequence[str], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> str:
    """The columns in `left` are flush left, and the others flush right."""
    if heading:
        rows = [heading, *rows]
    lines = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if place in left else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def _words(key: str) -> str:
    return {"auc": "AUC", "rmse": "RMSE", "mae": "MAE"}.get(key, key.replace("_", " "))


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def pairs(report: Report) -> str:
    return table((), ((_words(key), value) for key, value in report.items()))


def _columns(report: Report) -> str:
    notes, roles = report["table"], report["columns"]
    fields = {field["field"]: field for field in notes["fields"]}
    rows = []
    for role in roles:
        field = fields.pop(role["column"], None)
        facts = ("", "", "")
        if field:
            facts = (field["distinct"], field["slots"], _share(field["rare"]))
        rows.append((role["column"], role["role"], *facts, _share(role["missing"]), role["reason"]))
    collisions = f", of which {notes['collisions']:.1%} collide" if notes["collisions"] else ""
    heading = ("column", "role", "distinct", "slots", "rare", "missing", "why")
    return (
        f"{table(heading, rows, left=(0, 1, 6))}\n\n"
        f"Table: {notes['slots']:,} slots, {in_units(notes['memory'])} in memory, for about "
        f"{notes['distinct']:,} distinct values{collisions}."
    )


def inspection(report: Report) -> str:
    rows = f"Rows: {report['rows']:,}, with a mean label of {report['mean_label']:.4g}."
    return "\n".join([_columns(report), rows, *map(printable, report["warnings"])])


def _validation(report: Report) -> list[str]:
    valid = report["validation"]
    if not valid:
        return []
    loss = report["metric"]
    rivals = {
        report["model"]: loss,
        "linear baseline": "linear_baseline",
        "constant": "constant_baseline",
    }
    shown = [(f"  {name}", valid[key]) for name, key in rivals.items() if valid[key] is not None]
    lines = [
        f"Validation {_words(loss)} at epoch {report['best_epoch']}, on {valid['rows']:,} rows "
        f"({printable(valid['rows_are'])}):",
        table((), shown),
    ]
    if how := valid["learned_afterwards"]:
        lines.append(f"These figures were taken before those rows were learned, {how}.")
    return lines


def training(report: Report) -> str:
    from fmstream.training.output_folder import config_path  # Not for `--help`: it imports NumPy.

    if not report["seconds"]:
        return f"{report['out']} already holds the model of these inputs and settings."
    hyperparameters = report["recipe"]
    names = [
        name for name in hyperparameters if "rate" in name or "l2" in name or name == "min_count"
    ]
    shown = [name for name in names if report["rank"] or name not in ("learning_rate", "l2")]
    source = f"the best of {report['trials']} trials" if report["trials"] else "not searched"
    spent = sorted(report["seconds"].items(), key=lambda item: -item[1])
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in spent if seconds >= 0.005)
    settings = ", ".join(f"{_words(name)} {hyperparameters[name]:g}" for name in shown)
    return "\n".join([
        _columns(report),
        f"Settings ({source}): {settings}.",
        *_validation(report),
        f"Time: {times}.",
        f"Model: {report['out']} ({in_units(report['bytes'])}), from {report['rows']:,} rows. "
        f"Its settings are in {config_path(Path(report['out'])).name} there.",
    ])  # fmt: skip


def evaluation(report: Report) -> str:
    overall = {key: value for key, value in report.items() if key not in ("segments", "drift")}
    if "segments" not in report:
        return pairs(overall)
    rows = [{"segment": "(all)", **overall}, *report["segments"]]
    return table([*map(_words, rows[0])], (list(row.values()) for row in rows))


def demo(report: Report) -> str:
    model, test = (shlex.quote(report[key]) for key in ("out", "test_data"))
    page = shlex.quote(report["out"] + ".html")
    return (
        f"\n{training(report)}\n\n"
        f"On {report['test']['rows']:,} new rows:\n{pairs(report['test'])}\n\n"
        f"Try next:\n  fmstream predict {model} {test} --keep site,ad\n"
        f"  fmstream evaluate {model} {test} --by device\n"
        f"  fmstream explain {model} {test}\n"
        f"  fmstream report {model} {test} --out {page}"
    )


def explanation(report: Report) -> str:
    if "contributions" not in report:
        columns = ((c["column"], c["importance"], c["alone"]) for c in report["columns"])
        met = ((" x ".join(p["columns"]), p["importance"]) for p in report["pairs"][:SHOWN])
        return (
            f"How far each term moves the score (deviation over {report['rows']:,} rows):\n\n"
            f"{table(('column', 'in all', 'alone'), columns)}\n\n{table(('pair', 'effect'), met)}"
        )
    parts = report["contributions"]
    rows = [(" x ".join(p["features"]), p["contribution"]) for p in parts[:SHOWN]]
    if rest := parts[SHOWN:]:
        rows.append((f"({len(rest):,} smaller terms)", sum(p["contribution"] for p in rest)))
    totals = [("score", report["score"]), ("prediction", report["prediction"])]
    return table(("term", "contribution"), [("(bias)", report["bias"]), *rows, *totals])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]} ({len(names)})"


def update(report: Report) -> str:
    rows = [(p["partition"], p["status"], p["reason"]) for p in report["partitions"]]
    lines = [table(("partition", "status", "why"), rows, left=(0, 1, 2))] if rows else []
    if gate := report.get("gate"):
        losses = f"{gate['loss']:.5f} against {_cell(gate['live_loss'])} live"
        lines.append(f"Gate, on {gate['rows']:,} rows: loss {losses}.")
    if table_use := report.get("occupancy"):
        most = f"'{printable(table_use['field'])}' has the most"
        share = f"{table_use['overall']:.1%} of --memory"
        lines.append(f"Table: {table_use['slots']:,} slots, in {share}; {most}.")
    lines.append(f"{report['verdict'].capitalize()}. Live version: {report['live'] or 'none'}.")
    return "\n".join(lines)


def history(report: Report) -> str:
    figures = ("loss", "live_loss", "calibration")

    def line(run: Report) -> tuple[Any, ...]:
        is_live = run["version"] == report["live"] and run["verdict"] == "published"
        version = str(run["version"] or "")
        if is_live:
            version += " (live)"
        gate = run["gate"] or {}
        return (
            run["time"][:16].replace("T", " "),
            run["verdict"],
            version,
            run["rows"],
            *(gate.get(key) or "" for key in figures),
            _some(run["learned"]),
            " ".join(run["problems"]),
        )

    heading = ("time (UTC)", "verdict", "version", "rows", *map(_words, figures), "data", "")
    aside = [printable(f"Set aside: {name}: {why}") for name, why in report["set_aside"].items()]
    return "\n".join([table(heading, map(line, report["runs"]), left=(0, 1, 2, 7, 8)), *aside])


def rollback(report: Report) -> str:
    fate = (
        "The next update learns again"
        if report["replay"]
        else "Set aside until --accept names them"
    )
    return (
        f"Version {report['live']} is live again. {fate}: {printable(_some(report['unlearned']))}."
    )
