"""The weighted average of a few models, and all that it predicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.measurement import Measurement
from bkm_jax.model.prior import Prior
from bkm_jax.model.settings import Ranks, Scaling, Settings
from bkm_jax.model.supervision import Constraints, GroupStatistics, NoisyThreshold
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.pooling import Pooling

SWAPPED = "log loss with the classes swapped"
"""A left-out score that is there only if that direction fits clearly better."""


class Component(NamedTuple):
    """One model in the average."""

    weight: float
    """Of its log odds, in those of a bag."""
    instance_weight: float
    """Of its probability, in that of an instance."""
    settings: Settings
    draws: Draws
    pooling: Pooling

    def response(self, features: np.ndarray) -> np.ndarray:
        """Return the mean of f over the draws."""
        return self.draws.response(self.settings, self.settings.rank(features))

    def instance_draws(self, features: np.ndarray) -> np.ndarray:
        """Return (draws, rows) float32: each draw's probability that an instance is positive."""
        result = np.empty((len(self.draws), features.shape[0]), np.float32)
        for rows, values in self.draws.probabilities(self.settings, self.settings.rank(features)):
            result[:, rows] = values
        return result

    def bag_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags): each draw's log odds that a bag is positive."""
        pooled, _ = _pooled_draws(self, self.settings.rank(bags.features), bags)
        return self.pooling.log_odds(pooled, bags.sizes)

    def around_mode(self, features: np.ndarray, count: int = 8) -> np.ndarray:
        """Return (1 + count, rows): the mean of f, then deviations of some draws from it.

        With standard normal weights, as in the chains' starts, the deviations add up to the
        spread of all the draws.
        """
        mean, some = self.response(features), self.draws.take(np.arange(count) % len(self.draws))
        batches = some.responses(self.settings, self.settings.rank(features))
        return np.vstack([mean, (np.hstack([f for _, f in batches]) - mean) / np.sqrt(count)])


@dataclass(frozen=True)
class Posterior:
    """The components, with the leading one first."""

    components: tuple[Component, ...]
    num_candidates: int
    """How many the search tried."""
    left_out: dict[str, float]
    """Scores on left-out bags, by name."""

    def with_chains(self, draws: Draws, bags: BagArray) -> "Posterior":
        """Give the leading component the chains' draws in place of those around its mode.

        Its pooling was calibrated on the mode's left-out bags. To carry that over, the chains'
        pooled values on some training `bags` are matched to the mode's in mean and spread.
        """
        lead, *others = self.components
        pooling, features = lead.pooling, lead.settings.rank(bags.features)
        if pooling != Pooling(pooling.method):
            old, new = (
                pooling.link(pooling.pool(one.mean(lead.settings, features), bags))[bags.sizes > 0]
                for one in (lead.draws, draws)
            )
            slope = pooling.slope * (old.std() + 0.01) / (new.std() + 0.01)
            offset = pooling.offset + pooling.slope * old.mean() - slope * new.mean()
            pooling = pooling._replace(slope=float(slope), offset=float(offset))
        return replace(self, components=(lead._replace(draws=draws, pooling=pooling), *others))

    def log_odds(self, bags: BagArray) -> np.ndarray:
        """Return the log odds that each bag is positive."""
        total = np.zeros(len(bags))
        for weight, (*_, settings, draws, pooling), features in weighted(
            self.components, "weight", bags
        ):
            pooled = pooling.pool(draws.mean(settings, features), bags)
            total += weight * pooling.log_odds(pooled, bags.sizes)
        return total

    def falls(self, bags: BagArray) -> np.ndarray:
        """Return how far each instance's bag would fall in log odds without it."""
        total, owners = np.zeros(bags.num_instances), bags.owners()
        for weight, (*_, settings, draws, pooling), features in weighted(
            self.components, "weight", bags
        ):
            chance = draws.mean(settings, features)
            whole = pooling.log_odds(pooling.pool(chance, bags), bags.sizes)[owners]
            rest = pooling.log_odds(pooling.without_each(chance, bags), bags.sizes[owners] - 1)
            total += weight * (whole - rest)
        return total

    def instance_mean(self, bags: BagArray) -> np.ndarray:
        """Return each instance's probability of being positive."""
        parts = weighted(self.components, "instance_weight", bags)
        return np.minimum(sum(w * one.draws.mean(one.settings, x) for w, one, x in parts), 1)

    def instance_spread(self, bags: BagArray) -> np.ndarray:
        """Return the standard deviation of that, within the components and between them."""
        mean, square = np.zeros((2, bags.num_instances))
        for weight, one, features in weighted(self.components, "instance_weight", bags):
            for rows, values in one.draws.probabilities(one.settings, features):
                mean[rows] += weight * values.mean(axis=0, dtype=float)
                square[rows] += weight * np.square(values, dtype=float).mean(axis=0)
        return np.sqrt(np.maximum(square - mean**2, 0))

    def log_odds_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, 2): the weighted mean of the components' quantiles of the log odds."""
        total = np.zeros((len(bags), 2))
        for weight, one, features in weighted(self.components, "weight", bags):
            pooled, middle = _pooled_draws(one, features, bags)
            low, high = np.quantile(pooled, tails, axis=0)
            # A very skewed posterior can have its mean, which `log_odds` uses, in a tail.
            ends = np.minimum(low, middle), np.maximum(high, middle)
            total += weight * np.column_stack([one.pooling.log_odds(e, bags.sizes) for e in ends])
        return total

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, 2): quantiles of the number of positives."""
        counts, weights = [], []
        for weight, one, features in weighted(self.components, "instance_weight", bags):
            counts.append(_sum_by_bag(one, features, bags, None))
            weights += [weight * len(counts[0]) / len(one.draws)] * len(one.draws)
        return np.quantile(np.vstack(counts), tails, 0, method="inverted_cdf", weights=weights).T


def weighted(
    components: Sequence[Component], kind: str, bags: BagArray
) -> Iterator[tuple[float, Component, np.ndarray]]:
    """Yield the components that have a weight of some kind, with it and the ranked features."""
    # All that use ranks have the same ones.
    features: dict[bool, np.ndarray] = {}
    for one in components:
        if weight := getattr(one, kind):
            if (key := one.settings.ranks is None) not in features:
                features[key] = one.settings.rank(bags.features)
            yield weight, one, features[key]


POSTERIOR_TYPES: dict[str, type] = {
    "Component": Component,
    "Constraints": Constraints,
    "Draws": Draws,
    "GroupStatistics": GroupStatistics,
    "Kernel": Kernel,
    "Measurement": Measurement,
    "NoisyThreshold": NoisyThreshold,
    "Pooling": Pooling,
    "Posterior": Posterior,
    "Prior": Prior,
    "Ranks": Ranks,
    "Scaling": Scaling,
    "Settings": Settings,
}
"""The classes of a stored posterior, by the names of their records."""


def _pooled_draws(
    one: Component, features: np.ndarray, bags: BagArray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each draw's pooled values, (draws, bags), and those of the posterior mean.

    The instances' weights in their bags are those of the mean, which the calibration is for.
    """
    mean = one.draws.mean(one.settings, features)
    shares = one.pooling.weights(mean, bags)
    return _sum_by_bag(one, features, bags, shares), bags.sum(shares * mean)


def _sum_by_bag(
    one: Component, features: np.ndarray, bags: BagArray, weights: np.ndarray | None
) -> np.ndarray:
    """Sum weighted probabilities, or else simulated labels, by bag: (draws, bags)."""
    totals, owners = np.zeros((len(one.draws), len(bags))), bags.owners()
    rng = np.random.default_rng(0)
    for rows, values in one.draws.probabilities(one.settings, features):
        terms = rng.random(values.shape) < values if weights is None else values * weights[rows]
        present, starts = np.unique(owners[rows], return_index=True)
        totals[:, present] += np.add.reduceat(terms, starts, axis=1, dtype=float)
    return totals
