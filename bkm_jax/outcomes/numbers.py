"""A number for each bag, measured with heavy-tailed noise."""

import math
from typing import NamedTuple

import numpy as np

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.outcome import ScorePrior

DEGREES_OF_FREEDOM = 20
"""The degrees of freedom of Student's t, under which an outlier hardly pulls the fit. With far
fewer, light-tailed noise, as of ratings, would be attributed to the bag kernel, which is normal."""
STD_OF_T = math.sqrt(DEGREES_OF_FREEDOM / (DEGREES_OF_FREEDOM - 2))
"""The standard deviation of that distribution at unit scale."""

_LOG_NORMALISER = (
    math.lgamma((DEGREES_OF_FREEDOM + 1) / 2)
    - math.lgamma(DEGREES_OF_FREEDOM / 2)
    - math.log(DEGREES_OF_FREEDOM * math.pi) / 2
)
_PRIOR = ScorePrior(
    scale=1.5,
    scale_ceiling=20.0,
    bag_amplitude=0.2,
    min_bag_eigenvalue=0.02,
    covariate_spread=1.0,
    # The slope can be small, since numbers that grow with a bag's size are pooled by a sum.
    size_slope_spread=0.2,
    # Embedded sentences vary along about 140 functions. With no limit, a fit follows their noise.
    max_effective_functions=48,
)
# When the units are chosen, outliers are clipped to fences around the range between these
# quantiles.
_CENTRAL_QUANTILES = (0.1, 0.9)
# The distance of each fence from that range, in multiples of its length.
_FENCE = 2
# The smallest unit, as a share of the numbers' standard deviation. Sums that are proportional to
# the bags' sizes would otherwise get a unit of 0.
_MIN_UNIT = 1e-3


class Numbers(NamedTuple):
    """A bag's number is `offset` + `unit` · score + noise. Targets are in units of the score."""

    offset: float
    unit: float
    is_sum: bool
    """Whether the numbers add up over instances, so that `offset` counts once per instance."""

    @classmethod
    def of(cls, values: np.ndarray, sizes: np.ndarray, is_sum: bool) -> "Numbers":
        """Choose units in which the numbers, outliers aside, have a spread of about 1."""
        counts = sizes if is_sum else np.ones(len(sizes))
        rates = values / counts
        low, high = np.quantile(rates, _CENTRAL_QUANTILES, method="nearest")
        if high > low:
            rates = rates.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))
        offset = np.average(rates, weights=counts)
        unit = max(np.std((rates - offset) * counts), _MIN_UNIT * np.std(rates * counts))
        return cls(float(offset), float(unit), is_sum)

    @property
    def prior(self) -> ScorePrior:
        return _PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the (bags, 1) scores that would give these numbers."""
        return (truth - self._origin(sizes)) / self.unit

    def noise_scale(self, deviation: float) -> float:
        """Convert the noise's standard deviation in the user's units to a t scale in scores."""
        return deviation / (STD_OF_T * self.unit)

    def log_likelihood(self, scores: AnyArray, targets: AnyArray, log_noise: AnyArray) -> AnyArray:
        xp = scores.__array_namespace__()
        errors = (targets - scores) * xp.exp(-log_noise)
        return (
            _LOG_NORMALISER
            - log_noise
            - (DEGREES_OF_FREEDOM + 1) / 2 * xp.log1p(errors**2 / DEGREES_OF_FREEDOM)
        )

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        errors, variance = targets - scores, np.exp(2 * log_noise)
        slope = (DEGREES_OF_FREEDOM + 1) * errors / (DEGREES_OF_FREEDOM * variance + errors**2)
        return slope, (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + 3) / variance

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._origin(sizes) + self.unit * scores.astype(float)

    def simulate(
        self, scores: np.ndarray, log_noise: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        noise = np.exp(log_noise) * rng.standard_t(DEGREES_OF_FREEDOM, scores.shape)
        return self.predict(scores + noise, sizes).astype(np.float32)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        error = np.average((predictions.mean(axis=0) - truth) ** 2, weights=weights)
        variance = np.average((truth - np.average(truth, weights=weights)) ** 2, weights=weights)
        return {"R²": float(1 - error / variance)}

    def _origin(self, sizes: np.ndarray) -> np.ndarray:
        """Return (bags, 1): the number that a score of 0 stands for."""
        return self.offset * np.where(self.is_sum, sizes, 1)[:, None]
