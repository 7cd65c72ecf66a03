"""For each kind of label: its truth and predictions as arrays, and the metrics that suit it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.classes import encode_classes
from bkm_jax.data.follow_up import read_follow_up
from bkm_jax.estimator.regressor import BayesianKernelRegressor
from bkm_jax.estimator.survival import BayesianKernelSurvival
from bkm_jax.outcomes.survival import concordance


class Task(ABC):
    """The labels of some bags. A prediction is a row of numbers, and the first metric leads."""

    truth: np.ndarray
    labels: Any
    """What a model is fitted to. Its rows can be taken by number."""

    @property
    def strata(self) -> np.ndarray | None:
        """What the folds should share out evenly."""
        return None

    @abstractmethod
    def predict(self, model: Any, bags: Any) -> np.ndarray: ...

    @abstractmethod
    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Return the metrics, with NaN for any that these bags leave undefined."""

    @abstractmethod
    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Name the truth and the predictions, for a table."""

    @abstractmethod
    def describe(self) -> str: ...


class Classes(Task):
    """The truth is the number of a class, and a prediction has each one's probability."""

    def __init__(self, labels: np.ndarray, names: pd.Index) -> None:
        self.labels, self.names, self.truth = labels, names, names.get_indexer(np.asarray(labels))

    @property
    def strata(self) -> np.ndarray:
        return self.truth

    def predict(self, model: Any, bags: Any) -> np.ndarray:
        own, names = pd.Index(model.classes_).astype(str), self.names.astype(str)
        chances = pd.DataFrame(model.predict_proba(bags), columns=own)
        return chances.reindex(columns=names, fill_value=0.0).to_numpy()

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        return predictions.argmax(axis=1)

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        of_truth = predictions[np.arange(len(truth)), truth]
        return {
            "accuracy": np.mean(self.decide(predictions) == truth),
            "log_loss": -np.log(of_truth.clip(1e-15)).mean(),
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        each = zip(self.names, predictions.T, strict=False)
        found = {"label": self.names[truth], "prediction": self.names[self.decide(predictions)]}
        return found | {f"probability_{name}": own for name, own in each}

    def describe(self) -> str:
        counts = zip(self.names, np.bincount(self.truth, minlength=len(self.names)), strict=True)
        return ", ".join(f"{count:,} of class {name}" for name, count in counts)


class TwoClasses(Classes):
    """The second of the `names` is the positive class."""

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {"roc_auc": _auc(truth, predictions[:, 1])} | super().measure(truth, predictions)

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        found = super().columns(truth, predictions[:, :2])
        return {name: found[name] for name in ("label", "prediction")} | {
            "probability": predictions[:, 1]
        }


class Grades(Classes):
    """A prediction ends with the number of the grade that was predicted."""

    def predict(self, model: Any, bags: Any) -> np.ndarray:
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

    def predict(self, model: Any, bags: Any) -> np.ndarray:
        chances = pd.DataFrame(model.predict_proba(bags), columns=model.classes_.astype(str))
        return chances[self.labels.columns.astype(str)].to_numpy()

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {
            "mean_roc_auc": pd.Series(map(_auc, truth.T, predictions.T)).mean(),
            "accuracy_a_label": np.mean((predictions > 0.5) == truth),
            "log_loss": -np.log(np.abs(1 - truth - predictions).clip(1e-15)).mean(),
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        kinds = ("label", truth), ("probability", predictions)
        names = list(enumerate(self.labels.columns))
        return {f"{kind}_{name}": values[:, at] for kind, values in kinds for at, name in names}

    def describe(self) -> str:
        return ", ".join(f"{count:,} with {name}" for name, count in self.labels.sum().items())


class Numbers(Task):
    """A prediction is a mean, and the ends of a 90% interval or NaN."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels, self.truth = labels, np.asarray(pd.to_numeric(labels, errors="coerce"), float)

    def predict(self, model: Any, bags: Any) -> np.ndarray:
        *before, last = steps_of(model)
        for step in before:
            bags = step.transform(bags)
        return np.column_stack([last.predict(bags), last.predict_interval(bags)])

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        mean, low, high = predictions.T
        return {
            "r2": metrics.r2_score(truth, mean),
            "root_mean_squared_error": metrics.root_mean_squared_error(truth, mean),
            "coverage_of_90%_intervals": np.mean((low <= truth) & (truth <= high)) + 0 * low[0],
        }

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        return {"label": truth} | dict(
            zip(("prediction", "low", "high"), predictions.T, strict=True)
        )

    def describe(self) -> str:
        return f"numbers from {self.truth.min():g} to {self.truth.max():g}"


class Shares(Numbers):
    """The truth is each bag's share of positives, and a prediction is its instances' mean."""

    def predict(self, model: Any, bags: Any) -> np.ndarray:
        means = [own.mean() for own in model.predict_instance_proba(bags)]
        return np.column_stack([means, model.predict_interval(bags, of="share")])


class Survival(Task):
    """The truth is a time and an event, and a prediction is a risk."""

    def __init__(self, truth: np.ndarray) -> None:
        self.truth, self.labels = truth, pd.DataFrame(truth, columns=["time", "event"])

    @property
    def strata(self) -> np.ndarray:
        return self.truth[:, 1]

    def predict(self, model: Any, bags: Any) -> np.ndarray:
        return model.predict(bags)[:, None]

    def measure(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return {"concordance": concordance(truth, predictions[:, 0])}

    def columns(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        return {"time": truth[:, 0], "event": truth[:, 1].astype(int), "risk": predictions[:, 0]}

    def describe(self) -> str:
        times, events = self.truth.T
        return f"{events.sum():,.0f} events, and follow-up of up to {times.max():g}"


def task_of(model: Any, bags: Any, y: Any) -> Task:
    """Return the task that a model, or a pipeline that ends in one, makes of some labels."""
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
    fitted = hasattr(last, "classes_") and set(values.astype(str)) <= set(last.classes_.astype(str))
    names = pd.Index(
        np.union1d(values, last.classes_.astype(values.dtype)) if fitted else np.unique(values)
    )
    if len(names) > 2:
        return Classes(values, names)
    positive = last.pos_label_ if fitted else getattr(last, "pos_label", None)
    positive = next((name for name in names if str(name) == str(positive)), positive)
    return TwoClasses(values, names[:: 1 if encode_classes(names, positive).positive_index else -1])


def steps_of(model: Any) -> list[Any]:
    """Return the steps of a pipeline, or a model alone."""
    return [step for _, step in getattr(model, "steps", [(None, model)])]


def _auc(truth: np.ndarray, scores: np.ndarray) -> float:
    return metrics.auc(*metrics.roc_curve(truth, scores)[:2]) if np.ptp(truth) else np.nan
