"""One fully specified model, and the maps from the user's features to its kernel's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior

_NUM_LEVELS = 32
_SAMPLE = 4096
_BLOCK = 1024


def moments(features: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and variance (exactly 0 if constant), without copying them all."""
    if sparse.issparse(features):
        mean, variance = mean_variance_axis(features.astype(float), axis=0)
        return mean, np.where(variance > 1e-20 * mean**2, variance, 0)
    mean, blocks = features.mean(axis=0, dtype=np.float64), range(0, len(features), _BLOCK)
    squares = sum(np.sum((features[at : at + _BLOCK] - mean) ** 2, axis=0) for at in blocks)
    return mean, np.where(features.max(axis=0) > features.min(axis=0), squares / len(features), 0)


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
        ranks = np.empty(features.shape, np.float32)
        for start in range(0, len(features), _SAMPLE):
            columns = np.ascontiguousarray(features[start : start + _SAMPLE].T, float)
            ranks[start : start + _SAMPLE].T[:] = list(map(np.interp, columns, *self))
        return ranks

    def traced(self, features: Any) -> Any:
        """Do the same in JAX. Knots of NaN leave the features as they are."""
        import jax
        import jax.numpy as jnp

        ranks = jax.vmap(jnp.interp, (1, 0, 0), 1)(features, *self)
        return jnp.where(jnp.isnan(self.knots[0, 0]), features, ranks)


@dataclass(frozen=True)
class Settings:
    """The paper's model, with nothing left to choose."""

    supervision: Any
    """A `Supervision`, or in a regressor stored by release 2 a `Measurement`."""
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
