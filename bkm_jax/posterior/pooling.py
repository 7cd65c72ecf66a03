"""From the probabilities of instances to the probability of their bag.

Each method is a weighted sum of the instances' probabilities. A logistic curve, fitted on
left-out bags, turns the pooled value into a probability.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bkm_jax.data.bag_array import BagArray

METHODS = ("max", "softmax", "mean", "sum")

FLOOR = 1e-6
"""A probability. A pooled value is kept this far from 0 and 1, so that its logit is finite."""


class Pooling(NamedTuple):
    """A pooling method and its calibration.

    A bag's log odds are slope · link(pooled) + size_slope · log(size) + offset.
    """

    method: str
    slope: float = 1.0
    offset: float = 0.0
    size_slope: float = 0.0
    """The slope on the log of the bag's size: how far the method leans from a mean to a sum."""
    size_range: tuple[int, int] = (1, 1)
    """The smallest and largest training bag. Sizes are clipped to this range."""

    def weights(self, probabilities: np.ndarray, bags: BagArray) -> np.ndarray:
        """Return each instance's weight in its bag's pooled value."""
        owners = bags.owners()
        if self.method == "sum":
            return np.ones(len(owners))
        if self.method == "max":
            raw = (probabilities == bags.highest(probabilities)[owners]).astype(float)
        else:
            raw = probabilities + 1e-30 if self.method == "softmax" else np.ones(len(owners))
        return raw / np.bincount(owners, raw)[owners]

    def pool(self, probabilities: np.ndarray, bags: BagArray) -> np.ndarray:
        """Return each bag's pooled value; 0 for an empty bag."""
        return bags.sum(self.weights(probabilities, bags) * probabilities)

    def without_each(self, probabilities: np.ndarray, bags: BagArray) -> np.ndarray:
        """Return, for each instance, the pooled value of the rest of its bag."""
        if self.method == "max":
            return np.maximum(bags.highest_other(probabilities), 0)
        raw = probabilities if self.method == "softmax" else np.ones(len(probabilities))
        total = bags.sum_of_others(raw * probabilities)
        if self.method == "sum":
            return total
        return np.minimum(total / np.maximum(bags.sum_of_others(raw), 1e-300), 1)

    def link(self, pooled: np.ndarray) -> np.ndarray:
        """Return the pooled value on the scale in which the log odds are linear."""
        # The squeeze keeps the ends finite without tying the values near them.
        squeezed = FLOOR + pooled * (1 - 2 * FLOOR)
        return np.log(squeezed) if self.method == "sum" else logit(squeezed)

    def log_odds(self, pooled: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds that a bag with this pooled value is positive."""
        log_odds = self.slope * self.link(pooled) + self.offset
        log_odds += self.size_slope * np.log(np.clip(sizes, *self.size_range))
        # A flat curve, from data with no signal, must still not call an empty bag positive.
        return np.where(sizes == 0, np.minimum(log_odds, logit(FLOOR)), log_odds)
