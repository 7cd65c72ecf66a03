"""What chains record as they run, worked out for a model that stays at its mode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import xlogy

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.streamed import in_blocks
from bkm_jax.data.training import Training
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.mixture import Component, weighted
from bkm_jax.search.likelihood import Likelihood

# The log-likelihood of the draws is estimated on about so many instances.
_SAMPLE = 2**13


def label_probabilities(components: Sequence[Component], training: Training) -> np.ndarray:
    """Return the weighted sum of each instance's probability given its bag's label."""
    kind, total = "instance_weight", np.zeros(len(training.known))
    blocks = (BagArray(x, np.array(x.shape[:1])) for x in in_blocks(training.bags.features))
    responses = [
        [one.draws.response(one.settings, x) for _, one, x in weighted(components, kind, block)]
        for block in blocks
    ]
    used = (one for one in components if one.instance_weight)
    for one, own in zip(used, zip(*responses, strict=True), strict=True):
        likelihood = Likelihood(training, one.settings.supervision, by_instance=True)
        total += one.instance_weight * likelihood.instance_probabilities(np.concatenate(own))
    return total


def traces(lead: Component, training: Training, num_chains: int) -> dict[str, np.ndarray]:
    """Return the scalars that a sweep reports, for the draws around a mode as (chains, draws)."""
    draws, settings = lead.draws, lead.settings
    training = training.sample(_SAMPLE, 1, seed=0)
    training = replace(training, bags=training.bags.loaded())
    labels = label_probabilities([lead._replace(instance_weight=1.0)], training)
    log_likelihood = np.zeros(len(draws))
    for rows, values in draws.probabilities(settings, settings.rank(training.bags.features)):
        chance, own = values.clip(1e-7, 1 - 1e-7), labels[rows]
        log_likelihood += np.sum(xlogy(own, chance) + xlogy(1 - own, 1 - chance), axis=1)
    scaled = log_likelihood * training.num_instances / len(labels)
    return as_chains(draws, {"log_likelihood": scaled}, num_chains)


def as_chains(draws: Draws, more: dict[str, Any], num_chains: int) -> dict[str, np.ndarray]:
    """Return what the draws hold of those scalars, and some `more`, as (chains, draws)."""
    record = more | {
        "intercept": draws.intercepts,
        "log_delta2": np.log(draws.delta2 or 1),
        "num_active": len(draws.instances),
    }
    record |= dict.fromkeys(("num_proposed", "num_flips", "pool_full", "factorization_failed"), 0)
    return {
        key: np.resize(value, len(draws)).reshape(num_chains, -1) for key, value in record.items()
    }
