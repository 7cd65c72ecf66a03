"""The likelihood of f with the instance labels summed out, as a `TermSum`.

Known labels and "at least one" are exact. Any other supervision takes a bag's count as normal.
"""

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import UNKNOWN, Constraints, GroupStatistics, Supervision
from bkm_jax.search.terms import Derivatives, Terms, TermSum

# Added to a count's variance, in instances², which would vanish as the instances become certain.
_EXTRA_VARIANCE = 0.1
# The least f under "at least one". Far below it, Φ(f) would round to zero and leave no slope.
_MIN_RESPONSE = -30
# Standard deviations. Below this, 1 − Φ(−x) loses precision, so `log_ndtr` takes over.
_FAR_TAIL = -3


class _Probit(Terms):
    """Terms of the form log Φ(u), where u is the margin."""

    def _probit(self, margin: np.ndarray, slope: np.ndarray) -> Derivatives:
        """Return log Φ(margin) and its derivatives, given the margin's `slope` in f."""
        value = _log_cdf(margin)
        score = _normal_pdf(margin, value)
        curvature = np.clip(score * (score + margin), 1e-12, 1)
        return Derivatives(value, score, curvature, slope, np.zeros(len(slope)))


class _Known(_Probit):
    """A term for each instance whose label is known: u = f if positive, and −f if negative."""

    def __call__(self, f: np.ndarray) -> Derivatives:
        (sign,) = self.constants
        return self._probit(sign * f, sign)


class _AtLeastOne(_Probit):
    """A bag has at least one positive instance or, with a sign of −1, has none.

    The margin u is defined by Φ(sign · u) = 1 − Π Φ(−f).
    """

    def __call__(self, f: np.ndarray) -> Derivatives:
        (sign,) = self.constants
        f = np.maximum(f, _MIN_RESPONSE)
        log_negative = _log_cdf(-f)
        log_none = self._sum(log_negative)
        margin = -ndtri_exp(log_none)
        slope = _normal_pdf(f, log_negative) * self._repeat(sign / _normal_pdf(margin, log_none))
        return self._probit(sign * margin, slope)


class _CountBetween(_Probit):
    """A bag's count of positives lies between two limits, of which only the nearer acts.

    The margin is how far the count's mean lies inside that limit, in standard deviations.
    """

    def __call__(self, f: np.ndarray) -> Derivatives:
        low, high, extra_variance = self.constants
        chance = ndtr(f)
        mean = self._sum(chance)
        spread = np.sqrt(self._sum(chance * (1 - chance)) + extra_variance)
        sign = np.where(mean - low < high - mean, 1, -1)
        margin = np.minimum(mean - low, high - mean) / spread
        change = self._repeat(sign / spread) - self._repeat(margin / spread**2) * (0.5 - chance)
        return self._probit(margin, _normal_pdf(f) * change)


class _CountNear(Terms):
    """A bag's count of positives is near a target: the term is log N(target; mean, variance).

    The normaliser matters: it rewards instances for being certain of their labels, and without
    it a share is met by giving that probability to every instance.
    """

    def __call__(self, f: np.ndarray) -> Derivatives:
        target, extra_variance = self.constants
        chance, density = ndtr(f), _normal_pdf(f)
        variance = self._sum(chance * (1 - chance)) + extra_variance
        error = (self._sum(chance) - target) / variance
        direct_slope = density * self._repeat(error**2 - 1 / variance) * (0.5 - chance)
        value = -(error**2 * variance + np.log(variance)) / 2
        return Derivatives(value, -error, 1 / variance, density, direct_slope)


def _log_cdf(x: np.ndarray) -> np.ndarray:
    """Return `log_ndtr(x)`, in half its time where few values are far below zero."""
    result = np.log1p(-ndtr(-np.maximum(x, _FAR_TAIL)))
    far = x < _FAR_TAIL
    result[far] = log_ndtr(x[far])
    return result


def _normal_pdf(x: np.ndarray, log_divisor: float | np.ndarray = 0.0) -> np.ndarray:
    """Return φ(x) / exp(`log_divisor`), where φ is the standard normal density."""
    return np.exp(-0.5 * x * x - log_divisor) / np.sqrt(2 * np.pi)


class Likelihood(TermSum):
    """What `supervision` says of the bags, as `Training.label_factors` does for the sampler.

    Under "at least one" a negative bag is one term, which makes a search far quicker. With
    `by_instance` it has a term per instance: the value is the same, and the curvature is fuller.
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
        self._terms: list[Terms] = []
        sizes, label = training.bags.sizes, training.label
        known_positives, num_unknown = training.count(1), training.count(UNKNOWN)
        is_positive, is_negative = label == 1, label == 0
        if isinstance(supervision, Constraints):
            positives, negatives = training.limits(supervision)
            # The count of positives among a bag's unknown instances must lie in [low, high].
            low = np.maximum(positives - known_positives, 0)
            high = np.minimum(sizes - negatives - known_positives, num_unknown)
            self._expected_positives = np.maximum(positives, 1)
            is_constrained = is_positive & ((low > 0) | (high < num_unknown))
            is_at_least_one = is_constrained & (low == 1) & (high == num_unknown)
            if (is_constrained == is_at_least_one).all() and not by_instance:
                self._known[is_negative[self._owners]] = UNKNOWN
                self._add_terms(_AtLeastOne, is_at_least_one | is_negative, 2 * label - 1)
            else:
                self._fix_labels(
                    is_negative | (is_constrained & (high == 0)),
                    is_constrained & (low == num_unknown),
                )
                # In a narrow range both limits act at once.
                is_narrow = (low > 0) & (high < num_unknown) & ((high - low) ** 2 <= num_unknown)
                limits = (
                    np.where(low > 0, low - 0.5, -np.inf),
                    np.where(high < num_unknown, high + 0.5, np.inf),
                )
                self._add_terms(_AtLeastOne, is_at_least_one, label)
                range_variance = _EXTRA_VARIANCE + (high - low) ** 2 / 12
                is_near = is_constrained & is_narrow
                self._add_terms(_CountNear, is_near, (low + high) / 2, range_variance)
                is_between = is_constrained & ~is_at_least_one & ~is_narrow
                self._add_terms(_CountBetween, is_between, *limits, _EXTRA_VARIANCE)
        elif isinstance(supervision, GroupStatistics):
            share, confidence = training.shares(supervision), supervision.confidence
            self._expected_positives = share * sizes
            self._fix_labels(is_negative | (is_positive & (share == 0)), is_positive & (share == 1))
            if confidence:
                extra_variance = _EXTRA_VARIANCE + sizes**2 * share * (1 - share) / confidence
                self._add_terms(
                    _CountNear, is_positive, share * sizes - known_positives, extra_variance
                )
        else:
            threshold, extra_variance = supervision.threshold(sizes)
            self._expected_positives = threshold
            threshold = threshold - known_positives
            lower = np.where(is_positive, threshold, -np.inf)
            upper = np.where(is_positive, np.inf, threshold)
            self._add_terms(_CountBetween, is_positive | is_negative, lower, upper, extra_variance)
        rows = np.flatnonzero(self._known != UNKNOWN)
        self._terms.append(_Known(rows, np.ones(len(rows), int), 2.0 * self._known[rows] - 1))
        super().__init__(training, self._terms, weighted)

    @property
    def rate(self) -> float:
        """The share of positives that the labels suggest."""
        expected = self._expected_positives * (self.training.label == 1)
        count = np.sum(np.maximum(expected, self.training.count(1)))
        return float(count / len(self._known))

    def instance_probabilities(self, f: np.ndarray) -> np.ndarray:
        """Return P(y = 1 | f, the bag's label) = Φ(f) + gradient · Φ(f) Φ(−f) / φ(f).

        The instances of negative bags get exactly 0 only with `by_instance`.
        """
        chance, gradient = ndtr(f), self.gradient(f)
        scale = np.exp(log_ndtr(f) + log_ndtr(-f) + f**2 / 2) * np.sqrt(2 * np.pi)
        given_label = np.clip(chance + gradient * scale, 0, 1)
        return np.where(self._known == UNKNOWN, given_label, self._known)

    def _fix_labels(self, all_negative: np.ndarray, all_positive: np.ndarray) -> None:
        """Set the unknown labels to 0 in the bags of the first mask, and 1 in the second."""
        for label, bags in enumerate((all_negative, all_positive)):
            self._known[bags[self._owners] & (self._known == UNKNOWN)] = label

    def _add_terms(
        self, kind: type[Terms], bags: np.ndarray, *constants: float | np.ndarray
    ) -> None:
        """Give each marked bag that has unknown labels a term on their count."""
        rows = np.flatnonzero(bags[self._owners] & (self._known == UNKNOWN))
        used, sizes = np.unique(self._owners[rows], return_counts=True)
        per_term = (np.broadcast_to(values, bags.shape)[used] for values in constants)
        self._terms.append(kind(rows, sizes, *per_term))
