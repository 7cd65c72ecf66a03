"""The views of the features (ranks, z-scores or raw values), and sums of kernels on a view."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Ranks, Scaling, moments
from bkm_jax.model.types import Matrix

# The smallest variance credited to a kernel, as a share of its value on the diagonal. It bounds the
# amplitude of a kernel that is nearly constant.
_MIN_RELATIVE_VARIANCE = 1e-4


class View(NamedTuple):
    """A scaling of the features, chosen so that a kernel of unit width suits the result."""

    standardize: bool | str
    ranks: Ranks | None
    scaling: Scaling

    @classmethod
    def of(
        cls,
        features: Matrix,
        standardize: bool | str,
        kernel: Kernel,
        width: float | np.ndarray | None,
    ) -> "View":
        """Learn the scaling. A `width` of None stands for the mean squared distance."""
        ranks = Ranks.of(features) if standardize == "rank" else None
        mean, variance = moments(ranks(features) if ranks else features)
        is_z_scored = bool(standardize) and not ranks
        scale = np.sqrt(np.where((variance > 0) & is_z_scored, variance, 1))
        if width is None:
            width = float(2 * np.sum(variance / scale**2)) or 1.0
        # Centring changes no distance, and keeps float32 from losing them under a large offset.
        is_centred = not sparse.issparse(features) and bool(standardize or kernel.stationary)
        return cls(standardize, ranks, Scaling(mean * is_centred, scale * np.sqrt(width)))

    def __call__(self, features: Matrix) -> Matrix:
        return self.scaling.points(self.ranks(features) if self.ranks else features)


class KernelSum(NamedTuple):
    """Σ_w amplitude_w · ψ(x, centre; width_w), with a column for each centre."""

    centres: Matrix
    """(centres, features), dense or sparse."""
    widths: np.ndarray
    amplitudes: np.ndarray

    @classmethod
    def of(
        cls, kernel: Kernel, centres: Matrix, widths: tuple[float, ...]
    ) -> tuple["KernelSum", np.ndarray]:
        """Return a sum whose widths add equal variance to f, and its matrix on the centres."""
        pairs = kernel.pairs(centres, centres)
        matrices = np.array([kernel.profile(pairs, width) for width in widths], float)
        if not np.isfinite(matrices).all():
            raise kernel.overflow()
        diagonals = np.trace(matrices, axis1=1, axis2=2) / len(pairs)
        variances = np.maximum(
            diagonals - matrices.mean(axis=(1, 2)), _MIN_RELATIVE_VARIANCE * np.abs(diagonals)
        )
        amplitudes = 1 / (len(widths) * variances + 1e-30)
        return cls(centres, np.array(widths), amplitudes), np.tensordot(amplitudes, matrices, 1)

    def __call__(self, kernel: Kernel, points: Matrix) -> np.ndarray:
        """Return (points, centres) float32."""
        pairs = kernel.pairs(self.centres, points)
        total = np.zeros_like(pairs)
        for width, amplitude in zip(self.widths, self.amplitudes, strict=True):
            total += np.float32(amplitude) * kernel.profile(pairs, width)
        return total
