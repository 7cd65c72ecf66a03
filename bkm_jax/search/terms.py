"""A log-likelihood as a sum of terms, in the form that Gauss-Newton steps need.

Each term is a function of one *margin* u, which depends on the f of some instances of one bag.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.training import Training

_NEGLIGIBLE = 1e-5


class Local(NamedTuple):
    """The log-likelihood around some f."""

    value: Any
    """Its sum, or for `Terms` each one's."""
    score: np.ndarray
    """(terms,) its derivative in each margin."""
    curvature: np.ndarray
    """(terms,) minus the second derivative."""
    slope: np.ndarray
    """(rows,) of each row's margin, in its f."""
    drift: np.ndarray
    """(rows,) the part of the derivative in f that does not pass through the margin."""


class Terms:
    """Terms of one kind. `rows` are their instances, term after term."""

    def __init__(self, rows: np.ndarray, sizes: np.ndarray, *constants: np.ndarray) -> None:
        self.rows, self.sizes, self.constants = rows, sizes, constants
        self._starts = np.cumsum(sizes) - sizes

    def __call__(self, f: np.ndarray) -> Local:
        raise NotImplementedError

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.sizes)


class Sum:
    """All the terms of some bags. If `weighted`, each counts for its bag's weight."""

    def __init__(self, training: Training, parts: list[Terms], weighted: bool) -> None:
        self.training, owners = training, training.bags.owners()
        self._parts = [part for part in parts if len(part.rows)] or parts
        self.rows = np.concatenate([part.rows for part in self._parts])
        self.sizes = np.concatenate([part.sizes for part in self._parts])
        self._ends = np.r_[0, np.cumsum(self.sizes)]
        self.groups = np.unique(training.groups, return_inverse=True)[1][owners]
        """Each instance's group of bags, numbered from 0."""
        firsts = self.rows[self._ends[:-1]]
        self._term_groups = self.groups[firsts]
        is_weighted = weighted and training.has_weights
        self._weights = training.weights[owners[firsts]] if is_weighted else None

    def __call__(self, f: np.ndarray) -> Local:
        """Return the log-likelihood around f. Its rows are those in `rows`."""
        values, *arrays = zip(*(part(f[part.rows]) for part in self._parts), strict=True)
        score, curvature, slope, drift = map(np.concatenate, arrays)
        if (weights := self._weights) is None:
            return Local(sum(one.sum() for one in values), score, curvature, slope, drift)
        value, drift = np.concatenate(values) @ weights, drift * np.repeat(weights, self.sizes)
        return Local(value, score * weights, curvature * weights, slope, drift)

    def by_term(self, values: np.ndarray) -> sparse.csr_array:
        """Arrange one value for each of `rows` as a float32 matrix of (terms, instances)."""
        sizes = np.abs(values)
        # In a large bag nearly every instance is plainly negative, and adds nothing.
        kept = np.flatnonzero(sizes > _NEGLIGIBLE * sizes.max(initial=0))
        parts = values[kept].astype(np.float32), self.rows[kept], np.searchsorted(kept, self._ends)
        return sparse.csr_array(parts, shape=(len(self.sizes), len(self.groups)))

    def by_group(self, values: np.ndarray) -> sparse.csr_array:
        """Arrange one value a term as a float32 matrix of (groups, terms)."""
        places, count = (self._term_groups, np.arange(len(values))), self.groups.max() + 1
        return sparse.csr_array((values.astype(np.float32), places), shape=(count, len(values)))

    def gradient(self, f: np.ndarray) -> np.ndarray:
        """Return the log-likelihood's derivative in each instance's f."""
        local = self(f)
        by_row = local.slope * np.repeat(local.score, self.sizes) + local.drift
        return np.bincount(self.rows, by_row, len(f))

    @cached_property
    def blocks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each number of terms, the groups that have so many, and their terms as rows."""
        order, counts = np.argsort(self._term_groups, kind="stable"), np.bincount(self._term_groups)
        starts = np.cumsum(counts) - counts
        alike = [np.flatnonzero(counts == count) for count in np.unique(counts[counts > 0])]
        return [(one, order[starts[one, None] + np.arange(counts[one[0]])]) for one in alike]
