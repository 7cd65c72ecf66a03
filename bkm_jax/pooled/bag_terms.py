"""The features of whole bags, which add to a score beside the pooled values of f.

The *bag kernel* compares bags by their features' means and maxima. It serves where instances do
not add up, as the atoms of a molecule do not. The *shift* is linear in the bag's mean of the
basis functions. It favours the directions in which the instances of one bag agree, since a mean
is measured best there, and so learns quickly where all of a bag goes with its label.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import squared_norms
from bkm_jax.model.settings import moments
from bkm_jax.model.shapes import shared_size
from bkm_jax.model.thresholds import MAX_BAG_KERNEL_CENTRES
from bkm_jax.model.types import Matrix
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.views import KernelSum

# The kernel's widths, in units of the mean squared distance between the bags' summaries. With a
# short and a long range, no width has to be chosen.
_WIDTHS = (0.5, 2.0)
# The shift's prior variance along a direction is divided by 1 + this · v, where v is the
# direction's variance within bags, relative to the average direction's.
_WITHIN_PENALTY = 10.0
# Instances on which the variance within bags is estimated, which bounds its cost.
_SAMPLE_INSTANCES = 4096
# Bags whose kernel values are computed at a time, which bounds the memory.
_BLOCK_BAGS = 512


class Summaries(NamedTuple):
    """The statistics of each bag from which the bag kernel and the shift are computed."""

    of_features: list[Matrix]
    """Arrays of (bags, features) in the first view: the means and, if dense, the maxima."""
    of_functions: np.ndarray
    """(bags, functions): the means of the basis functions."""

    @classmethod
    def of(
        cls, basis: Basis, points: list[Matrix], functions: np.ndarray, sizes: np.ndarray
    ) -> "Summaries":
        """Summarise bags, none of them empty."""
        averaging, starts = _averaging_matrix(sizes), np.cumsum(sizes) - sizes
        summaries = []
        for view_points in _kernel_views(basis, points):
            summaries.append(averaging @ view_points)
            if not sparse.issparse(view_points):
                bags = np.split(view_points, starts[1:])
                summaries.append(np.array([bag.max(axis=0) for bag in bags]))
        return cls(summaries, averaging @ functions)

    @classmethod
    def without_each(
        cls, basis: Basis, points: list[Matrix], functions: np.ndarray, sizes: np.ndarray
    ) -> "Summaries":
        """Summarise the rest of each instance's bag. A lone instance gets arbitrary values."""
        bags, summaries = BagArray(functions, sizes), []
        owners, counts = bags.owners(), np.repeat(sizes, sizes).astype(np.float32)[:, None]

        def mean_of_rest(values: Matrix) -> Matrix:
            rest = (_averaging_matrix(sizes) @ values)[owners] * counts - values
            rest = rest * (1 / np.maximum(counts - 1, 1))
            return rest.tocsr() if sparse.issparse(rest) else rest

        for view_points in _kernel_views(basis, points):
            summaries.append(mean_of_rest(view_points))
            if not sparse.issparse(view_points):
                summaries.append(np.vstack([_max_of_rest(bag) for bag in bags.split(view_points)]))
        return cls(summaries, mean_of_rest(functions))


class BagKernel(NamedTuple):
    """The mean of a kernel on each summary, whitened by Nyström's method."""

    columns: tuple[KernelSum, ...]
    column_means: np.ndarray
    projection: np.ndarray
    """(centres, directions)"""
    left_over: float
    """The mean variance that the kept directions miss in a training bag. It counts as noise."""
    median_variance: float
    """The median eigenvalue. Where it is large, the kernel is hard to tell from noise."""

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        summaries: list[Matrix],
        is_width_fixed: bool,
        min_eigenvalue: float,
        max_directions: int,
    ) -> "BagKernel":
        """Keep the leading directions. `min_eigenvalue` is for a matrix over all the bags."""
        num_bags = summaries[0].shape[0]
        num_centres = min(num_bags, MAX_BAG_KERNEL_CENTRES)
        chosen = np.linspace(0, num_bags - 1, num_centres).round().astype(int)
        columns, matrix = [], np.zeros((len(chosen),) * 2, np.float32)
        for summary in summaries:
            distance = max(2 * moments(summary)[1].sum(), 1e-6)
            widths = (1.0,) if is_width_fixed else tuple(distance * width for width in _WIDTHS)
            kernels, gram = KernelSum.of(kernel, summary[chosen], widths)
            columns.append(kernels._replace(amplitudes=kernels.amplitudes / len(summaries)))
            matrix += (gram - gram.mean()) / len(summaries)
        means = matrix.mean(axis=0)
        eigenvalues, vectors = linalg.eigh(matrix - means - means[:, None], driver="evd")
        is_large = eigenvalues * num_bags / len(chosen) > min_eigenvalue
        kept = np.flatnonzero(is_large)[::-1][:max_directions]
        left_over = (eigenvalues.sum() - eigenvalues[kept].sum()) / len(chosen)
        projection = vectors[:, kept] / np.sqrt(eigenvalues[kept])
        median = float(np.median(eigenvalues))
        bag_kernel = cls(tuple(columns), means, projection, left_over, median)
        centres = [kernels.centres for kernels in columns]
        return bag_kernel._replace(column_means=bag_kernel._values(kernel, centres).mean(axis=0))

    @property
    def height(self) -> float:
        """The kernel's value between a bag and itself."""
        return sum(kernels.amplitudes.sum() for kernels in self.columns)

    def __call__(self, kernel: Kernel, summaries: list[Matrix]) -> tuple[np.ndarray, np.ndarray]:
        """Return (bags, directions) features, and the standard deviation that they miss.

        Only the variance beyond `left_over` counts as missed.
        """
        features, variances = [], []
        for start in range(0, summaries[0].shape[0], _BLOCK_BAGS):
            block = [summary[start : start + _BLOCK_BAGS] for summary in summaries]
            values = self._values(kernel, block)
            features.append((values - self.column_means) @ self.projection)
            prior_variance = self.height - 2 * values.mean(axis=1) + self.column_means.mean()
            variances.append(prior_variance - squared_norms(features[-1]) - self.left_over)
        return np.vstack(features), np.sqrt(np.concatenate(variances).clip(0))

    def _values(self, kernel: Kernel, summaries: list[Matrix]) -> np.ndarray:
        """Return (bags, centres): the kernel's values, summed over the summaries."""
        pairs = zip(self.columns, summaries, strict=True)
        return np.sum([kernels(kernel, summary) for kernels, summary in pairs], axis=0)


class Shift(NamedTuple):
    """A linear map from a bag's mean of the basis functions to features of total variance 1."""

    mean: np.ndarray
    projection: np.ndarray
    """(functions, directions)"""

    @classmethod
    def of(
        cls, residuals: np.ndarray, means: np.ndarray, variances: np.ndarray, min_eigenvalue: float
    ) -> "Shift":
        """Learn the map from (instances, functions) `residuals` and (bags, functions) `means`.

        A residual is an instance's basis functions less its bag's means. `variances` come from the
        basis's `Spectrum`.
        """
        spreads = np.sqrt(variances)
        within = (residuals * spreads).T @ (residuals * spreads)
        eigenvalues, vectors = linalg.eigh(within, driver="evd")
        penalties = 1 + _WITHIN_PENALTY * eigenvalues.clip(0) / max(eigenvalues.mean(), 1e-30)
        root = spreads[:, None] * vectors / np.sqrt(penalties)
        features = (means - means.mean(axis=0)) @ root
        eigenvalues, vectors = linalg.eigh(features.T @ features, driver="evd")
        variance = max(eigenvalues.sum() / len(means), 1e-10)
        kept = np.flatnonzero(eigenvalues / variance > min_eigenvalue)[::-1]
        return cls(means.mean(axis=0), (root @ vectors[:, kept] / variance**0.5).astype(np.float32))


class BagTerms(NamedTuple):
    """A map from bags to the features of both terms, side by side and then padded with zeros."""

    kernel: BagKernel | None
    shift: Shift | None
    width: int

    @classmethod
    def of(cls, kernel: BagKernel | None, shift: Shift | None) -> "BagTerms":
        count = sum(term.projection.shape[1] for term in (kernel, shift) if term)
        return cls(kernel, shift, shared_size("bag features", count, 32, 4))

    @property
    def amplitude_of(self) -> np.ndarray:
        """(2, features) indicators: row 0 marks the kernel's features, and row 1 the shift's."""
        terms = self.kernel, self.shift
        counts = [0 if term is None else term.projection.shape[1] for term in terms]
        owners = np.repeat([0, 1, 2], [*counts, self.width - sum(counts)])
        return (owners == np.arange(2)[:, None]).astype(np.float32)

    def __call__(self, kernel: Kernel, summaries: Summaries) -> tuple[np.ndarray, np.ndarray]:
        """Return (bags, features) float32, and the standard deviation that the kernel misses."""
        means = summaries.of_functions
        is_kernel, is_shift = self.amplitude_of > 0
        features = np.zeros((len(means), len(is_kernel)), np.float32)
        missed_spread = np.zeros(len(means))
        if self.kernel:
            features[:, is_kernel], missed_spread = self.kernel(kernel, summaries.of_features)
        if self.shift:
            features[:, is_shift] = (means - self.shift.mean) @ self.shift.projection
        return features, missed_spread.astype(np.float32)


def sample_rows(num_instances: int) -> np.ndarray:
    """Return the instances on which the variance within bags is estimated."""
    return np.sort(np.random.default_rng(0).permutation(num_instances)[:_SAMPLE_INSTANCES])


def _kernel_views(basis: Basis, points: list[Matrix]) -> list[Matrix]:
    """Return the views that the bag kernel uses: the first, or none if it has no distance."""
    return points[:1] if basis.kernel.stationary else []


def _averaging_matrix(sizes: np.ndarray) -> sparse.csr_array:
    """Return the (bags, instances) matrix that takes each bag's mean."""
    shares = np.repeat(1 / sizes, sizes).astype(np.float32)
    return sparse.csr_array((shares, np.arange(sizes.sum()), np.r_[0, np.cumsum(sizes)]))


def _max_of_rest(bag: np.ndarray) -> np.ndarray:
    """Return, for each row of a bag, the maximum of each feature over the other rows."""
    if len(bag) == 1:
        return bag
    top = np.partition(bag, -2, axis=0)[-2:]
    return np.where(bag == top[1], top[0], top[1])
