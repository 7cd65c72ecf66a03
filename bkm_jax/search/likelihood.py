"""The likelihood of f with the instance labels summed out, as a `Sum` of terms.

Known labels and "at least one" are exact. Other weights on the count take the count as normal.
"""

from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import UNKNOWN, Constraints, GroupStatistics, Supervision
from bkm_jax.search.terms import Local, Sum, Terms

# Added to a count's variance, which would otherwise vanish as the instances become certain.
_BLUR = 0.1


class _Probit(Terms):
    """Terms that are the log of Φ of their margin."""

    def _probit(self, margin: np.ndarray, slope: np.ndarray) -> Local:
        """Return the terms log Φ(margin)."""
        value = _log_cdf(margin)
        score = _density(margin, value)
        curvature = np.clip(score * (score + margin), 1e-12, 1)
        return Local(value, score, curvature, slope, np.zeros(len(slope)))


class _Known(_Probit):
    """One instance each, of a known sign."""

    def __call__(self, f: np.ndarray) -> Local:
        (sign,) = self.constants
        return self._probit(sign * f, sign)


class _AtLeastOne(_Probit):
    """Some instance is positive or, with a sign of −1, none is. Φ(u) is the chance of some."""

    def __call__(self, f: np.ndarray) -> Local:
        (sign,) = self.constants
        # Below this the chance of a positive would round to zero, and leave no slope.
        f = np.maximum(f, -30)
        log_off = _log_cdf(-f)
        log_none = self._sum(log_off)
        margin = -ndtri_exp(log_none)
        slope = _density(f, log_off) * self._spread(sign / _density(margin, log_none))
        return self._probit(sign * margin, slope)


class _Between(_Probit):
    """The count is within two blurred limits, of which the nearer one acts."""

    def __call__(self, f: np.ndarray) -> Local:
        low, high, blur = self.constants
        chance = ndtr(f)
        mean, spread = self._sum(chance), np.sqrt(self._sum(chance * (1 - chance)) + blur)
        sign = np.where(mean - low < high - mean, 1, -1)
        margin = np.minimum(mean - low, high - mean) / spread
        change = self._spread(sign / spread) - self._spread(margin / spread**2) * (0.5 - chance)
        return self._probit(margin, _density(f) * change)


class _Near(Terms):
    """The count is near a target.

    The normaliser matters: it rewards instances for being certain of their labels, and without
    it a share is met by giving that probability to every instance.
    """

    def __call__(self, f: np.ndarray) -> Local:
        target, blur = self.constants
        chance, density = ndtr(f), _density(f)
        variance = self._sum(chance * (1 - chance)) + blur
        error = (self._sum(chance) - target) / variance
        drift = density * self._spread(error**2 - 1 / variance) * (0.5 - chance)
        value = -(error**2 * variance + np.log(variance)) / 2
        return Local(value, -error, 1 / variance, density, drift)


def _log_cdf(x: np.ndarray) -> np.ndarray:
    """Return `log_ndtr(x)`, in half its time where few values are far below zero."""
    result, far = np.log1p(-ndtr(-np.maximum(x, -3))), x < -3
    result[far] = log_ndtr(x[far])
    return result


def _density(x: np.ndarray, log_divisor: Any = 0.0) -> np.ndarray:
    return np.exp(-0.5 * x * x - log_divisor) / np.sqrt(2 * np.pi)


class Likelihood(Sum):
    """What `supervision` says of the training bags, as `Training.evidence` does for the sampler.

    Under "at least one" a negative bag is one term, which makes a search far quicker. With
    `by_instance` it is one an instance: the value is the same, and the curvature fuller.
    """

    def __init__(
        self,
        training: Training,
        supervision: Supervision,
        by_instance: bool = False,
        weighted: bool = False,
    ) -> None:
        self._owners = training.bags.owners()
        self._known = training.known.copy()
        self._parts: list[Terms] = []
        sizes, label = training.bags.sizes, training.label
        ones, free = training.count(1), training.count(UNKNOWN)
        is_positive, is_negative = label == 1, label == 0
        if isinstance(supervision, Constraints):
            positives, negatives = training.limits(supervision)
            low = np.maximum(positives - ones, 0)
            high = np.minimum(sizes - negatives - ones, free)
            self._share = np.maximum(positives, 0.7)
            is_open = is_positive & ((low > 0) | (high < free))
            is_simple = is_open & (low == 1) & (high == free)
            if (is_open == is_simple).all() and not by_instance:
                self._known[is_negative[self._owners]] = UNKNOWN
                self._add(_AtLeastOne, is_simple | is_negative, 2 * label - 1)
            else:
                self._fix(is_negative | (is_open & (high == 0)), is_open & (low == free))
                # In a narrow range both limits act at once.
                is_narrow = (low > 0) & (high < free) & ((high - low) ** 2 <= free)
                ends = (
                    np.where(low > 0, low - 0.5, -np.inf),
                    np.where(high < free, high + 0.5, np.inf),
                )
                self._add(_AtLeastOne, is_simple, label)
                self._add(
                    _Near, is_open & is_narrow, (low + high) / 2, _BLUR + (high - low) ** 2 / 12
                )
                self._add(_Between, is_open & ~is_simple & ~is_narrow, *ends, _BLUR)
        elif isinstance(supervision, GroupStatistics):
            share, confidence = training.shares(supervision), supervision.confidence
            self._share = share * sizes
            self._fix(is_negative | (is_positive & (share == 0)), is_positive & (share == 1))
            if confidence:
                blur = _BLUR + sizes**2 * share * (1 - share) / confidence
                self._add(_Near, is_positive, share * sizes - ones, blur)
        else:
            middle, blur = supervision.threshold(sizes)
            self._share, middle = middle, middle - ones
            ends = np.where(is_positive, middle, -np.inf), np.where(is_positive, np.inf, middle)
            self._add(_Between, is_positive | is_negative, *ends, blur)
        rows = np.flatnonzero(self._known != UNKNOWN)
        self._parts.append(_Known(rows, np.ones(len(rows), int), 2.0 * self._known[rows] - 1))
        super().__init__(training, self._parts, weighted)

    @property
    def rate(self) -> float:
        """The share of positives that the labels suggest."""
        count = np.sum(np.maximum(self._share * (self.training.label == 1), self.training.count(1)))
        return float(count / len(self._known))

    def instance_probabilities(self, f: np.ndarray) -> np.ndarray:
        """Return P(y_i = 1) given f and the bag's label, which the gradient in f reveals.

        The labels of negative bags are exactly 0 only with `by_instance`.
        """
        chance, gradient = ndtr(f), self.gradient(f)
        scale = np.exp(log_ndtr(f) + log_ndtr(-f) + f**2 / 2) * np.sqrt(2 * np.pi)
        found = np.clip(chance + gradient * scale, 0, 1)
        return np.where(self._known == UNKNOWN, found, self._known)

    def _fix(self, all_negative: np.ndarray, all_positive: np.ndarray) -> None:
        for label, bags in enumerate((all_negative, all_positive)):
            self._known[bags[self._owners] & (self._known == UNKNOWN)] = label

    def _add(self, kind: type[Terms], bags: np.ndarray, *constants: Any) -> None:
        """Give each marked bag that has unknown labels a term on their count."""
        rows = np.flatnonzero(bags[self._owners] & (self._known == UNKNOWN))
        used, sizes = np.unique(self._owners[rows], return_counts=True)
        own = (np.broadcast_to(values, bags.shape)[used] for values in constants)
        self._parts.append(kind(rows, sizes, *own))
