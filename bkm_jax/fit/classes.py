"""Sets up the fit to two classes, and runs the fits to several classes or labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.data.classes import SeveralLabels, class_weights
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.parameters import PAPER
from bkm_jax.fit.path import Fit, Folder, Result
from bkm_jax.fit.pooled import PooledFit
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.labels import Labels
from bkm_jax.posterior.several import OneVersusRest, Several


def two_classes(data: BagData) -> Fit:
    """Return the fit of whichever model was asked for to two classes, ready to run."""
    inputs = data.inputs
    training, sample = data.labelled(inputs.y, inputs.labels, data.params["class_weight"])
    if data.model_name != PAPER:
        return PooledFit(data, Labels(), [training], [sample])
    from bkm_jax.fit.paper import PaperFit

    return PaperFit(data, training, sample)


def fit_several(
    data: BagData, labels: SeveralLabels, folder: Folder
) -> tuple[Several | None, list[tuple[Result, Training]], bool]:
    """Return the posterior, the result for each class that it models, and whether Ctrl-C came.

    A class is modelled if some bags have it and some lack it.
    """
    present = labels.present
    if "proportions" in data.inputs.labels:
        raise ValueError("proportions are for two classes. Drop them, or fit one class at a time.")
    is_modelled = np.asarray(present.any(axis=0) & ~present.all(axis=0))
    if not is_modelled.any():
        raise ValueError("Every bag has the same labels. Add bags with others.")
    data.spec = replace(data.spec, pos_label_is_inferred=False)
    modelled = np.flatnonzero(is_modelled).tolist()
    trainings = [_training_of_class(data, labels, index) for index in modelled]
    shared = is_modelled, Several.rates_of(present), labels.is_exclusive
    if data.model_name == PAPER:
        by_class = dict(zip(modelled, trainings, strict=True))
        results, interrupted = _fit_one_versus_rest(data, by_class, folder)
        models = tuple(result.posterior for result in results)
        num_chains = min(len(result.traces["intercept"]) for result in results)
        posterior: Several = OneVersusRest(models, *shared, num_chains)
    else:
        outcome = Classes() if labels.is_exclusive else Labels()
        results, interrupted = PooledFit(data, outcome, trainings, trainings).run(folder)
        if not results:
            return None, [], interrupted
        posterior = Several((replace(results[0].posterior, shown=None),), *shared)
    return posterior, list(zip(results, trainings, strict=True)), interrupted


def _fit_one_versus_rest(
    data: BagData, trainings: dict[int, Training], folder: Folder
) -> tuple[list[Result], bool]:
    """Fit the paper's model to each class. After Ctrl-C, the rest stay at their modes."""
    from bkm_jax.chains.checkpoint import claim
    from bkm_jax.fit.paper import PaperFit

    fits = {index: PaperFit(data, training, training) for index, training in trainings.items()}
    results, interrupted = [], False
    with claim(None if data.params["inference"] == "laplace" else folder):
        for index, fit in fits.items():
            sampled: list[Result] = []
            if not interrupted:
                subfolder = None if folder is None else Path(folder, f"class-{index}")
                sampled, interrupted = fit.run(subfolder)
            results += sampled or fit.at_mode(fit.modes())
    return results, interrupted


def _training_of_class(data: BagData, several: SeveralLabels, index: int) -> Training:
    """Return the `Training` of the class `index` against the rest, with the classes' weights."""
    labels, class_weight = dict(data.inputs.labels), data.params["class_weight"]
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
        labels["instance_labels"] = labels_of_class(labels["instance_labels"], names, index)
    return data.labelled(present[:, index].astype(int), labels, class_weight)[0]


def labels_of_class(instance_labels: Any, names: list[Any], index: int) -> Any:
    """Return the instance labels of the class `index`, from the labels of all classes `names`."""
    if isinstance(instance_labels, pd.DataFrame):
        listed = instance_labels.get("class")
        if listed is None or not listed.astype(str).isin(list(map(str, names))).all():
            raise ValueError(
                f"With several classes, instance_labels needs a column 'class' that holds {names}."
            )
        return instance_labels[listed.astype(str) == str(names[index])]
    if any(entry is not None and np.shape(entry)[1:] != (len(names),) for entry in instance_labels):
        raise ValueError(
            f"With several classes, instance_labels has an (instances, {len(names)}) array for "
            "each bag, of 1, 0 and NaN: one column a class."
        )
    return [None if entry is None else np.asarray(entry)[:, index] for entry in instance_labels]
