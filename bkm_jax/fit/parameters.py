"""Checks the estimator's arguments before any work is done, and tells which model they ask for."""

from typing import Any

import numpy as np

from bkm_jax.model.checks import check_choice, check_count, check_positive
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Pooled, Supervision
from bkm_jax.posterior.pooling import METHODS

PAPER, POOLED = "paper", "pooled"
"""The names of the two models."""

_POOLINGS_OF_NUMBERS = ("mean", "sum", "max", "min")


def check_parameters(values: dict[str, Any]) -> None:
    """Raise a ValueError that names the first unusable argument."""
    supervision, prior = values.get("supervision", "auto"), values["prior"]
    is_classifier, is_regressor = "supervision" in values, "noise" in values
    if not isinstance(supervision, Supervision | Pooled) and supervision != "auto":
        raise ValueError(
            "supervision must be Constraints(...), GroupStatistics(...), NoisyThreshold(...), "
            f"Pooled() or 'auto'; got {supervision!r}."
        )
    if not isinstance(prior, Prior | None):
        raise ValueError(f"prior must be a Prior(...) or None; got {prior!r}.")
    if prior and prior.a and prior.b and values["num_active"] is not None:
        raise ValueError(
            "The prior's a and b already set the number of centres. Leave one of them out, or "
            "set num_active=None."
        )
    check_choice("standardize", values["standardize"], (True, False, "rank", "auto"))
    check_choice("inference", values["inference"], ("auto", "gibbs", "laplace"))
    poolings = (
        _POOLINGS_OF_NUMBERS if is_regressor else METHODS if is_classifier else ("mean", "max")
    )
    check_choice("pooling", values["pooling"], (*poolings, "auto"))
    for name in "fit_intercept", "parameter_expansion", "hamiltonian", "freeze_centres":
        check_choice(name, values.get(name, True), (True, False))
    check_count("thinning", values["thinning"], 1)
    leasts = {"num_active": 1, "num_chains": 1, "num_warmup": 0, "num_samples": 1, "pool_size": 2}
    for name, least in leasts.items():
        if values[name] is not None:
            check_count(name, values[name], least)
    check_choice("distribute", values.get("distribute"), (None, "chains", "bags"))
    for name in "max_memory", "noise":
        if values.get(name) is not None:
            check_positive(name, values[name])
    if isinstance(class_weight := values.get("class_weight"), dict):
        for name, weight in class_weight.items():
            check_positive(f"class_weight[{name!r}]", weight)
    else:
        check_choice("class_weight, if not a dict,", class_weight, (None, "balanced"))
    if isinstance(width := values["kernel_width"], str):
        choices = ["auto", "per_feature"] if is_classifier else ["auto"]
        check_choice("kernel_width, if not a number,", width, choices)
    else:
        for value in np.ravel(width).tolist():
            check_positive("kernel_width", value)


def which_model(values: dict[str, Any], labels: dict[str, Any], usual: str | None) -> str:
    """Return the model that the arguments of the estimator and of `fit` ask for.

    If they ask for neither, return the `usual` one, or else the pooled model.
    """
    asks = {name: values[name] is not None for name in ("prior", "pool_size")}
    if "supervision" not in values:
        if any(asks.values()) and usual != PAPER:
            raise ValueError(
                "prior and pool_size are for the paper's model, and a regressor is always the "
                "pooled one, which samples its own scales. Drop them."
            )
        return usual or POOLED
    asks |= {name: name in labels for name in ("proportions", "min_positive", "min_negative")}
    switches = "fit_intercept", "parameter_expansion", "hamiltonian", "freeze_centres"
    asks |= {f"{name}=False": not values[name] for name in switches}
    asks[f"pooling={values['pooling']!r}"] = values["pooling"] in ("softmax", "sum")
    asks["inference='gibbs'"] = values["inference"] == "gibbs"
    named = [name for name, is_asked in asks.items() if is_asked]
    if not isinstance(values["supervision"], Pooled):
        return PAPER if named or values["supervision"] != "auto" else usual or POOLED
    if named:
        raise ValueError(
            f"Only the paper's model has {' and '.join(named)}, but the supervision is Pooled(). "
            "Drop one or the other."
        )
    return POOLED


def seed_of(random_state: Any) -> int:
    """Return an integer seed for any of scikit-learn's forms of `random_state`."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**63))
    check_count("random_state", random_state)
    return int(random_state)
