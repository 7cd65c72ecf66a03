"""Checks the estimator's arguments before any work is done, and tells which model they ask for."""

from typing import Any

import numpy as np

from bkm_jax.model.checks import check_choice, check_count, check_positive
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Pooled, Supervision
from bkm_jax.posterior.pooling import METHODS

PAPER, POOLED = "paper", "pooled"
"""The names of the two models."""

_REGRESSOR_POOLINGS = ("mean", "sum", "max", "min")
_SURVIVAL_POOLINGS = ("mean", "max")


def check_parameters(params: dict[str, Any]) -> None:
    """Raise a ValueError that names the first unusable argument."""
    supervision, prior = params.get("supervision", "auto"), params["prior"]
    is_classifier, is_regressor = "supervision" in params, "noise" in params
    if not isinstance(supervision, Supervision | Pooled) and supervision != "auto":
        raise ValueError(
            "supervision must be Constraints(...), GroupStatistics(...), NoisyThreshold(...), "
            f"Pooled() or 'auto'; got {supervision!r}."
        )
    if not isinstance(prior, Prior | None):
        raise ValueError(f"prior must be a Prior(...) or None; got {prior!r}.")
    if prior and prior.a and prior.b and params["num_active"] is not None:
        raise ValueError(
            "The prior's a and b already set the number of centres. Leave one of them out, or "
            "set num_active=None."
        )
    check_choice("standardize", params["standardize"], (True, False, "rank", "auto"))
    check_choice("inference", params["inference"], ("auto", "gibbs", "laplace"))
    poolings: tuple[str, ...] = METHODS if is_classifier else _SURVIVAL_POOLINGS
    if is_regressor:
        poolings = _REGRESSOR_POOLINGS
    check_choice("pooling", params["pooling"], (*poolings, "auto"))
    for name in "fit_intercept", "parameter_expansion", "hamiltonian", "freeze_centres":
        check_choice(name, params.get(name, True), (True, False))
    check_count("thinning", params["thinning"], 1)
    minimums = {"num_active": 1, "num_chains": 1, "num_warmup": 0, "num_samples": 1, "pool_size": 2}
    for name, minimum in minimums.items():
        if params[name] is not None:
            check_count(name, params[name], minimum)
    check_choice("distribute", params.get("distribute"), (None, "chains", "bags"))
    for name in "max_memory", "noise":
        if params.get(name) is not None:
            check_positive(name, params[name])
    if isinstance(class_weight := params.get("class_weight"), dict):
        for name, weight in class_weight.items():
            check_positive(f"class_weight[{name!r}]", weight)
    else:
        check_choice("class_weight, if not a dict,", class_weight, (None, "balanced"))
    if isinstance(width := params["kernel_width"], str):
        choices = ["auto", "per_feature"] if is_classifier else ["auto"]
        check_choice("kernel_width, if not a number,", width, choices)
    else:
        for value in np.ravel(width).tolist():
            check_positive("kernel_width", value)


def which_model(params: dict[str, Any], labels: dict[str, Any], default: str | None) -> str:
    """Return the model that the estimator's `params` and the `labels` given to `fit` ask for.

    If they ask for neither, return `default`, or if that is None the pooled model.
    """
    # Each of these arguments, if it is set, asks for the paper's model.
    is_set = {name: params[name] is not None for name in ("prior", "pool_size")}
    if "supervision" not in params:
        if any(is_set.values()) and default != PAPER:
            raise ValueError(
                "prior and pool_size are for the paper's model, and a regressor is always the "
                "pooled one, which samples its own scales. Drop them."
            )
        return default or POOLED
    is_set |= {name: name in labels for name in ("proportions", "min_positive", "min_negative")}
    switches = "fit_intercept", "parameter_expansion", "hamiltonian", "freeze_centres"
    is_set |= {f"{name}=False": not params[name] for name in switches}
    is_set[f"pooling={params['pooling']!r}"] = params["pooling"] in ("softmax", "sum")
    is_set["inference='gibbs'"] = params["inference"] == "gibbs"
    paper_arguments = [name for name in is_set if is_set[name]]
    if not isinstance(params["supervision"], Pooled):
        return PAPER if paper_arguments or params["supervision"] != "auto" else (default or POOLED)
    if paper_arguments:
        raise ValueError(
            f"Only the paper's model has {' and '.join(paper_arguments)}, but the supervision is "
            "Pooled(). Drop one or the other."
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
