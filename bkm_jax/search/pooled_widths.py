"""A kernel width for each feature, for the pooled model."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.settings import moments
from bkm_jax.model.spec import ModelSpec
from bkm_jax.pooled.start import BagLabels, find_modes
from bkm_jax.search.widths import learn_widths

# Instances on which the widths are learned. The time of each gradient step grows with them.
_NUM_INSTANCES = 2**12
# Kernel centres with which the widths are learned. More allow a finer f, and take longer.
_NUM_CENTRES = 64
# The width that learning starts from, as a multiple of the mean squared distance.
_START_WIDTH = 0.5
# The prior variance of f, on the probit scale. It lets Φ(f) come near both 0 and 1.
_RESPONSE_VARIANCE = 4.0
# Directions over which that variance is taken to be spread: δ² = variance · N / directions.
_NUM_DIRECTIONS = 16
# The intercept's prior variance, which is the square of the default `Prior.intercept_scale`.
_INTERCEPT_VARIANCE = 4.0


def with_learned_widths(
    spec: ModelSpec, bags: BagArray, labels: BagLabels, seed: int, used: np.ndarray
) -> ModelSpec:
    """Return `spec` with a kernel width for each feature, learned on the bags that `used` marks.

    A first fit gives each instance a probability of being positive, which the widths are fitted to.
    """
    standardize = True if spec.is_open("standardize") else spec.standardize
    spec = replace(spec, standardize=standardize, kernel_width="auto")
    bags, labels = bags.select(used), labels.select(used, bags.sizes)
    model, target, _ = find_modes(spec, bags, labels, seed, refits=False)
    assert model.link and labels.positives is not None
    values = target.design.values(target.coefficients(model.position).of_functions)
    values = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12)
    chances = expit(model.link.given_positive_bag(values, bags.sizes))
    chances *= np.repeat(np.nan_to_num(labels.positives, nan=0.5), bags.sizes, axis=0)
    chances = np.where(labels.known < 0, chances, labels.known)

    rows = np.sort(np.random.default_rng(seed).permutation(len(chances))[:_NUM_INSTANCES])
    [view] = model.basis.views
    features = bags.features[rows]
    points = view(features) / np.float32(np.sqrt(_START_WIDTH))
    centres = model.basis.columns[0].centres[:_NUM_CENTRES] / np.float32(np.sqrt(_START_WIDTH))
    columns = spec.kernel.profile(spec.kernel.pairs(centres, points))
    epsilon = len(rows) * float(columns.var(axis=0).mean()) + 1e-6
    delta2 = _RESPONSE_VARIANCE * len(rows) / _NUM_DIRECTIONS
    prior = epsilon, delta2, _INTERCEPT_VARIANCE
    factors = learn_widths(spec.kernel, centres, points, chances[rows].T, prior, seed)
    variances = moments(view.ranks(features) if view.ranks else features)[1]
    mean_square = 2 * (np.count_nonzero(variances) if standardize is True else variances.sum())
    return replace(spec, kernel_width=_START_WIDTH * (mean_square or 1.0) * factors)
