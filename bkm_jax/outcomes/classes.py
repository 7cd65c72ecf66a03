"""Classes that exclude one another."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.labels import LOG_ODDS_PRIOR, skew_correction
from bkm_jax.outcomes.outcome import ScorePrior


class Classes(NamedTuple):
    """The probabilities are the softmax of the scores. Each row of targets has a single 1."""

    @property
    def prior(self) -> ScorePrior:
        return LOG_ODDS_PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return truth

    def log_likelihood(self, scores: AnyArray, targets: AnyArray, log_noise: AnyArray) -> AnyArray:
        xp = scores.__array_namespace__()
        scores = scores - xp.max(scores, axis=1, keepdims=True)
        normaliser = xp.log(xp.sum(xp.exp(scores), axis=1, keepdims=True))
        return xp.sum(targets * scores, axis=1, keepdims=True) - normaliser

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = softmax(scores, axis=1)
        return targets - probabilities, probabilities * (1 - probabilities)

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        # Log odds are a difference of two scores, so they have about twice the variance.
        variances = 2 * deviations.var(axis=0).mean(axis=1, keepdims=True)
        return scores * skew_correction(variances) + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return against_the_rest(scores)

    def simulate(
        self, scores: np.ndarray, log_noise: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        noisy = scores + rng.gumbel(size=scores.shape)
        return noisy == noisy.max(axis=2, keepdims=True)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        probabilities, classes = expit(predictions).mean(axis=0), truth.argmax(axis=1)
        losses = -np.log(probabilities[np.arange(len(truth)), classes].clip(1e-15))
        return {
            "accuracy": float(np.mean(probabilities.argmax(axis=1) == classes)),
            "log loss": float(np.average(losses, weights=weights[:, 0])),
        }


def against_the_rest(scores: np.ndarray) -> np.ndarray:
    """Return the log odds of each class under the softmax over the last axis."""
    scores = (scores - scores.max(axis=-1, keepdims=True)).clip(-700).astype(float)
    odds, is_top = np.exp(scores), scores.argmax(axis=-1)[..., None] == np.arange(scores.shape[-1])
    # Subtracting the likeliest class from the whole sum would leave only rounding error.
    sum_below_top = np.sum(odds, axis=-1, keepdims=True, where=~is_top)
    return scores - np.log(np.where(is_top, sum_below_top, 1 + sum_below_top - odds))
