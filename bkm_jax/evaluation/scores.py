"""Metrics with bootstrap intervals, and paired differences between methods."""

import warnings

import numpy as np
import pandas as pd
import sklearn

from bkm_jax.evaluation.tasks import Task

MODEL = "model"
LEVEL = 0.9
"""Of the intervals."""
# In a cross-validation each of two bags helps to predict the other, which a bootstrap of fixed
# predictions cannot see. With no signal that doubles a score's variance, so intervals are widened.
_WIDENING = 2**0.5
_RESAMPLINGS = 300
# Other metrics lie between 0 and 1. These have no upper limit, and these no lower one.
_LOSSES, _SIGNED = ("log_loss", "root_mean_squared_error"), ("r2", "quadratic_kappa")


def score(
    task: Task,
    predictions: dict[str, np.ndarray],
    rows: np.ndarray,
    groups: np.ndarray,
    is_crossed: bool,
) -> pd.DataFrame:
    """Return a row for each method and metric, given (repeats, rows, columns) predictions.

    A `difference` is the model's score less the method's. Whole groups are resampled.
    """
    truth, rng = task.truth[rows], np.random.default_rng(0)
    names, own = np.unique(groups[rows], return_inverse=True)
    counts = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLINGS)
    samples = [np.repeat(np.arange(len(rows)), drawn[own]) for drawn in counts]

    def measure(repeats: np.ndarray) -> pd.DataFrame:
        """Return the metrics of all the bags, then those of each sample, as means over repeats."""
        tables = (
            pd.DataFrame(task.measure(truth[at], one[at]) for at in (slice(None), *samples))
            for one in repeats
        )
        return sum(tables) / len(repeats)

    def with_interval(values: pd.DataFrame) -> list[pd.Series]:
        ends = (values[1:].quantile(tail) for tail in ((1 - LEVEL) / 2, (1 + LEVEL) / 2))
        factor, middle = _WIDENING if is_crossed else 1, values.iloc[0]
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
        table["high"] = table["high"].clip(upper=np.where(table.index.isin(_LOSSES), np.inf, 1))
        table["low"] = table["low"].clip(lower=np.where(table.index.isin(_SIGNED), -np.inf, 0))
        tables[method] = (
            table.assign(**dict.fromkeys(titles[3:], np.nan)) if method == MODEL else table
        )
    return pd.concat(tables, names=["method", "metric"])


def comparisons(scores: pd.DataFrame) -> list[str]:
    """Say in a sentence for each baseline whether the model beats it, on the leading metric."""
    if scores.empty:
        return []
    metric, sentences = scores.index[0][1], []
    for method, row in scores.xs(metric, level="metric").drop(MODEL).iterrows():
        gap, low, high = row[["difference", "difference_low", "difference_high"]]
        verb = "beats" if gap > 0 else "loses to" if gap < 0 else "ties with"
        doubt = ", which chance could explain" * bool(low <= 0 <= high and gap)
        sentences.append(
            f"The model {verb} the baseline '{method}': its {metric} differs by {gap:+.3f} "
            f"({low:+.3f} to {high:+.3f}){doubt}."
        )
    return sentences
