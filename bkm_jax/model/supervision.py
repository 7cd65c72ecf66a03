"""What a positive bag says about its instances (paper §3).

Every kind of supervision comes down to `Evidence`: labels known for some instances, and a
log-weight on the count of positives in each bag. The sampler sees nothing else.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, xlog1py, xlogy

from bkm_jax.model.checks import check_count, check_fraction, check_positive

UNKNOWN = -1


@dataclass(frozen=True)
class Constraints:
    """Each positive bag holds at least so many positive and negative instances (§3.1).

    Parameters
    ----------
    min_positive
        n₊. The default of 1 is classical multiple-instance learning.
    min_negative
        n₋.
    min_positive_fraction
        n₊ as a share of the bag, rounded up. The larger of this and `min_positive` holds.

    Examples
    --------
    >>> Constraints(min_positive_fraction=0.25).required_positives(10)
    3
    """

    min_positive: int = 1
    min_negative: int = 0
    min_positive_fraction: float | None = None

    def __post_init__(self) -> None:
        check_count("min_positive", self.min_positive)
        check_count("min_negative", self.min_negative)
        if self.min_positive_fraction is not None:
            check_fraction("min_positive_fraction", self.min_positive_fraction)

    def required_positives(self, size: int) -> int:
        """Return n₊ for a bag of `size` instances."""
        # 0.07 * 100 is a hair above 7 in floating point, and must not round up to 8.
        share = math.ceil(float(self.min_positive_fraction or 0) * size * (1 - 1e-7))
        return max(self.min_positive, share)

    def log_weights(self, size: int) -> np.ndarray:
        """Return 0 for each count from 0 to `size` that is allowed and -inf for the rest."""
        count = np.arange(size + 1)
        allowed = (count >= self.required_positives(size)) & (size - count >= self.min_negative)
        return np.where(allowed, 0.0, -np.inf)


@dataclass(frozen=True)
class GroupStatistics:
    """About so large a share of each positive bag is positive (§3.2).

    The guess m is a noisy reading of the true share λ: m ~ Beta(χλ + 1, χ(1 − λ) + 1).

    Parameters
    ----------
    fraction
        m. Exactly 0 or 1 fixes the bag's labels. `proportions` in `fit` gives one for each bag.
    confidence
        χ. The share is held to about ±√(m(1 − m)/χ); 0 says nothing.
    """

    fraction: float = 0.3
    confidence: float = 400.0

    def __post_init__(self) -> None:
        check_fraction("fraction", self.fraction)
        if self.confidence != 0:
            check_positive("confidence", self.confidence)

    def log_weights(self, size: int) -> np.ndarray:
        """Return log p(m | λ) for each count from 0 to `size` (eq. 10, with its normaliser)."""
        count = np.arange(size + 1)
        if self.fraction in (0, 1):
            return np.where(count == self.fraction * size, 0.0, -np.inf)
        positive = self.confidence * count / max(size, 1)
        negative = self.confidence - positive
        density = xlogy(positive, self.fraction) + xlog1py(negative, -self.fraction)
        return density - betaln(positive + 1, negative + 1)


Supervision = Constraints | GroupStatistics


class Evidence(NamedTuple):
    """All that is known about the labels of one bag."""

    known: np.ndarray
    """(size,) int8: 1, 0 or UNKNOWN."""
    log_weights: np.ndarray
    """(unknown + 1,): on the count of positives among the unknown instances, at most 0."""


def no_evidence(size: int) -> Evidence:
    """Return the evidence of a bag about which nothing is known."""
    return Evidence(np.full(size, UNKNOWN, np.int8), np.zeros(size + 1))


def combine(known: np.ndarray, log_weights: np.ndarray) -> Evidence | None:
    """Join known labels to weights on the whole bag's count; None if they contradict."""
    positives = np.count_nonzero(known == 1)
    weights = log_weights[positives : positives + np.count_nonzero(known == UNKNOWN) + 1]
    return Evidence(known, weights - weights.max()) if np.isfinite(weights).any() else None
