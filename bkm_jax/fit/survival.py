"""The fit to a time and an event for each bag."""

from dataclasses import replace

import numpy as np

from bkm_jax.data.gathering import gather_follow_up
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.path import Folder, Result
from bkm_jax.fit.pooled import PooledFit
from bkm_jax.outcomes.survival import Survival


def fit_survival(data: BagData, folder: Folder) -> tuple[list[Result], Training, bool]:
    """Fit a survival model. Return its results, the training bags, and whether Ctrl-C came.

    There is one result, with its baseline hazard, or none if Ctrl-C came before the first draw.
    """
    inputs, outcome = data.inputs, Survival()
    training = gather_follow_up(data.bags, inputs.y, **inputs.labels).with_class_weights(None)
    results, interrupted = PooledFit(data, outcome, [training], [training]).run(folder)
    for index, result in enumerate(results):
        posterior = result.posterior
        scores = np.hstack(
            [posterior.number_draws(part) for part in posterior.parts(training.bags)]
        )
        times, hazards = outcome.baseline(scores, training.values, training.weights[:, None])
        results[index] = result._replace(posterior=replace(posterior, times=times, hazards=hazards))
    return results, training, interrupted
