"""Reads the checkpoints of formats 1 and 2 whose kind of fit the library does not make."""

from dataclasses import replace
from typing import Any

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.supervision import Constraints, GroupStatistics
from bkm_jax.pooled.views import View
from bkm_jax.posterior.diagnostics import traces_of
from bkm_jax.posterior.draws import collect
from bkm_jax.storage.average_of_values import AverageOfValues

# The supervisions and widths that format 1's recognizers had by default.
_RECOGNIZER_DEFAULTS = {
    "supervision": (Constraints(min_positive_fraction=0.25), GroupStatistics(0.25, 30)),
    "kernel_width": (0.3, 1.3),
}


def spec_of_format_1(spec: ModelSpec, fixed: dict[str, Any], training: Training) -> ModelSpec:
    """Return the settings that a plan of format 1 chose, with its ε and ν rebuilt.

    The plan does not store ε and ν. They follow from format 1's rule, whose numbers below must not
    change: the variance of f is 4, and the fewer the labels, the larger ε.
    """
    fixed = fixed | {"pooling": fixed["pooling"].method if fixed["pooling"] else spec.pooling}
    smoothing = fixed.pop("smoothing")
    spec = replace(spec, **fixed, pos_label_is_inferred=False)
    features, total, kernel = training.bags.features, training.num_instances, spec.kernel
    num_active = min(spec.expected_active(total), 0.9 * total)
    num_labels = max(len(training.bags), int(np.sum(training.known == 1)), total / 32)
    ridge = float(np.clip(256 / num_labels, 0.1, 30)) * smoothing

    # The Gram matrix of a few random centres, estimated on a sample of rows.
    count = int(np.clip(num_active, 1, min(256, total)))
    rows = np.random.default_rng(0).choice(total, min(total, 1024), replace=False)
    points = View.of(features, spec.standardize, kernel, spec.kernel_width)(features[rows])
    columns = kernel.profile(kernel.pairs(points[:count], points)).T.astype(float)
    columns -= columns.mean(axis=1, keepdims=True)
    columns[:, count:] *= np.sqrt((total - count) / max(len(rows) - count, 1))
    spectrum = np.maximum(np.linalg.eigvalsh(columns @ columns.T), 0)
    prior = spec.prior
    epsilon = prior.epsilon or ridge * (spectrum.mean() if spectrum.mean() > 1e-12 else 1)
    directions = max(np.sum(spectrum / (spectrum + epsilon)) * num_active / count, 1)
    nu = prior.nu or (prior.mu or 100) * 4 * total / directions
    return replace(spec, prior=replace(prior, epsilon=float(epsilon), nu=float(nu)))


def recognizer_settings(stored: dict[str, str], model: Any) -> tuple[dict[str, Any], bool]:
    """Return the settings that a checkpoint began with and that `model` leaves open.

    Also return whether the checkpoint's SIFT descriptors hold the regions' positions. In formats 1
    and 2 they do only if the kernel's width was left open.
    """
    if not stored or "model" in stored:
        return {}, True
    settings = {
        name: value
        for name, values in _RECOGNIZER_DEFAULTS.items()
        for value in values
        if stored[name] == repr(value) and repr(getattr(model, name)) == repr("auto")
    }
    return settings, stored["kernel_width"] in (repr("auto"), repr("per_feature"))


def regressor_of_format_2(
    average: AverageOfValues, record: dict[str, np.ndarray], training: Training
) -> tuple[AverageOfValues, dict[str, np.ndarray]]:
    """Return the model that a regressor's checkpoint holds, and its traces.

    With no draws yet in `record`, the result is the model at its modes.
    """
    first = average.sampled_model
    if not record:
        return average, {"intercept": first.draws.intercepts[None]}
    draws = collect(record, training.bags.features.__getitem__, first.settings)
    unit = abs(first.settings.supervision.scale)
    in_units = {
        "noise": record["noise"] * unit,
        "log_likelihood": record["log_likelihood"] - len(training.bags) * np.log(unit),
    }
    return average.with_first(replace(first, draws=draws)), traces_of(record | in_units)
