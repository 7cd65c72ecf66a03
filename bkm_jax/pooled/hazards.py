"""What the pooled model says of survival."""

from dataclasses import dataclass

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.regressor import PooledValues


@dataclass(frozen=True)
class PooledSurvival(PooledValues):
    """A bag's number is its log hazard ratio."""

    times: np.ndarray
    hazards: np.ndarray
    """(draws, times): the cumulative hazard of a bag whose number is zero."""

    def survival_draws(self, bags: BagArray, times: np.ndarray) -> np.ndarray:
        """Return (draws, bags, times): the probability of having had no event yet."""
        hazards = np.pad(self.hazards, ((0, 0), (1, 0)))[
            :, np.searchsorted(self.times, times, "right")
        ]
        ratios = np.exp(self.number_draws(bags).clip(-60, 60), dtype=np.float32)
        return np.exp(-ratios[..., None] * hazards[:, None])
