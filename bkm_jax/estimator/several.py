"""Fits several classes, each against the rest, with one search for all."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.chains.checkpoint import claim
from bkm_jax.data.classes import Several, class_weights
from bkm_jax.estimator.fitting import Fit, Result, search_together
from bkm_jax.estimator.intake import Intake
from bkm_jax.posterior.joint import Joint


def fit_each(
    intake: Intake, several: Several, folder: Any
) -> tuple[dict[int, tuple[Result, Fit]], Joint, bool]:
    """Return the fit of each class that some bags have and some lack, and how they go together.

    Also return whether Ctrl-C came. Classes that it leaves with no chains stay at their modes.
    """
    labels, present = intake.inputs.labels, several.present
    if "proportions" in labels:
        raise ValueError("proportions are for two classes. Drop them, or fit one class at a time.")
    varied = np.flatnonzero(present.any(axis=0) & ~present.all(axis=0)).tolist()
    if not varied:
        raise ValueError("Every bag has the same labels. Add bags with others.")
    fits = [_fit_of(intake, several, index) for index in varied]
    with claim(folder if intake.given["inference"] == "gibbs" else None):
        targets, left_out = search_together(fits)
        results, interrupted = {}, False
        for index, fit in zip(varied, fits, strict=True):
            result = None
            if not interrupted:
                result, interrupted = fit.run(folder and Path(folder, f"class-{index}"))
            results[index] = result or fit.at_modes(), fit
    joint = Joint.of(present, several.is_exclusive)
    if left_out is not None:
        filled = targets[0].bags.sizes > 0
        truth = np.column_stack([one.label[filled] == 1 for one in targets])
        weights = np.column_stack([one.weights[filled] for one in targets])
        joint = joint.fitted(varied, left_out, truth, weights)
    return results, joint, interrupted


def _fit_of(intake: Intake, several: Several, index: int) -> Fit:
    labels, class_weight = dict(intake.inputs.labels), intake.given["class_weight"]
    present, names = several.present, several.classes.tolist()
    if isinstance(class_weight, dict):
        by_class = class_weights(class_weight, names)
        class_weight = {1: by_class[index]}
    else:
        by_class = len(present) / np.maximum(present.sum(axis=0), 1)
    if class_weight is not None and several.is_exclusive:
        labels["sample_weight"] = labels.get("sample_weight", 1) * (present @ by_class)
        class_weight = None
    if "instance_labels" in labels:
        labels["instance_labels"] = _of_class(labels["instance_labels"], names, index)
    return Fit(intake, present[:, index].astype(int), labels, class_weight)


def _of_class(instance_labels: Any, names: list[Any], index: int) -> Any:
    if isinstance(instance_labels, pd.DataFrame):
        listed = instance_labels.get("class")
        if listed is None or not listed.astype(str).isin(list(map(str, names))).all():
            raise ValueError(
                f"With several classes, instance_labels needs a column 'class' that holds {names}."
            )
        return instance_labels[listed.astype(str) == str(names[index])]
    if any(one is not None and np.shape(one)[1:] != (len(names),) for one in instance_labels):
        raise ValueError(
            f"With several classes, instance_labels has an (instances, {len(names)}) array for "
            "each bag, of 1, 0 and NaN: one column a class."
        )
    return [None if one is None else np.asarray(one)[:, index] for one in instance_labels]
