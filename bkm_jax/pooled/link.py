"""From an instance's value to its probability of being positive.

The pooled f has no level of its own, so the level comes from a mixture. The instances of positive
bags are negatives and a share π of positives. So the odds that an instance comes from a positive
bag, over their base rate, are (1 − π)(1 + exp(a · f + c)), and a · f + c is the log odds that it
is positive, given that its bag is. That is fitted to values from refits which left the bags out.

Whatever merely comes with the positives counts as positive too, so the mixture settles π only
roughly. It serves as the centre of a prior, which any known instance labels then update.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit, ndtri

from bkm_jax.model.supervision import UNKNOWN

# The mixture's prior means of log a, c and logit π, for f of unit standard deviation. They expect
# the positives to be a minority with high values.
_PRIOR_MEANS = np.array([1.0, -2.0, -1.0])
# The prior standard deviations of the same three. The offset c is left vague.
_PRIOR_STDS = np.array([1.0, 5.0, 1.5])
# The most instances from each kind of bag, or with known labels, in a fit. It bounds the time.
_SAMPLE_INSTANCES = 2**13
# The share π is shrunk to about π / (1 + this · π), since a large π includes the most instances
# that merely accompany the positives.
_SHARE_SHRINKAGE = 0.3
# The standard deviation of logit π around the mixture's, as found on sets with instance labels.
_LOGIT_SHARE_STD = 0.45
# The standard deviation of log a around the mixture's, as found on the same sets.
_LOG_SLOPE_STD = 0.4
# The cap on either standard deviation of a link. Where a gap parts the positives from the rest, c
# hardly moves the share, and its standard deviation would have no bound.
_MAX_STD = 2.0
# Bins in the histogram of the values in positive bags, which a saved model keeps in their place.
_NUM_BINS = 64
# The bound on the mixture's parameters, in prior standard deviations, lest the search run away.
_MIXTURE_BOUND = 5
# The same bound for an update by instance labels. It is wider, so they can overrule the mixture.
_UPDATE_BOUND = 12


class Link(NamedTuple):
    """Log odds that are linear in the value. Each field has a first axis over the outputs."""

    slope: np.ndarray
    offset: np.ndarray
    """The offset for an instance of a positive bag."""
    spreads: np.ndarray
    """(outputs, 2): the standard deviations of the log slope, and of the log odds at `pivot`."""
    base: np.ndarray
    """The log odds that an instance is in a positive bag."""
    bins: np.ndarray
    masses: np.ndarray
    """`bins` and `masses` are the midpoints and shares of a histogram of positive bags' values."""

    @classmethod
    def fit(
        cls, values: np.ndarray, sizes: np.ndarray, labels: np.ndarray, known: np.ndarray
    ) -> "Link":
        """Fit (instances, outputs) standardised values to the bags' labels, which may be NaN."""
        # The instances of a bag resemble one another, so a bag counts as √size instances.
        weights = np.repeat(sizes**-0.5, sizes)
        labels = np.repeat(labels, sizes, axis=0)
        by_output = zip(values.T, labels.T, strict=True)
        link = _concatenate(_fit_mixture(*pair, weights) for pair in by_output)
        # Labels that are all of one kind were probably picked for it, and say nothing of the level.
        has_both = np.all([np.any((known == kind) & (labels != 0), axis=0) for kind in (0, 1)], 0)
        return link.given_labels(values, known, 1.0 * (labels != 0) * has_both[None])

    @property
    def share(self) -> np.ndarray:
        """The share of positives in positive bags."""
        return np.sum(self.masses * self._bin_probabilities, axis=1).clip(1e-6, 1 - 1e-6)

    @property
    def sensitivity(self) -> np.ndarray:
        """The derivative of the share's log odds with respect to the offset."""
        return self._bin_variances.sum(axis=1) / (self.share * (1 - self.share))

    @property
    def pivot(self) -> np.ndarray:
        """The mean value of the instances, weighted by how uncertain their labels are."""
        return np.average(self.bins, axis=1, weights=self._bin_variances)

    @property
    def offset_without_bag(self) -> np.ndarray:
        """The offset for an instance whose bag is not known."""
        return self.offset + log_expit(self.base + np.log1p(-self.share))

    @property
    def _bin_probabilities(self) -> np.ndarray:
        return expit(self.slope[:, None] * self.bins + self.offset[:, None])

    @property
    def _bin_variances(self) -> np.ndarray:
        """(outputs, bins): each bin's mass times the variance of a label in it."""
        return self.masses * self._bin_probabilities * (1 - self._bin_probabilities) + 1e-30

    def probability_quantile(self, level: float) -> np.ndarray:
        """Return each output's quantile of the probabilities of positive bags' instances."""
        bins = np.argmax(np.cumsum(self.masses, axis=1) >= level, axis=1)
        return self._bin_probabilities[np.arange(len(bins)), bins]

    def rescaled(self, factor: np.ndarray, shift: np.ndarray) -> "Link":
        """Return the link whose log odds at v equal this link's at factor · v + shift."""
        return self._replace(
            slope=self.slope * factor,
            offset=self.offset + self.slope * shift,
            bins=(self.bins - shift[:, None]) / factor[:, None],
        )

    def offset_errors(self, num_draws: int) -> np.ndarray:
        """Return (draws, outputs): how far the offset lies from its mean under each draw."""
        normal = ndtri((np.random.default_rng(0).permutation(num_draws) + 0.5) / num_draws)
        return np.outer(normal, self.spreads[:, 1])

    def log_odds(self, values: np.ndarray) -> np.ndarray:
        """Return the log odds of each instance, given that its bag is of the positive kind."""
        return (values * self.slope[None] + self.offset[None]).clip(-200, 200)

    def given_positive_bag(self, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds of each instance, given that its bag holds at least one positive."""
        log_odds = self.log_odds(values)
        log_none_positive = np.add.reduceat(log_expit(-log_odds), np.cumsum(sizes) - sizes)
        any_positive = -np.expm1(log_none_positive)
        probabilities = expit(log_odds) / np.repeat(any_positive, sizes, axis=0)
        return logit(probabilities.clip(1e-12, 1 - 1e-6))

    def given_labels(self, values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> "Link":
        """Update the link with (instances, outputs) known labels.

        `weights` are the probabilities that the instances' bags are positive.
        """
        by_output = zip(values.T, known.T, (weights * (known != UNKNOWN)).T, strict=True)
        return _concatenate(
            _updated(Link(*(field[[output]] for field in self)), *arrays)
            for output, arrays in enumerate(by_output)
        )


def _concatenate(links: Iterable[Link]) -> Link:
    return Link(*map(np.concatenate, zip(*links, strict=True)))


def _fit_mixture(values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Link:
    """Return one output's link from the bags' labels alone."""
    positive, negative = (np.flatnonzero(labels == label) for label in (1, 0))
    base = np.log((weights[positive].sum() + 0.5) / (weights[negative].sum() + 0.5))
    histogram_rows = positive if len(positive) else slice(None)
    masses, edges = np.histogram(
        values[histogram_rows].astype(float), _NUM_BINS, weights=weights[histogram_rows]
    )
    bins = (edges[None, 1:] + edges[None, :-1]) / 2
    bag_fields = np.array([base]), bins, masses[None] / masses.sum()
    if not (len(positive) and len(negative)):
        return Link(np.exp(_PRIOR_MEANS[:1]), _PRIOR_MEANS[1:2], _PRIOR_STDS[None, :2], *bag_fields)
    samples = [_subsample(rows, weights) for rows in (positive, negative)]
    rows, counts = map(np.concatenate, zip(*samples, strict=True))

    def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope, offset, logit_share = _PRIOR_MEANS + _PRIOR_STDS * standard
        rise = np.exp(log_slope) * values[rows]
        instance_log_odds = rise + offset
        log_odds = base + log_expit(-logit_share) - log_expit(-instance_log_odds)
        value = standard @ standard / 2 - counts @ log_expit((2 * labels[rows] - 1) * log_odds)
        residuals = counts * (expit(log_odds) - labels[rows])
        in_log_slope = (residuals * expit(instance_log_odds)) @ rise
        in_offset = residuals @ expit(instance_log_odds)
        gradient = in_log_slope, in_offset, -expit(logit_share) * residuals.sum()
        return value, standard + _PRIOR_STDS * gradient

    bounds = [(-_MIXTURE_BOUND, _MIXTURE_BOUND)] * 3
    optimum = minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=bounds).x
    log_slope, offset, _ = (_PRIOR_MEANS + _PRIOR_STDS * optimum)[:, None]
    link = Link(np.exp(log_slope), offset, np.zeros((1, 2)), *bag_fields)
    spread = np.minimum(_LOGIT_SHARE_STD / link.sensitivity, _MAX_STD)
    excess = np.log1p(_SHARE_SHRINKAGE * link.share / (1 - link.share))
    return link._replace(
        offset=offset - spread * np.minimum(excess / _LOGIT_SHARE_STD, 1),
        spreads=np.array([[_LOG_SLOPE_STD, *spread]]),
    )


def _updated(link: Link, values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> Link:
    """Return Laplace's approximation to one output's link, given some instances' labels."""
    rows, counts = _subsample(np.flatnonzero(weights), weights)
    if not len(rows):
        return link
    [pivot], [spreads] = link.pivot, link.spreads
    truth = known[rows]
    rise, level = link.slope * (values[rows] - pivot), link.slope * pivot + link.offset

    def linearize(standard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled_rise = np.exp(spreads[0] * standard[0]) * rise
        jacobian = np.column_stack([scaled_rise, np.ones(len(rows))]) * spreads[None]
        return scaled_rise + level + spreads[1] * standard[1], jacobian

    def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds, jacobian = linearize(standard)
        value = standard @ standard / 2 - counts @ log_expit((2 * truth - 1) * log_odds)
        return value, standard + (counts * (expit(log_odds) - truth)) @ jacobian

    bounds = [(-_UPDATE_BOUND, _UPDATE_BOUND)] * 2
    optimum = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B", bounds=bounds).x
    log_odds, jacobian = linearize(optimum)
    curvature = np.eye(2) + (counts * expit(log_odds) * expit(-log_odds)) @ jacobian**2 * np.eye(2)
    slope = link.slope * np.exp(spreads[0] * optimum[0])
    return link._replace(
        slope=slope,
        offset=level + spreads[1] * optimum[1] - slope * pivot,
        spreads=np.minimum(spreads / np.sqrt(curvature.diagonal()), _MAX_STD)[None],
    )


def _subsample(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of the rows, and their weights scaled up to stand for all the rows."""
    chosen = np.random.default_rng(0).permutation(rows)[:_SAMPLE_INSTANCES]
    return chosen, weights[chosen] * len(rows) / max(len(chosen), 1)
