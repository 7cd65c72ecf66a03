"""From the probabilities of instances to the probability of their bag.

Each method is a weighted sum of the instances' probabilities. A logistic curve, fitted on
held-out bags, turns the pooled value into a probability.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bkm_jax.estimator.bags import Bags

METHODS = ("max", "softmax", "mean", "sum")

_FLOOR = 1e-6


class Pooling(NamedTuple):
    """A pooling method and its calibration."""

    method: str
    slope: float = 1.0
    offset: float = 0.0
    size_slope: float = 0.0
    """On the log of the bag's size: how far the method leans from a mean towards a sum."""
    size_range: tuple[int, int] = (1, 1)
    """The sizes seen in training, beyond which that is not extrapolated."""

    def weights(self, probabilities: np.ndarray, bags: Bags) -> np.ndarray:
        """Return each instance's weight in its bag's pooled value."""
        owners = bags.owners()
        if self.method == "sum":
            return np.ones(len(owners))
        if self.method == "max":
            highest = np.zeros(len(bags))
            np.maximum.at(highest, owners, probabilities)
            raw = (probabilities == highest[owners]).astype(float)
        else:
            raw = probabilities + 1e-30 if self.method == "softmax" else np.ones(len(owners))
        return raw / np.bincount(owners, raw)[owners]

    def pool(self, probabilities: np.ndarray, bags: Bags) -> np.ndarray:
        """Return each bag's pooled value; 0 for an empty bag."""
        weighted = self.weights(probabilities, bags) * probabilities
        return np.bincount(bags.owners(), weighted, minlength=len(bags))

    def log_odds(self, pooled: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds that a bag with this pooled value is positive."""
        # The squeeze keeps the ends finite without tying the values near them.
        squeezed = _FLOOR + pooled * (1 - 2 * _FLOOR)
        link = np.log(squeezed) if self.method == "sum" else logit(squeezed)
        log_odds = self.slope * link + self.offset
        log_odds += self.size_slope * np.log(np.clip(sizes, *self.size_range))
        # A flat curve, from data with no signal, must still not call an empty bag positive.
        return np.where(sizes == 0, np.minimum(log_odds, logit(_FLOOR)), log_odds)


def calibrate(
    method: str, probabilities: np.ndarray, bags: Bags, is_positive: np.ndarray, sized: bool = False
) -> tuple[Pooling, np.ndarray]:
    """Fit a method's logistic curve to non-empty bags. Return it and each bag's log loss.

    If `sized`, a larger bag may count for more.
    """
    plain = Pooling(method)
    inputs = np.stack(
        [plain.log_odds(plain.pool(probabilities, bags), bags.sizes), np.log(bags.sizes)]
    )
    centre, spread = inputs.mean(axis=1), np.maximum(inputs.std(axis=1), 1e-3)
    design = np.vstack([(inputs - centre[:, None]) / spread[:, None], np.ones(len(bags))])
    # Platt's softened targets keep the slope finite when the bags are separable.
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    target = np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss(curve: np.ndarray) -> tuple[float, np.ndarray]:
        odds = curve @ design
        return np.sum(np.logaddexp(0, odds) - target * odds), design @ (expit(odds) - target)

    # The slope stays positive: more evidence of a positive never lowers a bag's probability.
    bounds = [(0.05, None), (0, None if sized else 0), (None, None)]
    curve = minimize(loss, np.array([1.0, 0, 0]), jac=True, bounds=bounds).x
    odds, slopes = curve @ design, curve[:2] / spread
    offset, sizes = curve[2] - slopes @ centre, (int(bags.sizes.min()), int(bags.sizes.max()))
    pooling = Pooling(method, float(slopes[0]), float(offset), float(slopes[1]), sizes)
    return pooling, np.logaddexp(0, np.where(is_positive, -odds, odds))
