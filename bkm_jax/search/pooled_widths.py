"""A kernel width for each feature, for the pooled model."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.settings import moments
from bkm_jax.model.spec import ModelSpec
from bkm_jax.pooled.start import BagLabels, find_modes
from bkm_jax.search.widths import learn_widths

# The widths are learned on about so many instances, with so many kernel centres.
_INSTANCES, _CENTRES = 2**12, 64
# They start from this multiple of the mean squared distance.
_WIDTH = 0.5
# The variance of f, and the number of directions over which that is spread.
_VARIANCE, _DIRECTIONS = 4.0, 16


def with_learned_widths(
    spec: ModelSpec, bags: BagArray, labels: BagLabels, seed: int, used: np.ndarray
) -> ModelSpec:
    """Return the request with widths that the marked bags favour, after a first fit to those."""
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

    rows = np.sort(np.random.default_rng(seed).permutation(len(chances))[:_INSTANCES])
    [view], features = model.basis.views, bags.features[rows]
    points = view(features) / np.float32(np.sqrt(_WIDTH))
    centres = model.basis.columns[0].centres[:_CENTRES] / np.float32(np.sqrt(_WIDTH))
    columns = spec.kernel.profile(spec.kernel.pairs(centres, points))
    prior = (
        len(rows) * float(columns.var(axis=0).mean()) + 1e-6,
        _VARIANCE * len(rows) / _DIRECTIONS,
        4.0,
    )
    factors = learn_widths(spec.kernel, centres, points, chances[rows].T, prior, seed)
    variances = moments(view.ranks(features) if view.ranks else features)[1]
    distance = 2 * (np.count_nonzero(variances) if standardize is True else variances.sum())
    return replace(spec, kernel_width=_WIDTH * (distance or 1.0) * factors)
