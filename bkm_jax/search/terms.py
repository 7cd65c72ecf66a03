"""A log-likelihood as a sum of terms, in the form that Gauss-Newton steps need.

Each term is a function of one *margin* u, which depends on the f of some instances of one bag.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.training import Training

# A share of the largest entry. `by_term` drops smaller entries, which keeps its matrix sparse.
_NEGLIGIBLE_SHARE = 1e-5


class Derivatives(NamedTuple):
    """The log-likelihood at some f, with the derivatives that a Gauss-Newton step needs."""

    value: Any
    """The log-likelihood: a (terms,) array from `Terms`, and a number from `TermSum`."""
    score: np.ndarray
    """(terms,) each term's derivative in its margin."""
    curvature: np.ndarray
    """(terms,) minus each term's second derivative in its margin."""
    slope: np.ndarray
    """(rows,) the derivative of each row's margin in that row's f."""
    direct_slope: np.ndarray
    """(rows,) the part of the derivative in f that does not pass through the margin."""


class Terms:
    """Terms of one kind.

    `rows` lists their instances, term after term, and `sizes` counts each term's instances. Each
    array of `constants` has a value per term.
    """

    def __init__(self, rows: np.ndarray, sizes: np.ndarray, *constants: np.ndarray) -> None:
        self.rows, self.sizes, self.constants = rows, sizes, constants
        self._starts = np.cumsum(sizes) - sizes

    def __call__(self, f: np.ndarray) -> Derivatives:
        raise NotImplementedError

    def _sum(self, values: np.ndarray) -> np.ndarray:
        """Sum a value per row into a value per term."""
        return np.add.reduceat(values, self._starts)

    def _repeat(self, values: np.ndarray) -> np.ndarray:
        """Repeat a value per term into a value per row."""
        return np.repeat(values, self.sizes)


class TermSum:
    """All the terms of some bags. If `weighted`, each term is multiplied by its bag's weight."""

    def __init__(self, training: Training, kinds: list[Terms], weighted: bool) -> None:
        self.training, owners = training, training.bags.owners()
        self._kinds = [terms for terms in kinds if len(terms.rows)] or kinds
        self.rows = np.concatenate([terms.rows for terms in self._kinds])
        self.sizes = np.concatenate([terms.sizes for terms in self._kinds])
        self._ends = np.r_[0, np.cumsum(self.sizes)]
        self.groups = np.unique(training.groups, return_inverse=True)[1][owners]
        """Each instance's group of bags, numbered from 0."""
        first_rows = self.rows[self._ends[:-1]]
        self._term_groups = self.groups[first_rows]
        is_weighted = weighted and training.has_weights
        self._weights = training.weights[owners[first_rows]] if is_weighted else None

    def __call__(self, f: np.ndarray) -> Derivatives:
        """Evaluate the terms at each instance's f. The result's rows are ordered as `rows` is."""
        values, *arrays = zip(*(terms(f[terms.rows]) for terms in self._kinds), strict=True)
        score, curvature, slope, direct_slope = map(np.concatenate, arrays)
        if (weights := self._weights) is None:
            value = sum(term_values.sum() for term_values in values)
            return Derivatives(value, score, curvature, slope, direct_slope)
        value = np.concatenate(values) @ weights
        direct_slope = direct_slope * np.repeat(weights, self.sizes)
        return Derivatives(value, score * weights, curvature * weights, slope, direct_slope)

    def by_term(self, values: np.ndarray) -> sparse.csr_array:
        """Arrange one value for each of `rows` as a float32 matrix of (terms, instances)."""
        magnitudes = np.abs(values)
        # In a large bag nearly every instance is plainly negative, and adds nothing.
        kept = np.flatnonzero(magnitudes > _NEGLIGIBLE_SHARE * magnitudes.max(initial=0))
        arrays = values[kept].astype(np.float32), self.rows[kept], np.searchsorted(kept, self._ends)
        return sparse.csr_array(arrays, shape=(len(self.sizes), len(self.groups)))

    def by_group(self, values: np.ndarray) -> sparse.csr_array:
        """Arrange a value per term as a float32 matrix of (groups, terms)."""
        indices, count = (self._term_groups, np.arange(len(values))), self.groups.max() + 1
        return sparse.csr_array((values.astype(np.float32), indices), shape=(count, len(values)))

    def gradient(self, f: np.ndarray) -> np.ndarray:
        """Return the log-likelihood's derivative in each instance's f."""
        derivatives = self(f)
        by_row = (
            derivatives.slope * np.repeat(derivatives.score, self.sizes) + derivatives.direct_slope
        )
        return np.bincount(self.rows, by_row, len(f))

    @cached_property
    def groups_by_size(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each n, the groups that have n terms, and those terms' numbers as (groups, n)."""
        order, counts = np.argsort(self._term_groups, kind="stable"), np.bincount(self._term_groups)
        starts = np.cumsum(counts) - counts
        batches = []
        for count in np.unique(counts[counts > 0]):
            groups = np.flatnonzero(counts == count)
            batches.append((groups, order[starts[groups, None] + np.arange(count)]))
        return batches
