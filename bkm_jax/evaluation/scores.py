"""Metrics with bootstrap intervals, and paired differences between methods."""

import warnings

import numpy as np
import pandas as pd
import sklearn

from bkm_jax.evaluation.tasks import Task

MODEL = "model"
"""The model's name among the methods in the table of scores."""
LEVEL = 0.9
"""The probability inside each interval. The report and the command's output say 90%."""
# In a cross-validation each of two bags helps to predict the other, which a bootstrap of fixed
# predictions cannot see. With no signal that doubles a score's variance, so intervals are widened
# by this factor.
_WIDENING = 2**0.5
# Bootstrap samples. More would steady the intervals' ends, but each one computes every metric.
_NUM_RESAMPLES = 300
# Intervals are clipped to lie between 0 and 1, except for these metrics.
_NO_UPPER_LIMIT = ("log_loss", "root_mean_squared_error")
_NO_LOWER_LIMIT = ("r2", "quadratic_kappa")


def score(
    task: Task,
    predictions: dict[str, np.ndarray],
    rows: np.ndarray,
    groups: np.ndarray,
    is_cross_validated: bool,
) -> pd.DataFrame:
    """Return a row for each method and metric, given (repeats, rows, columns) predictions.

    `rows` are the indices of the scored bags, and `groups` has the group of every bag. The
    bootstrap resamples whole groups. A `difference` is the model's score less the method's.
    """
    truth, rng = task.truth[rows], np.random.default_rng(0)
    names, codes = np.unique(groups[rows], return_inverse=True)
    counts = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), _NUM_RESAMPLES)
    samples = [np.repeat(np.arange(len(rows)), drawn[codes]) for drawn in counts]

    def measure(repeats: np.ndarray) -> pd.DataFrame:
        """Return a row of metrics for all the bags, then one a sample, as means over repeats."""
        tables = (
            pd.DataFrame(
                task.measure(truth[sample], predicted[sample]) for sample in (slice(None), *samples)
            )
            for predicted in repeats
        )
        return sum(tables) / len(repeats)

    def with_interval(values: pd.DataFrame) -> list[pd.Series]:
        ends = (values[1:].quantile(tail) for tail in ((1 - LEVEL) / 2, (1 + LEVEL) / 2))
        factor = _WIDENING if is_cross_validated else 1
        middle = values.iloc[0]
        return [middle, *(middle + factor * (end - middle) for end in ends)]

    with (
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
        warnings.catch_warnings(action="ignore"),
    ):
        measured = {method: measure(repeats) for method, repeats in predictions.items()}
    tables = {}
    for method, values in measured.items():
        columns = with_interval(values) + with_interval(measured[MODEL] - values)
        titles = "score", "low", "high", "difference", "difference_low", "difference_high"
        table = pd.concat(columns, axis=1, keys=titles).dropna(subset="score")
        upper = np.where(table.index.isin(_NO_UPPER_LIMIT), np.inf, 1)
        lower = np.where(table.index.isin(_NO_LOWER_LIMIT), -np.inf, 0)
        table["high"] = table["high"].clip(upper=upper)
        table["low"] = table["low"].clip(lower=lower)
        if method == MODEL:
            table = table.assign(**dict.fromkeys(titles[3:], np.nan))
        tables[method] = table
    return pd.concat(tables, names=["method", "metric"])


def comparisons(scores: pd.DataFrame) -> list[str]:
    """Say in a sentence for each baseline whether the model beats it, on the leading metric."""
    if scores.empty:
        return []
    metric, sentences = scores.index[0][1], []
    for method, row in scores.xs(metric, level="metric").drop(MODEL).iterrows():
        gap, low, high = row[["difference", "difference_low", "difference_high"]]
        verb = "beats" if gap > 0 else "loses to" if gap < 0 else "ties with"
        caveat = ", which chance could explain" if low <= 0 <= high and gap != 0 else ""
        sentences.append(
            f"The model {verb} the baseline '{method}': its {metric} differs by {gap:+.3f} "
            f"({low:+.3f} to {high:+.3f}){caveat}."
        )
    return sentences
