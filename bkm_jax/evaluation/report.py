"""Makes one HTML page of an evaluation."""

import base64
import io
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jinja2 import Template
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from bkm_jax.evaluation import tasks

if TYPE_CHECKING:
    from bkm_jax.evaluation.result import Evaluation

# Bags in each of the page's lists, which are for a glance.
_NUM_LISTED = 5
# Classes that get curves, the commonest first. More would crowd the plot.
_MAX_CURVES = 8
# Bags in a bin of the calibration curve. Fewer would give more points, each noisier.
_BAGS_PER_BIN = 30
# Bins of that curve, however many bags there are.
_MAX_BINS = 10


def render(evaluation: "Evaluation", is_whole: bool) -> str:
    """Return the page, or only its body. Its curves and lists show the first repeat."""
    first = evaluation.predictions.query("repeat == 0").drop(columns="repeat")
    task, figure = evaluation._task, Figure((9, 3.9), layout="constrained")
    if isinstance(task, tasks.Survival):
        caption = _draw_survival(first, figure)
        lists = _extremes(first, "risk")
    elif isinstance(task, tasks.Numbers):
        caption = _draw_numbers(first, figure)
        lists = _extremes(first, "prediction")
    else:
        truth, proba = _by_class(task, first)
        caption = _draw_classes(truth, proba, figure)
        # Each bag's lowest probability of the right answer, over its classes or labels.
        worst = proba.where(truth, 1 - proba).min(axis=1)
        right, wrong = worst[worst > 0.5], worst[worst < 0.5]
        lists = {
            "The surest of the right answers": first.loc[right.nlargest(_NUM_LISTED).index],
            "The worst mistakes": first.loc[wrong.nsmallest(_NUM_LISTED).index],
        }
    lists["The strangest bags"] = first.dropna(subset="novelty").nlargest(_NUM_LISTED, "novelty")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return Template(template, autoescape=True, trim_blocks=True).render(
        evaluation=evaluation,
        is_whole=is_whole,
        picture=base64.b64encode(picture.getvalue()).decode(),
        caption=caption,
        lists={title: table for title, table in lists.items() if len(table)},
        cell=lambda value: f"{round(value, 3):g}" if isinstance(value, float) else str(value),
    )


def _extremes(table: pd.DataFrame, name: str) -> dict[str, pd.DataFrame]:
    """Return the lists of the bags at each end of the column `name`, by their titles."""
    values = table[name]
    return {
        f"The bags with the highest {name}": table.loc[values.nlargest(_NUM_LISTED).index],
        f"The bags with the lowest {name}": table.loc[values.nsmallest(_NUM_LISTED).index],
    }


def _by_class(task: tasks.Task, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the truth and the probabilities, with a column for each class or label."""
    if isinstance(task, tasks.TwoClasses):
        name = task.names[1]
        proba = pd.DataFrame({name: table["probability"]})
        return pd.DataFrame({name: table["label"] == name}), proba
    if isinstance(task, tasks.Classes):
        truth = {name: table["label"] == name for name in task.names}
    else:
        truth = {name: table[f"label_{name}"] == 1 for name in task.labels.columns}
    return pd.DataFrame(truth), pd.DataFrame({name: table[f"probability_{name}"] for name in truth})


def _draw_classes(truth: pd.DataFrame, proba: pd.DataFrame, figure: Figure) -> str:
    """Draw ROC and calibration curves, and return the caption."""
    left, right = figure.subplots(1, 2)
    for name in truth.sum()[truth.nunique() > 1].nlargest(_MAX_CURVES).index:
        left.plot(*roc_curve(truth[name], proba[name])[:2], label=f" {name}")
        bins = int(np.clip(len(truth) // _BAGS_PER_BIN, 2, _MAX_BINS))
        observed, mean = calibration_curve(
            truth[name], proba[name], n_bins=bins, strategy="quantile"
        )
        right.plot(mean, observed, marker="o")
    left.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC")
    right.set(xlabel="predicted probability", ylabel="observed share", title="Calibration")
    for ax in left, right:
        ax.plot([0, 1], [0, 1], color="grey", linestyle="dashed", linewidth=1)
    _legend(left)
    return "ROC and calibration curves of the held-out predictions."


def _draw_numbers(table: pd.DataFrame, figure: Figure) -> str:
    """Draw the predictions against the truth, and return the caption."""
    ax = figure.subplots()
    ax.vlines(table["label"], table["low"], table["high"], linewidth=0.5, alpha=0.3)
    ax.scatter(table["label"], table["prediction"], s=10)
    ax.axline((table["label"].mean(),) * 2, slope=1, color="grey", linestyle="dashed", linewidth=1)
    ax.set(xlabel="true number", ylabel="prediction")
    return "The held-out predictions with their 90% intervals, against the true numbers."


def _draw_survival(table: pd.DataFrame, figure: Figure) -> str:
    """Draw a Kaplan-Meier curve for each third of the risks, and return the caption."""
    ax = figure.subplots()
    thirds = np.ceil(3 * table["risk"].rank(pct=True)).astype(int)
    for third, rows in table.groupby(thirds):
        data = stats.CensoredData.right_censored(rows["time"], rows["event"] == 0)
        curve = stats.ecdf(data).sf
        name = ("lowest", "middle", "highest")[third - 1]
        label = f"{name} third of risk: {rows['event'].sum()} events in {len(rows)}"
        ax.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post", label=label)
    ax.set(xlabel="time", ylabel="share with no event", ylim=(0, 1.02))
    _legend(ax)
    return "Kaplan-Meier curves, by the held-out risk."


def _legend(ax: Axes) -> None:
    # A label is the user's text: a leading space keeps "_x" in the legend, and "$" is no formula.
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
