"""The functions of which f is a weighted sum. They are chosen without a look at the labels.

Each view of the features has a sum of kernels at the same few hundred centres. The basis is the
leading principal components of all those columns, whitened by Nyström's method.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import in_threads, matmul, squared_norms
from bkm_jax.model.shapes import round_up
from bkm_jax.model.spec import ModelSpec
from bkm_jax.pooled.views import KernelSum, View

MOST_FUNCTIONS = 256
"""A leapfrog step takes time in proportion to their number."""

# More centres than this scored no better on the sets of the scoreboard.
_CENTRES = 384
# The kernels' widths, in units of the mean squared distance between instances.
_WIDTHS = (0.25, 1.0, 4.0)
# The scalings and the principal components are estimated on so many instances.
_SAMPLE = 4096
# Kernel values are made for so many instances at a time, which fit in a processor's cache.
_BLOCK = 256
# A direction with less than this share of the mean eigenvalue is lost in float32's rounding.
_ROUNDING = 1e-5


class Spectrum(NamedTuple):
    """What the prior needs to know of a basis."""

    variances: np.ndarray
    """(functions,) of f along each, under equal amplitudes of the views; 0 for padding."""
    view_parts: np.ndarray
    """(views, functions, functions): each view's part of the identity matrix."""


class Basis(NamedTuple):
    """A map from instances to functions that have mean 0 and variance 1 over the training data."""

    kernel: Kernel
    views: tuple[View, ...]
    columns: tuple[KernelSum, ...]
    """One for each view."""
    column_means: np.ndarray
    """(views · centres,)"""
    projection: np.ndarray
    """(views · centres, functions)"""
    instances: np.ndarray
    """(centres,) the number of the training instance that is nearest to each centre."""

    def __call__(self, points: list[Any]) -> np.ndarray:
        """Return (instances, functions) float32, given the instances under each view."""
        found = np.empty((points[0].shape[0], self.projection.shape[1]), np.float32)
        for rows in (slice(at, at + _BLOCK) for at in range(0, len(found), _BLOCK)):
            pairs = zip(self.columns, points, strict=True)
            columns = np.hstack([kernels(self.kernel, seen[rows]) for kernels, seen in pairs])
            columns -= self.column_means
            np.matmul(columns, self.projection, out=found[rows])
        return found

    def points(self, features: Any) -> list[Any]:
        """Return the instances under each view."""
        return [view(features) for view in self.views]

    def nearest_centre(self, features: Any) -> np.ndarray:
        """Return the centre nearest to each instance, under the first view."""
        return _nearest(self.views[0](features), self.columns[0].centres)


def make_basis(spec: ModelSpec, bags: BagArray, seed: int) -> tuple[Basis, Spectrum]:
    """Choose the centres and the functions for some training bags."""
    kernel, rng = spec.kernel, np.random.default_rng([seed, 5])
    # The instances of one bag resemble one another, so a large bag gets less than its share.
    waits = rng.exponential(size=bags.num_instances) * np.repeat(bags.sizes**0.5, bags.sizes)
    starts = np.argsort(waits)[: spec.num_active or _CENTRES]
    rows = np.union1d(starts, rng.permutation(bags.num_instances)[:_SAMPLE])
    features, starts = bags.features[rows], np.searchsorted(rows, starts)

    def look(standardize: bool | str) -> tuple[View, Any]:
        view = View.of(features, standardize, kernel, spec.fixed_width)
        return view, view(features)

    views, points = zip(*in_threads(look, spec.standardizations(features)), strict=True)
    # One step of k-means moves the centres off the training rows. A centre's own row would have
    # more prior variance than any new one.
    clusters = np.unique(_nearest(points[0], points[0][starts]), return_inverse=True)[1]
    shares = (1 / np.bincount(clusters)[clusters]).astype(np.float32)
    means = sparse.csr_array((shares, (clusters, np.arange(len(rows)))))
    widths = _WIDTHS if spec.fixed_width is None and kernel.has_width else (1.0,)
    whitened = in_threads(lambda seen: _whiten(kernel, means @ seen, seen, widths), points)
    columns, column_means, roots, values = zip(*whitened, strict=True)

    variances, vectors = _principal_components(np.hstack(values))
    count = round_up(len(variances), minimum=32)
    by_view = np.split(vectors, np.cumsum([root.shape[1] for root in roots])[:-1])
    projection = np.vstack([root @ part for root, part in zip(roots, by_view, strict=True)])
    padding = (0, 0), (0, count - len(variances))
    projection = np.pad(projection / np.sqrt(variances), padding).astype(np.float32)
    padded = [np.pad(part, padding) for part in by_view]
    parts = np.array([part.T @ part for part in padded])
    parts += np.diag(np.arange(count) >= len(variances)) / len(views)
    instances = rows[_nearest(columns[0].centres, points[0])]
    basis = Basis(kernel, views, columns, np.concatenate(column_means), projection, instances)
    return basis, Spectrum(np.pad(variances, padding[1]), parts)


def _whiten(
    kernel: Kernel, centres: Any, points: Any, widths: tuple[float, ...]
) -> tuple[KernelSum, np.ndarray, np.ndarray, np.ndarray]:
    """Return a view's kernels, their means, a map to features of total variance 1, and those."""
    kernels, matrix = KernelSum.of(kernel, centres, widths)
    columns = kernels(kernel, points)
    if not np.isfinite(columns).all():
        raise kernel.overflow()
    columns -= (means := columns.mean(axis=0, dtype=float).astype(np.float32))
    values, vectors = linalg.eigh(matrix, driver="evd")
    is_kept = values > _ROUNDING * np.abs(values).mean()
    root = (vectors[:, is_kept] / np.sqrt(values[is_kept])).astype(np.float32)
    variances, vectors = _principal_components(features := columns @ root)
    vectors /= np.sqrt(variances.sum())
    return kernels, means, root @ vectors, features @ vectors


def _principal_components(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading variances of centred features, if any, and their directions."""
    variances, vectors = linalg.eigh(features.T @ features / len(features), driver="evd")
    least = max(_ROUNDING / 10 * variances.sum(), 1e-10)
    kept = np.flatnonzero(variances > least)[::-1][:MOST_FUNCTIONS]
    return variances[kept], vectors[:, kept]


def _nearest(points: Any, centres: Any) -> np.ndarray:
    norms, blocks = squared_norms(centres), range(0, points.shape[0], _BLOCK)
    distances = (norms - 2 * matmul(points[at : at + _BLOCK], centres.T) for at in blocks)
    return np.concatenate([np.zeros(0, int), *(block.argmin(axis=1) for block in distances)])
