"""All that a classifier predicts, worked out from its draws in one way for both models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel

EMPTY_LOG_ODDS = -13.8
"""Of a positive label, for a bag with no instances: about one in a million."""
SWAPPED = "log evidence gained by swapping the classes"
"""A key of `left_out` that is there only if the other direction fits clearly better."""
SWAPPED_GAIN = 8.0
"""The nats that count as clearly better."""

# Bags are predicted in parts of at most so many instances, and so many values under all draws.
_PART_INSTANCES, _PART_CELLS = 2**15, 2**22

Blocks = Iterator[tuple[slice, np.ndarray]]
"""Consecutive instances, each lot with a (draws, instances, outputs) array."""


class Posterior(ABC):
    """Draws of a model, chain after chain. Results have an axis over the outputs.

    Two classes have one output, and several have one each.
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
    def nearest_centre(self, features: Any) -> np.ndarray:
        """Return the centre nearest to each instance, or -1 if there are none."""

    @abstractmethod
    def setting(self, name: str) -> Any:
        """Return a value for one of the estimator's arguments that asks for this model again."""

    @abstractmethod
    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        """Describe the model and its (chains, draws) for `summary`."""

    def parts(self, bags: BagArray, num_outputs: int = 1) -> Iterator[BagArray]:
        """Cut bags into lots that are small enough to hold all their draws."""
        most_bags = max(_PART_CELLS // (self.num_draws * num_outputs), 16)
        return bags.stretches(_PART_INSTANCES, most_bags)


class Classifier(ABC):
    """The predictions that follow from the draws of bags' log odds and instances' probabilities."""

    @abstractmethod
    def parts(self, bags: BagArray) -> Iterator[BagArray]: ...

    @abstractmethod
    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags, outputs)."""

    @abstractmethod
    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        """Yield each draw's probability that an instance is positive."""

    @abstractmethod
    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, outputs, 2): quantiles of the number of positive instances."""

    @abstractmethod
    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        """Return (instances, outputs): how far `log_odds` would fall without each instance."""

    def log_odds(self, bags: BagArray) -> np.ndarray:
        """Return (bags, outputs): the log odds of the mean probability."""
        return self._by_part(bags, lambda part: mean_log_odds(self.log_odds_draws(part)))

    def log_odds_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, outputs, 2): quantiles of the log odds."""

        def ends(part: BagArray) -> np.ndarray:
            middle = self._log_odds_given_draws(part, draws := self.log_odds_draws(part))
            low, high = np.quantile(draws, tails, axis=0)
            # A very skewed posterior can have its mean in a tail.
            return np.stack([np.minimum(low, middle), np.maximum(high, middle)], axis=2)

        return self._by_part(bags, ends)

    def _log_odds_given_draws(self, bags: BagArray, draws: np.ndarray) -> np.ndarray:
        """Return `log_odds`, given the bags' draws."""
        return mean_log_odds(draws)

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        """Return (instances, outputs): each one's probability of being positive."""
        return self.instance_moments(bags, context)[0]

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        """Return (2, instances, outputs): that probability, and its standard deviation."""
        return np.concatenate(
            [moments(block) for _, block in self.instance_draws(bags, context)], 1
        )

    def _by_part(self, bags: BagArray, compute: Callable[[BagArray], np.ndarray]) -> np.ndarray:
        return np.concatenate([compute(part) for part in self.parts(bags)])


def mean_log_odds(draws: np.ndarray) -> np.ndarray:
    """Return the log odds of the mean probability over the first axis, however near 0 or 1."""
    odds = np.exp(draws.clip(-300, 300), dtype=float)
    against = 1 / (1 + odds)
    return np.log(np.mean(odds * against, axis=0) / against.mean(axis=0))


def probabilities(log_odds: np.ndarray) -> np.ndarray:
    """Turn a float32 array of log odds into probabilities in place, quicker than `expit` would."""
    if log_odds.dtype != np.float32:
        return expit(log_odds)
    odds_against = np.exp(
        np.negative(log_odds.clip(-60, 60, out=log_odds), out=log_odds), out=log_odds
    )
    odds_against += 1
    return np.reciprocal(odds_against, out=odds_against)


def moments(draws: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation over the first axis, stacked."""
    mean = draws.mean(axis=0, dtype=float)
    deviations = draws - mean[None].astype(draws.dtype)
    return np.stack(
        [mean, np.sqrt(np.einsum("d...,d...->...", deviations, deviations) / len(draws))]
    )


def sum_by_bag(blocks: Blocks, bags: BagArray) -> np.ndarray:
    """Return (draws, bags, outputs): the sums of the blocks' values."""
    totals, owners = None, bags.owners()
    for rows, values in blocks:
        if totals is None:
            totals = np.zeros((len(values), len(bags), values.shape[2]))
        if values.size:
            present, starts = np.unique(owners[rows], return_index=True)
            totals[:, present] += np.add.reduceat(values, starts, axis=1, dtype=float)
    assert totals is not None
    return totals


def simulate_counts(blocks: Blocks, bags: BagArray) -> np.ndarray:
    """Return (draws, bags, outputs): counts of labels drawn from the blocks' probabilities."""
    rng = np.random.default_rng(0)
    return sum_by_bag(((rows, rng.random(p.shape) < p) for rows, p in blocks), bags)
