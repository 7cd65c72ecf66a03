"""Checks the estimator's arguments before any work is done."""

from typing import Any

import numpy as np

from bkm_jax.model.checks import check_choice, check_count, check_positive
from bkm_jax.model.measurement import POOLINGS
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Supervision
from bkm_jax.posterior.pooling import METHODS


def check_parameters(values: dict[str, Any]) -> None:
    """Raise a ValueError that names the first unusable argument."""
    supervision, prior, is_regressor = values["supervision"], values["prior"], "noise" in values
    if not (is_regressor or isinstance(supervision, Supervision)) and supervision != "auto":
        raise ValueError(
            "supervision must be Constraints(...), GroupStatistics(...), NoisyThreshold(...) or "
            f"'auto'; got {supervision!r}."
        )
    if not isinstance(prior, Prior | None):
        raise ValueError(f"prior must be a Prior(...) or None; got {prior!r}.")
    if prior and prior.a and prior.b and values["num_active"] is not None:
        raise ValueError(
            "The prior's a and b already set the number of centres. Leave one of them out, or "
            "set num_active=None."
        )
    check_choice("standardize", values["standardize"], (True, False, "rank", "auto"))
    check_choice("inference", values["inference"], ("gibbs", "laplace"))
    check_choice("pooling", values["pooling"], (*(POOLINGS if is_regressor else METHODS), "auto"))
    for name in "fit_intercept", "parameter_expansion", "hamiltonian":
        check_choice(name, values[name], (True, False))
    for name in "num_chains", "thinning":
        check_count(name, values[name], 1)
    for name, least in ("num_active", 1), ("num_warmup", 0), ("num_samples", 1), ("pool_size", 2):
        if values[name] is not None:
            check_count(name, values[name], least)
    check_choice("distribute", values["distribute"], (None, "chains", "bags"))
    for name in "max_memory", "noise":
        if values.get(name) is not None:
            check_positive(name, values[name])
    if isinstance(class_weight := values["class_weight"], dict):
        for name, weight in class_weight.items():
            check_positive(f"class_weight[{name!r}]", weight)
    else:
        check_choice("class_weight, if not a dict,", class_weight, (None, "balanced"))
    if isinstance(width := values["kernel_width"], str):
        choices = ["auto"] if is_regressor else ["auto", "per_feature"]
        check_choice("kernel_width, if not a number,", width, choices)
    else:
        for value in np.ravel(width).tolist():
            check_positive("kernel_width", value)


def seed_of(random_state: Any) -> int:
    """Return an integer seed for any of scikit-learn's forms of `random_state`."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**63))
    check_count("random_state", random_state)
    return int(random_state)
