"""The features of whole bags, which add to a score beside the pooled values of f.

A *kernel on whole bags* compares their features' means and maxima. It serves where instances do
not add up, as the atoms of a molecule do not. The *shift* is linear in the bag's mean of the
basis functions. It favours the directions in which the instances of one bag agree, since a mean
is measured best there, and so learns quickly where all of a bag goes with its label.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import squared_norms
from bkm_jax.model.settings import moments
from bkm_jax.model.shapes import shared_size
from bkm_jax.model.thresholds import MAX_BAG_KERNEL_CENTRES
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.views import KernelSum

# The kernel's widths, in units of the mean squared distance between the bags' summaries.
_WIDTHS = (0.5, 2.0)
# A direction of average variance within bags has its shift's prior variance cut by this factor.
_WITHIN_PENALTY = 10.0
# That variance is estimated on so many instances.
_SAMPLE = 4096
# Kernel values are made for so many bags at a time.
_BLOCK = 512


class Summaries(NamedTuple):
    """What the terms need to know of each bag."""

    of_features: list[Any]
    """Arrays of (bags, features): the means and, unless they are sparse, the maxima in a view."""
    of_functions: np.ndarray
    """(bags, functions): the means of the basis functions."""

    @classmethod
    def of(
        cls, basis: Basis, points: list[Any], functions: np.ndarray, sizes: np.ndarray
    ) -> "Summaries":
        """Summarise bags, none of them empty."""
        means, starts, found = _averaging(sizes), np.cumsum(sizes) - sizes, []
        for seen in _compared(basis, points):
            found.append(means @ seen)
            if not sparse.issparse(seen):
                found.append(np.array([bag.max(axis=0) for bag in np.split(seen, starts[1:])]))
        return cls(found, means @ functions)

    @classmethod
    def without_each(
        cls, basis: Basis, points: list[Any], functions: np.ndarray, sizes: np.ndarray
    ) -> "Summaries":
        """Summarise, for each instance, the rest of its bag. A lone one gives any finite values."""
        bags, found = BagArray(functions, sizes), []
        owners, counts = bags.owners(), np.repeat(sizes, sizes).astype(np.float32)[:, None]

        def mean_of_rest(values: Any) -> Any:
            rest = (_averaging(sizes) @ values)[owners] * counts - values
            rest = rest * (1 / np.maximum(counts - 1, 1))
            return rest.tocsr() if sparse.issparse(rest) else rest

        for seen in _compared(basis, points):
            found.append(mean_of_rest(seen))
            if not sparse.issparse(seen):
                found.append(np.vstack([_highest_other(bag) for bag in bags.split(seen)]))
        return cls(found, mean_of_rest(functions))


class BagKernel(NamedTuple):
    """The mean of a kernel on each summary, whitened by Nyström's method."""

    columns: tuple[KernelSum, ...]
    column_means: np.ndarray
    projection: np.ndarray
    """(centres, directions)"""
    left_over: float
    """The variance that those directions miss in a training bag, and that is taken for noise."""
    median_variance: float
    """The median eigenvalue. Where it is large, the kernel is hard to tell from noise."""

    @classmethod
    def of(
        cls, kernel: Kernel, summaries: list[Any], has_width: bool, least: float, most: int
    ) -> "BagKernel":
        """Keep up to `most` directions, whose eigenvalues over all the bags are above `least`."""
        count = summaries[0].shape[0]
        chosen = np.linspace(0, count - 1, min(count, MAX_BAG_KERNEL_CENTRES)).round().astype(int)
        columns, matrix = [], np.zeros((len(chosen),) * 2, np.float32)
        for summary in summaries:
            distance = max(2 * moments(summary)[1].sum(), 1e-6)
            widths = (1.0,) if has_width else tuple(distance * width for width in _WIDTHS)
            kernels, own = KernelSum.of(kernel, summary[chosen], widths)
            columns.append(kernels._replace(amplitudes=kernels.amplitudes / len(summaries)))
            matrix += (own - own.mean()) / len(summaries)
        means = matrix.mean(axis=0)
        values, vectors = linalg.eigh(matrix - means - means[:, None], driver="evd")
        kept = np.flatnonzero(values * count / len(chosen) > least)[::-1][:most]
        left_over = (values.sum() - values[kept].sum()) / len(chosen)
        projection = vectors[:, kept] / np.sqrt(values[kept])
        found = cls(tuple(columns), means, projection, left_over, float(np.median(values)))
        centres = [kernels.centres for kernels in columns]
        return found._replace(column_means=found._values(kernel, centres).mean(axis=0))

    @property
    def height(self) -> float:
        """Its value between a bag and itself."""
        return sum(kernels.amplitudes.sum() for kernels in self.columns)

    def __call__(self, kernel: Kernel, summaries: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return the bags' features, and the spread that these miss beyond a training bag's."""
        features, variances = [], []
        for at in range(0, summaries[0].shape[0], _BLOCK):
            values = self._values(kernel, [summary[at : at + _BLOCK] for summary in summaries])
            features.append((values - self.column_means) @ self.projection)
            whole = self.height - 2 * values.mean(axis=1) + self.column_means.mean()
            variances.append(whole - squared_norms(features[-1]) - self.left_over)
        return np.vstack(features), np.sqrt(np.concatenate(variances).clip(0))

    def _values(self, kernel: Kernel, summaries: list[Any]) -> np.ndarray:
        pairs = zip(self.columns, summaries, strict=True)
        return np.sum([kernels(kernel, summary) for kernels, summary in pairs], axis=0)


class Shift(NamedTuple):
    """A linear map from a bag's mean of the basis functions to features of total variance 1."""

    mean: np.ndarray
    projection: np.ndarray
    """(functions, directions)"""

    @classmethod
    def of(
        cls, functions: np.ndarray, means: np.ndarray, variances: np.ndarray, least: float
    ) -> "Shift":
        """Learn it from some `functions` less their bags' means, and from all the `means`."""
        spreads = np.sqrt(variances)
        values, vectors = linalg.eigh((functions * spreads).T @ (functions * spreads), driver="evd")
        penalties = 1 + _WITHIN_PENALTY * values.clip(0) / max(values.mean(), 1e-30)
        root = spreads[:, None] * vectors / np.sqrt(penalties)
        features = (means - means.mean(axis=0)) @ root
        values, vectors = linalg.eigh(features.T @ features, driver="evd")
        variance = max(values.sum() / len(means), 1e-10)
        kept = np.flatnonzero(values / variance > least)[::-1]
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
        """(2, features) 1 where a feature belongs to the kernel, and then to the shift."""
        counts = [0 if term is None else term.projection.shape[1] for term in self[:2]]
        terms = np.repeat([0, 1, 2], [*counts, self.width - sum(counts)])
        return (terms == np.arange(2)[:, None]).astype(np.float32)

    def __call__(self, kernel: Kernel, summaries: Summaries) -> tuple[np.ndarray, np.ndarray]:
        """Return (bags, features) float32, and the kernel's spread that those miss in each bag."""
        means, (of_kernel, of_shift) = summaries.of_functions, self.amplitude_of > 0
        features, missed = np.zeros((len(means), len(of_kernel)), np.float32), np.zeros(len(means))
        if self.kernel:
            features[:, of_kernel], missed = self.kernel(kernel, summaries.of_features)
        if self.shift:
            features[:, of_shift] = (means - self.shift.mean) @ self.shift.projection
        return features, missed.astype(np.float32)


def sample_rows(num_instances: int) -> np.ndarray:
    """Return the instances on which the variance within bags is estimated."""
    return np.sort(np.random.default_rng(0).permutation(num_instances)[:_SAMPLE])


def _compared(basis: Basis, points: list[Any]) -> list[Any]:
    """Return the first view alone. The kernel needs a distance, so some kinds get none."""
    return points[:1] if basis.kernel.stationary else []


def _averaging(sizes: np.ndarray) -> sparse.csr_array:
    shares = np.repeat(1 / sizes, sizes).astype(np.float32)
    return sparse.csr_array((shares, np.arange(sizes.sum()), np.r_[0, np.cumsum(sizes)]))


def _highest_other(bag: np.ndarray) -> np.ndarray:
    if len(bag) == 1:
        return bag
    top = np.partition(bag, -2, axis=0)[-2:]
    return np.where(bag == top[1], top[0], top[1])
