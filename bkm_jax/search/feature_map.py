"""The training instances under one way of standardising, and the centres chosen among them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.streamed import Streamed, in_blocks
from bkm_jax.data.training import Training
from bkm_jax.model.products import matmul
from bkm_jax.model.settings import Scaling, moments
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.thresholds import SCRATCH_ABOVE_INSTANCES
from bkm_jax.pooled.views import View
from bkm_jax.search.blocks import Blocks, cut

# Centres are picked from so many random instances.
_POOL = 1536
# Large data is scaled by about so many.
_SURVEY = 2**14


class Subsample(NamedTuple):
    """The instances that settle the scaling and hold the centres: all, or some of large data."""

    training: Training
    rows: np.ndarray
    """Which of all the instances they are."""
    is_whole: bool

    @classmethod
    def of(cls, training: Training, num_centres: int, seed: int) -> "Subsample":
        bags, rng = training.bags, np.random.default_rng([seed, 4])
        if is_held(training):
            return cls(training, np.arange(bags.num_instances), True)
        # The second lot keeps a rare class among those from which centres are picked.
        rows = np.union1d(
            rng.integers(bags.num_instances, size=_SURVEY), _pool(training, num_centres, rng)
        )
        some = BagArray(bags.features[rows], np.bincount(bags.owners()[rows], minlength=len(bags)))
        return cls(replace(training, bags=some, known=training.known[rows]), rows, False)


def is_held(training: Training) -> bool:
    """Whether a `FeatureMap` keeps all the scaled features, or works them out a block at a time."""
    return len(training.known) <= SCRATCH_ABOVE_INSTANCES and not isinstance(
        training.bags.features, Streamed
    )


class FeatureMap:
    """Scaled features. A *width* here is a factor on `unit`, which they already include.

    Attributes
    ----------
    unit
        The user's kernel width, or else the mean squared distance between instances.
    points
        Those of the survey.
    rows
        Which instances are the centres. Any first few of them are well spread too.
    """

    def __init__(
        self,
        spec: ModelSpec,
        subsample: Subsample,
        standardize: bool | str,
        num_centres: int,
        seed: int,
    ) -> None:
        training, features = subsample.training, subsample.training.bags.features
        self.standardize, self._survey, self._kernel = standardize, subsample, spec.kernel
        # With a width of 1, the view only standardises.
        _, self.ranks, self._scaling = View.of(features, standardize, spec.kernel, 1.0)
        features = self.ranks(features) if self.ranks else features
        mean, variance = moments(features)
        mean, scale = mean * (not sparse.issparse(features)), self._scaling.scale
        typical = float(2 * np.sum(variance / scale**2)) or 1.0
        self.unit: Any = typical if spec.fixed_width is None else spec.fixed_width
        # The same points whatever single width is set, so that the centres are the same too.
        spread = typical if np.ndim(self.unit) == 0 else self.unit
        rows = _pool(training, num_centres, rng := np.random.default_rng(seed))
        pool = Scaling(mean, scale * np.sqrt(spread)).points(features[rows])
        self._centres = rows[_spread_out(pool, num_centres, rng)]
        self.rows = subsample.rows[self._centres]
        self._features, self._scaled = features, dict[tuple[float, int], Any]()
        self.points = self.scaling(1.0).points(features)

    def pairs(self, training: Training, rows: Any, count: int, width: float = 1.0) -> Blocks:
        """Return `Kernel.pairs` with the first centres, for bags that are some `rows` of all."""
        centres, scaling = self.centres_at(width, count), self.scaling(width)
        if self._survey.is_whole:
            points = self.points if width == 1 else scaling.points(self._features)
            return Blocks.of([self._kernel.pairs(centres, points[rows])])

        def of_part(mask: np.ndarray) -> np.ndarray:
            blocks = in_blocks(training.bags.select(mask).features)
            ranked = (self.ranks(x) if self.ranks else x for x in blocks)
            return np.vstack([self._kernel.pairs(centres, scaling.points(x)) for x in ranked])

        return Blocks.of(map(of_part, masks := cut(training)), len(masks))

    def centres_at(self, width: float, count: int) -> Any:
        """Return those of the first centres alone: one array for all the models that use them."""
        if (width, count) not in self._scaled:
            rows = self._features[self._centres[:count]]
            self._scaled[width, count] = self.scaling(width).points(rows)
        return self._scaled[width, count]

    def scaling(self, width: float) -> Scaling:
        """Return the map from ranked or raw features to those of a kernel of unit width."""
        return self._scaling._replace(scale=self._scaling.scale * np.sqrt(self.width(width)))

    def width(self, width: float) -> Any:
        """Return σ."""
        return self.unit if width == 1 else self.unit * width


def _pool(training: Training, num_centres: int, rng: np.random.Generator) -> np.ndarray:
    """Draw rows, equally many for each label however few bags have it."""
    sizes, label = training.bags.sizes, np.nan_to_num(training.label).astype(int)
    # The instances of one bag resemble one another, so a large bag gets less than its share.
    weight = np.maximum(sizes, 1) ** -0.5
    weight /= np.maximum(np.bincount(label, weight * sizes), 1)[label]
    order = np.argsort(rng.exponential(size=sizes.sum()) / np.repeat(weight, sizes))
    return order[: max(_POOL, 2 * num_centres)]


def _spread_out(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Pick up to `count` distinct points, each with a chance that grows with its distance.

    This is k-means++ on one table of distances. It reaches small clusters, as of rare positives.
    """
    inner = matmul(points, points.T)
    norms, nearest = inner.diagonal(), np.full(len(inner), np.inf)
    chosen = [0]
    while len(chosen) < count:
        last = chosen[-1]
        distance = norms + norms[last] - 2 * inner[last]
        # Rounding leaves a little distance between equal points.
        nearest = np.minimum(nearest, np.where(distance > 1e-5 * norms[last], distance, 0))
        total = np.cumsum(nearest)
        if not total[-1] > 0:
            break
        chosen.append(int(np.searchsorted(total, rng.random() * total[-1], "right")))
    return np.array(chosen)
