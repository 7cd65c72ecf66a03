"""`bkm evaluate`."""

import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.outputs import check_output, refuse_overwriting
from bkm_jax.cli.predict import load_for_use, read_for_model, temporary_feature_cache
from bkm_jax.cli.settings import (
    AnyModel,
    estimator_class_for,
    estimator_of,
    has_several,
    is_recognizer,
    new_model,
)
from bkm_jax.cli.train import fit
from bkm_jax.evaluation import Evaluation, tasks
from bkm_jax.evaluation.scores import MODEL
from bkm_jax.evaluation.validation import Validation, given_split
from bkm_jax.io import Bags
from bkm_jax.io.atomic import write_csv

# For an error message: what each estimator predicts, and how to ask for such labels.
_LABELS_FROM = {
    "BayesianKernelMachine": "classes. Drop target_column and time_column",
    "BayesianKernelRegressor": "numbers. Name their column in target_column",
    "BayesianKernelSurvival": "survival. Give time_column and event_column",
}


def run_evaluate(
    model_path: Path | None,
    path: Path,
    folds: int | None,
    repeats: int,
    reading: ReadOptions,
    options: ModelOptions,
    report: Path | None,
    predictions: Path | None,
) -> None:
    outputs = [*filter(None, (report, predictions))]
    for output in outputs:
        check_output(output, *filter(None, [model_path]), path, *reading.tables(path))
    model = load_for_use(model_path) if model_path else None
    data = read_for_model(model, path, reading) if model else read_dataset(path, reading)
    refuse_overwriting(outputs, data.files)
    is_cross_validated = bool(folds or repeats > 1 or reading.group_column)
    if model:
        _check_labels(model, model_path, data)
    if model and not is_cross_validated:
        if replace(options, quiet=False, cache_dir=None) != ModelOptions():
            raise ValueError(
                "MODEL is fitted already. Drop the options for fitting, or add --folds."
            )
        if is_recognizer(model):
            model.set_params(cache_dir=options.cache_dir, progress_bar=not options.quiet)
        data = data.split("test")
    template = model if model and not is_cross_validated else new_model(data, options, like=model)
    instances = _InstanceScores(data)
    fit_numbers = count(1)

    def fit_to(rows: np.ndarray) -> "AnyModel | None":
        """Return a new model fitted to the rows, or with no rows the model that was loaded."""
        if not len(rows):
            return model
        if not options.quiet:
            print(f"Fit {next(fit_numbers)}", file=sys.stderr)
        part = data.take(rows)
        fold_model = new_model(part, options, like=model)
        if data.is_images:
            fold_model.set_params(cache_dir=template.cache_dir)
        return fit(fold_model, part, options, is_part=True)

    groups, sites = data.get("groups"), data.get("sites")
    validation = Validation(
        _task(template, data), data.items, data.ids, groups, sites, fit_to, instances.add
    )
    with temporary_feature_cache(template):
        if model and not is_cross_validated:
            rows = np.arange(len(data.ids))
            result = validation.run([[(rows[:0], rows)]], _describe_overlap(model, data))
        elif is_cross_validated or data.get("splits") is None:
            unit = reading.group_column or ("bag" if groups is None else "patient")
            result = validation.cross_validate(folds, repeats, 0, unit)
        else:
            result = validation.run([[given_split(data.get("splits"))]], "held out")
    for name, value in (_printed_lines(result, data) | instances.scores()).items():
        print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
    if predictions:
        write_csv(predictions, result.predictions)
    if report:
        result.save_report(report)
        print(f"Saved {report}", file=sys.stderr)


def _check_labels(model: AnyModel, model_path: Path | None, data: Dataset) -> None:
    """Refuse labels that a fitted model does not predict."""
    estimator, labels = estimator_of(model), data.get("labels")
    if type(estimator) is not estimator_class_for(data):
        raise ValueError(f"{model_path} predicts {_LABELS_FROM[type(estimator).__name__]}.")
    if labels is None or not hasattr(model, "classes_"):
        return
    classes = model.classes_.astype(str).tolist()
    is_multi_label = has_several(model) and not estimator._posterior.is_exclusive
    if (labels.ndim == 2) != is_multi_label:
        remedy = "label_column" if labels.ndim == 2 else f"--label-columns {','.join(classes)}"
        raise ValueError(f"{data.path} has another kind of labels than the model. Give {remedy}.")
    if unknown := sorted(set(map(str, labels)) - set(classes)):
        raise ValueError(
            f"{data.path} has the label {unknown[0]!r}, but the model's classes are {classes}. "
            "Use the same names."
        )


def _task(model: AnyModel, data: Dataset) -> tasks.Task:
    """Return what is scored: the labels, or without any, the bags' shares of positives."""
    if data.get("labels") is None and data.get("proportions") is not None:
        return tasks.Shares(data.get("proportions"))
    estimator = getattr(model, "model_", model.model) if is_recognizer(model) else model
    return tasks.task_of(estimator, Bags(data.ids), data.require_labels())


def _describe_overlap(model: AnyModel, data: Dataset) -> str:
    """Say whether the bags or images are new to the model."""
    if is_recognizer(model):
        seen = model.model_._count_seen(model._extract(data.items))
    else:
        seen = model._count_seen(data.items)
    if seen is None:
        return "as given; this model's file does not say what it was trained on"
    kind = "images" if data.is_images else "bags"
    return f"{seen} of these {len(data.ids)} {kind} were in training" if seen else "held out"


def _printed_lines(result: Evaluation, data: Dataset) -> dict[str, Any]:
    """Return the model's scores, then all methods' with their intervals, then the findings."""
    first = result.predictions.query("repeat == 0")
    lines = {"method": result.method, "images" if data.is_images else "bags": len(first)}
    lines |= dict(result.scores["score"].get(MODEL, {}))
    if data.is_images and "roc_auc" in lines:
        from bkm_jax.vision.metrics import equal_error_accuracy

        is_positive = first["label"] == result._task.names[1]  # type: ignore[attr-defined]
        lines["equal_error_accuracy"] = equal_error_accuracy(is_positive, first["probability"])
    for where, table in ("", result.scores), (" by site", result.by_site):
        if table is None:
            continue
        for (method, metric), row in table.iterrows():
            text = f"{row['score']:.3f} (90% interval {row['low']:.3f} to {row['high']:.3f})"
            lines[f"{metric}{where}, {method}"] = text
    return lines | {f"finding {i}": text for i, text in enumerate(result.findings, 1)}


class _InstanceScores:
    """Gathers the held-out probabilities of instances, if a file has their labels or shares."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.share_errors: list[float] = []
        self.truth: list[np.ndarray] = []
        self.proba: list[np.ndarray] = []

    def add(self, model: AnyModel, rows: np.ndarray) -> None:
        """Predict the instances of the bags at `rows`, if the model has one probability each."""
        part = self.data.take(rows)
        known, shares = part.get("instance_labels"), part.get("proportions")
        if (
            (known is None and shares is None)
            or not hasattr(model, "classes_")
            or has_several(model)
        ):
            return
        proba = model.predict_instance_proba(part.items)
        if shares is not None:
            self.share_errors.extend([bag.mean() for bag in proba] - shares)
        if known is not None:
            self.truth += known
            self.proba += proba

    def scores(self) -> dict[str, float]:
        scores = {}
        if self.share_errors:
            scores["mean_absolute_share_error"] = float(np.nanmean(np.abs(self.share_errors)))
        truth, proba = np.concatenate([[], *self.truth]), np.concatenate([[], *self.proba])
        table = pd.DataFrame({"truth": truth, "proba": proba}).dropna()
        if table["truth"].nunique() == 2:
            pair = table["truth"], table["proba"]
            scores["instance_roc_auc"] = metrics.roc_auc_score(*pair)
            scores["instance_average_precision"] = metrics.average_precision_score(*pair)
        return scores
