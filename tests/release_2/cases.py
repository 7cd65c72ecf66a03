"""The data and arguments of release 2's stored files, and the outputs that are compared."""

from pathlib import Path

import numpy as np
import pandas as pd

FILES = Path(__file__).with_name("files")
SHORT = {"num_active": 12, "num_chains": 2, "num_warmup": 40, "num_samples": 12}
MODELS = {
    "average": ("binary", {}),
    "average_of_modes": ("binary", {"inference": "laplace"}),
    "proportions": ("proportions", {}),
    "classes": ("classes", {}),
    "labels": ("labels", {"inference": "laplace"}),
    "regressor": ("number", {}),
    "regressor_of_sums": ("number", {"pooling": "sum", "inference": "laplace"}),
    "regressor_of_minima": ("number", {"pooling": "min"}),
    "categories_and_gaps": ("table", {}),
}
# Each was interrupted after the given number of sweeps.
CHECKPOINTS = {
    "checkpoint": ("binary", {}, 60),
    "checkpoint_in_warmup": ("binary", {}, 16),
    "checkpoint_of_classes": ("classes", {}, 60),
    "checkpoint_of_regressor": ("number", {}, 60),
}


def make_data(kind):
    """Return training bags, the keyword arguments that label them, and new bags."""
    # NumPy promises that this generator's stream never changes.
    rng = np.random.RandomState(0)
    both, y = rng.normal(size=(2, 18, 3, 3)), np.arange(18) % 2
    if kind in ("classes", "labels"):
        kinds = np.arange(18) % 3
        both[:, :, 0] += 4 * np.eye(3)[kinds]
        present = pd.DataFrame({"u": kinds == 0, "v": kinds > 0, "never": False}).astype(int)
        y = np.array(["ash", "elm", "oak"])[kinds] if kind == "classes" else present
        return both[0], {"y": y}, both[1]
    both[:, 1::2, :1, :2] += 2.5
    if kind == "number":
        return both[0], {"y": both[0, :, :, 0].max(axis=1) + rng.normal(0, 0.1, 18)}, both[1]
    if kind == "proportions":
        return both[0], {"proportions": 0.4 * y}, both[1]
    if kind == "table":
        both[rng.random_sample(both.shape) < 0.05] = np.nan
        colours = pd.Categorical(["red", "blue", None])
        both = [
            [pd.DataFrame(bag, columns=list("abc")).assign(colour=colours) for bag in bags]
            for bags in both
        ]
    return both[0], {"y": np.where(y, "active", "inactive")}, both[1]


def outputs_of(model, new):
    """Return the arrays that a fitted model gives."""
    explained = model.explain(new).select_dtypes("number")
    outputs = {"interval": model.predict_interval(new), "explain": explained.to_numpy(float)}
    if hasattr(model, "predict_instances"):
        return outputs | {
            "bags": model.predict(new, return_std=True),
            "instances": model.predict_instances(new, return_std=True),
            "noise_": model.noise_,
        }
    return outputs | {
        "proba": model.predict_proba(new),
        "instances": model.predict_instance_proba(new, return_std=True),
        "share": model.predict_interval(new, of="share"),
        "draws": model.predict_draws(new[:4]),
        "instance_proba_": model.instance_proba_,
        "suggested": model.suggest_labels(3)[["bag", "position"]].to_numpy(int),
    }


def settings_of(model):
    """Return, as text, the settings and scores of a fitted model or of its first class."""
    first = getattr(model, "estimators_", [model])[0]
    names = "supervision_", "standardize_", "kernel_width_", "pooling_", "prior_", "chosen_"
    found = {name: repr(getattr(first, name)) for name in names if hasattr(first, name)}
    return found | {"summary": first.summary().attrs}
