"""Settings scaled to the data: features, kernel width, prior and effort."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import pdist

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.sampler.chains import Schedule
from bkm_jax.sampler.problem import Effort, Scaling
from bkm_jax.sampler.shapes import round_up

# The default prior. With the paper's vague one δ² climbs into the thousands and most centres
# die, so this one holds K near its target and the variance of f near _AMPLITUDE.
_AMPLITUDE = 4.0
_MU = 100.0
_FIRMNESS = 10.0
"""a, in units of the expected K."""
_MOST_ACTIVE = 200

_SAMPLE = 1024
_BLOCK = 65536


def feature_scaling(
    mean: np.ndarray, variance: np.ndarray, kernel: Kernel, standardize: bool
) -> Scaling:
    """Return the scaling of the features for a kernel of unit width."""
    # Centring changes no distance, and keeps float32 from losing them under a large offset.
    offset = mean if standardize or kernel.stationary else np.zeros_like(mean)
    if not standardize:
        return Scaling(offset, np.ones_like(mean))
    return Scaling(offset, np.sqrt(np.where(variance > 0, variance, 1)))


def moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and variance (exactly 0 if constant), without copying them all."""
    mean = features.mean(axis=0, dtype=np.float64)
    blocks = (features[start : start + _BLOCK] for start in range(0, len(features), _BLOCK))
    squares = sum(np.sum((block - mean) ** 2, axis=0) for block in blocks)
    return mean, np.where(features.max(axis=0) > features.min(axis=0), squares / len(features), 0)


def median_width(features: np.ndarray, scaling: Scaling) -> float:
    """Return the median squared distance between instances that differ."""
    distances = pdist(scaling(features[_sample(len(features), _SAMPLE // 2)]), "sqeuclidean")
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def with_width(scaling: Scaling, width: Any) -> Scaling:
    """Fold the kernel width σ, one number or one a feature, into a scaling."""
    return scaling._replace(scale=scaling.scale * np.sqrt(width))


def expected_active(num_instances: int, prior: Prior, num_active: int | None) -> float:
    """Return the number of centres that the prior is to expect."""
    if prior.a is not None and prior.b is not None:
        # Rounded, so that a fitted `prior_` gives back the number it was made from.
        return max(round(num_instances * prior.a / (prior.a + prior.b), 9), 1e-9)
    if num_active is not None:
        return min(num_active, 0.9 * num_instances)
    return min(_MOST_ACTIVE, max(60, 0.7 * num_instances**0.5), num_instances / 2)


def with_ceiling(prior: Prior, num_active: int | None) -> Prior:
    """Give a prior on K that is ours to derive a soft limit, a little above its target."""
    if prior.a or prior.b or prior.ceiling:
        return prior
    target = num_active or _MOST_ACTIVE
    return replace(prior, ceiling=round(target + 1.5 * target**0.5))


def choose_ridge(num_instances: int, num_labels: int) -> float:
    """Return ε, in units of a kernel column's squared deviation from its mean.

    A small ridge spreads the variance of f over as many directions as there are centres. A few
    labels cannot settle so many, and f is then mostly noise from the prior.
    """
    return float(np.clip(256 / max(num_labels, num_instances / 32), 0.1, 30))


def complete_prior(
    prior: Prior,
    num_active: float,
    total: int,
    features: np.ndarray,
    scaling: Scaling,
    kernel: Kernel,
    ridge: float,
) -> Prior:
    """Fill in the hyperparameters left as None, for `total` instances like `features`."""
    num_active = min(num_active, 0.9 * total)
    odds = (total - num_active) / num_active
    a = prior.a or (prior.b / odds if prior.b else _FIRMNESS * num_active)
    prior = replace(prior, a=a, b=prior.b or a * odds, mu=prior.mu or _MU)
    if prior.nu is not None and prior.epsilon is not None:
        return prior

    # The Gram matrix of a few random centres, estimated on a sample of rows.
    count = int(np.clip(num_active, 1, _SAMPLE // 4))
    rows = np.resize(_sample(len(features), _SAMPLE), _SAMPLE)
    points = scaling(features[rows]).astype(np.float32)
    columns = np.asarray(_columns(kernel, points), np.float64)[:count, : len(features)]
    if not np.isfinite(columns).all():
        raise ValueError(
            "The kernel gives NaN or inf on these features. Set standardize=True, or use a "
            "larger kernel_width or a bounded kernel."
        )
    columns -= columns.mean(axis=1, keepdims=True)
    # The centres' own rows, where a narrow kernel has all its weight, stand only for themselves.
    columns[:, count:] *= np.sqrt((total - count) / max(columns.shape[1] - count, 1))
    spectrum = np.maximum(np.linalg.eigvalsh(columns @ columns.T), 0)
    epsilon = prior.epsilon or ridge * (spectrum.mean() if spectrum.mean() > 1e-12 else 1)
    # The prior variance of f is δ² / N for each direction of G that outweighs ε.
    directions = max(np.sum(spectrum / (spectrum + epsilon)) * num_active / count, 1)
    nu = prior.nu or (prior.mu or _MU) * _AMPLITUDE * total / directions
    return replace(prior, epsilon=float(epsilon), nu=float(nu))


def choose_effort(num_instances: int, num_active: float, pool_size: int | None) -> Effort:
    """Size the pool and the sweep for the expected number of centres."""
    # A small pool leaves room only for small refills, whatever the prior expects.
    num_active = min(num_active, 5 / 8 * (pool_size or np.inf))
    # Sizes are rounded so that the folds of a cross-validation agree on them.
    target = 200 if 128 < num_active <= 200 else round_up(int(num_active), minimum=16, steps=2)
    refill_size = min(max(target // 2, 16), 100)
    if pool_size is None:
        pool_size = -(-(target + refill_size + target // 10) // 16) * 16
    # More cycles for each refill give more effective samples a second. With a large pool they
    # are held to two, which keeps a sweep of 200 births within three times its bare products.
    num_refills, num_cycles = (2, 2) if target >= 200 else (1, 4)
    return Effort(pool_size, min(refill_size, pool_size), num_refills, num_cycles)


def choose_schedule(
    num_instances: int, num_warmup: int | None, num_samples: int | None, thinning: int
) -> Schedule:
    """Fill in the sweep counts left as None, with fewer sweeps for more data."""
    sweeps = 240 if num_instances <= 4096 else 160
    return Schedule(
        sweeps // 4 if num_warmup is None else num_warmup,
        sweeps - sweeps // 4 if num_samples is None else num_samples,
        thinning,
    )


def _sample(total: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(total, min(total, size), replace=False)


@partial(jax.jit, static_argnums=0)
def _columns(kernel: Kernel, points: jax.Array) -> jax.Array:
    return kernel(points[: _SAMPLE // 4], points)
