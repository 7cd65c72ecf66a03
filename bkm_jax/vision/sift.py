"""SIFT descriptors for regions that another detector has found."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, map_coordinates

from bkm_jax.vision.detectors.scale_space import blur, to_grey, vertex
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.regions import Regions

# Bins in the histogram that finds a region's dominant direction: 10° each, as in Lowe's SIFT.
_ORIENTATION_BINS = 36
# The σ, in bins, of the Gaussian that smooths it. More steadies the peak, but merges nearby peaks.
_HISTOGRAM_SIGMA = 1.5
# Samples along each side of the patch whose gradients are counted. The time grows with its square.
_PATCH_SIDE = 17
# How far that patch reaches, in radii: three σ of the window that weighs its gradients.
_PATCH_REACH = 1.5


@dataclass(frozen=True)
class Sift:
    """Lowe's descriptor: 8 gradient orientations in each cell of a 4 x 4 grid.

    Parameters
    ----------
    upright : bool
        Keep the grid aligned with the image, which suits objects that have a usual way up.
        Otherwise each region is turned to its dominant gradient, and rotation does not matter.
    support : float
        Half the side of the grid, as a multiple of the region's radius.
    """

    upright: bool = True
    support: float = 2.0

    def __post_init__(self) -> None:
        if not self.support > 0:
            raise ValueError(f"support must be positive, got {self.support}.")

    def describe(self, image: ImageSource, regions: Regions) -> NDArray[np.float32]:
        """Return one descriptor a region, (n, 128): whole numbers to 255, of norm about 512."""
        if regions.size == 0:
            return np.zeros((0, 128), np.float32)
        grey = to_grey(image)
        # OpenCV's grid reaches three times a keypoint's size from its centre.
        sizes = regions.radius * (self.support / 3)
        angles = np.zeros(regions.size) if self.upright else _dominant_angles(grey, regions)
        fields = (regions.x, regions.y, sizes, angles, _packed_octaves(sizes, grey.shape))
        keypoints = [
            cv2.KeyPoint(x, y, size, angle, 0, octave)
            for x, y, size, angle, octave in zip(*(f.tolist() for f in fields), strict=True)
        ]
        return np.asarray(cv2.SIFT.create().compute(grey, keypoints)[1], np.float32)


def _packed_octaves(sizes: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Return each size's pyramid level as `KeyPoint.octave` holds it: octave | layer << 8.

    OpenCV does not work the level out from the size. Its pyramid has 3 layers in an octave, and
    starts at a size of 3.2 pixels (σ = 1.6).
    """
    highest = 3 * max(int(np.log2(min(shape))) - 1, 1)
    level = np.rint(3 * np.log2(sizes / 3.2)).astype(int).clip(0, highest)
    octave = np.maximum((level - 1) // 3, 0)
    return octave | (level - 3 * octave) << 8


def _dominant_angles(grey: NDArray, regions: Regions) -> NDArray:
    """Return the peak of each region's histogram of gradient directions, in degrees clockwise."""
    patches = _patches(grey, regions)
    dy, dx = np.gradient(patches, axis=(1, 2))
    offsets = np.linspace(-_PATCH_REACH, _PATCH_REACH, _PATCH_SIDE)
    window = np.exp(-2 * (offsets[:, None] ** 2 + offsets[None, :] ** 2))
    bins = np.rint(np.arctan2(dy, dx) * (_ORIENTATION_BINS / (2 * np.pi))).astype(int)
    rows = np.arange(regions.size)
    histogram = np.bincount(
        (bins % _ORIENTATION_BINS + _ORIENTATION_BINS * rows[:, None, None]).ravel(),
        (np.hypot(dx, dy) * window).ravel(),
        regions.size * _ORIENTATION_BINS,
    ).reshape(regions.size, -1)
    histogram = gaussian_filter1d(histogram, _HISTOGRAM_SIGMA, axis=1, mode="wrap")
    best = histogram.argmax(axis=1)
    around = (histogram[rows, (best + step) % _ORIENTATION_BINS] for step in (-1, 0, 1))
    return (best + vertex(*around)) * (360 / _ORIENTATION_BINS) % 360


def _patches(grey: NDArray, regions: Regions) -> NDArray:
    """Return (regions, side, side): each region's surroundings, blurred to suit its radius."""
    offsets = np.linspace(-_PATCH_REACH, _PATCH_REACH, _PATCH_SIDE)
    dy, dx = np.meshgrid(offsets, offsets, indexing="ij")
    # Each level of the pyramid is blurred by about one of its own pixels.
    levels = np.log2(regions.radius / 4).clip(0).astype(int)
    patches = np.empty((regions.size, _PATCH_SIDE, _PATCH_SIDE), np.float32)
    current = blur(grey.astype(np.float32), 1.0)
    for level in range(levels.max() + 1):
        at_level = levels == level
        x, y, radius = (field[at_level, None, None] / 2**level for field in regions[:3])
        points = [y + radius * dy, x + radius * dx]
        patches[at_level] = map_coordinates(current, points, order=1, mode="nearest")
        current = cv2.pyrDown(current)
    return patches
