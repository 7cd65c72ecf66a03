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
from bkm_jax.cli.outputs import check_output, spare_inputs
from bkm_jax.cli.settings import has_values, is_recognizer, machine_of
from bkm_jax.estimator.far_bags import one_warning
from bkm_jax.io.atomic import write_csv


def run_predict(
    model_path: Path, path: Path, output: Path | None, instances: bool, reading: ReadOptions
) -> None:
    if output:
        check_output(output, model_path, path, *reading.tables(path))
    model = load_for_use(model_path)
    data = read_for(model, path, reading, read_labels=False)
    spare_inputs(filter(None, [output]), data.files)
    tabulate = _instance_table if instances else _bag_table
    with one_warning(), described_once(model):
        write_csv(output or sys.stdout, (tabulate(model, part) for part in data.parts()))


@contextmanager
def described_once(model: Any) -> Iterator[None]:
    """Give a recognizer a cache for the length of a block, unless it has one."""
    with TemporaryDirectory() as folder:
        if is_recognizer(model):
            model.set_params(cache_dir=model.cache_dir or folder)
        yield


def load_for_use(path: Path) -> Any:
    """Load a model, without the cache folder of the machine that trained it."""
    model = load(path)
    return model.set_params(cache_dir=None) if is_recognizer(model) else model


def read_for(model: Any, path: Path, reading: ReadOptions, read_labels: bool = True) -> Dataset:
    """Read DATA in the way that a fitted model's was read."""
    if not is_recognizer(model) and hasattr(model, "feature_names_in_"):
        names = model.feature_names_in_[[column for column, _ in model._encoding.categories]]
        reading = replace(
            reading, categorical_columns=reading.categorical_columns or ",".join(names)
        )
    if not is_recognizer(model) and (covariates := model._encoding.covariates):
        names = ",".join(dict.fromkeys(one.name for one in covariates))
        reading = replace(reading, covariate_columns=reading.covariate_columns or names)
    if read_labels and getattr(model, "_has_grades", False):
        reading = replace(reading, order=reading.order or ",".join(map(str, model.classes_)))
    return read_dataset(path, reading, is_recognizer(model), read_labels)


def positive_probability(model: Any, data: Dataset) -> np.ndarray:
    """Return each bag's or image's probability of the positive class."""
    return model.predict_proba(data.items)[:, _positive_column(model)]


def _positive_column(model: Any) -> int:
    return model.classes_.tolist().index(model.pos_label_)


def _by_class(name: str, model: Any, values: np.ndarray) -> dict[str, np.ndarray]:
    """Name one column, or one for each of several classes."""
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{label}": own for label, own in zip(model.classes_, values.T, strict=True)}


def _bag_table(model: Any, data: Dataset) -> dict[str, Any]:
    low, high = np.moveaxis(model.predict_interval(data.items), -1, 0)
    if has_values(model):
        name = "risk" if hasattr(model, "predict_survival") else "prediction"
        columns = dict(zip((name, "std"), model.predict(data.items, True), strict=True))
    elif machine_of(model)._has_columns:
        columns = {"prediction": model.predict(data.items)}
        columns["probability"] = model.predict_proba(data.items)
    else:
        probability, column = positive_probability(model, data), _positive_column(model)
        labels = model.classes_[np.where(probability > 0.5, column, 1 - column)]
        columns = {"prediction": labels, "probability": probability}
        low, high = (low, high) if column else (1 - high, 1 - low)
    columns |= {"low": low, "high": high, "novelty": model.novelty(data.items)}
    table: dict[str, Any] = {"image" if data.is_images else "bag": data.ids}
    for name, values in columns.items():
        table |= _by_class(name, model, values)
    return table


def _instance_table(model: Any, data: Dataset) -> dict[str, Any]:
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
    for name, values in {} if data.is_images else data.items._instance_columns().items():
        table[f"{name}_kept" if name in (*table, *columns) else name] = values
    for name, values in columns.items():
        table |= _by_class(name, model, np.concatenate(values))
    return table
