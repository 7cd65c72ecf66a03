"""From each class's log odds against the rest to the probabilities of all."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp

# The prior spreads of what one class's log odds, and its probability, add to another's log odds.
_ON_ODDS, _ON_PROBABILITY = 0.06, 1.0
# Beyond this, log odds say no more of other classes.
_SURE = 10.0


class Joint(NamedTuple):
    """How several classes go together."""

    is_exclusive: bool
    base_rates: np.ndarray
    """(classes,) the log odds of a class that has no model, as all bags or none had it."""
    mixing: np.ndarray
    """(2 · classes + 1, classes) what all the models' answers add to each one's log odds."""

    @classmethod
    def of(cls, present: np.ndarray, is_exclusive: bool) -> "Joint":
        """Start from the (bags, classes) that training had."""
        rates, count = (present.sum(axis=0) + 0.5) / (len(present) + 1), present.shape[1]
        return cls(is_exclusive, logit(rates), np.zeros((2 * count + 1, count)))

    def fitted(
        self, modelled: list[int], left_out: np.ndarray, present: np.ndarray, weights: np.ndarray
    ) -> "Joint":
        """Learn from left-out bags which classes go together, or are taken for one another.

        The arrays are (bags, classes that are `modelled`).
        """
        inputs = _inputs(left_out)
        inputs[:, :-1] -= (centre := inputs[:, :-1].mean(axis=0, keepdims=True))

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            scores = left_out + inputs @ flat.reshape(-1, len(modelled))
            total = (
                logsumexp(scores, 1, keepdims=True)
                if self.is_exclusive
                else np.logaddexp(0, scores)
            )
            # Exclusive classes weigh a bag alike, and share its one total.
            value = np.sum(weights[:, : total.shape[1]] * total) - np.sum(
                weights * present * scores
            )
            gradient = inputs.T @ (weights * (np.exp(scores - total) - present))
            return value + flat @ flat / 2, gradient.ravel() + flat

        start = np.zeros(inputs.shape[1] * len(modelled))
        found = minimize(loss, start, jac=True, method="L-BFGS-B").x.reshape(-1, len(modelled))
        found[-1:] -= centre @ found[:-1]
        mixing, count = self.mixing.copy(), len(self.base_rates)
        mixing[np.ix_([*modelled, *(count + one for one in modelled), -1], modelled)] = found
        return self._replace(mixing=mixing)

    def log_odds(self, own: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the log odds of each class's probability, given its `own` model's.

        The last axis is the classes. Each is as if that class's alone were raised by `shift`.
        """
        scores = own + _inputs(own) @ self.mixing
        if not self.is_exclusive:
            return scores + shift

        def before(values: np.ndarray) -> np.ndarray:
            return np.logaddexp.accumulate(np.insert(values, 0, -np.inf, -1), -1)[..., :-1]

        return scores + shift - np.logaddexp(before(scores), before(scores[..., ::-1])[..., ::-1])


def _inputs(log_odds: np.ndarray) -> np.ndarray:
    parts = _ON_ODDS * log_odds.clip(-_SURE, _SURE), _ON_PROBABILITY * expit(log_odds)
    return np.concatenate(
        [*parts, np.full_like(log_odds[..., :1], _ON_PROBABILITY)], -1, dtype=float
    )
