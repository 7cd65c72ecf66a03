"""The sampler's prior on β for one set of centres, in the coordinates that make it diagonal."""

import numpy as np
from scipy.linalg import eigh

from bkm_jax.model.products import matmul
from bkm_jax.search.blocks import Blocks

# Directions that together carry less than this share of f's prior variance are left out.
_NEGLIGIBLE = 0.002
# The sampler's floor on ε/δ², in units of a column's squared deviation: see `sampler/algebra.py`.
_FLOOR = 64 * np.finfo(np.float32).eps


class Basis:
    """Kernel columns Ψ, turned to the eigenvectors of G = ΨᵀΨ. One serves every ε and δ².

    Parameters
    ----------
    columns
        (rows, centres) float32. It is overwritten.
    num_instances
        N, of which the rows may be a sample.
    """

    def __init__(self, columns: Blocks, num_instances: int) -> None:
        summaries = [(len(block), block.mean(axis=0, dtype=np.float64)) for block in columns]
        count = sum(size for size, _ in summaries)
        mean = np.sum([size / count * own for size, own in summaries], axis=0)
        # Centred, so that float32 keeps the small eigenvalues.
        columns = columns.map(lambda block: np.subtract(block, mean.astype(np.float32), out=block))
        grams = (matmul(block.T, block).astype(float) for block in columns)
        centred = sum(grams, np.zeros(1)) * (num_instances / count)
        if not np.isfinite(centred).all():
            raise FloatingPointError
        spectrum, vectors = eigh(centred + num_instances * np.outer(mean, mean), driver="evd")
        self.num_instances = num_instances
        self.spectrum, self.vectors = np.maximum(spectrum[::-1], 0), vectors[:, ::-1]
        self.unit = float(np.trace(centred) / len(mean)) or 1.0
        """A column's squared deviation from its mean."""
        self._columns, self._mean = columns, mean @ self.vectors
        self._deviations = np.maximum(self.spectrum - num_instances * self._mean**2, 0)

    def delta2(self, epsilon: float, amplitude: float) -> float:
        """Return the δ² under which f varies between instances by `amplitude`."""
        directions = max(float(np.sum(self._shares(epsilon))), 1e-3)
        return amplitude**2 * self.num_instances / directions

    def design(self, epsilon: float) -> Blocks:
        """Return a column of ones for the intercept, then Ψ on the directions that ε leaves."""
        shares = np.cumsum(self._shares(epsilon))
        count = int(np.searchsorted(shares, (1 - _NEGLIGIBLE) * shares[-1])) + 1
        vectors = np.pad(self.vectors[:, :count], ((0, 0), (1, 0))).astype(np.float32)
        offset = np.r_[1, self._mean[:count]].astype(np.float32)

        def turn(block: np.ndarray) -> np.ndarray:
            turned = matmul(block, vectors)
            return np.add(turned, offset, out=turned)

        return self._columns.map(turn, keep=True)

    def precision(self, epsilon: float, delta2: float) -> np.ndarray:
        """Return the eigenvalues of (G + εI) / δ²."""
        return self.spectrum / delta2 + max(epsilon / delta2, _FLOOR * self.unit)

    def _shares(self, epsilon: float) -> np.ndarray:
        return self._deviations / (self.spectrum + epsilon)
