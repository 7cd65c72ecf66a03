"""What the pooled model needs to know of a kind of label."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class ScorePrior(NamedTuple):
    """The sizes that an outcome expects of its scores, in their own units."""

    scale: float
    """The median of s, the spread of the instances' values, before its ceiling acts."""
    scale_ceiling: float
    """The value that s approaches and never passes."""
    bag_amplitude: float
    """The median spread of the kernel on whole bags."""
    least_bag_variance: float
    """The least eigenvalue of the bags' kernel matrix whose direction such labels can detect."""
    covariate_spread: float
    """The prior spread of the effect of a category, or of one standard deviation of a number."""


class Outcome(Protocol):
    """The distribution of a bag's label given its scores.

    `scores` are (bags, outputs), with an output for each class or label. `log_noise` is so too,
    and matters only to numbers and grades.
    """

    @property
    def prior(self) -> ScorePrior: ...

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return a row for each bag: its label, in the form that the likelihood takes."""

    def log_likelihood(self, scores: Any, targets: Any, log_noise: Any) -> Any:
        """Return (bags, outputs) terms, or (bags, 1). It takes NumPy's arrays and JAX's."""

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-likelihood's slope in each score, and its expected curvature."""

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return (draws, bags, outputs) scores, from those at a mode and deviations of mean 0."""

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Turn (draws, bags, outputs) scores into log odds, or into the user's numbers."""

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        """Score (draws, bags, outputs) predictions against the labels, by the usual metrics."""
