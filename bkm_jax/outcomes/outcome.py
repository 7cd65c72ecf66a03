"""The interface through which the pooled model sees a kind of label."""

from typing import NamedTuple, Protocol

import numpy as np

from bkm_jax.model.types import AnyArray


class ScorePrior(NamedTuple):
    """The parts of the prior that depend on the outcome, in units of its score."""

    scale: float
    """The median of s, the standard deviation of instance values, before its ceiling applies."""
    scale_ceiling: float
    """The value that s approaches and never passes."""
    bag_amplitude: float
    """The median amplitude of the bag kernel, before the same ceiling applies."""
    min_bag_eigenvalue: float
    """Directions of the bag kernel with a smaller eigenvalue are dropped, as too weak to detect."""
    covariate_spread: float
    """The prior standard deviation of the effect of a category, or of a standardised number."""
    size_slope_spread: float = 1.0
    """The prior standard deviation of the slope on the log of a bag's size."""
    max_effective_functions: float = np.inf
    """If f's prior variance is spread over more basis functions than this, the leading ones are
    given more of it. `Spectrum.steepened` says how they are counted."""


class Outcome(Protocol):
    """The distribution of a bag's label given its scores.

    `scores` are (bags, outputs), with an output for each class or label. `log_noise`, the log of
    the noise's scale, has the same shape and matters only to numbers and grades.
    """

    @property
    def prior(self) -> ScorePrior: ...

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return a row for each bag: its label, in the form that the likelihood takes."""

    def log_likelihood(self, scores: AnyArray, targets: AnyArray, log_noise: AnyArray) -> AnyArray:
        """Return (bags, outputs) terms, or (bags, 1) for classes, in NumPy or in JAX."""

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-likelihood's slope in each score, and its expected curvature."""

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return (draws, bags, outputs) scores, given the mode's and deviations of mean 0."""

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Turn (draws, bags, outputs) scores into log odds, or into the outcome's numbers."""

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        """Score (draws, bags, outputs) predictions against the labels, by the usual metrics."""
