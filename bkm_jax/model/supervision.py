"""What a bag's label says about its instances (paper §3).

In the paper's model every kind of supervision comes down to `LabelFactor`: labels known for some
instances, and a log-weight on the count of positives in each bag. The sampler sees nothing else.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, log_ndtr, xlog1py, xlogy

from bkm_jax.model.checks import check_count, check_fraction, check_positive

# The label of an instance that may be either positive or negative.
UNKNOWN = -1
# In squared instances: the variance of a `NoisyThreshold` without noise, which keeps it smooth.
_MIN_THRESHOLD_VARIANCE = 0.1


@dataclass(frozen=True)
class Constraints:
    """Each positive bag holds at least n₊ positive and n₋ negative instances (§3.1).

    Parameters
    ----------
    min_positive
        n₊. The default of 1 is classical multiple-instance learning.
    min_negative
        n₋.
    min_positive_fraction
        n₊ as a share of the bag, rounded up. The larger of this and `min_positive` holds. In a
        bag whose known labels leave too few instances for the share, it asks for no more than
        are left.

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

    def required_positives(self, size: Any) -> Any:
        """Return n₊ for a bag of `size` instances, or for each of an array of sizes."""
        return _as_int(np.maximum(self.min_positive, _ceil_share(self.min_positive_fraction, size)))

    def log_weights(self, size: int) -> np.ndarray:
        """Return 0 for each count from 0 to `size` that is allowed and -inf for the rest."""
        count = np.arange(size + 1)
        allowed = (count >= self.required_positives(size)) & (size - count >= self.min_negative)
        return np.where(allowed, 0.0, -np.inf)


@dataclass(frozen=True)
class GroupStatistics:
    """The share of positives in each positive bag is roughly known (§3.2).

    The guess m is a noisy reading of the true share λ: m ~ Beta(χλ + 1, χ(1 − λ) + 1).

    Parameters
    ----------
    fraction
        m. Exactly 0 or 1 fixes the bag's labels. `proportions` in `fit` gives each bag its m.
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


@dataclass(frozen=True)
class NoisyThreshold:
    """A bag tends to be positive when more than a share of it is, and negative otherwise.

    A bag of n instances, c of them positive, is positive with probability Φ((c − t) / s), where
    t = max(`fraction`·n, ½) and s² = 0.1 + (`noise`·n)². So a negative bag may hold positives, as
    a good review may hold a complaint.

    Parameters
    ----------
    fraction
        The share of positives at which both labels are equally likely.
    noise
        How blurred that threshold is, as a share of the bag.

    Examples
    --------
    >>> NoisyThreshold(0.5).required_positives(10)
    5
    """

    fraction: float = 0.15
    noise: float = 0.03

    def __post_init__(self) -> None:
        check_fraction("fraction", self.fraction)
        check_fraction("noise", self.noise)

    def required_positives(self, size: Any) -> Any:
        """Return the least count that gives a bag of `size` even odds of being positive."""
        return _as_int(np.maximum(1, _ceil_share(self.fraction, size)))

    def threshold(self, size: Any) -> tuple[Any, Any]:
        """Return the threshold t and its variance s², for a bag of `size` instances."""
        return np.maximum(self.fraction * size, 0.5), _MIN_THRESHOLD_VARIANCE + (
            self.noise * size
        ) ** 2

    def log_weights(self, size: int, is_positive: bool = True) -> np.ndarray:
        """Return the log-probability of the bag's label, for each count from 0 to `size`."""
        middle, variance = self.threshold(size)
        margin = (np.arange(size + 1) - middle) / np.sqrt(variance)
        return log_ndtr(margin if is_positive else -margin)


Supervision = Constraints | GroupStatistics | NoisyThreshold
"""The supervisions of the paper's model."""


@dataclass(frozen=True)
class Pooled:
    """A bag's label depends on its instances' values f through a pooling that is learned.

    The bag's score is (s / r) · log mean exp(r · f), plus terms for the whole bag. The sharpness
    r runs from a mean to a maximum, and is sampled with the scale s. This is the default model,
    so naming it serves only to insist on it, or to get its problem from `make_problem`.

    Examples
    --------
    >>> Pooled() == Pooled()
    True
    """


def _ceil_share(fraction: float | None, size: Any) -> Any:
    """Return ⌈fraction · size⌉, or 0 for no fraction."""
    # 0.07 * 100 is a hair above 7 in floating point, and must not round up to 8.
    return np.ceil(float(fraction or 0) * size * (1 - 1e-7))


def _as_int(count: Any) -> Any:
    return count.astype(int) if np.ndim(count) else int(count)


class LabelFactor(NamedTuple):
    """All that is known about the labels of one bag."""

    known: np.ndarray
    """(size,) int8: each instance's label, as 1, 0 or UNKNOWN."""
    log_weights: np.ndarray
    """(unknown + 1,) log w(c) for each count c of positives among the unknown labels, at most 0."""
    log_scale: float = 0.0
    """The constant that was subtracted from `log_weights` to make the largest 0."""


def combine(known: np.ndarray, log_weights: np.ndarray) -> LabelFactor | None:
    """Join known labels to weights on the whole bag's count; None if they contradict."""
    positives = np.count_nonzero(known == 1)
    weights = log_weights[positives : positives + np.count_nonzero(known == UNKNOWN) + 1]
    if not np.isfinite(weights).any():
        return None
    return LabelFactor(known, weights - weights.max(), weights.max())
