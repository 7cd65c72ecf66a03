"""From an instance's value to its probability of being positive.

The pooled f has no level of its own, so the level comes from a mixture. The instances of positive
bags are negatives and a share π of positives. So the odds that an instance comes from a positive
bag, over their base rate, are (1 − π)(1 + exp(a · f + c)), and a · f + c is the log odds that it
is positive, given that its bag is. That is fitted to values from refits which left the bags out.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from bkm_jax.model.supervision import UNKNOWN

# The prior means and spreads of log a, of c and of the log odds of π, for f of unit spread.
_PRIOR_MEANS, _PRIOR_SPREADS = np.array([1.0, -2.0, -1.0]), np.array([1.0, 5.0, 1.5])
# The mixture is fitted on about so many instances from each kind of bag.
_SAMPLE = 2**13


class Link(NamedTuple):
    """Log odds that are linear in the value. Each field is (outputs,)."""

    slope: np.ndarray
    offset: np.ndarray
    """For an instance of a positive bag."""
    offset_alone: np.ndarray
    """For an instance whose bag is not known."""

    @classmethod
    def fit(
        cls, values: np.ndarray, sizes: np.ndarray, labels: np.ndarray, known: np.ndarray
    ) -> "Link":
        """Fit (instances, outputs) standardised values to the bags' labels, which may be NaN."""
        # The instances of one bag resemble one another, so a large bag counts for less than all.
        weights, labels = np.repeat(sizes**-0.5, sizes), np.repeat(labels, sizes, axis=0)
        found = [
            _fit(*columns, weights) for columns in zip(values.T, labels.T, known.T, strict=True)
        ]
        return cls(*np.transpose(found))

    def after(self, factor: np.ndarray, shift: np.ndarray) -> "Link":
        """Return the link for values that must first be turned into factor · value + shift."""
        change = self.slope * shift
        return Link(self.slope * factor, self.offset + change, self.offset_alone + change)

    def given_positive_bag(self, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds of each instance, given that its bag holds at least one positive."""
        log_odds = values * self.slope[None] + self.offset[None]
        log_odds = log_odds.clip(-200, 200)
        none = np.add.reduceat(log_expit(-log_odds), np.cumsum(sizes) - sizes)
        chances = expit(log_odds) / np.repeat(-np.expm1(none), sizes, axis=0)
        return logit(chances.clip(1e-12, 1 - 1e-6))


def _fit(
    values: np.ndarray, labels: np.ndarray, known: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    positive, negative = (np.flatnonzero(labels == label) for label in (1, 0))
    base = np.log((weights[positive].sum() + 0.5) / (weights[negative].sum() + 0.5))
    # Known labels say more than their bags' do, and are spared the assumption of a mixture.
    told = _sample(np.flatnonzero((known != UNKNOWN) & (labels != 0)), np.ones(len(values)))
    mixed = [_sample(rows, weights) for rows in (positive, negative)]
    rows, counts = map(np.concatenate, zip(*mixed, strict=True))
    counts *= min(len(positive), len(negative)) > 0

    def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope, offset, share = _PRIOR_MEANS + _PRIOR_SPREADS * standard
        value, gradient = standard @ standard / 2, np.zeros(3)
        for (members, weight), truth, is_mixture in (((rows, counts), labels, 1), (told, known, 0)):
            rise = np.exp(log_slope) * values[members]
            log_odds, inner = rise + offset, np.ones(len(members))
            if is_mixture:
                log_odds, inner = base + log_expit(-share) - log_expit(-log_odds), expit(log_odds)
            value -= weight @ log_expit((2 * truth[members] - 1) * log_odds)
            pull = weight * (expit(log_odds) - truth[members])
            gradient += (pull * inner) @ rise, pull @ inner, -is_mixture * expit(share) * pull.sum()
        return value, standard + _PRIOR_SPREADS * gradient

    found = minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=[(-5, 5)] * 3).x
    log_slope, offset, share = _PRIOR_MEANS + _PRIOR_SPREADS * found
    return np.exp(log_slope), offset, offset + log_expit(base + log_expit(-share))


def _sample(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return some of the rows, with weights that stand for all of them."""
    chosen = np.random.default_rng(0).permutation(rows)[:_SAMPLE]
    return chosen, weights[chosen] * len(rows) / max(len(chosen), 1)
