"""One fully specified model, and the maps from the user's features to its kernel's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior

_NUM_LEVELS = 32
_SAMPLE = 4096
_BLOCK = 1024


class Scaling(NamedTuple):
    """The map (x − offset) / scale."""

    offset: Any
    scale: Any

    def __call__(self, features: Any) -> Any:
        return (features - self.offset[None, :]) / self.scale[None, :]

    def points(self, features: Any) -> Any:
        """Return the scaled features as float32, without a copy of them all in float64.

        Sparse features, for which the offset is zero, stay sparse.
        """
        if sparse.issparse(features):
            values = (features.data / self.scale[features.indices]).clip(-1e12, 1e12)
            parts = values.astype(np.float32), features.indices, features.indptr
            return sparse.csr_array(parts, shape=features.shape)
        points = np.empty(features.shape, np.float32)
        for start in range(0, len(features), _BLOCK):
            # Beyond this a squared distance would overflow; any such point is simply far away.
            points[start : start + _BLOCK] = self(features[start : start + _BLOCK]).clip(
                -1e12, 1e12
            )
        return points


class Ranks(NamedTuple):
    """The map from each feature to its rank among the training values, from −½ to ½.

    It is linear between knots and constant beyond them. Tied values share their middle rank.
    """

    knots: Any
    """(features, knots), sorted."""
    levels: Any
    """The same shape: the rank at each knot."""

    @classmethod
    def of(cls, features: np.ndarray) -> "Ranks":
        """Place knots at evenly spaced ranks of up to 4,096 rows."""
        rows = np.random.default_rng(0).permutation(len(features))[:_SAMPLE]
        knots, levels = np.zeros((2, features.shape[1], 2 * _NUM_LEVELS))
        even = np.linspace(-0.5, 0.5, _NUM_LEVELS)
        for index, column in enumerate(features[rows].T):
            values, counts = np.unique(column, return_counts=True)
            middles = (np.cumsum(counts) - counts / 2) / len(rows) - 0.5
            # The values on both sides of each rank, so that the steps around a tie stay sharp.
            above = np.searchsorted(middles, even)
            chosen = np.sort(np.r_[above - 1, above]).clip(0, len(values) - 1)
            knots[index], levels[index] = values[chosen], middles[chosen]
        return cls(knots, levels)

    def __call__(self, features: Any) -> Any:
        if isinstance(features, jax.Array):
            return jax.vmap(jnp.interp, (1, 0, 0), 1)(features, self.knots, self.levels)
        ranks = np.empty(features.shape, np.float32)
        for start in range(0, len(features), _SAMPLE):
            columns = np.ascontiguousarray(features[start : start + _SAMPLE].T, float)
            ranks[start : start + _SAMPLE].T[:] = list(map(np.interp, columns, *self))
        return ranks


@dataclass(frozen=True)
class Settings:
    """A model with nothing left to choose. The search and the sampler both work from one."""

    supervision: Any
    """A `Supervision`, or for a regressor a `Measurement`."""
    standardize: bool | str
    kernel_width: Any
    prior: Prior
    """With no value left open, but for a ceiling."""
    kernel: Kernel
    fit_intercept: bool
    ranks: Ranks | None
    """Applied first, if `standardize` is "rank"."""
    scaling: Scaling
    """Applied next. It standardises, and divides by the root of the kernel width."""

    def rank(self, features: np.ndarray) -> np.ndarray:
        """Return the features as `scaling` takes them."""
        return features if self.ranks is None else self.ranks(features)
