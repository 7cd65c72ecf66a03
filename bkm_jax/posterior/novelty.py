"""How unlike the training data a bag is, and a classifier that falls back for far-out bags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.products import matmul, squared_norms
from bkm_jax.model.settings import Scaling, moments
from bkm_jax.model.types import Matrix
from bkm_jax.posterior.classifier import Classifier, DrawBatches

# Training instances that are kept as references. More make a larger model and slower predictions.
_NUM_REFERENCES = 64
# Instances by which a bag is judged, so that a large bag costs no more than a small one.
_MAX_INSTANCES_PER_BAG = 64
# Training bags that are measured. More give a finer scale of novelty, and a larger model.
_MAX_TRAINING_BAGS = 512
# A feature's variance counts as at least this share of the median variance, so that a rare word or
# a constant column does not make every bag that has it novel.
_MIN_VARIANCE_SHARE = 0.1
# A bag is far out if its median instance's distance is this multiple of the largest in training.
# A smaller multiple would catch more strange bags, and more ordinary ones.
_FAR_DISTANCE_RATIO = 2.0
# A bag is also far out if its largest norm is this many times smaller than in any training bag.
_SMALL_NORM_RATIO = 4.0
# Feature values (instances × features) that the rule on norms needs. A few may be small by chance.
_MIN_VALUES_FOR_NORMS = 12
# The exponent by which trust falls beyond a limit: at twice the limit it is 1/16.
_TRUST_EXPONENT = 4
# Added to a squared distance or norm, per feature, so that a copy of a reference or a row of zeros
# does not outweigh its bag in the mean of the logs.
_SQUARE_FLOOR = 1e-4
# The share by which a fallback draw, a training bag's label, is moved towards the base rate. It
# keeps the draw's log odds finite.
_SHRINKAGE = 0.1


class Novelty(NamedTuple):
    """What is kept of the training bags, to compare new ones with."""

    scaling: Scaling
    references: Matrix
    """(references, features): scaled training instances. A distance is to the nearest of them."""
    statistics: np.ndarray
    """(bags, 2): each training bag's mean log distance and mean log norm of its instances."""
    limits: np.ndarray
    """(2,) the log distance above which, and the log norm below which, a bag is far out."""
    labels: np.ndarray
    """(bags, classes): the training bags' labels, 0 or 1, sorted. A regressor has no classes."""

    @classmethod
    def of(cls, bags: BagArray, groups: np.ndarray, labels: np.ndarray) -> "Novelty":
        """Measure each training bag against the references from other groups."""
        rng = np.random.default_rng(0)
        # A random order of the bags, with the empty ones last.
        ranks = rng.permutation(len(bags)) + len(bags) * (bags.sizes == 0)
        chosen = (ranks <= np.sort(ranks)[:_MAX_TRAINING_BAGS][-1]) & (bags.sizes > 0)
        sample = _thinned(bags, chosen)
        mean, variance = moments(sample.features)
        floor = _MIN_VARIANCE_SHARE * np.median(variance[variance > 0]) if variance.any() else 1
        offset = mean if isinstance(sample.features, np.ndarray) else np.zeros_like(mean)
        scaling = Scaling(offset, np.sqrt(np.maximum(variance, floor)))
        rows, owners = rng.permutation(sample.num_instances)[:_NUM_REFERENCES], sample.owners()
        novelty = cls(scaling, scaling.points(sample.features[rows]), *np.zeros((3, 0)))
        row_groups = groups[chosen][owners]
        is_same_group = row_groups[:, None] == row_groups[None, rows]
        is_barred = is_same_group & ~is_same_group.all(axis=1, keepdims=True)
        logs = novelty._log_distances_and_norms(sample.features, is_barred)
        # Where every instance has a near copy, as among categories, the data's spread is the unit.
        spread = np.sqrt(max(np.sum(variance / scaling.scale**2), 1))
        limits = [
            max(logs[:, 0].max(), np.log(spread)) + np.log(_FAR_DISTANCE_RATIO),
            sample.highest(logs[:, 1]).min() - np.log(_SMALL_NORM_RATIO),
        ]
        statistics = np.add.reduceat(logs, sample.starts) / sample.sizes[:, None]
        order = np.lexsort([np.arange(len(labels)), *labels.T])
        return novelty._replace(
            statistics=statistics, limits=np.array(limits), labels=labels[order]
        )

    def __call__(self, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
        """Return each bag's novelty, and the trust in its prediction, which is 1 unless it is far.

        The novelty is the share of training bags with a lower outlier score. It is 1 for a far bag
        and 0 for an empty bag.
        """
        novelty, trust, is_filled = np.zeros(len(bags)), np.ones(len(bags)), bags.sizes > 0
        if not is_filled.any():
            return novelty, trust
        sample = _thinned(bags, is_filled)
        logs = self._log_distances_and_norms(sample.features)
        scores = self._outlier_score(np.add.reduceat(logs, sample.starts) / sample.sizes[:, None])
        training_scores = np.sort(self._outlier_score(self.statistics))
        sorted_distances = logs[np.lexsort((logs[:, 0], sample.owners())), 0]
        medians = sorted_distances[sample.starts + sample.sizes // 2]
        has_enough = sample.sizes * sample.features.shape[1] >= _MIN_VALUES_FOR_NORMS
        norm_excess = has_enough * (self.limits[1] - sample.highest(logs[:, 1]))
        excess = np.maximum(medians - self.limits[0], norm_excess).clip(0)
        ranks = np.searchsorted(training_scores, scores) / len(training_scores)
        novelty[is_filled] = np.where(excess > 0, 1, ranks)
        trust[is_filled] = np.exp(-_TRUST_EXPONENT * excess)
        return novelty, trust

    def _log_distances_and_norms(
        self, features: Matrix, is_barred: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return (instances, 2): the log distance to the nearest reference, and the log norm.

        `is_barred` is (instances, references), and marks the pairs to ignore. Norms are of the
        features scaled but not centred.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            points = self.scaling.points(features)
            squares = squared_norms(self.references)[None] - 2 * matmul(points, self.references.T)
            nearest = np.where(is_barred, np.inf, squares).min(axis=1) + squared_norms(points)
            norms = (features * features) @ np.float32(self.scaling.scale**-2.0)
        squared = np.nan_to_num(np.column_stack([nearest, norms]), nan=1e38, posinf=1e38)
        return np.log(squared.clip(0) + _SQUARE_FLOOR * points.shape[1], dtype=float) / 2

    def _outlier_score(self, statistics: np.ndarray) -> np.ndarray:
        """Return the larger of each bag's z-score for distance and absolute z-score for norm."""
        spreads = self.statistics.std(axis=0) + 1e-6
        z_scores = (statistics - np.median(self.statistics, axis=0)[None]) / spreads[None]
        return np.maximum(z_scores[:, 0], np.abs(z_scores[:, 1]))


def _thinned(bags: BagArray, chosen: np.ndarray) -> BagArray:
    """Return evenly spaced instances of the marked bags, in memory."""
    sizes = np.minimum(bags.sizes, _MAX_INSTANCES_PER_BAG)[chosen]
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    starts = np.repeat(bags.starts[chosen], sizes)
    offsets = positions * np.repeat(bags.sizes[chosen], sizes) // np.repeat(sizes, sizes)
    return BagArray(bags.features[starts + offsets], sizes)


@dataclass(frozen=True)
class FarBagFallback(Classifier):
    """Wraps a model, and mixes its draws for a far bag with the labels of random training bags.

    A draw is trust · the model's + (1 − trust) · a label. As the trust falls, the bag's probability
    goes to the base rate, and its interval widens to almost everything.
    """

    model: Classifier
    novelty: Novelty
    instance_rates: np.ndarray
    """(outputs,) the share of the training instances that are positive."""

    def parts(self, bags: BagArray) -> Iterator[BagArray]:
        return self.model.parts(bags)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        draws = self.model.log_odds_draws(bags)
        trust = self.novelty(bags)[1][None, :, None]
        chances = np.nan_to_num(expit(draws))
        mixed = trust * chances + (1 - trust) * self._fallback_draws(len(draws))[:, None]
        return np.where(trust < 1, logit(mixed.clip(1e-9, 1 - 1e-9)), draws)

    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        trust = np.repeat(self.novelty(bags)[1], bags.sizes)[None, :, None].astype(np.float32)
        for rows, block in self.model.instance_draws(bags, context):
            # Grades have one output for instances, for which the last grade will do.
            fallback = self._fallback_draws(len(block))[:, -block.shape[2] :]
            shares = np.minimum(self.instance_rates / (fallback.mean(axis=0) + 1e-9), 1)
            fallback = (fallback * shares[None]).astype(np.float32)[:, None]
            yield rows, trust[:, rows] * np.nan_to_num(block) + (1 - trust[:, rows]) * fallback

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        trust = self.novelty(bags)[1][:, None, None]
        full_range = np.outer(bags.sizes, [0, 1])[:, None]
        return trust * self.model.count_interval(bags, tails) + (1 - trust) * full_range

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        trust = np.repeat(self.novelty(bags)[1], bags.sizes)[:, None]
        return trust * np.nan_to_num(self.model.log_odds_drop(bags))

    def _fallback_draws(self, num_draws: int) -> np.ndarray:
        """Return (draws, outputs) probabilities, whose mean is the base rate."""
        labels = self.novelty.labels
        positions = np.random.default_rng(0).permutation(num_draws) + 0.5
        drawn = labels[(positions * len(labels) / num_draws).astype(int)]
        return drawn + _SHRINKAGE * (labels.mean(axis=0)[None] - drawn)
