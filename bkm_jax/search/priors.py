"""Fills in the parts of a `Prior` that the user left open.

Under the paper's vague prior δ² climbs into the thousands and most centres die, so ours holds K
near its target and the variance of f near a set value.
"""

from dataclasses import replace

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.prior import Prior
from bkm_jax.search.basis import Basis
from bkm_jax.search.request import MOST_ACTIVE, Request
from bkm_jax.search.space import Space

_MU = 100.0
# a, in units of the expected K.
_FIRMNESS = 10.0
# The variance of f, where it is not searched for.
_VARIANCE = 4.0
_SAMPLE = 1024
# G's leading eigenvalues grow with the number of centres. Searched ridges are stated for so many.
_RIDGE_CENTRES = 256


def with_count(request: Request, num_active: float, total: int) -> Prior:
    """Return the user's prior with a, b and μ filled in, for `num_active` centres of `total`."""
    prior = request.prior
    if not (prior.a or prior.b or prior.ceiling):
        # Large data would otherwise ask for ever more centres.
        target = request.num_active or max(MOST_ACTIVE, num_active)
        prior = replace(prior, ceiling=round(target + 1.5 * target**0.5))
    num_active = min(num_active, 0.9 * total)
    odds = (total - num_active) / num_active
    a = prior.a or (prior.b / odds if prior.b else _FIRMNESS * num_active)
    return replace(prior, a=a, b=prior.b or a * odds, mu=prior.mu or _MU)


def with_scale(prior: Prior, basis: Basis, ridge: float, amplitude: float) -> Prior:
    """Fill in ε and ν, so that f has the given smoothness and standard deviation."""
    epsilon = prior.epsilon or ridge * basis.unit * len(basis.spectrum) / _RIDGE_CENTRES
    nu = prior.nu or (prior.mu or _MU) * basis.delta2(epsilon, amplitude)
    return replace(prior, epsilon=epsilon, nu=nu)


def with_default_scale(
    prior: Prior, request: Request, training: Training, space: Space, width: float
) -> Prior:
    """Fill in ε and ν by a rule, for a model whose kernel width is not searched for."""
    if prior.nu is not None and prior.epsilon is not None:
        return prior
    total, size = training.num_instances, space.points.shape[0]
    num_active = min(request.expected_active(total), 0.9 * total)
    # A small ridge spreads the variance of f over as many directions as there are centres. A few
    # labels cannot settle so many, and f is then mostly noise from the prior.
    num_labels = max(len(training.bags), int(np.sum(training.known == 1)), total / 32)
    ridge = float(np.clip(256 / num_labels, 0.1, 30)) * request.smoothing

    # The Gram matrix of a few random centres, estimated on a sample of rows.
    count = int(np.clip(num_active, 1, min(_SAMPLE // 4, size)))
    points = space.points[np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False)]
    kernel = request.kernel
    columns = kernel.profile(kernel.pairs(points[:count], points), width).T.astype(float)
    columns -= columns.mean(axis=1, keepdims=True)
    # The centres' own rows, where a narrow kernel has all its weight, stand only for themselves.
    columns[:, count:] *= np.sqrt((total - count) / max(points.shape[0] - count, 1))
    spectrum = np.maximum(np.linalg.eigvalsh(columns @ columns.T), 0)
    epsilon = prior.epsilon or ridge * (spectrum.mean() if spectrum.mean() > 1e-12 else 1)
    # The prior variance of f is δ² / N for each direction of G that outweighs ε.
    directions = max(np.sum(spectrum / (spectrum + epsilon)) * num_active / count, 1)
    nu = prior.nu or (prior.mu or _MU) * _VARIANCE * total / directions
    return replace(prior, epsilon=float(epsilon), nu=float(nu))
