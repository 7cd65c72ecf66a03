"""`bkm evaluate`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.predict import described_once, load_for_use, positive_probability, read_for
from bkm_jax.cli.settings import has_several, is_recognizer, is_regressor, machine_of, new_model
from bkm_jax.cli.train import fit

_DEFAULT_FOLDS = 5


def run_evaluate(
    model_path: Path | None,
    path: Path,
    folds: int | None,
    reading: ReadOptions,
    options: ModelOptions,
) -> None:
    model = load_for_use(model_path) if model_path else None
    data = read_for(model, path, reading) if model else read_dataset(path, reading)
    if model and is_regressor(model) != data.has_numbers:
        remedy = "Name their column in" if is_regressor(model) else "Drop"
        kind = "numbers" if is_regressor(model) else "classes"
        raise ValueError(f"{model_path} predicts {kind}. {remedy} target_column.")
    if data.get("proportions") is None:
        data.require_labels()

    def trained_on(part: Dataset) -> Any:
        return fit(new_model(part, options, like=model), part, options, is_part=True)

    if folds or reading.group_column or (model is None and data.get("splits") is None):
        splits, parts = _folds(data, folds), []
        for number, (train, test) in enumerate(splits, 1):
            if not options.quiet:
                print(f"Fold {number} of {len(splits)}", file=sys.stderr)
            parts.append(_outcomes(trained_on(data.take(train)), data.take(test), data))
        unit = reading.group_column or ("bag" if data.get("groups") is None else "patient")
        method = f"{len(splits)}-fold cross-validation by {unit}"
    else:
        if model and replace(options, quiet=False, cache_dir=None) != ModelOptions():
            raise ValueError(
                "MODEL is fitted already. Drop the options for fitting, or add --folds."
            )
        if model and is_recognizer(model):
            model.set_params(cache_dir=options.cache_dir, progress_bar=not options.quiet)
        test, model = data.split("test"), model or trained_on(data.split("train"))
        with described_once(model):
            parts, method = [_outcomes(model, test, None)], _standing(model, test)
    print(f"method: {method}")
    pooled = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    for name, value in _scores(pooled, data.is_images).items():
        print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")


def _standing(model: Any, data: Dataset) -> str:
    """Say whether the bags or images are new to the model."""
    if is_recognizer(model):
        seen = model.model_._count_seen(model._extract(data.items)[1])
    else:
        seen = model._count_seen(data.items)
    if seen is None:
        return "as given; this model's file does not say what it was trained on"
    kind = "images" if data.is_images else "bags"
    return f"{seen} of these {len(data.ids)} {kind} were in training" if seen else "held out"


def _folds(data: Dataset, folds: int | None) -> list[Any]:
    groups = np.arange(len(data.ids)) if data.get("groups") is None else data.get("groups")
    labels, count = data.get("labels"), len(set(groups))
    labels = None if data.has_numbers or np.ndim(labels) == 2 else labels
    if labels is not None:
        count = min(count, int(np.unique(labels, return_counts=True)[1].max()))
    folds = folds or max(min(_DEFAULT_FOLDS, count), 2)
    if folds > count:
        raise ValueError(
            f"{data.path} has too few bags or groups for {folds} folds. Lower --folds."
        )
    kind = GroupKFold if labels is None else StratifiedGroupKFold
    splits = kind(folds, shuffle=True, random_state=0).split(groups, labels, groups)
    return [(train, test) for train, test in splits if len(test)]


def _outcomes(model: Any, data: Dataset, whole: Dataset | None) -> dict[str, np.ndarray]:
    """Return the truth and the model's word on it, for each kind of label that `data` has.

    If it is a fold of a `whole`, it may have a class that the model never saw.
    """
    if is_regressor(model):
        truth, (low, high) = data.get("labels"), model.predict_interval(data.items).T
        mean = model.predict(data.items)
        return {"value": truth, "mean": mean, "is_in": (low <= truth) & (truth <= high)}
    if has_several(model):
        return _several_outcomes(model, data, whole)
    outcomes = {}
    if data.get("labels") is not None:
        labels, classes = data.get("labels").astype(str), model.classes_.astype(str)
        _check_names(data, labels, classes)
        outcomes["label"] = labels == str(model.pos_label_)
        outcomes["probability"] = positive_probability(model, data)
    if data.get("instance_labels") is not None or data.get("proportions") is not None:
        instances = model.predict_instance_proba(data.items)
        if data.get("proportions") is not None:
            outcomes["share_error"] = [p.mean() for p in instances] - data.get("proportions")
        if data.get("instance_labels") is not None:
            known = np.concatenate(data.get("instance_labels"))
            outcomes["instance_label"] = known[np.isfinite(known)] == 1
            outcomes["instance_probability"] = np.concatenate(instances)[np.isfinite(known)]
    return outcomes


def _several_outcomes(model: Any, data: Dataset, whole: Dataset | None) -> dict[str, np.ndarray]:
    labels, classes = data.require_labels(), model.classes_.astype(str)
    chances = pd.DataFrame(model.predict_proba(data.items), columns=classes)
    if (labels.ndim == 1) != machine_of(model)._posterior.is_exclusive:
        remedy = "label_column" if labels.ndim == 2 else f"--label-columns {','.join(classes)}"
        raise ValueError(f"{data.path} has another kind of labels than the model. Give {remedy}.")
    if isinstance(labels, pd.DataFrame):
        _check_names(data, labels.columns, classes)
        return {"labels": labels.to_numpy(), "probabilities": chances[labels.columns].to_numpy()}
    names = pd.Index(np.unique(whole.get("labels").astype(str)) if whole else classes)
    _check_names(data, labels.astype(str), names)
    chances = chances.reindex(columns=names, fill_value=0.0)
    return {"class": names.get_indexer(labels.astype(str)), "probabilities": chances.to_numpy()}


def _check_names(data: Dataset, labels: Any, classes: Any) -> None:
    if strangers := sorted(set(labels.tolist()) - set(classes.tolist())):
        raise ValueError(
            f"{data.path} has the label {strangers[0]!r}, but the model's classes are "
            f"{classes.tolist()}. Use the same names."
        )


def _scores(outcomes: dict[str, np.ndarray], is_images: bool) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    unit = "images" if is_images else "bags"
    if "value" in outcomes:
        pair = outcomes["value"], outcomes["mean"]
        scores |= {"bags": len(pair[0]), "r2": metrics.r2_score(*pair)}
        scores["root_mean_squared_error"] = metrics.root_mean_squared_error(*pair)
        scores["coverage_of_90%_intervals"] = float(outcomes["is_in"].mean())
    if "class" in outcomes:
        truth, chances = outcomes["class"], outcomes["probabilities"]
        scores |= {unit: len(truth), "accuracy": float(np.mean(chances.argmax(axis=1) == truth))}
        scores["log_loss"] = metrics.log_loss(truth, chances, labels=range(chances.shape[1]))
    if "labels" in outcomes:
        truth, chances = outcomes["labels"], outcomes["probabilities"]
        scores |= {"bags": len(truth), "accuracy_a_label": float(np.mean((chances > 0.5) == truth))}
        if (varied := np.ptp(truth, axis=0) > 0).any():
            scores["mean_roc_auc"] = metrics.roc_auc_score(truth[:, varied], chances[:, varied])
    if "label" in outcomes:
        truth, probability = outcomes["label"], outcomes["probability"]
        scores[unit] = len(truth)
        scores["accuracy"] = float(np.mean((probability > 0.5) == truth))
        scores["log_loss"] = metrics.log_loss(truth, probability, labels=[False, True])
        if len(set(truth)) == 2:
            scores["roc_auc"] = metrics.roc_auc_score(truth, probability)
            if is_images:
                from bkm_jax.vision.metrics import equal_error_accuracy

                scores["equal_error_accuracy"] = equal_error_accuracy(truth, probability)
    if "share_error" in outcomes:
        scores["mean_absolute_share_error"] = float(np.nanmean(np.abs(outcomes["share_error"])))
    if len(set(outcomes.get("instance_label", ()))) == 2:
        pair = outcomes["instance_label"], outcomes["instance_probability"]
        scores["instance_roc_auc"] = metrics.roc_auc_score(*pair)
        scores["instance_average_precision"] = metrics.average_precision_score(*pair)
    return scores
