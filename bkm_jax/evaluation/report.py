"""Makes one HTML page of an evaluation."""

import base64
import io
from importlib.resources import files
from typing import TYPE_CHECKING, Any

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

# The page lists so many bags of each kind, and draws curves for so many classes.
_LISTED, _MOST_CURVES = 5, 8


def render(evaluation: "Evaluation", is_whole: bool) -> str:
    """Return the page, or only its body. Its curves and lists are those of the first repeat."""
    first = evaluation.predictions.query("repeat == 0").drop(columns="repeat")
    task, figure = evaluation._task, Figure((9, 3.9), layout="constrained")
    if isinstance(task, tasks.Survival):
        caption, lists = _survival(first, figure), _ends(first, first["risk"], "risk")
    elif isinstance(task, tasks.Numbers):
        caption, lists = _numbers(first, figure), _ends(first, first["prediction"], "prediction")
    else:
        truth, chances = _by_class(task, first)
        caption = _classes(truth, chances, figure)
        of_truth = chances.where(truth, 1 - chances).min(axis=1)
        lists = {
            "The surest of the right answers": first.loc[
                of_truth[of_truth > 0.5].nlargest(_LISTED).index
            ],
            "The worst mistakes": first.loc[of_truth[of_truth < 0.5].nsmallest(_LISTED).index],
        }
    lists["The strangest bags"] = first.dropna(subset="novelty").nlargest(_LISTED, "novelty")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return Template(template, autoescape=True, trim_blocks=True).render(
        evaluation=evaluation,
        is_whole=is_whole,
        picture=base64.b64encode(picture.getvalue()).decode(),
        caption=caption,
        lists={title: table for title, table in lists.items() if len(table)},
        cell=lambda value: f"{round(value, 3):g}" if isinstance(value, float) else str(value),
    )


def _ends(table: pd.DataFrame, values: pd.Series, name: str) -> dict[str, pd.DataFrame]:
    return {
        f"The bags with the highest {name}": table.loc[values.nlargest(_LISTED).index],
        f"The bags with the lowest {name}": table.loc[values.nsmallest(_LISTED).index],
    }


def _by_class(task: Any, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the truth and the probabilities, with a column for each class or label."""
    if isinstance(task, tasks.TwoClasses):
        name = task.names[1]
        return pd.DataFrame({name: table["label"] == name}), table[["probability"]].set_axis(
            [name], axis=1
        )
    is_exclusive = isinstance(task, tasks.Classes)
    names = task.names if is_exclusive else task.labels.columns
    truth = {n: table["label"] == n if is_exclusive else table[f"label_{n}"] == 1 for n in names}
    return pd.DataFrame(truth), pd.DataFrame({n: table[f"probability_{n}"] for n in names})


def _classes(truth: pd.DataFrame, chances: pd.DataFrame, figure: Figure) -> str:
    left, right = figure.subplots(1, 2)
    for name in truth.sum()[truth.nunique() > 1].nlargest(_MOST_CURVES).index:
        left.plot(*roc_curve(truth[name], chances[name])[:2], label=f" {name}")
        bins = int(np.clip(len(truth) // 30, 2, 10))
        observed, mean = calibration_curve(
            truth[name], chances[name], n_bins=bins, strategy="quantile"
        )
        right.plot(mean, observed, marker="o")
    left.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC")
    right.set(xlabel="predicted probability", ylabel="observed share", title="Calibration")
    for ax in left, right:
        ax.plot([0, 1], [0, 1], color="grey", linestyle="dashed", linewidth=1)
    _legend(left)
    return "ROC and calibration curves of the held-out predictions."


def _numbers(table: pd.DataFrame, figure: Figure) -> str:
    ax = figure.subplots()
    ax.vlines(table["label"], table["low"], table["high"], linewidth=0.5, alpha=0.3)
    ax.scatter(table["label"], table["prediction"], s=10)
    ax.axline((table["label"].mean(),) * 2, slope=1, color="grey", linestyle="dashed", linewidth=1)
    ax.set(xlabel="true number", ylabel="prediction")
    return "The held-out predictions with their 90% intervals, against the true numbers."


def _survival(table: pd.DataFrame, figure: Figure) -> str:
    ax = figure.subplots()
    thirds = np.ceil(3 * table["risk"].rank(pct=True)).astype(int)
    for third, own in table.groupby(thirds):
        data = stats.CensoredData.right_censored(own["time"], own["event"] == 0)
        curve, name = stats.ecdf(data).sf, ("lowest", "middle", "highest")[third - 1]
        label = f"{name} third of risk: {own['event'].sum()} events in {len(own)}"
        ax.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post", label=label)
    ax.set(xlabel="time", ylabel="share with no event", ylim=(0, 1.02))
    _legend(ax)
    return "Kaplan-Meier curves, by the held-out risk."


def _legend(ax: Axes) -> None:
    # A label is the user's text: a leading space keeps "_x" in the legend, and "$" is no formula.
    for text in (
        ax.legend(fontsize="small").get_texts() if ax.get_legend_handles_labels()[0] else ()
    ):
        text.set_parse_math(False)
