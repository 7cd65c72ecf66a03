"""Blobs: extrema of the scale-normalised Laplacian of Gaussian."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bkm_jax.vision.detectors import scale_space
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.regions import Regions


@dataclass(frozen=True)
class LaplacianOfGaussian:
    """Lindeberg's blob detector: maxima of σ²|∇²L| over position and scale.

    A disc of radius r is found at σ = r/√2, and reported with radius 3σ.

    Parameters
    ----------
    min_radius : float
        The smallest radius searched, in pixels.
    threshold : float
        The least response kept, with brightness running from 0 to 1.
    max_elongation : float
        Peaks whose principal curvatures differ by more than this factor are dropped: they lie
        on an edge, along which their place is arbitrary.
    """

    min_radius: float = 4.5
    threshold: float = 0.005
    max_elongation: float = 10.0

    def __post_init__(self) -> None:
        scale_space.check_min_radius(self.min_radius)

    def detect(self, image: ImageSource) -> Regions:
        """Return the image's blobs, strongest first."""
        by_level = []
        for octave in scale_space.octaves(image, self.min_radius):
            local_maxima = [scale_space.neighbourhood_max(level) for level in octave.laplacian]
            for level in range(1, scale_space.LEVELS + 1):
                response = octave.laplacian[level]
                floor = np.maximum(local_maxima[level - 1], local_maxima[level + 1])
                rows, columns = scale_space.interior_peaks(response, floor.clip(self.threshold))
                is_round = self._is_round(response, rows, columns)
                rows, columns = rows[is_round], columns[is_round]
                below, peak, above = octave.laplacian[level - 1 : level + 2, rows, columns]
                x, y = scale_space.refine(response, rows, columns)
                offset = scale_space.vertex(below, peak, above)
                by_level.append(octave.regions(x, y, level + offset, peak))
        return scale_space.strongest_first(Regions.concatenate(by_level))

    def _is_round(self, response: NDArray, rows: NDArray, columns: NDArray) -> NDArray:
        """Return which peaks have curvatures within a factor `max_elongation` of each other."""

        def at(down: int, right: int) -> NDArray:
            return response[rows + down, columns + right]

        xx = at(0, 1) + at(0, -1) - 2 * at(0, 0)
        yy = at(1, 0) + at(-1, 0) - 2 * at(0, 0)
        xy = (at(1, 1) + at(-1, -1) - at(1, -1) - at(-1, 1)) / 4
        ratio = self.max_elongation
        return (xx + yy) ** 2 < (ratio + 2 + 1 / ratio) * (xx * yy - xy**2)
