"""From the values of instances to the scores of their bags.

    score = n^p · (pooled value − centre + terms of the whole bag) + linear terms

Here n is the bag's size over a typical one. The linear terms are an intercept, log n and any
covariates. Arrays have a column for each row of coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, is_mean


class SizeScale(NamedTuple):
    """How the size of a bag enters its score."""

    typical: float
    smallest: int
    largest: int
    is_sum: bool
    """A sum grows with any size. Otherwise nothing is extrapolated beyond the sizes seen."""

    @classmethod
    def of(cls, sizes: np.ndarray, is_sum: bool) -> "SizeScale":
        typical = sizes.mean() if is_sum else np.exp(np.log(sizes).mean())
        return cls(float(typical), int(sizes.min()), int(sizes.max()), is_sum)

    def __call__(self, sizes: Any, covariates: Any = None) -> Any:
        """Return float32 columns: the factor on the intercept, log n, and then any covariates."""
        limits = (1, None) if self.is_sum else (self.smallest, self.largest)
        xp, relative = sizes.__array_namespace__(), sizes.clip(*limits) / self.typical
        own = xp.stack([relative ** int(self.is_sum), xp.log(relative)], axis=1).astype(np.float32)
        return own if covariates is None else xp.hstack([own, covariates])


def pool(values: np.ndarray, sharpness: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return log mean exp(sharpness · value) / sharpness by bag, and each instance's share."""
    starts = np.cumsum(sizes) - sizes
    if is_mean(sharpness):
        shares = np.repeat(1 / sizes, sizes).astype(values.dtype)[:, None]
        means = np.add.reduceat(values, starts, dtype=float) / sizes[:, None]
        return means, np.broadcast_to(shares, values.shape)
    sharp = values * sharpness.astype(values.dtype)
    highest = np.maximum.reduceat(sharp, starts)
    odds = np.exp(sharp - np.repeat(highest, sizes, axis=0))
    totals = np.add.reduceat(odds, starts, dtype=float)
    pooled = (highest + np.log(totals / sizes[:, None])) / sharpness
    return pooled, odds / np.repeat(totals.astype(values.dtype), sizes, axis=0)


def size_factors(linear: Any, coefficients: Coefficients) -> Any:
    """Return n^p."""
    logs = linear[:, 1:2] * coefficients.size_power[None]
    return logs.__array_namespace__().exp(logs)


def bag_scores(inner: Any, linear: Any, coefficients: Coefficients) -> Any:
    """Return the scores, given all that n^p multiplies and the columns of `SizeScale`."""
    intercept, slope = coefficients.of_linear[None, :, 0], coefficients.of_linear[None, :, 1]
    sized = size_factors(linear, coefficients) * inner
    if linear.shape[1] > 2:
        sized += linear[:, 2:] @ coefficients.of_linear[:, NUM_LINEAR:].T
    return sized + linear[:, :1] * intercept + linear[:, 1:2] * slope


def log_noise(linear: Any, coefficients: Coefficients) -> Any:
    """Return the log of the noise's scale, which is a power of the bag's size."""
    return coefficients.log_noise[None] + linear[:, 1:2] * coefficients.noise_power[None]


def label_scores(values: Any, slope: Any, coefficients: Coefficients) -> Any:
    """Return the log odds of known instance labels."""
    return values * slope[None] + coefficients.of_linear[None, :, 2]
