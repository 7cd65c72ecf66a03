"""The quantities that chains record, computed for a model that stays at its mode."""

from dataclasses import replace

import numpy as np
from scipy.special import xlogy

from bkm_jax.data.streamed import in_blocks
from bkm_jax.data.training import Training
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.search.likelihood import Likelihood

# Instances on which the draws' log-likelihood is estimated. More are slower, and more exact.
_SAMPLE_INSTANCES = 2**13


def label_probabilities(model: PaperPosterior, training: Training) -> np.ndarray:
    """Return each instance's probability of being positive, given its bag's label."""
    response = np.concatenate([model.response(x) for x in in_blocks(training.bags.features)])
    likelihood = Likelihood(training, model.settings.supervision, by_instance=True)
    return likelihood.instance_probabilities(response)


def traces(model: PaperPosterior, training: Training, num_chains: int) -> dict[str, np.ndarray]:
    """Return the scalars that a sweep reports, for the draws around a mode as (chains, draws)."""
    draws, settings = model.draws, model.settings
    training = training.sample(_SAMPLE_INSTANCES, 1, seed=0)
    training = replace(training, bags=training.bags.loaded())
    labels = label_probabilities(model, training)
    log_likelihood = np.zeros(len(draws))
    for rows, values in draws.probabilities(settings, settings.rank(training.bags.features)):
        chance, targets = values.clip(1e-7, 1 - 1e-7), labels[rows]
        log_likelihood += np.sum(xlogy(targets, chance) + xlogy(1 - targets, 1 - chance), axis=1)
    scaled_to_all = log_likelihood * training.num_instances / len(labels)
    record = {
        "log_likelihood": scaled_to_all,
        "intercept": draws.intercepts,
        "log_delta2": np.log(draws.delta2 or 1),
        "num_active": len(draws.instances),
    }
    record |= dict.fromkeys(("num_proposed", "num_flips", "pool_full", "factorization_failed"), 0)
    return {
        key: np.resize(value, len(draws)).reshape(num_chains, -1) for key, value in record.items()
    }
