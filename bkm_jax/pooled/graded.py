"""The pooled model's predictions of grades."""

from dataclasses import dataclass

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.grades import Grades, steepness
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.posterior.classifier import EMPTY_LOG_ODDS

# A predicted grade is kept between the quantiles that leave this probability on either side, so
# that stretching for kappa never picks an implausible grade.
_TAIL_PROBABILITY = 0.1


@dataclass(frozen=True)
class PooledGrades(PooledClassifier):
    """The posterior of the pooled model for grades.

    A bag has an output for each grade. An instance has a single output: whether it raises its bag's
    grade.
    """

    outcome: Grades

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        def of_batch(part: BagArray) -> np.ndarray:
            projected, num_grades = self.project(part), len(self.outcome.cuts) - 1
            # An empty bag has the lowest grade.
            log_odds = np.full((self.num_draws, len(part), num_grades), EMPTY_LOG_ODDS)
            log_odds[..., 0] = -EMPTY_LOG_ODDS - np.log(num_grades - 1)
            scores, noise = self.scores(projected).astype(float), self.log_noise(projected.sizes)
            log_odds[:, part.sizes > 0] = self.outcome.log_odds(scores, noise)
            return log_odds

        return self.by_sorted_batch(bags, of_batch)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the index of a grade for each row of probabilities."""
        grades = self.outcome.decide(probabilities, self.left_out.get("correlation", 1))
        below = np.cumsum(probabilities, axis=1)[:, :-1]
        lowest = np.sum(below < _TAIL_PROBABILITY, axis=1)
        highest = np.sum(below < 1 - _TAIL_PROBABILITY, axis=1)
        return grades.clip(lowest, highest)

    def positive_log_odds(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        cut = self.outcome.cuts[self.outcome.first_positive]
        return (scores - cut) * steepness(self.log_noise(sizes))
