"""Smooths each instance's value with its neighbours' values, in bags that have coordinates."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.link import Link

# The number of neighbours on a line and on a plane: the adjacent cells of a grid.
_NUM_NEIGHBOURS = {1: 2, 2: 8}
# The most further neighbours that count if they tie with the farthest, as at a grid's border.
_MAX_TIES = 4
# The weight is this quantile of its estimates over resampled bags. So it is zero unless the bags
# agree that neighbours help.
_WEIGHT_QUANTILE = 0.25
# The number of resamplings, which trades the quantile's noise against time.
_NUM_RESAMPLINGS = 200
# A smaller weight counts as none, which spares every prediction the search for neighbours.
_MIN_WEIGHT = 0.05
# The largest weight, which leaves an instance's own value a part in the result.
_MAX_WEIGHT = 0.6


class Neighbours(NamedTuple):
    """A value becomes gain · ((1 − weight) · itself + weight · its neighbours' mean) + lift."""

    weight: float
    gain: np.ndarray
    lift: np.ndarray
    """`gain` and `lift` are (outputs,). They let one `Link` serve smoothed and plain values."""

    @classmethod
    def fit(
        cls, values: np.ndarray, bags: BagArray, labels: np.ndarray, known: np.ndarray, link: Link
    ) -> "Neighbours | None":
        """Learn from left-out values and their `link`. Return None if neighbours do not help."""
        if bags.coords is None:
            return None
        nearby = mean_of_neighbours(bags.coords, bags.sizes) @ values
        by_output = zip(values.T, nearby.T, labels.T, strict=True)
        weight = float(np.mean([_estimate_weight(*arrays, bags) for arrays in by_output]))
        if weight < _MIN_WEIGHT:
            return None
        smoothed_link = Link.fit(values + weight * (nearby - values), bags.sizes, labels, known)
        gain = smoothed_link.slope / link.slope
        return cls(weight, gain, (smoothed_link.offset - link.offset) / link.slope)

    def rescaled(self, factor: np.ndarray, shift: np.ndarray) -> "Neighbours":
        """Return the smoothing that goes with `Link.rescaled(factor, shift)`."""
        return self._replace(lift=(self.lift + (self.gain - 1) * shift) / factor)

    def smooth(self, columns: np.ndarray, coords: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Mix the rows of values, or of basis functions, with their neighbours'."""
        nearby = mean_of_neighbours(coords, sizes) @ columns
        return columns + np.float32(self.weight) * (nearby - columns)

    def scales(self, coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each instance's gain and lift, which are 1 and 0 if it has no coordinates."""
        has_coords = np.isfinite(coords).all(axis=1, keepdims=True)
        return np.where(has_coords, self.gain[None], 1), has_coords * self.lift[None]


def mean_of_neighbours(coords: np.ndarray, sizes: np.ndarray) -> sparse.csr_array:
    """Return the matrix that averages over neighbours. An instance with none keeps its value."""
    count, total = _NUM_NEIGHBOURS[coords.shape[1]], len(coords)
    columns = np.tile(np.arange(total, dtype=np.int32)[:, None], count + _MAX_TIES + 1)
    is_near = np.zeros(columns.shape, bool)
    has_coords = np.isfinite(coords).all(axis=1)
    for members in np.split(np.arange(total), np.cumsum(sizes)[:-1]):
        rows = members[has_coords[members]]
        if len(rows) > 1:
            num_queried = min(columns.shape[1], len(rows))
            distances, nearest = KDTree(coords[rows]).query(coords[rows], num_queried)
            radius = distances[:, [min(count, num_queried - 1)]] * (1 + 1e-9)
            columns[rows, :num_queried] = rows[nearest]
            is_near[rows, :num_queried] = (distances <= radius) & (rows[nearest] != rows[:, None])
    is_near[:, 0] |= ~is_near.any(axis=1)
    counts = is_near.sum(axis=1)
    parts = np.repeat(np.float32(1 / counts), counts), columns[is_near], np.r_[0, counts.cumsum()]
    return sparse.csr_array(parts, shape=(total, total))


def _estimate_weight(
    values: np.ndarray, nearby: np.ndarray, labels: np.ndarray, bags: BagArray
) -> float:
    """Return the neighbours' part in the best linear estimate of what positives add to a value.

    The values vary by noise alone within a negative bag, and by noise and positives within a
    positive bag. So neighbours get no weight where only the noise is shared with them.
    """
    sizes, owners = np.maximum(bags.sizes, 1), bags.owners()
    centred, centred_nearby = (
        column - (bags.sum(column) / sizes)[owners] for column in (values, nearby)
    )
    squares = centred**2, centred * centred_nearby, centred_nearby**2
    products = np.column_stack([bags.sum(square) for square in squares])
    has_neighbours = bags.sum(values != nearby) > 0
    rng = np.random.default_rng(0)

    def covariances(label: int) -> np.ndarray:
        """Return (3, resamplings): the within-bag means of `squares`, by a Bayesian bootstrap."""
        members = np.flatnonzero((labels == label) & has_neighbours)
        counts = rng.exponential(size=(_NUM_RESAMPLINGS, len(members)))
        counts = counts / np.sqrt(sizes[members])[None]
        return (counts @ products[members]).T / (counts @ sizes[members] + 1e-30)[None]

    variance, covariance, nearby_variance = covariances(1)
    noise = covariances(0)
    if not noise.any():
        return 0.0
    signal_variance, signal_covariance = variance - noise[0], covariance - noise[1]
    # Cramer's rule for the two coefficients. The determinant cancels in their ratio.
    on_value = nearby_variance * signal_variance - covariance * signal_covariance
    on_nearby = variance * signal_covariance - covariance * signal_variance
    weights = on_nearby / (np.abs(on_value) + np.abs(on_nearby) + 1e-30)
    return float(np.clip(np.quantile(weights, _WEIGHT_QUANTILE), 0, _MAX_WEIGHT))
