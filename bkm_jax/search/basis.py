"""The sampler's prior on β for one set of centres, in the coordinates that make it diagonal."""

import numpy as np
from scipy.linalg import eigh

from bkm_jax.model.products import matmul
from bkm_jax.search.blocks import Blocks

# The share of f's prior variance that may be lost by dropping the weakest directions. A larger
# share gives smaller linear systems and a rougher approximation.
_DROPPED_VARIANCE = 0.002
# The sampler's floor on ε/δ², in units of `column_scatter`. See `sampler/algebra.py`.
_MIN_RIDGE = 64 * np.finfo(np.float32).eps


class Basis:
    """Kernel columns Ψ, rotated to the eigenvectors of G = ΨᵀΨ. A basis serves every ε and δ².

    Parameters
    ----------
    columns
        Ψ, (rows, centres) float32. It is centred in place.
    num_instances
        N. If the rows are a sample, G is scaled up to N instances.
    """

    def __init__(self, columns: Blocks, num_instances: int) -> None:
        summaries = [(len(block), block.mean(axis=0, dtype=np.float64)) for block in columns]
        num_rows = sum(size for size, _ in summaries)
        mean = np.sum([size / num_rows * block_mean for size, block_mean in summaries], axis=0)
        # The columns are centred, so that float32 keeps the small eigenvalues.
        columns = columns.map(lambda block: np.subtract(block, mean.astype(np.float32), out=block))
        grams = (matmul(block.T, block).astype(float) for block in columns)
        centred = sum(grams, np.zeros(1)) * (num_instances / num_rows)
        if not np.isfinite(centred).all():
            raise FloatingPointError
        spectrum, vectors = eigh(centred + num_instances * np.outer(mean, mean), driver="evd")
        self.num_instances = num_instances
        self.spectrum, self.vectors = np.maximum(spectrum[::-1], 0), vectors[:, ::-1]
        self.column_scatter = float(np.trace(centred) / len(mean)) or 1.0
        """A column's sum of squared deviations from its mean, averaged over the columns."""
        self._columns, self._mean = columns, mean @ self.vectors
        self._scatters = np.maximum(self.spectrum - num_instances * self._mean**2, 0)

    def delta2(self, epsilon: float, amplitude: float) -> float:
        """Return the δ² under which f has a standard deviation of `amplitude` over instances."""
        directions = max(float(np.sum(self._degrees_of_freedom(epsilon))), 1e-3)
        return amplitude**2 * self.num_instances / directions

    def design(self, epsilon: float) -> Blocks:
        """Return a column of ones for the intercept, then Ψ on the directions that matter at ε."""
        cumulative = np.cumsum(self._degrees_of_freedom(epsilon))
        count = int(np.searchsorted(cumulative, (1 - _DROPPED_VARIANCE) * cumulative[-1])) + 1
        vectors = np.pad(self.vectors[:, :count], ((0, 0), (1, 0))).astype(np.float32)
        offset = np.r_[1, self._mean[:count]].astype(np.float32)

        def rotate(block: np.ndarray) -> np.ndarray:
            rotated = matmul(block, vectors)
            return np.add(rotated, offset, out=rotated)

        return self._columns.map(rotate, store=True)

    def precision(self, epsilon: float, delta2: float) -> np.ndarray:
        """Return the eigenvalues of (G + εI) / δ²."""
        return self.spectrum / delta2 + max(epsilon / delta2, _MIN_RIDGE * self.column_scatter)

    def _degrees_of_freedom(self, epsilon: float) -> np.ndarray:
        """Return each direction's part in f's prior variance over instances, in units of δ²/N."""
        return self._scatters / (self.spectrum + epsilon)
