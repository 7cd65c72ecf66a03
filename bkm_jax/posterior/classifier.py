"""The predictions of a classifier, computed from its draws in the same way for both models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.types import Matrix

EMPTY_LOG_ODDS = -13.8
"""The log odds that a bag with no instances is positive: about one in a million."""
SWAPPED = "log evidence gained by swapping the classes"
"""A key of `left_out` that is there only if swapping the two classes fits clearly better."""
SWAPPED_GAIN = 8.0
"""The gain in log evidence, in nats, that counts as clearly better. Less would warn more often."""

# Instances in each part of the bags that is predicted at once, which bounds the memory.
_PART_INSTANCES = 2**15
# Values (draws × bags × outputs) in such a part, for the same reason.
_PART_CELLS = 2**22
# Bags that a part may hold however many draws there are, so that the parts do not become tiny.
_MIN_PART_BAGS = 16

DrawBatches = Iterator[tuple[slice, np.ndarray]]
"""Yields slices of consecutive instances, each with a (draws, instances, outputs) array."""


class Posterior(ABC):
    """Draws of a model, chain after chain. Results have an axis over the outputs.

    Two classes share one output. With more classes, each class has an output.
    """

    left_out: dict[str, float]
    """Scores on bags that refits left out, by name."""

    @property
    @abstractmethod
    def num_draws(self) -> int: ...

    @property
    @abstractmethod
    def is_sampled(self) -> bool:
        """Whether the draws come from chains, and not from the Gaussian around a mode."""

    @property
    @abstractmethod
    def centre_instances(self) -> np.ndarray:
        """The number of the training instance that stands for each kernel centre."""

    @property
    @abstractmethod
    def kernel(self) -> Kernel: ...

    @abstractmethod
    def nearest_centre(self, features: Matrix) -> np.ndarray:
        """Return the centre nearest to each instance, or -1 if there are none."""

    @abstractmethod
    def setting(self, name: str) -> Any:
        """Return the value of the estimator's argument `name` that asks for this model again."""

    @abstractmethod
    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the lines that head `summary`.

        `chosen` names the settings that the fit chose, and `shape` is (chains, draws).
        """

    def parts(self, bags: BagArray, num_outputs: int = 1) -> Iterator[BagArray]:
        """Split the bags into parts that are small enough to hold all their draws in memory."""
        max_bags = max(_PART_CELLS // (self.num_draws * num_outputs), _MIN_PART_BAGS)
        return bags.stretches(_PART_INSTANCES, max_bags)


class Classifier(ABC):
    """The predictions that follow from the draws of bags' log odds and instances' probabilities."""

    @abstractmethod
    def parts(self, bags: BagArray) -> Iterator[BagArray]: ...

    @abstractmethod
    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags, outputs): each draw's log odds that a bag is positive."""

    @abstractmethod
    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        """Yield each draw's probability that an instance is positive.

        Without `context`, each instance is scored apart from the rest of its bag.
        """

    @abstractmethod
    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, outputs, 2): the `tails` quantiles of the number of positive instances."""

    @abstractmethod
    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        """Return (instances, outputs): how far `log_odds` would fall without each instance."""

    def log_odds(self, bags: BagArray) -> np.ndarray:
        """Return (bags, outputs): the log odds of the mean probability."""
        return self._by_part(bags, lambda part: mean_log_odds(self.log_odds_draws(part)))

    def log_odds_with_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, outputs, 3): `log_odds`, and then the `tails` quantiles of its draws."""

        def interval(part: BagArray) -> np.ndarray:
            draws = self.log_odds_draws(part)
            middle = self._log_odds_given_draws(part, draws)
            low, high = np.quantile(draws, tails, axis=0)
            # A very skewed posterior can have its mean in a tail.
            return np.stack([middle, np.minimum(low, middle), np.maximum(high, middle)], axis=2)

        return self._by_part(bags, interval)

    def _log_odds_given_draws(self, bags: BagArray, draws: np.ndarray) -> np.ndarray:
        """Return `log_odds`, given the bags' draws."""
        return mean_log_odds(draws)

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        """Return (instances, outputs): each instance's probability of being positive."""
        return self.instance_moments(bags, context)[0]

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        """Return (2, instances, outputs): each probability's mean and standard deviation."""
        blocks = self.instance_draws(bags, context)
        return np.concatenate([moments(block) for _, block in blocks], axis=1)

    def explanation(self, bags: BagArray) -> np.ndarray:
        """Return (3, instances, outputs): `instance_moments`, and then `log_odds_drop`."""
        return np.concatenate([self.instance_moments(bags), self.log_odds_drop(bags)[None]])

    def _by_part(self, bags: BagArray, compute: Callable[[BagArray], np.ndarray]) -> np.ndarray:
        return np.concatenate([compute(part) for part in self.parts(bags)])


def mean_log_odds(draws: np.ndarray) -> np.ndarray:
    """Return the log odds of the mean probability over the first axis, however near 0 or 1."""
    odds = np.exp(draws.clip(-300, 300), dtype=float)
    against = 1 / (1 + odds)
    return np.log(np.mean(odds * against, axis=0) / against.mean(axis=0))


def probabilities(log_odds: np.ndarray) -> np.ndarray:
    """Turn log odds into probabilities. float32 is overwritten, which is quicker than `expit`."""
    if log_odds.dtype != np.float32:
        return expit(log_odds)
    log_odds.clip(-60, 60, out=log_odds)
    odds_against = np.exp(np.negative(log_odds, out=log_odds), out=log_odds)
    odds_against += 1
    return np.reciprocal(odds_against, out=odds_against)


def moments(draws: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation over the first axis, stacked."""
    mean = draws.mean(axis=0, dtype=float)
    deviations = draws - mean[None].astype(draws.dtype)
    variance = np.einsum("d...,d...->...", deviations, deviations) / len(draws)
    return np.stack([mean, np.sqrt(variance)])


def sum_by_bag(blocks: DrawBatches, bags: BagArray) -> np.ndarray:
    """Return (draws, bags, outputs): the sum of the blocks' values over each bag's instances."""
    totals, owners = None, bags.owners()
    for rows, values in blocks:
        if totals is None:
            totals = np.zeros((len(values), len(bags), values.shape[2]))
        if values.size:
            present, starts = np.unique(owners[rows], return_index=True)
            totals[:, present] += np.add.reduceat(values, starts, axis=1, dtype=float)
    assert totals is not None
    return totals


def simulate_counts(blocks: DrawBatches, bags: BagArray) -> np.ndarray:
    """Return (draws, bags, outputs): counts of labels drawn from the blocks' probabilities."""
    rng = np.random.default_rng(0)
    return sum_by_bag(((rows, rng.random(p.shape) < p) for rows, p in blocks), bags)
