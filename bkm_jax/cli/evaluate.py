"""`bkm evaluate`."""

import sys
from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.outputs import check_output, spare_inputs
from bkm_jax.cli.predict import described_once, load_for_use, read_for
from bkm_jax.cli.settings import has_several, is_recognizer, kind_for, machine_of, new_model
from bkm_jax.cli.train import fit
from bkm_jax.evaluation import Evaluation, tasks
from bkm_jax.evaluation.scores import MODEL
from bkm_jax.evaluation.validation import Study, given_split
from bkm_jax.io import Bags
from bkm_jax.io.atomic import write_csv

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
    data = read_for(model, path, reading) if model else read_dataset(path, reading)
    spare_inputs(outputs, data.files)
    is_crossed = bool(folds or repeats > 1 or reading.group_column)
    if model:
        _check_kind(model, model_path, data)
    if model and not is_crossed:
        if replace(options, quiet=False, cache_dir=None) != ModelOptions():
            raise ValueError(
                "MODEL is fitted already. Drop the options for fitting, or add --folds."
            )
        if is_recognizer(model):
            model.set_params(cache_dir=options.cache_dir, progress_bar=not options.quiet)
        data = data.split("test")
    template = model if model and not is_crossed else new_model(data, options, like=model)
    instances, numbers = _InstanceScores(data), count(1)

    def fit_to(rows: np.ndarray) -> Any:
        if not len(rows):
            return model
        if not options.quiet:
            print(f"Fit {next(numbers)}", file=sys.stderr)
        part = data.take(rows)
        own = new_model(part, options, like=model)
        own = own.set_params(cache_dir=template.cache_dir) if data.is_images else own
        return fit(own, part, options, is_part=True)

    about = data.ids, data.get("groups"), getattr(data.items, "sites", None)
    study = Study(_task(template, data), data.items, *about, fit_to, instances.add)
    with described_once(template):
        if model and not is_crossed:
            rows = np.arange(len(data.ids))
            found = study.run([[(rows[:0], rows)]], _standing(model, data))
        elif is_crossed or data.get("splits") is None:
            unit = reading.group_column or ("bag" if data.get("groups") is None else "patient")
            found = study.cross_validate(folds, repeats, 0, unit)
        else:
            found = study.run([[given_split(data.get("splits"))]], "held out")
    for name, value in (_lines(found, data) | instances.scores()).items():
        print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
    if predictions:
        write_csv(predictions, found.predictions)
    if report:
        found.save_report(report)
        print(f"Saved {report}", file=sys.stderr)


def _check_kind(model: Any, model_path: Path | None, data: Dataset) -> None:
    """Refuse labels that a fitted model does not predict."""
    machine, labels = machine_of(model), data.get("labels")
    if type(machine) is not kind_for(data):
        raise ValueError(f"{model_path} predicts {_LABELS_FROM[type(machine).__name__]}.")
    if labels is None or not hasattr(model, "classes_"):
        return
    classes = model.classes_.astype(str).tolist()
    if (labels.ndim == 2) != (has_several(model) and not machine_of(model)._posterior.is_exclusive):
        remedy = "label_column" if labels.ndim == 2 else f"--label-columns {','.join(classes)}"
        raise ValueError(f"{data.path} has another kind of labels than the model. Give {remedy}.")
    if strangers := sorted(set(map(str, labels)) - set(classes)):
        raise ValueError(
            f"{data.path} has the label {strangers[0]!r}, but the model's classes are {classes}. "
            "Use the same names."
        )


def _task(model: Any, data: Dataset) -> tasks.Task:
    if data.get("labels") is None and data.get("proportions") is not None:
        return tasks.Shares(data.get("proportions"))
    if is_recognizer(model):
        model = getattr(model, "model_", model.model)
    return tasks.task_of(model, Bags(data.ids), data.require_labels())


def _standing(model: Any, data: Dataset) -> str:
    """Say whether the bags or images are new to the model."""
    if is_recognizer(model):
        seen = model.model_._count_seen(model._extract(data.items))
    else:
        seen = model._count_seen(data.items)
    if seen is None:
        return "as given; this model's file does not say what it was trained on"
    kind = "images" if data.is_images else "bags"
    return f"{seen} of these {len(data.ids)} {kind} were in training" if seen else "held out"


def _lines(found: Evaluation, data: Dataset) -> dict[str, Any]:
    """Return the model's scores, then all methods' with their intervals, then the findings."""
    first = found.predictions.query("repeat == 0")
    lines = {"method": found.method, "images" if data.is_images else "bags": len(first)}
    lines |= dict(found.scores["score"].get(MODEL, {}))
    if data.is_images and "roc_auc" in lines:
        from bkm_jax.vision.metrics import equal_error_accuracy

        is_positive = first["label"] == found._task.names[1]  # type: ignore[attr-defined]
        lines["equal_error_accuracy"] = equal_error_accuracy(is_positive, first["probability"])
    for where, table in ("", found.scores), (" by site", found.by_site):
        for (method, metric), row in () if table is None else table.iterrows():
            text = f"{row['score']:.3f} (90% interval {row['low']:.3f} to {row['high']:.3f})"
            lines[f"{metric}{where}, {method}"] = text
    return lines | {f"finding {at}": text for at, text in enumerate(found.findings, 1)}


class _InstanceScores:
    """Gathers the held-out probabilities of instances, if a file has their labels or shares."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.found: dict[str, list[Any]] = defaultdict(list)

    def add(self, model: Any, rows: np.ndarray) -> None:
        part = self.data.take(rows)
        known, shares = part.get("instance_labels"), part.get("proportions")
        if (
            (known is None and shares is None)
            or not hasattr(model, "classes_")
            or has_several(model)
        ):
            return
        chances = model.predict_instance_proba(part.items)
        if shares is not None:
            self.found["errors"] += [*([own.mean() for own in chances] - shares)]
        if known is not None:
            self.found["truth"] += known
            self.found["chances"] += chances

    def scores(self) -> dict[str, float]:
        scores = {}
        if errors := self.found["errors"]:
            scores["mean_absolute_share_error"] = float(np.nanmean(np.abs(errors)))
        columns = {name: np.concatenate([[], *self.found[name]]) for name in ("truth", "chances")}
        if (table := pd.DataFrame(columns).dropna())["truth"].nunique() == 2:
            pair = table["truth"], table["chances"]
            scores["instance_roc_auc"] = metrics.roc_auc_score(*pair)
            scores["instance_average_precision"] = metrics.average_precision_score(*pair)
        return scores
