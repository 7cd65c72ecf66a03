"""Lets an instance's value draw on those of its neighbours, in bags that have coordinates."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.link import Link

# The neighbours of an instance on a line and on a plane. Up to so many more count if they tie.
_COUNTS, _TIES = {1: 2, 2: 8}, 4
# The weight is this quantile of its estimates, over so many resamplings of the bags. So it is zero
# unless the bags agree that neighbours help.
_QUANTILE, _RESAMPLINGS = 0.25, 200
# A smaller weight counts as none. The largest leaves an instance a say of its own.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.05, 0.6


class Neighbours(NamedTuple):
    """A value becomes gain · ((1 − weight) · itself + weight · its neighbours' mean) + lift."""

    weight: float
    gain: np.ndarray
    lift: np.ndarray
    """These are (outputs,). They let one `Link` serve bags with coordinates and bags without."""

    @classmethod
    def fit(
        cls, values: np.ndarray, bags: BagArray, labels: np.ndarray, known: np.ndarray, link: Link
    ) -> "Neighbours | None":
        """Learn from left-out values and the `link` fitted to them. None stands for no weight."""
        if bags.coords is None:
            return None
        nearby = mean_of_neighbours(bags.coords, bags.sizes) @ values
        columns = zip(values.T, nearby.T, labels.T, strict=True)
        weight = float(np.mean([_weight(*own, bags) for own in columns]))
        if weight < _LEAST_WEIGHT:
            return None
        own = Link.fit(values + weight * (nearby - values), bags.sizes, labels, known)
        return cls(weight, own.slope / link.slope, (own.offset - link.offset) / link.slope)

    def after(self, factor: np.ndarray, shift: np.ndarray) -> "Neighbours":
        """Do as `Link.after` does."""
        return self._replace(lift=(self.lift + (self.gain - 1) * shift) / factor)

    def smooth(self, columns: np.ndarray, coords: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Mix the rows of values, or of basis functions, with their neighbours'."""
        nearby = mean_of_neighbours(coords, sizes) @ columns
        return columns + np.float32(self.weight) * (nearby - columns)

    def scales(self, coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each instance's gain and lift. One with no coordinates is left as it is."""
        is_placed = np.isfinite(coords).all(axis=1, keepdims=True)
        return np.where(is_placed, self.gain[None], 1), is_placed * self.lift[None]


def mean_of_neighbours(coords: np.ndarray, sizes: np.ndarray) -> sparse.csr_array:
    """Return the matrix that averages over neighbours. An instance with none stands for them."""
    count, total = _COUNTS[coords.shape[1]], len(coords)
    columns = np.tile(np.arange(total, dtype=np.int32)[:, None], count + _TIES + 1)
    is_near, is_placed = np.zeros(columns.shape, bool), np.isfinite(coords).all(axis=1)
    for members in np.split(np.arange(total), np.cumsum(sizes)[:-1]):
        if len(rows := members[is_placed[members]]) > 1:
            most = min(columns.shape[1], len(rows))
            distances, found = KDTree(coords[rows]).query(coords[rows], most)
            reach = distances[:, [min(count, most - 1)]] * (1 + 1e-9)
            columns[rows, :most] = rows[found]
            is_near[rows, :most] = (distances <= reach) & (rows[found] != rows[:, None])
    is_near[:, 0] |= ~is_near.any(axis=1)
    counts = is_near.sum(axis=1)
    parts = np.repeat(np.float32(1 / counts), counts), columns[is_near], np.r_[0, counts.cumsum()]
    return sparse.csr_array(parts, shape=(total, total))


def _weight(values: np.ndarray, nearby: np.ndarray, labels: np.ndarray, bags: BagArray) -> float:
    """Return the neighbours' part in the best linear estimate of what positives add to a value.

    Within a negative bag the values vary by noise alone, and within a positive one by that and the
    positives. So neighbours get no weight where only the noise is shared with them.
    """
    sizes, owners = np.maximum(bags.sizes, 1), bags.owners()
    own, near = (column - (bags.sum(column) / sizes)[owners] for column in (values, nearby))
    products = np.column_stack([bags.sum(one) for one in (own**2, own * near, near**2)])
    has_neighbours, rng = bags.sum(values != nearby) > 0, np.random.default_rng(0)

    def covariances(label: int) -> np.ndarray:
        members = np.flatnonzero((labels == label) & has_neighbours)
        counts = rng.exponential(size=(_RESAMPLINGS, len(members))) / np.sqrt(sizes[members])[None]
        return (counts @ products[members]).T / (counts @ sizes[members] + 1e-30)[None]

    (variance, shared, of_near), noise = covariances(1), covariances(0)
    if not noise.any():
        return 0.0
    signal, shared_signal = variance - noise[0], shared - noise[1]
    of_own, of_nearby = (
        of_near * signal - shared * shared_signal,
        variance * shared_signal - shared * signal,
    )
    weights = of_nearby / (np.abs(of_own) + np.abs(of_nearby) + 1e-30)
    return float(np.clip(np.quantile(weights, _QUANTILE), 0, _MOST_WEIGHT))
