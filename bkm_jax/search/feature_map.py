"""The training instances under one way of standardising, and the centres chosen among them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.streamed import Streamed, in_blocks
from bkm_jax.data.training import Training
from bkm_jax.model.products import matmul
from bkm_jax.model.settings import Scaling, moments
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.thresholds import SCRATCH_ABOVE_INSTANCES
from bkm_jax.model.types import Matrix
from bkm_jax.pooled.views import View
from bkm_jax.search.blocks import Blocks, partition

# Random instances from which centres are picked. Their table of distances grows as the square.
_SHORTLIST_INSTANCES = 1536
# Random instances from which the scaling of large data is estimated, so as not to load it all.
_SUBSAMPLE_INSTANCES = 2**14


class Subsample(NamedTuple):
    """The instances that set the scaling and supply the centres: all, or a sample of large data."""

    training: Training
    rows: np.ndarray
    """Their row numbers among all the instances."""
    is_whole: bool

    @classmethod
    def of(cls, training: Training, num_centres: int, seed: int) -> "Subsample":
        bags, rng = training.bags, np.random.default_rng([seed, 4])
        if is_in_memory(training):
            return cls(training, np.arange(bags.num_instances), True)
        # Adding a shortlist keeps a rare class among the possible centres.
        rows = np.union1d(
            rng.integers(bags.num_instances, size=_SUBSAMPLE_INSTANCES),
            _shortlist(training, num_centres, rng),
        )
        sizes = np.bincount(bags.owners()[rows], minlength=len(bags))
        sampled = BagArray(bags.features[rows], sizes)
        return cls(replace(training, bags=sampled, known=training.known[rows]), rows, False)


def is_in_memory(training: Training) -> bool:
    """Whether a `FeatureMap` keeps all the scaled features, or computes them a block at a time."""
    is_streamed = isinstance(training.bags.features, Streamed)
    return len(training.known) <= SCRATCH_ABOVE_INSTANCES and not is_streamed


class FeatureMap:
    """The scaled features and the centres, for one value of `standardize`.

    The `width` that the methods take is a factor on `base_width`.

    Attributes
    ----------
    base_width
        The user's kernel width, or else the mean squared distance between instances.
    points
        (rows, features) float32: the subsample's features, scaled for a `width` of 1.
    centre_rows
        The centres' row numbers among all the instances. Any prefix of them is well spread too.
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
        self.standardize, self._subsample, self._kernel = standardize, subsample, spec.kernel
        # With a width of 1, the view only standardises.
        _, self.ranks, self._scaling = View.of(features, standardize, spec.kernel, 1.0)
        features = self.ranks(features) if self.ranks else features
        mean, variance = moments(features)
        offset = np.zeros_like(mean) if sparse.issparse(features) else mean
        scale = self._scaling.scale
        mean_square = float(2 * np.sum(variance / scale**2)) or 1.0
        self.base_width: float | np.ndarray = (
            mean_square if spec.fixed_width is None else spec.fixed_width
        )
        # A scalar width is ignored here, so that every scalar width gets the same centres.
        spread = mean_square if np.ndim(self.base_width) == 0 else self.base_width
        rng = np.random.default_rng(seed)
        rows = _shortlist(training, num_centres, rng)
        shortlist = Scaling(offset, scale * np.sqrt(spread)).points(features[rows])
        self._subsample_centres = rows[_kmeans_plus_plus(shortlist, num_centres, rng)]
        self.centre_rows = subsample.rows[self._subsample_centres]
        self._features = features
        self._scaled_centres: dict[tuple[float, int], Matrix] = {}
        self.points = self.scaling(1.0).points(features)

    def pairs(
        self, training: Training, rows: slice | np.ndarray, count: int, width: float = 1.0
    ) -> Blocks:
        """Return `Kernel.pairs` between the instances of `training` and the first `count` centres.

        `rows` picks those instances out of all the instances.
        """
        centres, scaling = self.centres_at(width, count), self.scaling(width)
        if self._subsample.is_whole:
            points = self.points if width == 1 else scaling.points(self._features)
            return Blocks.of([self._kernel.pairs(centres, points[rows])])

        def pairs_of_part(mask: np.ndarray) -> np.ndarray:
            blocks = in_blocks(training.bags.select(mask).features)
            ranked = (self.ranks(x) if self.ranks else x for x in blocks)
            return np.vstack([self._kernel.pairs(centres, scaling.points(x)) for x in ranked])

        masks = partition(training)
        return Blocks.of(map(pairs_of_part, masks), len(masks))

    def centres_at(self, width: float, count: int) -> Matrix:
        """Return the first `count` centres' scaled features. Equal calls share one array."""
        if (width, count) not in self._scaled_centres:
            rows = self._features[self._subsample_centres[:count]]
            self._scaled_centres[width, count] = self.scaling(width).points(rows)
        return self._scaled_centres[width, count]

    def scaling(self, width: float) -> Scaling:
        """Return the map from ranked or raw features to the inputs of a kernel of unit width."""
        return self._scaling._replace(scale=self._scaling.scale * np.sqrt(self.kernel_width(width)))

    def kernel_width(self, width: float) -> float | np.ndarray:
        """Return σ = `base_width` · `width`."""
        return self.base_width if width == 1 else self.base_width * width


def _shortlist(training: Training, num_centres: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the rows that may become centres. Each label has the same chance, however rare."""
    sizes, label = training.bags.sizes, np.nan_to_num(training.label).astype(int)
    # The instances of one bag resemble one another, so a large bag gets less than its share.
    weight = np.maximum(sizes, 1) ** -0.5
    weight /= np.maximum(np.bincount(label, weight * sizes), 1)[label]
    order = np.argsort(rng.exponential(size=sizes.sum()) / np.repeat(weight, sizes))
    return order[: max(_SHORTLIST_INSTANCES, 2 * num_centres)]


def _kmeans_plus_plus(points: Matrix, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of up to `count` distinct points, picked as k-means++ picks its seeds.

    A point's chance is proportional to its squared distance from the nearest point picked so far.
    This reaches small clusters, such as rare positives.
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
