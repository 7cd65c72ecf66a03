"""Predicts from format 2's models of several classes, whose last step mixes their log odds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.classes import against_the_rest
from bkm_jax.posterior.several import OneVersusRest, Several

# The factors on each class's log odds and on its probability, as inputs of the mixing.
_ON_ODDS, _ON_PROBABILITY = 0.06, 1.0
# Beyond this, log odds say no more of other classes.
_SURE = 10.0


@dataclass(frozen=True)
class MixedClasses(OneVersusRest):
    """Each class's own log odds, plus a linear function of all of them."""

    mixing: np.ndarray
    """(2 · classes + 1, classes)"""

    def log_odds(self, bags: BagArray) -> np.ndarray:
        return self._mixed(self._own(bags), bags)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        return self._mixed(Several.log_odds_draws(self, bags), bags)

    def log_odds_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Each class's interval is as if the others were held at their means."""
        own = self._own(bags)
        ends = self._filled([model.log_odds_interval(bags, tails).mT for model in self.models]).mT
        return (self._mixed(own, bags) - own)[..., None] + ends

    def _own(self, bags: BagArray) -> np.ndarray:
        return self._filled([model.log_odds(bags) for model in self.models])

    def _mixed(self, own: np.ndarray, bags: BagArray) -> np.ndarray:
        parts = _ON_ODDS * own.clip(-_SURE, _SURE), _ON_PROBABILITY * expit(own)
        inputs = np.concatenate([*parts, np.full_like(own[..., :1], _ON_PROBABILITY)], -1)
        scores = own + inputs @ self.mixing
        return self._unless_empty(against_the_rest(scores), bags) if self.is_exclusive else scores
