"""The Gaussian pyramid and the peak finding that the detectors share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bkm_jax.vision.images import ImageSource, load_image
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.regions import Regions

#: Scales searched in each octave. More find a region's size more exactly, and take longer.
LEVELS = 4
#: A region found at Gaussian scale σ has radius 3σ, which holds nearly all of the filter's weight.
RADIUS_PER_SIGMA = 3.0
#: In pixels. An image with a shorter side is mostly border, and is given no regions.
MIN_SIDE = 24
# The blur that a camera's pixels are assumed to come with, as a Gaussian's σ in pixels.
_CAMERA_SIGMA = 0.5

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
# This nine-point Laplacian depends less on direction than the five-point one.
_LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]], np.float32) / 6


class Octave(NamedTuple):
    """One doubling of scale, sampled on one grid."""

    step: int
    """Pixels of the image from one sample to the next."""
    sigmas: NDArray
    """Each level's scale, in samples."""
    blurred: list[NDArray]
    """The image at each level."""
    laplacian: NDArray
    """σ²|∇²L| at each level, (levels, height, width)."""

    def regions(self, x: NDArray, y: NDArray, level: NDArray, strength: NDArray) -> Regions:
        """Convert fractional samples and levels to regions of the image."""
        sigma = self.sigmas[0] * 2 ** (level / LEVELS)
        radius = RADIUS_PER_SIGMA * sigma * self.step
        return Regions.of(x * self.step, y * self.step, radius, strength)


def to_grey(image: ImageSource) -> NDArray:
    """Return the 8-bit brightness of any image."""
    return cv2.cvtColor(load_image(image), cv2.COLOR_RGB2GRAY)


def blur(values: NDArray, sigma: float) -> NDArray:
    """Convolve with a Gaussian."""
    return cv2.GaussianBlur(values, (0, 0), sigma)


def octaves(image: ImageSource, min_radius: float, extra_levels: int = 0) -> Iterator[Octave]:
    """Build the scale space from `min_radius` up, until regions outgrow the image.

    Each octave has `LEVELS` levels to search, one more at each end, and `extra_levels` below.
    """
    levels = np.arange(-1 - extra_levels, LEVELS + 1)
    sigmas = min_radius / RADIUS_PER_SIGMA * 2 ** (levels / LEVELS)
    current = to_grey(image).astype(np.float32) / 255
    sigma = _CAMERA_SIGMA
    step = 1
    while min(current.shape) >= max(MIN_SIDE, 2 * min_radius):
        blurred = []
        for target in sigmas:
            if target > sigma:
                current = blur(current, np.sqrt(target**2 - sigma**2))
                sigma = target
            blurred.append(current)
        laplacian: NDArray = np.stack([cv2.filter2D(level, -1, _LAPLACIAN) for level in blurred])
        np.abs(laplacian, out=laplacian)
        laplacian *= (sigmas**2).astype(np.float32)[:, None, None]
        yield Octave(step, sigmas, blurred, laplacian)
        # This level has twice the first one's blur, so at half the size it starts the next octave.
        current = blurred[LEVELS][::2, ::2].copy()
        sigma = sigmas[0]
        step = 2 * step


def neighbourhood_max(values: NDArray) -> NDArray:
    """Return the largest value in each 3 x 3 neighbourhood."""
    return cv2.dilate(values, _NEIGHBOURHOOD)


def interior_peaks(values: NDArray, floor: NDArray | float) -> tuple[NDArray, NDArray]:
    """Return the rows and columns of the local maxima above `floor`, leaving out the border."""
    peaks = (values >= neighbourhood_max(values)) & (values > floor)
    peaks[[0, -1]] = peaks[:, [0, -1]] = False
    return np.divmod(np.flatnonzero(peaks), values.shape[1])


def vertex(before: NDArray, peak: NDArray, after: NDArray) -> NDArray:
    """Return the offset from `peak` to the top of the parabola through three samples."""
    return 0.5 * (after - before) / np.maximum(2 * peak - before - after, 1e-20)


def refine(values: NDArray, rows: NDArray, columns: NDArray) -> tuple[NDArray, NDArray]:
    """Return the x and y of local maxima, to a fraction of a sample."""
    peak = values[rows, columns]
    return (
        columns + vertex(values[rows, columns - 1], peak, values[rows, columns + 1]),
        rows + vertex(values[rows - 1, columns], peak, values[rows + 1, columns]),
    )


def strongest_first(regions: Regions) -> Regions:
    """Sort regions by falling strength."""
    return regions.select(np.argsort(-regions.strength, kind="stable"))


def check_min_radius(min_radius: float) -> None:
    """Refuse a smallest radius that pixels cannot resolve."""
    if not min_radius >= 3:
        raise ValueError(f"min_radius must be at least 3 pixels, got {min_radius}.")
