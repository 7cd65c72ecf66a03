"""Salient regions: circles whose grey levels are unpredictable, and at one scale only."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bkm_jax.vision.detectors import scale_space
from bkm_jax.vision.detectors.scale_space import LEVELS
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.regions import Regions

# The radius of an octave's smallest window, in cells of the grid on which windows are centred.
# A finer grid places regions more exactly, and takes longer.
_CELLS_PER_RADIUS = 3.0
# How far a cluster reaches, as a share of its seed's radius. A longer reach leaves fewer
# near-duplicates, but merges features that are distinct.
_CLUSTER_REACH = 0.6
# The ratio of radii within which peaks join a cluster, with the same trade-off.
_CLUSTER_SCALE = 1.5
# The power of saliency that weighs a cluster's peaks. A higher one keeps nearer the strongest peak.
_SALIENCY_POWER = 4
# Peaks kept for each cell of the finest grid. As in the original, only the most salient are
# clustered, which bounds the time.
_PEAKS_PER_CELL = 0.5


@dataclass(frozen=True)
class KadirBrady:
    """Kadir and Brady's scale saliency detector.

    For every circular window it takes the histogram p of grey levels. Where the entropy H of p
    peaks over the radius s, the saliency is H·W, with the inter-scale weight W = s·Σ|∂p/∂s|.
    Neighbouring peaks are then clustered greedily, most salient first. A disc of radius r on a
    plain ground is found at s = √2·r, where it fills half of the window.

    Parameters
    ----------
    min_radius : float
        The smallest radius searched, in pixels.
    threshold : float
        The least saliency kept, with entropy in nats.
    bins : int
        The number of grey levels. A pixel is shared between its two nearest.
    """

    min_radius: float = 8.0
    threshold: float = 0.05
    bins: int = 16

    def __post_init__(self) -> None:
        scale_space.check_min_radius(self.min_radius)
        if not 2 <= self.bins <= 64:
            raise ValueError(f"bins must be between 2 and 64, got {self.bins}.")

    def detect(self, image: ImageSource) -> Regions:
        """Return the image's salient regions, strongest first."""
        grey = scale_space.to_grey(image)
        if min(grey.shape) < scale_space.MIN_SIDE:
            return Regions.concatenate([])
        peaks = Regions.concatenate(
            self._peaks(cells).rescale(cells.shape[1:], grey.shape) for cells in self._octaves(grey)
        )
        limit = int(_PEAKS_PER_CELL * grey.size * (_CELLS_PER_RADIUS / self.min_radius) ** 2)
        return _cluster(scale_space.strongest_first(peaks).select(slice(limit)))

    def _octaves(self, grey: NDArray) -> Iterator[NDArray]:
        """Yield each cell's histogram, (bins, height, width), on ever coarser grids.

        Shrinking the histograms rather than the image keeps the grey levels of fine texture.
        """
        position = np.linspace(0, self.bins - 1, 256, dtype=np.float32)
        shares = [np.maximum(1 - np.abs(position - level), 0) for level in range(self.bins)]
        planes = (cv2.LUT(grey, share) for share in shares)
        radius = self.min_radius
        while True:
            height, width = (round(side * _CELLS_PER_RADIUS / radius) for side in grey.shape)
            if min(height, width) < 3 * _CELLS_PER_RADIUS:
                return
            cells = np.stack(
                [
                    cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA)
                    for plane in planes
                ]
            )
            yield cells
            planes = (plane for plane in cells)
            radius = 2 * radius

    def _peaks(self, cells: NDArray) -> Regions:
        """Return every window at which entropy peaks over scale, in units of cells."""
        radii = _CELLS_PER_RADIUS * 2 ** (np.arange(-1, LEVELS + 1) / LEVELS)
        histograms = [_window_histograms(cells, radius) for radius in radii]
        entropy = np.stack([-np.einsum("bhw,bhw->hw", p, np.log(p + 1e-12)) for p in histograms])
        by_level = []
        for level in range(1, LEVELS + 1):
            below, peak, above = entropy[level - 1 : level + 2]
            # s·∂p/∂s is the derivative in log s, taken here by a central difference.
            change = np.abs(histograms[level + 1] - histograms[level - 1]).sum(axis=0)
            saliency = peak * change * (LEVELS / (2 * np.log(2)))
            keep = (peak > below) & (peak >= above) & (saliency > self.threshold)
            # A window that hangs over the border would count mirrored pixels.
            margin = int(radii[level])
            keep[:margin] = keep[-margin:] = keep[:, :margin] = keep[:, -margin:] = False
            rows, columns = np.nonzero(keep)
            offset = scale_space.vertex(below[keep], peak[keep], above[keep])
            radius = radii[level] * 2 ** (offset / LEVELS)
            by_level.append(Regions.of(columns, rows, radius, saliency[keep]))
        return Regions.concatenate(by_level)


@cache
def _disc(radius: float) -> NDArray:
    """Return the share of a disc that falls in each cell."""
    side = 2 * int(radius + 0.5) + 1
    samples = 16  # along each side of a cell
    offsets = (np.arange(side * samples) + 0.5) / samples - side / 2
    inside = np.hypot(offsets[:, None], offsets[None, :]) <= radius
    areas = inside.reshape(side, samples, side, samples).sum(axis=(1, 3))
    return (areas / areas.sum()).astype(np.float32)


def _window_histograms(cells: NDArray, radius: float) -> NDArray:
    """Return the histogram of the disc around each cell, (bins, height, width)."""
    histograms = np.stack([cv2.filter2D(plane, -1, _disc(radius)) for plane in cells])
    # Large filters go through the FFT, whose rounding can leave a share just below zero.
    return np.maximum(histograms, 0, out=histograms)


def _cluster(peaks: Regions) -> Regions:
    """Merge each peak, in order of saliency, with the unclaimed peaks around it."""
    points = np.column_stack([peaks.x, peaks.y, np.log(peaks.radius)]).astype(np.float64)
    tree = KDTree(points[:, :2])
    free = np.ones(peaks.size, bool)
    owner = np.zeros(peaks.size, int)
    for seed in range(peaks.size):
        if free[seed]:
            reach = _CLUSTER_REACH * peaks.radius[seed]
            near = np.array(tree.query_ball_point(points[seed, :2], reach))
            is_same_scale = abs(points[near, 2] - points[seed, 2]) < np.log(_CLUSTER_SCALE)
            near = near[free[near] & is_same_scale]
            free[near] = False
            owner[near] = seed
    seeds, cluster = np.unique(owner, return_inverse=True)
    # Saliency is flat around a feature, so a mean places it better than the highest peak does.
    weight = (peaks.strength / peaks.strength[owner]) ** _SALIENCY_POWER
    x, y, log_radius = (
        np.bincount(cluster, weight * values) / np.bincount(cluster, weight) for values in points.T
    )
    return Regions.of(x, y, np.exp(log_radius), peaks.strength[seeds])
