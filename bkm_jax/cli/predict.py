"""`bkm predict`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from bkm_jax import load
from bkm_jax.cli.data import Dataset, check_output, read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.settings import is_recognizer
from bkm_jax.io.atomic import write_csv


def run_predict(
    model_path: Path, path: Path, output: Path | None, instances: bool, reading: ReadOptions
) -> None:
    if output:
        check_output(output, model_path, path)
    model = load_for_use(model_path)
    data = read_dataset(path, reading, is_recognizer(model), read_labels=False)
    table = _instance_table(model, data) if instances else _bag_table(model, data)
    write_csv(output or sys.stdout, table)


def load_for_use(path: Path) -> Any:
    """Load a model, without the cache folder of the machine that trained it."""
    model = load(path)
    return model.set_params(cache_dir=None) if is_recognizer(model) else model


def positive_probability(model: Any, data: Dataset) -> np.ndarray:
    """Return each bag's or image's probability of the positive class."""
    return model.predict_proba(data.items)[:, _positive_column(model)]


def _positive_column(model: Any) -> int:
    return model.classes_.tolist().index(model.pos_label_)


def _bag_table(model: Any, data: Dataset) -> dict[str, Any]:
    probability, column = positive_probability(model, data), _positive_column(model)
    return {
        "image" if data.is_images else "bag": data.ids,
        "prediction": model.classes_[np.where(probability > 0.5, column, 1 - column)],
        "probability": probability,
    }


def _instance_table(model: Any, data: Dataset) -> dict[str, Any]:
    if data.is_images:
        regions, means = zip(*model.predict_regions(data.items), strict=True)
        columns = {name: [getattr(r, name) for r in regions] for name in ("x", "y", "radius")}
        columns["probability"] = list(means)
    else:
        means, spreads = model.predict_instance_proba(data.items, return_std=True)
        columns = {"line": data.get("lines"), "probability": list(means), "std": spreads}
    ids = np.repeat(np.array(data.ids, object), [len(mean) for mean in means])
    flat = {name: np.concatenate(values) for name, values in columns.items()}
    return {"image" if data.is_images else "bag": ids} | flat
