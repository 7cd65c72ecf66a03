"""The functions of which f is a weighted sum. They are chosen without a look at the labels.

Each view of the features has a sum of kernels at the same few hundred centres. The basis is the
leading principal components of all those columns, whitened by Nyström's method.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import entr

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import in_threads, matmul, squared_norms
from bkm_jax.model.shapes import round_up
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.types import Matrix
from bkm_jax.pooled.views import KernelSum, View

MAX_FUNCTIONS = 256
"""The most basis functions. A leapfrog step takes time in proportion to their number."""

# The default number of centres. More scored no better on the benchmark sets.
_NUM_CENTRES = 384
# The kernels' widths, in units of the mean squared distance between instances. They span short and
# long ranges, so that no width has to be chosen.
_WIDTHS = (0.25, 1.0, 4.0)
# Instances on which the scalings and principal components are estimated, which bounds their cost.
_SAMPLE_INSTANCES = 4096
# Instances whose kernel values are computed at a time, so that they fit in a processor's cache.
_BLOCK_INSTANCES = 256
# A direction with less than this share of the mean eigenvalue is lost in float32's rounding.
_MIN_RELATIVE_EIGENVALUE = 1e-5
# The powers that may steepen a flat spectrum. Higher ones would magnify the chance differences
# between the eigenvalues of features that have no leading directions.
_STEEPENING_POWERS = np.linspace(1, 2, 21)


class Spectrum(NamedTuple):
    """What the prior needs to know of a basis."""

    variances: np.ndarray
    """(functions,) the variance of f along each function, given equal views; 0 for padding."""
    view_parts: np.ndarray
    """(views, functions, functions): each view's part in the functions. They sum to the
    identity."""

    def steepened(self, max_effective_functions: float) -> "Spectrum":
        """Raise the variances to a power, so that the leading functions hold more of their sum.

        The effective number of functions is the exponential of the entropy of their shares. The
        power is the least that brings it within the limit, but at most 2. The sum is not kept,
        since the prior depends only on the variances' ratios.
        """
        for power in _STEEPENING_POWERS.tolist():
            variances = self.variances**power
            shares = variances / max(variances.sum(), 1e-30)
            if np.exp(entr(shares).sum()) <= max_effective_functions:
                break
        return self._replace(variances=variances)


class Basis(NamedTuple):
    """A map from instances to functions that have mean 0 and variance 1 over the training data."""

    kernel: Kernel
    views: tuple[View, ...]
    columns: tuple[KernelSum, ...]
    """The kernel sum of each view."""
    column_means: np.ndarray
    """(views · centres,)"""
    projection: np.ndarray
    """(views · centres, functions)"""
    instances: np.ndarray
    """(centres,) the index of the training instance that is nearest to each centre."""

    def __call__(self, points: list[Matrix]) -> np.ndarray:
        """Return (instances, functions) float32, given the instances under each view."""
        functions = np.empty((points[0].shape[0], self.projection.shape[1]), np.float32)
        for rows in (
            slice(start, start + _BLOCK_INSTANCES)
            for start in range(0, len(functions), _BLOCK_INSTANCES)
        ):
            pairs = zip(self.columns, points, strict=True)
            columns = np.hstack(
                [kernels(self.kernel, view_points[rows]) for kernels, view_points in pairs]
            )
            columns -= self.column_means
            np.matmul(columns, self.projection, out=functions[rows])
        return functions

    def points(self, features: Matrix) -> list[Matrix]:
        """Return the instances under each view."""
        return [view(features) for view in self.views]

    def nearest_centre(self, features: Matrix) -> np.ndarray:
        """Return the centre nearest to each instance, under the first view."""
        return _nearest(self.views[0](features), self.columns[0].centres)


def make_basis(spec: ModelSpec, bags: BagArray, seed: int) -> tuple[Basis, Spectrum]:
    """Choose the centres and the basis functions for the training bags."""
    kernel, rng = spec.kernel, np.random.default_rng([seed, 5])
    # The earliest arrivals are a sample in which an instance has the weight 1 / √(its bag's size).
    # The instances of a bag resemble one another, so a large bag gets less than its share.
    arrival_times = rng.exponential(size=bags.num_instances) * np.repeat(
        bags.sizes**0.5, bags.sizes
    )
    first_centres = np.argsort(arrival_times)[: spec.num_active or _NUM_CENTRES]
    rows = np.union1d(first_centres, rng.permutation(bags.num_instances)[:_SAMPLE_INSTANCES])
    features, first_centres = bags.features[rows], np.searchsorted(rows, first_centres)

    def make_view(standardize: bool | str) -> tuple[View, Matrix]:
        view = View.of(features, standardize, kernel, spec.fixed_width)
        return view, view(features)

    views, points = zip(*in_threads(make_view, spec.standardizations(features)), strict=True)
    # One step of k-means moves the centres off the training rows. A row that is a centre would have
    # more prior variance than any new row.
    clusters = np.unique(_nearest(points[0], points[0][first_centres]), return_inverse=True)[1]
    shares = (1 / np.bincount(clusters)[clusters]).astype(np.float32)
    averaging = sparse.csr_array((shares, (clusters, np.arange(len(rows)))))
    widths = _WIDTHS if spec.fixed_width is None and kernel.has_width else (1.0,)
    whitened = in_threads(
        lambda view_points: _whiten(kernel, averaging @ view_points, view_points, widths), points
    )
    columns, column_means, roots, view_features = zip(*whitened, strict=True)

    variances, vectors = _principal_components(np.hstack(view_features))
    num_functions = round_up(len(variances), minimum=32)
    by_view = np.split(vectors, np.cumsum([root.shape[1] for root in roots])[:-1])
    projection = np.vstack([root @ part for root, part in zip(roots, by_view, strict=True)])
    padding = (0, 0), (0, num_functions - len(variances))
    projection = np.pad(projection / np.sqrt(variances), padding).astype(np.float32)
    padded = [np.pad(part, padding) for part in by_view]
    view_parts = np.array([part.T @ part for part in padded])
    view_parts += np.diag(np.arange(num_functions) >= len(variances)) / len(views)
    instances = rows[_nearest(columns[0].centres, points[0])]
    basis = Basis(kernel, views, columns, np.concatenate(column_means), projection, instances)
    return basis, Spectrum(np.pad(variances, padding[1]), view_parts)


def _whiten(
    kernel: Kernel, centres: Matrix, points: Matrix, widths: tuple[float, ...]
) -> tuple[KernelSum, np.ndarray, np.ndarray, np.ndarray]:
    """Return a view's kernel sum, its column means, a projection, and the projected `points`.

    The projection maps centred kernel columns to features of total variance 1.
    """
    kernels, matrix = KernelSum.of(kernel, centres, widths)
    columns = kernels(kernel, points)
    if not np.isfinite(columns).all():
        raise kernel.overflow()
    means = columns.mean(axis=0, dtype=float).astype(np.float32)
    columns -= means
    eigenvalues, vectors = linalg.eigh(matrix, driver="evd")
    is_kept = eigenvalues > _MIN_RELATIVE_EIGENVALUE * np.abs(eigenvalues).mean()
    root = (vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).astype(np.float32)
    features = columns @ root
    variances, vectors = _principal_components(features)
    vectors /= np.sqrt(variances.sum())
    return kernels, means, root @ vectors, features @ vectors


def _principal_components(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading variances of centred features, if any, and their directions."""
    variances, vectors = linalg.eigh(features.T @ features / len(features), driver="evd")
    min_variance = max(_MIN_RELATIVE_EIGENVALUE / 10 * variances.sum(), 1e-10)
    kept = np.flatnonzero(variances > min_variance)[::-1][:MAX_FUNCTIONS]
    return variances[kept], vectors[:, kept]


def _nearest(points: Matrix, centres: Matrix) -> np.ndarray:
    """Return the index of the centre nearest to each point."""
    norms, blocks = squared_norms(centres), range(0, points.shape[0], _BLOCK_INSTANCES)
    distances = (
        norms - 2 * matmul(points[start : start + _BLOCK_INSTANCES], centres.T) for start in blocks
    )
    return np.concatenate([np.zeros(0, int), *(block.argmin(axis=1) for block in distances)])
