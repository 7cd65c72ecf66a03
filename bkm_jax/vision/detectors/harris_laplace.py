"""Corners: the Harris measure over position, the Laplacian over scale."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bkm_jax.vision.detectors import scale_space
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.regions import Regions


@dataclass(frozen=True)
class HarrisLaplace:
    """Mikolajczyk and Schmid's scale-invariant corner detector.

    At each scale σ it takes the spatial maxima of det M − α·trace² M, where M is the second-moment
    matrix with integration scale σ and differentiation scale σ/√2, and keeps those at which
    σ²|∇²L| peaks over scale. This is the authors' variant with finely spaced scales, which needs
    no iteration. Regions are reported with radius 3σ.

    Parameters
    ----------
    min_radius : float
        The smallest radius searched, in pixels.
    threshold : float
        The least strength kept. Strength is the fourth root of the Harris measure, which makes
        it proportional to contrast, with brightness running from 0 to 1.
    alpha : float
        The penalty on edges.
    """

    min_radius: float = 6.0
    threshold: float = 0.002
    alpha: float = 0.05

    def __post_init__(self) -> None:
        scale_space.check_min_radius(self.min_radius)

    def detect(self, image: ImageSource) -> Regions:
        """Return the image's corners, strongest first."""
        # σ/√2 lies half an octave down: start the pyramid there and let it serve both scales.
        lag = scale_space.LEVELS // 2
        found = []
        for octave in scale_space.octaves(image, self.min_radius, extra_levels=lag - 1):
            for level in range(lag, lag + scale_space.LEVELS):
                measure = self._cornerness(octave.blurred[level - lag], octave.sigmas[level])
                rows, columns = scale_space.interior_peaks(measure, self.threshold**4)
                below, peak, above = octave.laplacian[level - 1 : level + 2, rows, columns]
                keep = (peak > below) & (peak >= above) & (peak > self.threshold)
                rows, columns = rows[keep], columns[keep]
                x, y = scale_space.refine(measure, rows, columns)
                offset = scale_space.vertex(below[keep], peak[keep], above[keep])
                found.append(octave.regions(x, y, level + offset, measure[rows, columns] ** 0.25))
        return scale_space.strongest_first(Regions.concatenate(found))

    def _cornerness(self, blurred: NDArray, sigma: float) -> NDArray:
        # Sobel's weights sum to 8; the factor σ/√2 makes derivatives comparable across scales.
        gain = sigma / np.sqrt(2) / 8
        dx = cv2.Sobel(blurred, -1, 1, 0, scale=gain)
        dy = cv2.Sobel(blurred, -1, 0, 1, scale=gain)
        xx, yy, xy = (scale_space.blur(product, sigma) for product in (dx * dx, dy * dy, dx * dy))
        return xx * yy - xy * xy - self.alpha * (xx + yy) ** 2
