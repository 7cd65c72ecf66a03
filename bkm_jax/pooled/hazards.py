"""The pooled model's predictions of survival."""

from dataclasses import dataclass

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.regressor import PooledValues

# The bound on a log hazard ratio, which keeps its exponential within the range of float32.
_MAX_LOG_RATIO = 60


@dataclass(frozen=True)
class PooledSurvival(PooledValues):
    """The posterior of the pooled model for survival. A bag's number is its log hazard ratio."""

    times: np.ndarray
    hazards: np.ndarray
    """(draws, times): the cumulative hazard of a bag whose number is zero."""

    def survival_draws(self, bags: BagArray, times: np.ndarray) -> np.ndarray:
        """Return (draws, bags, times): the probability of having had no event yet."""
        # The hazard is a step function, which is 0 before the first stored time.
        steps = np.searchsorted(self.times, times, "right")
        hazards = np.pad(self.hazards, ((0, 0), (1, 0)))[:, steps]
        log_ratios = self.number_draws(bags).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        ratios = np.exp(log_ratios, dtype=np.float32)
        return np.exp(-ratios[..., None] * hazards[:, None])
