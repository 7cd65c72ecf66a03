"""Computes, from the kept Gibbs draws, the training instances' probabilities and ArviZ's record."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import expit, ndtr

from bkm_jax.chains.devices import ONE_DEVICE
from bkm_jax.chains.run import numerics
from bkm_jax.data.training import Training
from bkm_jax.posterior.export import BagDraws
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.sampler.labels import sum_out
from bkm_jax.sampler.layout import Layout, make_layout

# Draws times instances. The draws are thinned to stay within this, which bounds the time.
_MAX_INSTANCE_CELLS = 2**25
# Draws times bags. They are thinned to stay within this too, since the model stores these values.
_MAX_BAG_CELLS = 2**22
# Draws. The limits above allow at least this many, so that the averages are not too noisy.
_MIN_DRAWS = 200
# The factor by which fewer draws are used after Ctrl-C, so that the fit returns soon.
_INTERRUPTED_THINNING = 8
# Values of f that are held at a time (16 MB of float32), which sets the draws in a group.
_GROUP_CELLS = 2**22
# Draws in a group, at least and at most. A larger group needs fewer calls, and more memory.
_GROUP_LIMITS = (8, 256)
# Draws. The instances' weights in their bags come from the mean of about this many, to save time.
_POOLING_DRAWS = 32


def replay(
    model: PaperPosterior, num_chains: int, training: Training, interrupted: bool
) -> tuple[np.ndarray, BagDraws]:
    """Sum out the labels under each draw, or under evenly spaced draws if there are very many.

    Return each instance's probability of being positive given its bag's label, and each bag's
    log-likelihood and simulated label under each draw.
    """
    bags, settings = training.bags, model.settings
    cost_per_draw = max(bags.num_instances / _MAX_INSTANCE_CELLS, len(bags) / _MAX_BAG_CELLS)
    max_draws = max(1 / cost_per_draw, _MIN_DRAWS) / (_INTERRUPTED_THINNING if interrupted else 1)
    stride = int(np.ceil(len(model.draws) / max_draws))
    chosen = np.arange(len(model.draws)).reshape(num_chains, -1)[:, ::stride]
    factors = training.label_factors(settings.supervision)
    features, size = settings.rank(bags.features), bags.num_instances
    layout = make_layout(factors)
    group_size = int(np.clip(_GROUP_CELLS // len(layout.known), *_GROUP_LIMITS))

    few_draws = model.draws.take(chosen.ravel()[:: max(chosen.size // _POOLING_DRAWS, 1)])
    pooling_weights = model.pooling.weights(few_draws.mean(settings, features), bags)
    has_proportion = np.isfinite(training.proportions)
    rng = np.random.default_rng(0)
    positive, log_likelihood, predicted = np.zeros(size), [], []
    for members in np.split(chosen.ravel(), range(group_size, chosen.size, group_size)):
        count = len(members)
        f = np.zeros((group_size, len(layout.known)), np.float32)
        for rows, values in model.draws.take(members).responses(settings, features):
            f[:count, :size][:, rows] = values
        with numerics():
            total, by_bag = ONE_DEVICE.compile(_sum_out_each)(f, np.int32(count), layout)
            positive += np.asarray(total)[:size]
            log_likelihood.append(np.asarray(by_bag)[:count, : len(bags)])
        for probabilities in ndtr(f[:count, :size]):
            log_odds = model.pooling.log_odds(bags.sum(pooling_weights * probabilities), bags.sizes)
            label = rng.random(len(bags)) < expit(log_odds)
            if has_proportion.any():
                share = bags.sum(rng.random(size) < probabilities) / np.maximum(bags.sizes, 1)
                label = np.where(has_proportion, share, label).astype(np.float32)
            predicted.append(label)
    log_scales = np.array([bag.log_scale for bag in factors], np.float32)
    by_draw = BagDraws(
        stride=stride,
        observed=np.where(has_proportion, training.proportions, training.label),
        log_likelihood=(np.concatenate(log_likelihood) + log_scales).reshape(*chosen.shape, -1),
        predicted=np.reshape(predicted, (*chosen.shape, -1)),
    )
    return positive / chosen.size, by_draw


def _sum_out_each(responses: Array, count: Array, layout: Layout) -> tuple[Array, Array]:
    """Sum out the labels under the first `count` rows of `responses`, which is (draws, rows).

    Return each row's label probability summed over those draws, and (draws, bags) log-likelihoods.
    """

    def add(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        marginal = sum_out(responses[index], layout)
        by_bag = marginal.count_log_likelihood.at[layout.row_bag].add(
            marginal.known_log_likelihood.astype(float)
        )
        return carry[0] + marginal.positive, carry[1].at[index].set(by_bag.astype(jnp.float32))

    blank = jnp.zeros((len(responses), len(layout.bag_start)), jnp.float32)
    return lax.fori_loop(0, count, add, (jnp.zeros(responses.shape[1], float), blank))
