"""For each kind of label: its truth and predictions as arrays, and the metrics that suit it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import BaseEstimator

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.classes import encode_classes
from bkm_jax.data.follow_up import read_follow_up
from bkm_jax.estimator.regressor import BayesianKernelRegressor
from bkm_jax.estimator.survival import BayesianKernelSurvival
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.outcomes.survival import concordance


class Task(ABC):
    """The labels of all the bags, and the way to predict and score labels of their kind.

    Predictions are (bags, columns) arrays. Each subclass says what the columns hold.
    """

    truth: np.ndarray
    """The labels as numbers, with a row for each bag."""
    labels: Any
    """The labels as `fit` takes them: an array, a `Categorical` or a DataFrame."""

    @property
    def strata(self) -> np.ndarray | None:
        """The values by which folds are stratified, if any."""
        return None

    @abstractmethod
    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        """Return a fitted model's (bags, columns) predictions."""

    @abstractmethod
    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Return the metrics, the main one first. NaN marks any that these bags leave undefined."""

    @abstractmethod
    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the truth and the predictions as named columns of a table."""

    @abstractmethod
    def describe(self) -> str:
        """Summarise the labels in a line, for the report."""


class Classes(Task):
    """The truth is a class's index in `names`, and a prediction has a probability a class."""

    def __init__(self, labels: np.ndarray, names: pd.Index) -> None:
        self.labels, self.names = labels, names
        self.truth = names.get_indexer(np.asarray(labels))

    @property
    def strata(self) -> np.ndarray:
        return self.truth

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        # A class that the training bags lacked gets a probability of zero.
        fitted_classes = pd.Index(model.classes_).astype(str)
        proba = pd.DataFrame(model.predict_proba(bags), columns=fitted_classes)
        return proba.reindex(columns=self.names.astype(str), fill_value=0.0).to_numpy()

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """Return the index of each bag's predicted class."""
        return predictions.argmax(axis=1)

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        true_class_proba = predictions[np.arange(len(truth)), truth]
        return {
            "accuracy": np.mean(self.decide(predictions) == truth),
            "log_loss": -np.log(true_class_proba.clip(1e-15)).mean(),
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        by_class = zip(self.names, predictions.T, strict=False)
        labels = {"label": self.names[truth], "prediction": self.names[self.decide(predictions)]}
        return labels | {f"probability_{name}": proba for name, proba in by_class}

    def describe(self) -> str:
        counts = zip(self.names, np.bincount(self.truth, minlength=len(self.names)), strict=True)
        return ", ".join(f"{count:,} of class {name}" for name, count in counts)


class TwoClasses(Classes):
    """The second of the `names` is the positive class."""

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {"roc_auc": _auc(truth, predictions[:, 1])} | super().measure(truth, predictions)

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        return {
            "label": self.names[truth],
            "prediction": self.names[self.decide(predictions[:, :2])],
            "probability": predictions[:, 1],
        }


class Grades(Classes):
    """Ordered classes. After the probabilities, a prediction has the predicted grade's index."""

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        decided = self.names.astype(str).get_indexer(model.predict(bags).astype(str))
        return np.column_stack([super().predict(model, bags), decided])

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, -1].astype(int)

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        decided, grades = self.decide(predictions), np.arange(len(self.names))
        kappa = metrics.cohen_kappa_score(truth, decided, labels=grades, weights="quadratic")
        return {"quadratic_kappa": kappa} | super().measure(truth, predictions)


class Labels(Task):
    """Several labels a bag: a column of 0 and 1 for each, and a probability for each."""

    def __init__(self, labels: pd.DataFrame) -> None:
        self.labels, self.truth = labels, labels.to_numpy(int)

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        proba = pd.DataFrame(model.predict_proba(bags), columns=model.classes_.astype(str))
        return proba[self.labels.columns.astype(str)].to_numpy()

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {
            "mean_roc_auc": pd.Series(map(_auc, truth.T, predictions.T)).mean(),
            "accuracy_a_label": np.mean((predictions > 0.5) == truth),
            "log_loss": -np.log(np.abs(1 - truth - predictions).clip(1e-15)).mean(),
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        kinds = ("label", truth), ("probability", predictions)
        names = list(enumerate(self.labels.columns))
        return {f"{kind}_{name}": values[:, k] for kind, values in kinds for k, name in names}

    def describe(self) -> str:
        return ", ".join(f"{count:,} with {name}" for name, count in self.labels.sum().items())


class Numbers(Task):
    """A prediction is a mean, and the ends of a 90% interval or NaN."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self.truth = np.asarray(pd.to_numeric(labels, errors="coerce"), float)

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        # A pipeline has no `predict_interval`, so its steps are applied here.
        *before, last = steps_of(model)
        for step in before:
            bags = step.transform(bags)
        return np.column_stack([last.predict(bags), last.predict_interval(bags)])

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        mean, low, high = predictions.T
        coverage = np.mean((low <= truth) & (truth <= high))
        return {
            "r2": metrics.r2_score(truth, mean),
            "root_mean_squared_error": metrics.root_mean_squared_error(truth, mean),
            "coverage_of_90%_intervals": coverage if np.isfinite(low[0]) else np.nan,
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        mean, low, high = predictions.T
        return {"label": truth, "prediction": mean, "low": low, "high": high}

    def describe(self) -> str:
        return f"numbers from {self.truth.min():g} to {self.truth.max():g}"


class Shares(Numbers):
    """The truth is each bag's share of positives, and a prediction is its instances' mean."""

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        means = [proba.mean() for proba in model.predict_instance_proba(bags)]
        return np.column_stack([means, model.predict_interval(bags, of="share")])


class Survival(Task):
    """The truth is a time and an event, and a prediction is a risk."""

    def __init__(self, truth: np.ndarray) -> None:
        self.truth, self.labels = truth, pd.DataFrame(truth, columns=["time", "event"])

    @property
    def strata(self) -> np.ndarray:
        return self.truth[:, 1]

    def predict(self, model: BaseEstimator, bags: Any) -> np.ndarray:
        return model.predict(bags)[:, None]

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {"concordance": concordance(truth, predictions[:, 0])}

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        return {"time": truth[:, 0], "event": truth[:, 1].astype(int), "risk": predictions[:, 0]}

    def describe(self) -> str:
        times, events = self.truth.T
        return f"{events.sum():,.0f} events, and follow-up of up to {times.max():g}"


def task_of(model: BaseEstimator, bags: Bags, y: Any) -> Task:
    """Return the task that a model, or a pipeline that ends in one, makes of the labels `y`."""
    last = steps_of(model)[-1]
    if isinstance(last, BayesianKernelSurvival):
        return Survival(read_follow_up(bags, y))
    values = per_bag(bags, y, "y", columns=True)
    if isinstance(last, BayesianKernelRegressor):
        return Numbers(values)
    if values.ndim == 2:
        return Labels(pd.DataFrame(values, columns=getattr(y, "columns", None)))
    if pd.isna(values).any():
        raise ValueError(f"The label of bag {pd.isna(values).argmax()} is missing. Drop that bag.")
    if getattr(getattr(y, "dtype", None), "ordered", False):
        labels = pd.Categorical(values, dtype=y.dtype)
        return (Grades if len(y.dtype.categories) > 2 else TwoClasses)(labels, labels.categories)
    # A fitted model may know classes that these bags lack.
    fitted = hasattr(last, "classes_") and set(values.astype(str)) <= set(last.classes_.astype(str))
    names = pd.Index(
        np.union1d(values, last.classes_.astype(values.dtype)) if fitted else np.unique(values)
    )
    if len(names) > 2:
        return Classes(values, names)
    positive = last.pos_label_ if fitted else getattr(last, "pos_label", None)
    positive = next((name for name in names if str(name) == str(positive)), positive)
    is_positive_last = encode_classes(names, positive).positive_index == 1
    return TwoClasses(values, names if is_positive_last else names[::-1])


def steps_of(model: BaseEstimator) -> list[BaseEstimator]:
    """Return the steps of a pipeline, or a model alone."""
    return [step for _, step in getattr(model, "steps", [(None, model)])]


def _auc(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the ROC curve, or NaN if the truth has only one class."""
    return metrics.auc(*metrics.roc_curve(truth, scores)[:2]) if np.ptp(truth) else np.nan
