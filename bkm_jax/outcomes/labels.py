"""Labels of yes or no: one for two classes, or several for each bag."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from bkm_jax.outcomes.outcome import ScorePrior

# Separable classes would drive s up without end, and the chains would follow it slowly. Past the
# ceiling a larger s changes few probabilities.
LOG_ODDS_PRIOR = ScorePrior(
    scale=16.0,
    scale_ceiling=20.0,
    bag_amplitude=1.0,
    least_bag_variance=0.4,
    covariate_spread=2.0,
)


def widening(variances: np.ndarray) -> np.ndarray:
    """Return a factor on the log odds at a mode, given the variances of draws around it.

    The true posterior is skewed away from the wrong label, and a Gaussian at its mode is not, so
    its mean probability is too near a half. With π/8 here it would be the mode's own, which is too
    sure. Half of that is about as sure as chains are.
    """
    return (1 + np.pi / 16 * variances) ** 0.5


class Labels(NamedTuple):
    """Each score is the log odds of its own label. Targets are 0 and 1."""

    @property
    def prior(self) -> ScorePrior:
        return LOG_ODDS_PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.nan_to_num(truth)

    def log_likelihood(self, scores: Any, targets: Any, log_noise: Any) -> Any:
        return -scores.__array_namespace__().logaddexp(0, (1 - 2 * targets) * scores)

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = expit(scores)
        return targets - probabilities, probabilities * expit(-scores)

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores * widening(deviations.var(axis=0)) + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return scores

    def simulate(
        self, scores: np.ndarray, log_noise: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.random(scores.shape) < expit(scores)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        from sklearn.metrics import roc_auc_score

        probabilities = expit(predictions).mean(axis=0)
        of_truth = np.where(truth == 1, probabilities, 1 - probabilities)
        loss = np.average(-np.log(of_truth.clip(1e-15)), weights=weights)
        varied = np.flatnonzero(np.ptp(truth, axis=0))
        aucs = [roc_auc_score(truth[:, label], probabilities[:, label]) for label in varied]
        return ({"AUC": float(np.mean(aucs))} if aucs else {}) | {"log loss": float(loss)}
