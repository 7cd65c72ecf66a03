"""Binary labels: a single label for two classes, or several independent labels for each bag."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.outcome import ScorePrior

# Separable classes would drive s up without end, and the chains would follow it slowly. Past the
# ceiling a larger s changes few probabilities.
LOG_ODDS_PRIOR = ScorePrior(
    scale=16.0,
    scale_ceiling=20.0,
    bag_amplitude=1.0,
    min_bag_eigenvalue=0.4,
    covariate_spread=2.0,
)


def skew_correction(variances: np.ndarray) -> np.ndarray:
    """Return a factor on the log odds at a mode, given the variances of draws around it.

    The true posterior is skewed away from the wrong label. A Gaussian at its mode is not, so its
    mean probability is too near one half. The factor √(1 + π/8 · variance) would restore the
    probability at the mode, which is overconfident. With π/16 it is about as confident as the
    chains are.
    """
    return (1 + np.pi / 16 * variances) ** 0.5


class Labels(NamedTuple):
    """Each score is the log odds of its own label. Targets are 0 and 1."""

    @property
    def prior(self) -> ScorePrior:
        return LOG_ODDS_PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.nan_to_num(truth)

    def log_likelihood(self, scores: AnyArray, targets: AnyArray, log_noise: AnyArray) -> AnyArray:
        return -scores.__array_namespace__().logaddexp(0, (1 - 2 * targets) * scores)

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = expit(scores)
        return targets - probabilities, probabilities * expit(-scores)

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores * skew_correction(deviations.var(axis=0)) + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return scores

    def simulate(
        self, scores: np.ndarray, log_noise: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.random(scores.shape) < expit(scores)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        probabilities = expit(predictions).mean(axis=0)
        true_label_probabilities = np.where(truth == 1, probabilities, 1 - probabilities)
        loss = np.average(-np.log(true_label_probabilities.clip(1e-15)), weights=weights)
        pairs = zip(truth.T == 1, probabilities.T, strict=True)
        aucs = [
            _auc(column[is_one], column[~is_one]) for is_one, column in pairs if np.ptp(1 * is_one)
        ]
        return ({"AUC": float(np.mean(aucs))} if aucs else {}) | {"log loss": float(loss)}


def _auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the ROC AUC. Importing `sklearn.metrics` for it would take a tenth of a small fit."""
    from scipy.stats import mannwhitneyu

    u_statistic = mannwhitneyu(positives, negatives, method="asymptotic").statistic
    return u_statistic / (len(positives) * len(negatives))
