"""What the pooled model says of classes and labels."""

from dataclasses import dataclass

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.posterior import PooledPosterior, Seen
from bkm_jax.posterior.classifier import (
    EMPTY_LOG_ODDS,
    Blocks,
    Classifier,
    mean_log_odds,
    moments,
    probabilities,
)


@dataclass(frozen=True)
class PooledClassifier(PooledPosterior, Classifier):
    """An instance's probability is its bag's, times its own given that the bag is positive."""

    link: Link
    shown: int | None = None
    """The one output to give, for a class's own estimator; or None for all."""

    @property
    def _shown(self) -> slice:
        return slice(None) if self.shown is None else slice(self.shown, self.shown + 1)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            found = self._log_odds(self.see(part))[..., self._shown]
            log_odds = np.full((len(found), len(part), found.shape[2]), EMPTY_LOG_ODDS)
            log_odds[:, part.sizes > 0] = found
            return log_odds

        return self.by_sorted_stretch(bags, of_stretch)

    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        return ((rows, block[..., self._shown]) for rows, block in self._chances(bags, context))

    def _chances(self, bags: BagArray, context: bool) -> Blocks:
        seen = self.see(bags)
        yield slice(0, 0), np.zeros((self.num_draws, 0, self.num_outputs), "f4")
        if not bags.num_instances:
            return
        means = (seen.functions @ self.mean.coefficients.of_functions.T).astype(np.float32)
        slope, owners = (
            self.link.slope.astype(np.float32),
            np.repeat(range(len(seen.sizes)), seen.sizes),
        )
        if context:
            middles = self.link.given_positive_bag(means, seen.sizes)
            of_bags = probabilities(self._log_odds(seen).swapaxes(0, 1).astype(np.float32))
        else:
            middles = means * slope + self.link.offset_alone
        for rows, values in self.values(seen):
            values -= means[rows, None]
            values *= slope
            # The link was fitted to mean values. Widening it by the draws' variance keeps the mean
            # of their probabilities at the link's own (MacKay, 1992).
            variances = np.einsum("ido,ido->io", values, values) / self.num_draws
            values += (middles[rows] * np.sqrt(1 + np.pi / 8 * variances)).astype(np.float32)[
                :, None
            ]
            chances = probabilities(values)
            if context:
                chances *= of_bags[owners[rows]]
            yield rows, chances.swapaxes(0, 1)

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            return np.hstack([moments(block) for _, block in self._chances(part, context)])

        return self.by_stretch(bags, of_stretch, axis=1)[..., self._shown]

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            rest = np.zeros((part.num_instances, self.num_outputs))
            if not part.num_instances:
                return rest
            seen = self.see(part)
            for rows, scores in self.scores_without_each(seen):
                rest[rows] = mean_log_odds(self.outcome.predict(scores, seen.sizes))
            rest[np.repeat(seen.sizes == 1, seen.sizes)] = EMPTY_LOG_ODDS
            return np.repeat(mean_log_odds(self._log_odds(seen)), seen.sizes, axis=0) - rest

        return self.by_stretch(bags, of_stretch, axis=0)[:, self._shown]

    def _log_odds(self, seen: Seen) -> np.ndarray:
        return self.outcome.predict(self.scores(seen), seen.sizes)
