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

# The mixture's prior means and spreads of log a, of c and of logit π, for f of unit spread.
_PRIOR_MEANS, _PRIOR_SPREADS = np.array([1.0, -2.0, -1.0]), np.array([1.0, 5.0, 1.5])
# The mixture is fitted on about so many instances from each kind of bag.
_SAMPLE = 2**13
# The share is taken for π / (1 + this · π), since a large π holds the most that is merely nearby.
_COMPANY = 0.3
# The spreads of logit π and of log a around the mixture's, as found on sets with instance labels.
_SHARE_SPREAD, _SLOPE_SPREAD = 0.45, 0.4
# The most spread of c. Where a gap parts the positives from the rest, c hardly moves the share.
_MOST_SPREAD = 2.0
# The values of positive bags are kept as a histogram with so many bins.
_BINS = 64


class Link(NamedTuple):
    """Log odds that are linear in the value. Each field has a first axis over the outputs."""

    slope: np.ndarray
    offset: np.ndarray
    """For an instance of a positive bag."""
    spreads: np.ndarray
    """The standard deviations of the slope's log, and of the log odds at the `pivot`."""
    base: np.ndarray
    """The log odds that an instance is in a positive bag."""
    bins: np.ndarray
    masses: np.ndarray
    """A histogram of the values in positive bags."""

    @classmethod
    def fit(
        cls, values: np.ndarray, sizes: np.ndarray, labels: np.ndarray, known: np.ndarray
    ) -> "Link":
        """Fit (instances, outputs) standardised values to the bags' labels, which may be NaN."""
        # The instances of one bag resemble one another, so a large bag counts for less than all.
        weights, labels = np.repeat(sizes**-0.5, sizes), np.repeat(labels, sizes, axis=0)
        link = _joined(_mixture(*pair, weights) for pair in zip(values.T, labels.T, strict=True))
        # Labels that are all of one kind were probably picked for it, and say nothing of the level.
        has_both = np.all([np.any((known == kind) & (labels != 0), axis=0) for kind in (0, 1)], 0)
        return link.given_labels(values, known, 1.0 * (labels != 0) * has_both[None])

    @property
    def share(self) -> np.ndarray:
        """The share of positives in positive bags."""
        return np.sum(self.masses * self._chances, axis=1).clip(1e-6, 1 - 1e-6)

    @property
    def sensitivity(self) -> np.ndarray:
        """How far the log odds of the share move with the offset."""
        return self._doubts.sum(axis=1) / (self.share * (1 - self.share))

    @property
    def pivot(self) -> np.ndarray:
        """The typical value of an instance that is in doubt."""
        return np.average(self.bins, axis=1, weights=self._doubts)

    @property
    def offset_alone(self) -> np.ndarray:
        """The offset for an instance whose bag is not known."""
        return self.offset + log_expit(self.base + np.log1p(-self.share))

    @property
    def _chances(self) -> np.ndarray:
        return expit(self.slope[:, None] * self.bins + self.offset[:, None])

    @property
    def _doubts(self) -> np.ndarray:
        return self.masses * self._chances * (1 - self._chances) + 1e-30

    def after(self, factor: np.ndarray, shift: np.ndarray) -> "Link":
        """Return the link for values that must first be turned into factor · value + shift."""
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
        none = np.add.reduceat(log_expit(-log_odds), np.cumsum(sizes) - sizes)
        chances = expit(log_odds) / np.repeat(-np.expm1(none), sizes, axis=0)
        return logit(chances.clip(1e-12, 1 - 1e-6))

    def given_labels(self, values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> "Link":
        """Update the link with (instances, outputs) labels, each weighed by its bag's chance."""
        columns = zip(values.T, known.T, (weights * (known != UNKNOWN)).T, strict=True)
        return _joined(
            _updated(Link(*(field[[at]] for field in self)), *own) for at, own in enumerate(columns)
        )


def _joined(links: Iterable[Link]) -> Link:
    return Link(*map(np.concatenate, zip(*links, strict=True)))


def _mixture(values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Link:
    """Return one output's link from the bags' labels alone."""
    positive, negative = (np.flatnonzero(labels == label) for label in (1, 0))
    base = np.log((weights[positive].sum() + 0.5) / (weights[negative].sum() + 0.5))
    shown = positive if len(positive) else slice(None)
    masses, edges = np.histogram(values[shown].astype(float), _BINS, weights=weights[shown])
    rest = np.array([base]), (edges[None, 1:] + edges[None, :-1]) / 2, masses[None] / masses.sum()
    if not (len(positive) and len(negative)):
        return Link(np.exp(_PRIOR_MEANS[:1]), _PRIOR_MEANS[1:2], _PRIOR_SPREADS[None, :2], *rest)
    mixed = [_sample(rows, weights) for rows in (positive, negative)]
    rows, counts = map(np.concatenate, zip(*mixed, strict=True))

    def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope, offset, share = _PRIOR_MEANS + _PRIOR_SPREADS * standard
        own = (rise := np.exp(log_slope) * values[rows]) + offset
        log_odds = base + log_expit(-share) - log_expit(-own)
        value = standard @ standard / 2 - counts @ log_expit((2 * labels[rows] - 1) * log_odds)
        pull = counts * (expit(log_odds) - labels[rows])
        gradient = (pull * expit(own)) @ rise, pull @ expit(own), -expit(share) * pull.sum()
        return value, standard + _PRIOR_SPREADS * gradient

    found = minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=[(-5, 5)] * 3).x
    log_slope, offset, _ = (_PRIOR_MEANS + _PRIOR_SPREADS * found)[:, None]
    link = Link(np.exp(log_slope), offset, np.zeros((1, 2)), *rest)
    spread = np.minimum(_SHARE_SPREAD / link.sensitivity, _MOST_SPREAD)
    excess = np.log1p(_COMPANY * link.share / (1 - link.share))
    return link._replace(
        offset=offset - spread * np.minimum(excess / _SHARE_SPREAD, 1),
        spreads=np.array([[_SLOPE_SPREAD, *spread]]),
    )


def _updated(link: Link, values: np.ndarray, known: np.ndarray, weights: np.ndarray) -> Link:
    """Return Laplace's approximation to one output's link, given some instances' labels."""
    rows, counts = _sample(np.flatnonzero(weights), weights)
    if not len(rows):
        return link
    [pivot], [spreads], truth = link.pivot, link.spreads, known[rows]
    rise, level = link.slope * (values[rows] - pivot), link.slope * pivot + link.offset

    def expand(standard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steeper = np.exp(spreads[0] * standard[0]) * rise
        jacobian = np.column_stack([steeper, np.ones(len(rows))]) * spreads[None]
        return steeper + level + spreads[1] * standard[1], jacobian

    def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds, jacobian = expand(standard)
        value = standard @ standard / 2 - counts @ log_expit((2 * truth - 1) * log_odds)
        return value, standard + (counts * (expit(log_odds) - truth)) @ jacobian

    found = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * 2).x
    log_odds, jacobian = expand(found)
    curvature = np.eye(2) + (counts * expit(log_odds) * expit(-log_odds)) @ jacobian**2 * np.eye(2)
    slope = link.slope * np.exp(spreads[0] * found[0])
    return link._replace(
        slope=slope,
        offset=level + spreads[1] * found[1] - slope * pivot,
        spreads=np.minimum(spreads / np.sqrt(curvature.diagonal()), _MOST_SPREAD)[None],
    )


def _sample(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return some of the rows, with weights that stand for all of them."""
    chosen = np.random.default_rng(0).permutation(rows)[:_SAMPLE]
    return chosen, weights[chosen] * len(rows) / max(len(chosen), 1)
