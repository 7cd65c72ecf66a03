"""The scalings of the features that the pooled model looks through, and its sums of kernels."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Ranks, Scaling, moments


class View(NamedTuple):
    """One way to scale the features, such that a kernel of unit width suits the result."""

    standardize: bool | str
    ranks: Ranks | None
    scaling: Scaling

    @classmethod
    def of(cls, features: Any, standardize: bool | str, kernel: Kernel, width: Any) -> "View":
        """Learn the scaling. A `width` of None stands for the mean squared distance."""
        ranks = Ranks.of(features) if standardize == "rank" else None
        mean, variance = moments(ranks(features) if ranks else features)
        scale = np.sqrt(np.where((variance > 0) & bool(standardize) & (not ranks), variance, 1))
        if width is None:
            width = float(2 * np.sum(variance / scale**2)) or 1.0
        # Centring changes no distance, and keeps float32 from losing them under a large offset.
        is_centred = not sparse.issparse(features) and bool(standardize or kernel.stationary)
        return cls(standardize, ranks, Scaling(mean * is_centred, scale * np.sqrt(width)))

    def __call__(self, features: Any) -> Any:
        return self.scaling.points(self.ranks(features) if self.ranks else features)


class KernelSum(NamedTuple):
    """Σ_w amplitude_w · ψ(x, centre; width_w), for each of some centres."""

    centres: Any
    """(centres, features), dense or sparse."""
    widths: np.ndarray
    amplitudes: np.ndarray

    @classmethod
    def of(cls, kernel: Kernel, centres: Any, widths: Any) -> tuple["KernelSum", np.ndarray]:
        """Give each width an equal say in how f varies. Also return the centres' kernel matrix."""
        pairs = kernel.pairs(centres, centres)
        matrices = np.array([kernel.profile(pairs, width) for width in widths], float)
        if not np.isfinite(matrices).all():
            raise kernel.overflow()
        heights = np.trace(matrices, axis1=1, axis2=2) / len(pairs)
        variances = np.maximum(heights - matrices.mean(axis=(1, 2)), 1e-4 * np.abs(heights))
        amplitudes = 1 / (len(widths) * variances + 1e-30)
        return cls(centres, np.array(widths), amplitudes), np.tensordot(amplitudes, matrices, 1)

    def __call__(self, kernel: Kernel, points: Any) -> np.ndarray:
        """Return (points, centres) float32."""
        pairs = kernel.pairs(self.centres, points)
        total = np.zeros_like(pairs)
        for width, amplitude in zip(self.widths, self.amplitudes, strict=True):
            total += np.float32(amplitude) * kernel.profile(pairs, width)
        return total
