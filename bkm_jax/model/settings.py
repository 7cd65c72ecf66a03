"""One fully specified model, and the maps from the user's features to its kernel's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.types import AnyArray, Matrix

if TYPE_CHECKING:
    from jax import Array

# The evenly spaced ranks at which a feature gets knots. More follow it closer, in a larger model.
_NUM_LEVELS = 32
# The rows from which the knots are estimated, and that are ranked at a time. It bounds the cost.
_RANK_ROWS = 4096
# The rows that are held in float64 at a time, which bounds the memory.
_BLOCK_ROWS = 1024
# Scaled features are clipped here, or a squared distance could overflow. Such a point is far away.
_MAX_SCALED = 1e12


def moments(features: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and variance (exactly 0 if constant), without a full copy."""
    if sparse.issparse(features):
        mean, variance = mean_variance_axis(features.astype(float), axis=0)
        return mean, np.where(variance > 1e-20 * mean**2, variance, 0)
    mean = features.mean(axis=0, dtype=np.float64)
    blocks = (
        features[start : start + _BLOCK_ROWS] for start in range(0, len(features), _BLOCK_ROWS)
    )
    squares = sum(np.sum((block - mean) ** 2, axis=0) for block in blocks)
    return mean, np.where(features.max(axis=0) > features.min(axis=0), squares / len(features), 0)


class Scaling(NamedTuple):
    """The map (x − offset) / scale. Both fields are (features,)."""

    offset: AnyArray
    scale: AnyArray

    def __call__(self, features: Any) -> Any:
        return (features - self.offset[None, :]) / self.scale[None, :]

    def points(self, features: Any) -> Matrix:
        """Return the scaled features as float32, without a full copy in float64.

        Sparse features, for which the offset is zero, stay sparse.
        """
        if sparse.issparse(features):
            values = (features.data / self.scale[features.indices]).clip(-_MAX_SCALED, _MAX_SCALED)
            parts = values.astype(np.float32), features.indices, features.indptr
            return sparse.csr_array(parts, shape=features.shape)
        points = np.empty(features.shape, np.float32)
        for start in range(0, len(features), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            points[rows] = self(features[rows]).clip(-_MAX_SCALED, _MAX_SCALED)
        return points


class Ranks(NamedTuple):
    """The map from each feature to its rank among the training values, from −½ to ½.

    It is linear between knots and constant beyond them. Tied values share their middle rank.
    """

    knots: AnyArray
    """(features, knots) each feature's values at its knots, sorted."""
    levels: AnyArray
    """(features, knots) the rank at each knot."""

    @classmethod
    def of(cls, features: np.ndarray) -> "Ranks":
        """Place knots at evenly spaced ranks, in a fixed random sample of the rows."""
        rows = np.random.default_rng(0).permutation(len(features))[:_RANK_ROWS]
        knots, levels = np.zeros((2, features.shape[1], 2 * _NUM_LEVELS))
        targets = np.linspace(-0.5, 0.5, _NUM_LEVELS)
        for index, column in enumerate(features[rows].T):
            values, counts = np.unique(column, return_counts=True)
            midranks = (np.cumsum(counts) - counts / 2) / len(rows) - 0.5
            # Knots on both sides of each rank keep the steps around a tie sharp.
            above = np.searchsorted(midranks, targets)
            chosen = np.sort(np.r_[above - 1, above]).clip(0, len(values) - 1)
            knots[index], levels[index] = values[chosen], midranks[chosen]
        return cls(knots, levels)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        ranks = np.empty(features.shape, np.float32)
        for start in range(0, len(features), _RANK_ROWS):
            columns = np.ascontiguousarray(features[start : start + _RANK_ROWS].T, float)
            ranks[start : start + _RANK_ROWS].T[:] = list(map(np.interp, columns, *self))
        return ranks

    def traced(self, features: AnyArray) -> "Array":
        """Return the ranks, computed in JAX. Knots of NaN leave the features as they are."""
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
    """σ: one number, or one for each feature."""
    prior: Prior
    """Every value is set, except that the ceiling may be None."""
    kernel: Kernel
    fit_intercept: bool
    ranks: Ranks | None
    """Applied first, if `standardize` is "rank"."""
    scaling: Scaling
    """Applied next. It standardises, and divides by the root of the kernel width."""

    def rank(self, features: np.ndarray) -> np.ndarray:
        """Return the features ranked if the model uses ranks, and otherwise unchanged."""
        return features if self.ranks is None else self.ranks(features)
