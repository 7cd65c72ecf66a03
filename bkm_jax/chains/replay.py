"""Goes over the kept draws again, for what they say of the training labels."""

from typing import NamedTuple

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

# Draws are skipped to keep within so many values for instances, and for bags, which are stored.
_INSTANCE_CELLS, _BAG_CELLS = 2**25, 2**22
_LEAST_DRAWS = 200
# The values of f that are held at a time.
_GROUP_CELLS = 2**22


class Replay(NamedTuple):
    """What the draws say of the training data."""

    positive: np.ndarray
    """Each instance's probability of being positive, given its bag's label."""
    bags: BagDraws


def replay(model: PaperPosterior, num_chains: int, training: Training, hurry: bool) -> Replay:
    """Sum out the labels under each draw, or under evenly spaced ones if there are very many."""
    bags, settings = training.bags, model.settings
    cells = max(bags.num_instances / _INSTANCE_CELLS, len(bags) / _BAG_CELLS)
    most = max(1 / cells, _LEAST_DRAWS) / (8 if hurry else 1)
    stride = int(np.ceil(len(model.draws) / most))
    chosen = np.arange(len(model.draws)).reshape(num_chains, -1)[:, ::stride]
    evidence, features = training.evidence(settings.supervision), settings.rank(bags.features)
    layout, size = make_layout(evidence), bags.num_instances
    group = int(np.clip(_GROUP_CELLS // len(layout.known), 8, 256))

    some = model.draws.take(chosen.ravel()[:: max(chosen.size // 32, 1)])
    shares = model.pooling.weights(some.mean(settings, features), bags)
    is_share, rng = np.isfinite(training.proportions), np.random.default_rng(0)
    positive, log_likelihood, predicted = np.zeros(size), [], []
    for members in np.split(chosen.ravel(), range(group, chosen.size, group)):
        f, count = np.zeros((group, len(layout.known)), np.float32), len(members)
        for rows, values in model.draws.take(members).responses(settings, features):
            f[:count, :size][:, rows] = values
        with numerics():
            total, by_bag = ONE_DEVICE.compile(_sum_out_each)(f, np.int32(count), layout)
            positive += np.asarray(total)[:size]
            log_likelihood.append(np.asarray(by_bag)[:count, : len(bags)])
        for chance in ndtr(f[:count, :size]):
            odds = model.pooling.log_odds(bags.sum(shares * chance), bags.sizes)
            label = rng.random(len(bags)) < expit(odds)
            if is_share.any():
                share = bags.sum(rng.random(size) < chance) / np.maximum(bags.sizes, 1)
                label = np.where(is_share, share, label).astype(np.float32)
            predicted.append(label)
    scales = np.array([bag.log_scale for bag in evidence], np.float32)
    by_draw = BagDraws(
        stride=stride,
        observed=np.where(is_share, training.proportions, training.label),
        log_likelihood=(np.concatenate(log_likelihood) + scales).reshape(*chosen.shape, -1),
        predicted=np.reshape(predicted, (*chosen.shape, -1)),
    )
    return Replay(positive / chosen.size, by_draw)


def _sum_out_each(responses: Array, count: Array, layout: Layout) -> tuple[Array, Array]:
    """Return the sum of the first `count` draws' label probabilities, and each bag's likelihood."""

    def add(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        marginal = sum_out(responses[index], layout)
        by_bag = marginal.of_counts.at[layout.row_bag].add(marginal.of_known.astype(float))
        return carry[0] + marginal.positive, carry[1].at[index].set(by_bag.astype(jnp.float32))

    blank = jnp.zeros((len(responses), len(layout.bag_start)), jnp.float32)
    return lax.fori_loop(0, count, add, (jnp.zeros(responses.shape[1], float), blank))
