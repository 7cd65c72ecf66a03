"""Classes that have an order, under a cumulative logit link."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from bkm_jax.outcomes.outcome import ScorePrior

_PRIOR = ScorePrior(
    scale=1.5, scale_ceiling=20.0, bag_amplitude=0.2, least_bag_variance=0.05, covariate_spread=1.0
)
# The standard deviation of the logistic distribution.
_SPREAD = math.pi / math.sqrt(3)
# This stands for the open ends of the first grade and the last.
_FAR = 1e4
# An instance counts as positive for the grades above a cut that has this share of bags below it.
_LEAST_BELOW = 0.2
# Expected grades are spread out by at most this factor, however little the model explains.
_MOST_STRETCH = 2.0


class Grades(NamedTuple):
    """A grade is the interval in which the score falls, after logistic noise is added to it.

    The cuts between the grades are the normal quantiles of their frequencies. The intercept and
    the noise are sampled, which shifts and stretches all the cuts together.
    """

    cuts: Any
    """(grades + 1,) from far below to far above."""

    @classmethod
    def of(cls, grades: np.ndarray, weights: np.ndarray, num_grades: int) -> "Grades":
        counts = np.bincount(grades, weights, num_grades) + 0.5
        return cls(np.array([-_FAR, *ndtri(np.cumsum(counts)[:-1] / counts.sum()), _FAR], "f4"))

    @property
    def prior(self) -> ScorePrior:
        return _PRIOR

    @property
    def first_positive(self) -> int:
        """The lowest grade whose bags are taken to hold positive instances."""
        return min(int(np.searchsorted(self.cuts, ndtri(_LEAST_BELOW))), len(self.cuts) - 2)

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the cuts below and above each bag's grade."""
        return self.cuts[truth.astype(int) + np.arange(2)[None]]

    def log_likelihood(self, scores: Any, targets: Any, log_noise: Any) -> Any:
        xp = scores.__array_namespace__()
        # The floor is for bags of padding, whose two cuts are the same.
        width = xp.maximum(targets[:, 1:] - targets[:, :1], 1e-6) * steepness(log_noise)
        low, high = (
            (cut - scores) * steepness(log_noise) for cut in (targets[:, :1], targets[:, 1:])
        )
        return xp.log(-xp.expm1(-width)) - xp.logaddexp(0, low) - xp.logaddexp(0, -high)

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        steep = steepness(log_noise)
        own, below = (expit((cuts - scores) * steep) for cuts in (targets, self.cuts[None]))
        slopes = below[:, 1:] + below[:, :-1] - 1
        information = np.sum(np.diff(below) * slopes**2, axis=1, keepdims=True)
        return steep * (own.sum(axis=1, keepdims=True) - 1), steep**2 * information

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return scores

    def log_odds(self, scores: Any, log_noise: Any) -> Any:
        """Return the log odds of each grade, on the last axis, which had a length of one."""
        xp = scores.__array_namespace__()
        above = (scores - self.cuts[None, None]) * steepness(log_noise)
        gaps = xp.log(-xp.expm1(-np.diff(self.cuts)[None, None] * steepness(log_noise)))
        at_least, under = -xp.logaddexp(0, -above), -xp.logaddexp(0, above)
        own = gaps + at_least[..., :-1] + under[..., 1:]
        return own - xp.logaddexp(under[..., :-1], at_least[..., 1:])

    def decide(self, probabilities: np.ndarray, correlation: float) -> np.ndarray:
        """Return a grade for each row of probabilities, so as to maximise the quadratic kappa.

        Expected grades huddle around the mean, by their `correlation` with the true ones. Kappa is
        highest if they are spread out as widely as those, and then rounded.
        """
        grades = np.arange(len(self.cuts) - 1)
        mean, stretch = np.diff(ndtr(self.cuts)) @ grades, 1 / max(1 / _MOST_STRETCH, correlation)
        spread = mean + stretch * (probabilities @ grades - mean)
        return np.rint(spread).astype(int).clip(0, grades[-1])

    def simulate(
        self, scores: np.ndarray, log_noise: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        noisy = scores + rng.logistic(size=scores.shape) / steepness(log_noise)
        return np.searchsorted(self.cuts[1:-1], noisy).astype(np.int8)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        with np.errstate(invalid="ignore"):
            correlation = np.corrcoef(predictions.mean(axis=0)[:, 0], truth[:, 0])[0, 1]
        return {"correlation": float(np.nan_to_num(correlation))}


def steepness(log_noise: Any) -> Any:
    """Return the log odds for each unit of the score."""
    return _SPREAD * log_noise.__array_namespace__().exp(-log_noise)
