"""From the values of instances to the scores of their bags.

    score = n^p · (pooled value − centre + terms of the whole bag) + linear terms

Here n is the bag's size over a typical size. The linear terms are an intercept, log n and any
covariates. Arrays have a column for each row of coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from bkm_jax.model.types import AnyArray
from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, is_mean


class SizeScale(NamedTuple):
    """How the size of a bag enters its score."""

    typical: float
    """The mean size of the training bags under a sum, and otherwise their geometric mean size."""
    smallest: int
    largest: int
    is_sum: bool
    """A sum grows with any size. Otherwise nothing is extrapolated beyond the sizes seen."""

    @classmethod
    def of(cls, sizes: np.ndarray, is_sum: bool) -> "SizeScale":
        typical = sizes.mean() if is_sum else np.exp(np.log(sizes).mean())
        return cls(float(typical), int(sizes.min()), int(sizes.max()), is_sum)

    def __call__(self, sizes: AnyArray, covariates: np.ndarray | None = None) -> Any:
        """Return float32 columns: the factor on the intercept, log n, and then any covariates."""
        limits = (1, None) if self.is_sum else (self.smallest, self.largest)
        xp = sizes.__array_namespace__()
        relative = sizes.clip(*limits) / self.typical
        # Under a sum, every instance adds to the intercept.
        columns = xp.stack([relative ** int(self.is_sum), xp.log(relative)], axis=1).astype(
            np.float32
        )
        return columns if covariates is None else xp.hstack([columns, covariates])


def pool(values: np.ndarray, sharpness: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the (bags, columns) pooled values, and each instance's softmax share in its bag.

    A pooled value is log mean exp(sharpness · value) / sharpness.
    """
    starts = np.cumsum(sizes) - sizes
    if is_mean(sharpness):
        shares = np.repeat(1 / sizes, sizes).astype(values.dtype)[:, None]
        means = np.add.reduceat(values, starts, dtype=float) / sizes[:, None]
        return means, np.broadcast_to(shares, values.shape)
    sharpened = values * sharpness.astype(values.dtype)
    highest = np.maximum.reduceat(sharpened, starts)
    odds = np.exp(sharpened - np.repeat(highest, sizes, axis=0))
    totals = np.add.reduceat(odds, starts, dtype=float)
    pooled = (highest + np.log(totals / sizes[:, None])) / sharpness
    return pooled, odds / np.repeat(totals.astype(values.dtype), sizes, axis=0)


def size_factors(linear: AnyArray, coefficients: Coefficients) -> Any:
    """Return (bags, columns): n^p, given the columns of `SizeScale`."""
    logs = linear[:, 1:2] * coefficients.size_power[None]
    return logs.__array_namespace__().exp(logs)


def bag_scores(inner: AnyArray, linear: AnyArray, coefficients: Coefficients) -> Any:
    """Return (bags, columns) scores. `inner` is the bracket that n^p multiplies."""
    intercept, slope = coefficients.of_linear[None, :, 0], coefficients.of_linear[None, :, 1]
    scores = size_factors(linear, coefficients) * inner
    if linear.shape[1] > 2:
        scores += linear[:, 2:] @ coefficients.of_linear[:, NUM_LINEAR:].T
    return scores + linear[:, :1] * intercept + linear[:, 1:2] * slope


def log_noise(linear: AnyArray, coefficients: Coefficients) -> Any:
    """Return the log of the noise's scale, which is a power of the bag's size."""
    return coefficients.log_noise[None] + linear[:, 1:2] * coefficients.noise_power[None]


def label_scores(values: AnyArray, slope: AnyArray, coefficients: Coefficients) -> Any:
    """Return the log odds of known instance labels."""
    return values * slope[None] + coefficients.of_linear[None, :, 2]
