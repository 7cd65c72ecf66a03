"""Predicts from format 2's models of several classes, whose last step mixes their log odds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.classes import against_the_rest
from bkm_jax.posterior.several import OneVersusRest, Several

# These numbers are part of format 2, whose stored `mixing` was fitted to inputs scaled by them.
# The factor on each class's log odds.
_LOG_ODDS_SCALE = 0.06
# The factor on each class's probability, and the value of the constant input.
_PROBABILITY_SCALE = 1.0
# Log odds are clipped to this, since a surer class says no more about the other classes.
_MAX_LOG_ODDS = 10.0


@dataclass(frozen=True)
class MixedClasses(OneVersusRest):
    """Adds to each class's log odds a linear function of all the classes' predictions."""

    mixing: np.ndarray
    """(2 · classes + 1, classes): weights on the log odds, the probabilities and a constant."""

    def log_odds(self, bags: BagArray) -> np.ndarray:
        return self._mixed(self._unmixed(bags), bags)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        return self._mixed(Several.log_odds_draws(self, bags), bags)

    def log_odds_with_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return each class's interval, with the other classes held at their means."""
        unmixed = self._unmixed(bags)
        intervals = [model.log_odds_with_interval(bags, tails).mT for model in self.models]
        ends = self._join_outputs(intervals).mT
        return (self._mixed(unmixed, bags) - unmixed)[..., None] + ends

    def _unmixed(self, bags: BagArray) -> np.ndarray:
        return self._join_outputs([model.log_odds(bags) for model in self.models])

    def _mixed(self, unmixed: np.ndarray, bags: BagArray) -> np.ndarray:
        clipped = unmixed.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        constant = np.full_like(unmixed[..., :1], _PROBABILITY_SCALE)
        parts = _LOG_ODDS_SCALE * clipped, _PROBABILITY_SCALE * expit(unmixed), constant
        inputs = np.concatenate(parts, axis=-1)
        scores = unmixed + inputs @ self.mixing
        return (
            self._fill_empty_bags(against_the_rest(scores), bags) if self.is_exclusive else scores
        )
