"""How unlike the training data a bag is, and a classifier that gives way for the most unlike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.products import matmul, squared_norms
from bkm_jax.model.settings import Scaling, moments
from bkm_jax.posterior.classifier import Blocks, Classifier

# Distances are to the nearest of so many training instances.
_REFERENCES = 64
# A bag is judged by at most so many of its instances, and the training data by so many bags.
_MOST_INSTANCES, _MOST_BAGS = 64, 512
# A feature's variance counts as at least this share of the median one's, so that a rare word or a
# constant column does not make every bag that has it strange.
_LEAST_VARIANCE = 0.1
# A bag is far out if its median instance is so many times as remote as the remotest in training,
# or if its longest is so many times shorter than in any training bag.
_FARTHER, _SHORTER = 2.0, 4.0
# The second rule needs so many numbers, since a few may be near zero by chance.
_FEWEST_NUMBERS = 12
# A draw for a far bag is a training bag's label, moved by this share towards the base rate.
_TOWARDS_BASE = 0.1


class Novelty(NamedTuple):
    """What is kept of the training bags, to compare new ones with."""

    scaling: Scaling
    references: Any
    """Scaled instances, dense or sparse."""
    statistics: np.ndarray
    """(bags, 2): the means of the instances' log distances and log lengths."""
    limits: np.ndarray
    """The logs of the distance and of the length beyond which a bag is far out."""
    labels: np.ndarray
    """(bags, classes): 0 and 1, in sorted order. There are no classes for a regressor."""

    @classmethod
    def of(cls, bags: BagArray, groups: np.ndarray, labels: np.ndarray) -> "Novelty":
        """Measure each training bag against the references from other groups."""
        rng = np.random.default_rng(0)
        chosen = rng.permutation(len(bags)) + len(bags) * (bags.sizes == 0)
        chosen = (chosen <= np.sort(chosen)[:_MOST_BAGS][-1]) & (bags.sizes > 0)
        some = _some_instances(bags, chosen)
        mean, variance = moments(some.features)
        floor = _LEAST_VARIANCE * np.median(variance[variance > 0]) if variance.any() else 1
        is_dense = isinstance(some.features, np.ndarray)
        scaling = Scaling(mean * is_dense, np.sqrt(np.maximum(variance, floor)))
        rows, owners = rng.permutation(some.num_instances)[:_REFERENCES], some.owners()
        found = cls(scaling, scaling.points(some.features[rows]), *np.zeros((3, 0)))
        of_rows = groups[chosen][owners]
        is_own = of_rows[:, None] == of_rows[None, rows]
        logs = found._logs(some.features, is_own & ~is_own.all(axis=1, keepdims=True))
        # Where every instance has a near copy, as among categories, the data's spread is the unit.
        spread = np.sqrt(max(np.sum(variance / scaling.scale**2), 1))
        limits = [
            max(logs[:, 0].max(), np.log(spread)) + np.log(_FARTHER),
            some.highest(logs[:, 1]).min() - np.log(_SHORTER),
        ]
        statistics = np.add.reduceat(logs, some.starts) / some.sizes[:, None]
        order = np.lexsort([np.arange(len(labels)), *labels.T])
        return found._replace(statistics=statistics, limits=np.array(limits), labels=labels[order])

    def __call__(self, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
        """Return each bag's novelty, and the trust in its prediction, which is 1 unless it is far.

        An empty bag has nothing strange in it.
        """
        novelty, trust, is_filled = np.zeros(len(bags)), np.ones(len(bags)), bags.sizes > 0
        if not is_filled.any():
            return novelty, trust
        some = _some_instances(bags, is_filled)
        logs = self._logs(some.features)
        own = self._strangeness(np.add.reduceat(logs, some.starts) / some.sizes[:, None])
        usual = np.sort(self._strangeness(self.statistics))
        medians = logs[np.lexsort((logs[:, 0], some.owners())), 0][some.starts + some.sizes // 2]
        has_enough = some.sizes * some.features.shape[1] >= _FEWEST_NUMBERS
        shortness = has_enough * (self.limits[1] - some.highest(logs[:, 1]))
        excess = np.maximum(medians - self.limits[0], shortness).clip(0)
        novelty[is_filled] = np.where(excess > 0, 1, np.searchsorted(usual, own) / len(usual))
        trust[is_filled] = np.exp(-4 * excess)
        return novelty, trust

    def _logs(self, features: Any, is_barred: Any = False) -> np.ndarray:
        """Return (instances, 2): the logs of the distance to a reference, and of the length."""
        with np.errstate(over="ignore", invalid="ignore"):
            points = self.scaling.points(features)
            squares = squared_norms(self.references)[None] - 2 * matmul(points, self.references.T)
            nearest = np.where(is_barred, np.inf, squares).min(axis=1) + squared_norms(points)
            lengths = (features * features) @ np.float32(self.scaling.scale**-2.0)
        both = np.nan_to_num(np.column_stack([nearest, lengths]), nan=1e38, posinf=1e38)
        # The floor keeps a copy of a reference, or a row of zeros, from outweighing its bag.
        return np.log(both.clip(0) + 1e-4 * points.shape[1], dtype=float) / 2

    def _strangeness(self, statistics: np.ndarray) -> np.ndarray:
        """A bag is strange if it is remote, or if its instances are unusually long or short."""
        spreads = self.statistics.std(axis=0) + 1e-6
        remote, long = ((statistics - np.median(self.statistics, axis=0)[None]) / spreads[None]).T
        return np.maximum(remote, np.abs(long))


def _some_instances(bags: BagArray, chosen: np.ndarray) -> BagArray:
    """Return evenly spaced instances of the marked bags, in memory."""
    sizes = np.minimum(bags.sizes, _MOST_INSTANCES)[chosen]
    places = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    starts, whole, own = (
        np.repeat(one, sizes) for one in (bags.starts[chosen], bags.sizes[chosen], sizes)
    )
    return BagArray(bags.features[starts + places * whole // own], sizes)


@dataclass(frozen=True)
class Cautious(Classifier):
    """A model whose draws for a far bag give way to the labels of training bags, taken at random.

    So its probability falls back to the base rate, and its interval widens to almost everything.
    """

    model: Any
    novelty: Novelty
    instance_rates: np.ndarray
    """(outputs,) the share of the training instances that are positive."""

    def parts(self, bags: BagArray) -> Iterator[BagArray]:
        return self.model.parts(bags)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        draws, trust = self.model.log_odds_draws(bags), self.novelty(bags)[1][None, :, None]
        chances = np.nan_to_num(expit(draws))
        mixed = trust * chances + (1 - trust) * self._guesses(len(draws))[:, None]
        return np.where(trust < 1, logit(mixed.clip(1e-9, 1 - 1e-9)), draws)

    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        trust = np.repeat(self.novelty(bags)[1], bags.sizes)[None, :, None].astype(np.float32)
        for rows, block in self.model.instance_draws(bags, context):
            # Grades have one output for instances, for which the last grade will do.
            guesses = self._guesses(len(block))[:, -block.shape[2] :]
            shares = np.minimum(self.instance_rates / (guesses.mean(axis=0) + 1e-9), 1)
            guesses = (guesses * shares[None]).astype(np.float32)[:, None]
            yield rows, trust[:, rows] * np.nan_to_num(block) + (1 - trust[:, rows]) * guesses

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        trust = self.novelty(bags)[1][:, None, None]
        anything = np.outer(bags.sizes, [0, 1])[:, None]
        return trust * self.model.count_interval(bags, tails) + (1 - trust) * anything

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        trust = np.repeat(self.novelty(bags)[1], bags.sizes)[:, None]
        return trust * np.nan_to_num(self.model.log_odds_drop(bags))

    def _guesses(self, num_draws: int) -> np.ndarray:
        """Return (draws, outputs) probabilities, whose mean is the base rate."""
        labels, places = self.novelty.labels, np.random.default_rng(0).permutation(num_draws) + 0.5
        drawn = labels[(places * len(labels) / num_draws).astype(int)]
        return drawn + _TOWARDS_BASE * (labels.mean(axis=0)[None] - drawn)
