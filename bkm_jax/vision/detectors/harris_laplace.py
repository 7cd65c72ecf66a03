"""Corners: the Harris measure over position, the Laplacian over scale."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.spatial import KDTree

from bkm_jax.vision.detectors import scale_space
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.regions import Regions

# A share of the radius. Centres this close may be one corner found at two levels; a larger limit
# would also merge corners that are distinct.
_DUPLICATE_DISTANCE = 0.25
# The ratio of radii below which such a pair is a duplicate. Adjacent levels differ by 1.19.
_DUPLICATE_RADIUS_RATIO = 1.3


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

    min_radius: float = 4.5
    threshold: float = 0.002
    alpha: float = 0.05

    def __post_init__(self) -> None:
        scale_space.check_min_radius(self.min_radius)

    def detect(self, image: ImageSource) -> Regions:
        """Return the image's corners, strongest first."""
        # σ/√2 lies half an octave down: start the pyramid there and let it serve both scales.
        lag = scale_space.LEVELS // 2
        by_level = []
        for octave in scale_space.octaves(image, self.min_radius, extra_levels=lag - 1):
            for level in range(lag, lag + scale_space.LEVELS):
                measure = self._cornerness(octave.blurred[level - lag], octave.sigmas[level])
                rows, columns = scale_space.interior_peaks(measure, self.threshold**4)
                x, y = scale_space.refine(measure, rows, columns)
                below, here, above = (
                    map_coordinates(laplacian, [y, x], order=1)
                    for laplacian in octave.laplacian[level - 1 : level + 2]
                )
                # A corner drifts with scale, so its peak can fall between two levels and be the
                # highest at neither. Accept a peak up to a level away, and drop the duplicates.
                offset = scale_space.vertex(below, here, above)
                keep = (np.abs(offset) < 1) & (here > self.threshold)
                strength = measure[rows, columns] ** 0.25
                by_level.append(
                    octave.regions(x[keep], y[keep], level + offset[keep], strength[keep])
                )
        return _without_duplicates(scale_space.strongest_first(Regions.concatenate(by_level)))

    def _cornerness(self, blurred: NDArray, sigma: float) -> NDArray:
        """Return the Harris measure at each pixel, at integration scale `sigma`."""
        # Sobel's weights sum to 8; the factor σ/√2 makes derivatives comparable across scales.
        gain = sigma / np.sqrt(2) / 8
        dx = cv2.Sobel(blurred, -1, 1, 0, scale=gain)
        dy = cv2.Sobel(blurred, -1, 0, 1, scale=gain)
        xx, yy, xy = (scale_space.blur(product, sigma) for product in (dx * dx, dy * dy, dx * dy))
        return xx * yy - xy * xy - self.alpha * (xx + yy) ** 2


def _without_duplicates(regions: Regions) -> Regions:
    """Drop each region that has nearly the place and size of an earlier one."""
    centres = np.column_stack([regions.x, regions.y])
    distance, neighbour = KDTree(centres).query(centres, k=[1, 2, 3, 4])
    # With too few regions, the missing neighbours are at an infinite distance.
    neighbour = neighbour.clip(max=regions.size - 1)
    radius = regions.radius[:, None]
    is_close = distance < _DUPLICATE_DISTANCE * radius
    log_ratio = np.abs(np.log(regions.radius[neighbour] / radius))
    alike = is_close & (log_ratio < np.log(_DUPLICATE_RADIUS_RATIO))
    earlier = neighbour < np.arange(regions.size)[:, None]
    return regions.select(~(alike & earlier).any(axis=1))
