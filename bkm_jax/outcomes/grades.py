"""Classes that have an order, under a cumulative logit link."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.outcome import ScorePrior

_PRIOR = ScorePrior(
    scale=1.5, scale_ceiling=20.0, bag_amplitude=0.2, min_bag_eigenvalue=0.05, covariate_spread=1.0
)
# The standard deviation of the standard logistic distribution.
_LOGISTIC_STD = math.pi / math.sqrt(3)
# In units of the score. It stands for infinity at the open ends of the first and last grades.
_OUTER_CUT = 1e4
# A grade counts as holding positive instances if at least this share of the bags lies below it, so
# that the link has enough negative bags to learn from.
_MIN_NEGATIVE_SHARE = 0.2
# The largest factor by which `decide` stretches expected grades, lest it magnify mere noise.
_MAX_STRETCH = 2.0


class Grades(NamedTuple):
    """A grade is the interval in which the score falls, after logistic noise is added to it.

    The cuts between the grades are the normal quantiles of their frequencies. The intercept and
    the noise are sampled, which shifts and stretches all the cuts together.
    """

    cuts: np.ndarray
    """(grades + 1,) ascending. The first and the last stand for −∞ and ∞."""

    @classmethod
    def of(cls, grades: np.ndarray, weights: np.ndarray, num_grades: int) -> "Grades":
        """Place the cuts by the grades' weighted counts, with half a bag added to each count."""
        counts = np.bincount(grades, weights, num_grades) + 0.5
        inner_cuts = ndtri(np.cumsum(counts)[:-1] / counts.sum())
        return cls(np.array([-_OUTER_CUT, *inner_cuts, _OUTER_CUT], "f4"))

    @property
    def prior(self) -> ScorePrior:
        return _PRIOR

    @property
    def first_positive(self) -> int:
        """The lowest grade whose bags are taken to hold positive instances."""
        return min(int(np.searchsorted(self.cuts, ndtri(_MIN_NEGATIVE_SHARE))), len(self.cuts) - 2)

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (bags, 2): the cuts below and above each bag's grade."""
        return self.cuts[truth.astype(int) + np.arange(2)[None]]

    def log_likelihood(self, scores: AnyArray, targets: AnyArray, log_noise: AnyArray) -> AnyArray:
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
        gain = steepness(log_noise)
        below_targets, below_cuts = (
            expit((cuts - scores) * gain) for cuts in (targets, self.cuts[None])
        )
        slopes = below_cuts[:, 1:] + below_cuts[:, :-1] - 1
        information = np.sum(np.diff(below_cuts) * slopes**2, axis=1, keepdims=True)
        return gain * (below_targets.sum(axis=1, keepdims=True) - 1), gain**2 * information

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return scores

    def log_odds(self, scores: AnyArray, log_noise: AnyArray) -> Any:
        """Return (draws, bags, grades) log odds, given (draws, bags, 1) scores and log noise."""
        xp = scores.__array_namespace__()
        log_odds_above = (scores - self.cuts[None, None]) * steepness(log_noise)
        log_gaps = xp.log(-xp.expm1(-np.diff(self.cuts)[None, None] * steepness(log_noise)))
        log_at_least, log_below = (
            -xp.logaddexp(0, -log_odds_above),
            -xp.logaddexp(0, log_odds_above),
        )
        log_probabilities = log_gaps + log_at_least[..., :-1] + log_below[..., 1:]
        return log_probabilities - xp.logaddexp(log_below[..., :-1], log_at_least[..., 1:])

    def decide(self, probabilities: np.ndarray, correlation: float) -> np.ndarray:
        """Return a grade for each row of probabilities, so as to maximise the quadratic kappa.

        Expected grades shrink towards the mean by their `correlation` with the true grades. Kappa
        is highest if they are stretched to the spread of the true grades, and then rounded.
        """
        grades = np.arange(len(self.cuts) - 1)
        mean, stretch = np.diff(ndtr(self.cuts)) @ grades, 1 / max(1 / _MAX_STRETCH, correlation)
        stretched = mean + stretch * (probabilities @ grades - mean)
        return np.rint(stretched).astype(int).clip(0, grades[-1])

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


def steepness(log_noise: AnyArray) -> Any:
    """Return the log odds per unit of score, under noise of standard deviation exp(log_noise)."""
    return _LOGISTIC_STD * log_noise.__array_namespace__().exp(-log_noise)
