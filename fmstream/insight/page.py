"""The report: one HTML file that loads nothing and runs nothing."""

import base64
import io
import warnings
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fmstream.files import write_text
from fmstream.insight import explanation, plots
from fmstream.records import to_stored
from fmstream.scoring.metrics import Metrics
from fmstream.sources.dataset import Dataset
from fmstream.state.saved import SavedModel

STYLE: Any = {
    "text.parse_math": False,  # A $ in a column's name is a $.
    "svg.fonttype": "none",
    "svg.hashsalt": "fmstream",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
HEADLINES = {
    "log_loss": "log loss",
    "auc": "AUC",
    "normalised_entropy": "normalised entropy",
    "calibration": "predicted / observed",
    "rmse": "RMSE",
    "mae": "MAE",
}


def _drawn(draw: Callable[[Axes, Any], None], facts: Any) -> str:
    """Base64 SVG. As an image's source it can carry no markup into the page."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure, image = Figure(figsize=(4.6, 3.3), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot(), facts)
        figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def write_report(
    model: SavedModel,
    path: Path,
    runs: list[dict[str, Any]],
    metrics: Metrics | None = None,
    dataset: Dataset | None = None,
) -> None:
    training, importance = to_stored(model.training), explanation.overall(model, dataset)
    summary = metrics.summary() if metrics else training["validation"]
    curve = metrics.curve() if metrics else training["curve"]
    curve = curve if curve and any(curve["negatives"]) and any(curve["positives"]) else None
    figures: dict[str, tuple[Callable[[Axes, Any], None], Any]] = {
        "Quality over time": (plots.over_time, runs),
        "Learning curves": (plots.learning, training["epochs"] and training),
        "Calibration": (plots.calibration, curve),
        "ROC": (plots.roc, curve),
        "Precision and recall": (plots.precision_recall, curve),
        "Column importance": (plots.columns, importance),
        "Interactions": (plots.interactions, importance["pairs"] and importance),
        "Rare values": (plots.rare_values, training["table"]),
    }
    metric = model.spec.objective.metric
    headlines = {metric: metric.replace("_", " ")} | HEADLINES
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True)
    page = environment.from_string(template).render(
        spec=model.spec,
        slots=len(model.vocabulary),
        training=training,
        summary=summary,
        headlines={name: summary[key] for key, name in headlines.items() if key in (summary or {})},
        from_data=dataset is not None,
        importance={column["column"]: column["importance"] for column in importance["columns"]},
        figures={title: _drawn(draw, facts) for title, (draw, facts) in figures.items() if facts},
    )
    write_text(path, page)
