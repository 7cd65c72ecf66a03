"""The pooled model's predictions of numbers, in the user's units."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.numbers import DEGREES_OF_FREEDOM, STD_OF_T, Numbers
from bkm_jax.pooled.posterior import PooledPosterior, ProjectedBags
from bkm_jax.posterior.classifier import DrawBatches, moments

# The fewest simulated measurements behind an interval, which trades its noise against time.
_MIN_SIMULATIONS = 4096


@dataclass(frozen=True)
class PooledValues(PooledPosterior):
    """A posterior that gives each bag a number, and each instance a value. No bag may be empty."""

    def number_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags): each bag's number, without noise."""
        return self.by_sorted_batch(bags, lambda part: self._numbers(self.project(part)))

    def bag_moments(self, bags: BagArray) -> np.ndarray:
        """Return (2, bags): the mean of each bag's number, and its standard deviation."""
        return self.by_sorted_batch(bags, lambda part: moments(self._numbers(self.project(part))))

    def interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, 2): quantiles of each bag's number."""
        draws = (self.number_draws(part) for part in self.parts(bags))
        return np.vstack([np.quantile(numbers, tails, 0).T for numbers in draws])

    def value_draws(self, bags: BagArray) -> DrawBatches:
        """Yield each instance's value: its number, or under a sum what it adds to its bag's."""
        levels = self.draws.coefficients.of_linear[:, 0] - self.draws.centre
        unit = getattr(self.outcome, "unit", 1) / self.size_scale.typical**self.size_scale.is_sum
        for rows, values in self.values(self.project(bags)):
            values = values.swapaxes(0, 1) + levels[:, None, None].astype(float)
            yield rows, getattr(self.outcome, "offset", 0) + unit * values

    def value_moments(self, bags: BagArray) -> np.ndarray:
        """Return (2, instances): the mean and standard deviation of each instance's value."""

        def of_batch(part: BagArray) -> np.ndarray:
            return np.hstack([moments(block[..., 0]) for _, block in self.value_draws(part)])

        return self.by_batch(bags, of_batch, axis=1)

    def drop(self, bags: BagArray) -> np.ndarray:
        """Return how far each bag's expected number would fall without each of its instances.

        Removing a lone instance leaves an empty bag, whose sum is 0. Under any other pooling, that
        instance's drop is NaN.
        """

        def of_batch(part: BagArray) -> np.ndarray:
            projected, rest_sizes = self.project(part), np.repeat(part.sizes - 1, part.sizes)
            blocks = self.scores_without_each(projected)
            rest = [
                self.outcome.predict(scores, rest_sizes[rows]).mean(axis=0)
                for rows, scores in blocks
            ]
            of_empty_bag = 0 if self.size_scale.is_sum else np.nan
            whole = np.repeat(self._numbers(projected).mean(axis=0), part.sizes)
            return whole - np.where(rest_sizes > 0, np.vstack(rest)[:, 0], of_empty_bag)

        return self.by_batch(bags, of_batch, axis=0)

    def _numbers(self, projected: ProjectedBags) -> np.ndarray:
        return self.outcome.predict(self.scores(projected), projected.sizes)[..., 0]


@dataclass(frozen=True)
class PooledRegressor(PooledValues):
    """The posterior for numbers. Its spreads and intervals include a new measurement's noise."""

    outcome: Numbers

    @property
    def noise(self) -> float:
        """The standard deviation of the noise, in a bag of typical size."""
        return float(
            self.outcome.unit * STD_OF_T * np.exp(self.draws.coefficients.log_noise).mean()
        )

    def noise_draws(self, sizes: np.ndarray) -> np.ndarray:
        """Return (draws, bags): the scale of each bag's noise."""
        return self.outcome.unit * np.exp(self.log_noise(sizes)[..., 0])

    def bag_moments(self, bags: BagArray) -> np.ndarray:
        """Return (2, bags): the mean of a new measurement, and its standard deviation."""

        def of_batch(part: BagArray) -> np.ndarray:
            mean, spread = moments(self._numbers(self.project(part)))
            noise = STD_OF_T**2 * np.mean(self.noise_draws(part.sizes) ** 2, axis=0)
            return np.stack([mean, np.sqrt(spread**2 + noise)])

        return self.by_sorted_batch(bags, of_batch)

    def interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, 2): quantiles of a new measurement."""
        repeats = -(-_MIN_SIMULATIONS // self.num_draws)
        levels = (np.arange(repeats * self.num_draws) + 0.5) / (repeats * self.num_draws)
        errors = np.random.default_rng(0).permutation(stdtrit(DEGREES_OF_FREEDOM, levels))

        def of_batch(part: BagArray) -> np.ndarray:
            noise = errors.reshape(repeats, -1, 1) * self.noise_draws(part.sizes)[None]
            simulated = self._numbers(self.project(part))[None] + noise
            return np.quantile(simulated, tails, axis=(0, 1)).T

        return self.by_batch(bags, of_batch, axis=0)
