"""What the pooled model says of grades."""

from dataclasses import dataclass

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.grades import Grades, steepness
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.posterior.classifier import EMPTY_LOG_ODDS

# A predicted grade lies between the quantiles that leave this much probability on either side.
_TAIL = 0.1


@dataclass(frozen=True)
class PooledGrades(PooledClassifier):
    """Bags have an output for each grade, and instances one: that of raising their bag's grade."""

    outcome: Grades

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            seen, shape = self.see(part), (self.num_draws, len(part), len(self.outcome.cuts) - 1)
            found = np.full(shape, EMPTY_LOG_ODDS)
            found[..., 0] = -EMPTY_LOG_ODDS - np.log(shape[2] - 1)
            scores, noise = self.scores(seen).astype(float), self.log_noise(seen.sizes)
            found[:, part.sizes > 0] = self.outcome.log_odds(scores, noise)
            return found

        return self.by_sorted_stretch(bags, of_stretch)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the number of a grade for each row of probabilities."""
        found = self.outcome.decide(probabilities, self.left_out.get("correlation", 1))
        below = np.cumsum(probabilities, axis=1)[:, :-1]
        return found.clip(*(np.sum(below < tail, axis=1) for tail in (_TAIL, 1 - _TAIL)))

    def of_positive(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        cut = self.outcome.cuts[self.outcome.first_positive]
        return (scores - cut) * steepness(self.log_noise(sizes))
