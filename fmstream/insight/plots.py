"""The report's figures. Each function draws one on the axes that it is given."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

MAIN, SECOND, FAINT = "#2563a8", "#d9822b", "#8a8f98"
SHOWN, LONGEST_NAME = 14, 22
CALIBRATION_GROUPS = 10

Report = dict[str, Any]


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def learning(axes: Axes, training: Report) -> None:
    epochs = training["epochs"]
    numbers = [epoch["epoch"] for epoch in epochs]
    axes.plot(
        numbers, [epoch["train_loss"] for epoch in epochs], ".-", color=SECOND, label="training"
    )
    if validation := training["validation"]:
        axes.plot(
            numbers, [epoch["valid_loss"] for epoch in epochs], ".-", color=MAIN, label="validation"
        )
        axes.axvline(training["best_epoch"], color=FAINT, linewidth=0.8)
        if validation.get("linear_baseline"):
            axes.axhline(
                validation["linear_baseline"], color=FAINT, linestyle="--", label="linear baseline"
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel="loss")
    axes.legend()


def calibration(axes: Axes, curve: Report) -> None:
    negatives, positives, predicted = (
        np.array(curve[key]) for key in ("negatives", "positives", "predicted")
    )
    starts = np.unique(np.arange(CALIBRATION_GROUPS) * len(positives) // CALIBRATION_GROUPS)
    weights, observed, expected = (
        np.add.reduceat(v, starts) for v in (negatives + positives, positives, predicted)
    )
    top = max((observed / weights).max(), (expected / weights).max())
    axes.plot([0, top], [0, top], "--", color=FAINT)
    axes.plot(expected / weights, observed / weights, "o-", color=MAIN)
    axes.set(xlabel="predicted rate", ylabel="observed rate")


def roc(axes: Axes, curve: Report) -> None:
    negatives, positives = (np.cumsum([0, *curve[key]]) for key in ("negatives", "positives"))
    axes.plot([0, 1], [0, 1], "--", color=FAINT)
    axes.plot(negatives / negatives[-1], positives / positives[-1], color=MAIN)
    axes.set(xlabel="false positive rate", ylabel="true positive rate")


def precision_recall(axes: Axes, curve: Report) -> None:
    negatives, positives = (np.cumsum(curve[key]) for key in ("negatives", "positives"))
    precision = positives / (positives + negatives)
    axes.axhline(precision[-1], linestyle="--", color=FAINT)
    axes.plot(positives / positives[-1], precision, color=MAIN)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, None))


def columns(axes: Axes, importance: Report) -> None:
    top = importance["columns"][:SHOWN][::-1]
    places = range(len(top))
    axes.barh(places, [c["importance"] for c in top], color=MAIN, label="with its pairs")
    axes.barh(places, [c["alone"] for c in top], height=0.35, color=SECOND, label="alone")
    axes.set_yticks(places, [_short(c["column"]) for c in top])
    axes.set(xlabel="standard deviation of its part of the score")
    axes.legend(loc="lower right")


def interactions(axes: Axes, importance: Report) -> None:
    names = [c["column"] for c in importance["columns"][:SHOWN]]
    strength = np.zeros((len(names), len(names)))
    for pair in importance["pairs"]:
        if set(pair["columns"]) <= set(names):
            one, other = map(names.index, pair["columns"])
            strength[one, other] = strength[other, one] = pair["importance"]
    axes.figure.colorbar(axes.pcolormesh(strength, cmap="Blues"), ax=axes)
    places, labels = np.arange(len(names)) + 0.5, [*map(_short, names)]
    axes.set_xticks(places, labels, rotation=45, ha="right")
    axes.set_yticks(places, labels)
    axes.invert_yaxis()


def rare_values(axes: Axes, table: Report) -> None:
    worst = sorted(table["fields"], key=lambda field: field["rare"] + field["collisions"])[-SHOWN:]
    places, rare = range(len(worst)), [field["rare"] for field in worst]
    axes.barh(places, rare, color=MAIN, label="too rare")
    if table["collisions"]:
        collisions = [field["collisions"] for field in worst]
        axes.barh(places, collisions, height=0.35, color=SECOND, label="colliding, of its ids")
        axes.legend(loc="lower right")
    axes.set_yticks(range(len(worst)), [_short(field["field"]) for field in worst])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="share of values without weights of their own", xlim=(0, None))


def over_time(axes: Axes, runs: list[Report]) -> None:
    gated = [(number, run) for number, run in enumerate(runs, 1) if run["gate"]]
    for key, color, label in (("live_loss", SECOND, "live model"), ("loss", MAIN, "candidate")):
        losses = np.array([run["gate"][key] for _, run in gated], float)
        axes.plot([number for number, _ in gated], losses, ".-", color=color, label=label)
    for number, run in enumerate(runs, 1):
        if run["problems"]:
            axes.axvline(number, color="#c23030", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(
        xlabel="update (red: data refused, or candidate rejected)", ylabel="loss on the newest rows"
    )
    axes.legend()
