"""`bkm predict`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bkm_jax import load
from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import check_output, refuse_overwriting
from bkm_jax.cli.settings import AnyModel, estimator_of, has_values, is_recognizer
from bkm_jax.estimator.far_bags import single_novelty_warning
from bkm_jax.io.atomic import write_csv


def run_predict(
    model_path: Path, path: Path, output: Path | None, instances: bool, reading: ReadOptions
) -> None:
    if output:
        check_output(output, model_path, path, *reading.tables(path))
    model = load_for_use(model_path)
    data = read_for_model(model, path, reading, read_labels=False)
    refuse_overwriting(filter(None, [output]), data.files)
    tabulate = _instance_table if instances else _bag_table
    with single_novelty_warning(), temporary_feature_cache(model):
        write_csv(output or sys.stdout, (tabulate(model, part) for part in data.parts()))


@contextmanager
def temporary_feature_cache(model: AnyModel) -> Iterator[None]:
    """Give a recognizer that has no cache a temporary one, so each image is described once."""
    with TemporaryDirectory() as folder:
        if is_recognizer(model):
            model.set_params(cache_dir=model.cache_dir or folder)
        yield


def load_for_use(path: Path) -> AnyModel:
    """Load a model, without the cache folder of the machine that trained it."""
    model = load(path)
    return model.set_params(cache_dir=None) if is_recognizer(model) else model


def read_for_model(
    model: AnyModel, path: Path, reading: ReadOptions, read_labels: bool = True
) -> Dataset:
    """Read DATA with a fitted model's categories, covariates and grades, unless they are given."""
    if not is_recognizer(model) and hasattr(model, "feature_names_in_"):
        names = model.feature_names_in_[[column for column, _ in model._encoding.categories]]
        reading = replace(
            reading, categorical_columns=reading.categorical_columns or ",".join(names)
        )
    if not is_recognizer(model) and (covariates := model._encoding.covariates):
        names = ",".join(dict.fromkeys(covariate.name for covariate in covariates))
        reading = replace(reading, covariate_columns=reading.covariate_columns or names)
    if read_labels and getattr(model, "_has_grades", False):
        reading = replace(reading, order=reading.order or ",".join(map(str, model.classes_)))
    return read_dataset(path, reading, is_recognizer(model), read_labels)


def _by_class(name: str, model: AnyModel, values: np.ndarray) -> dict[str, np.ndarray]:
    """Name one column, or one for each of several classes."""
    if values.ndim == 1:
        return {name: values}
    return {
        f"{name}_{label}": column for label, column in zip(model.classes_, values.T, strict=True)
    }


def _bag_table(model: AnyModel, data: Dataset) -> dict[str, Any]:
    """Return the columns of the table that has a row for each bag or image."""
    if has_values(model):
        name = "risk" if hasattr(model, "predict_survival") else "prediction"
        mean, std = estimator_of(model).predict(data.items, return_std=True)
        columns, interval = {name: mean, "std": std}, model.predict_interval(data.items)
    else:
        classifier = estimator_of(model)
        if is_recognizer(model):
            probability = model.predict_proba(data.items)
            labels = model.classes_[probability.argmax(axis=1)]
            interval = model.predict_interval(data.items)
        else:
            scores, interval = classifier._decision_and_interval(data.items)
            labels, probability = classifier._as_labels(scores), classifier._as_proba(scores)
        if not classifier._has_columns:
            column = model.classes_.tolist().index(model.pos_label_)
            probability = probability[:, column]
            # The interval is for `classes_[1]`, which may be the negative class.
            interval = interval if column else 1 - interval[:, ::-1]
        columns = {"prediction": labels, "probability": probability}
    low, high = np.moveaxis(interval, -1, 0)
    columns |= {"low": low, "high": high, "novelty": model.novelty(data.items)}
    table: dict[str, Any] = {"image" if data.is_images else "bag": data.ids}
    for name, values in columns.items():
        table |= _by_class(name, model, values)
    return table


def _instance_table(model: AnyModel, data: Dataset) -> dict[str, Any]:
    """Return the columns of the table that has a row for each instance or region."""
    if data.is_images:
        regions, means = zip(*model.predict_regions(data.items), strict=True)
        columns = {name: [getattr(r, name) for r in regions] for name in ("x", "y", "radius")}
        columns["probability"] = list(means)
    else:
        predict = model.predict_instances if has_values(model) else model.predict_instance_proba
        means, spreads = predict(data.items, return_std=True)
        name = "value" if has_values(model) else "probability"
        columns = {"line": data.get("lines"), name: list(means), "std": spreads}
    ids = np.repeat(np.array(data.ids, object), [len(mean) for mean in means])
    table = {"image" if data.is_images else "bag": ids}
    if not data.is_images:
        for name, values in data.items._instance_columns().items():
            table[f"{name}_kept" if name in (*table, *columns) else name] = values
    for name, values in columns.items():
        table |= _by_class(name, model, np.concatenate(values))
    return table
