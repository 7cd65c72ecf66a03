"""Posterior draws of the classifier, stored sparsely, and prediction from them (eq. 12)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from bkm_jax.model.products import matmul, squared_norms
from bkm_jax.model.settings import Settings
from bkm_jax.model.types import Matrix

# Draws in a group. Neighbouring draws share most centres, so a group makes a small dense matrix.
_GROUP_DRAWS = 32
# Kernel values or probabilities held at a time, which bounds the memory of a prediction.
_MAX_CELLS = 2**20
# Rows in a batch however many draws there are, so that the matrix products stay efficient.
_MIN_BATCH_ROWS = 128


@dataclass(frozen=True)
class Draws:
    """Draws of the function f: chain after chain, or from the Gaussian around a mode.

    The methods take the model's `Settings`, and features that have been through `Settings.rank`.
    """

    centres: Matrix
    """(centres, d) float32, maybe sparse: each centre's scaled features."""
    instances: np.ndarray
    """(centres,) each centre's number among the training instances."""
    coefficients: sparse.csr_array
    """(draws, centres) β."""
    intercepts: np.ndarray
    """(draws,) the intercept of f."""
    delta2: float | None = None
    """The mode's δ², if the draws surround a mode, which is then their mean. None for chains."""

    def __len__(self) -> int:
        return len(self.intercepts)

    def __post_init__(self) -> None:
        if self.coefficients.shape != (len(self.intercepts), self.centres.shape[0]):
            raise ValueError("The coefficients do not match the centres and intercepts.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_groups"}

    def inclusion(self, num_instances: int) -> np.ndarray:
        """Return the share of draws in which each training instance is a centre."""
        used = self.instances[self.coefficients.indices]
        return np.bincount(used, minlength=num_instances) / len(self)

    def response(self, settings: Settings, features: Matrix) -> np.ndarray:
        """Return the mean of f for each row."""
        beta = self.coefficients.astype(float).mean(axis=0)
        result = np.zeros(features.shape[0])
        for rows, columns in self._columns(settings, features):
            result[rows] = columns @ beta.astype(np.float32)
        return result + self.intercepts.mean()

    def mean(self, settings: Settings, features: Matrix) -> np.ndarray:
        """Return the posterior mean of Φ(f) for each row."""
        if self.delta2 is not None:
            return ndtr(self.response(settings, features))
        batches = self.probabilities(settings, features)
        return np.concatenate([[], *(values.mean(axis=0, dtype=float) for _, values in batches)])

    def probabilities(
        self, settings: Settings, features: Matrix
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield batches of rows, each with its Φ(f), shaped (draws, rows)."""
        for rows, f in self.responses(settings, features):
            if self.delta2 is not None:
                # The true posterior is skewed away from zero, and a Gaussian at its mode would
                # give every instance a fair chance. This makes the mean of Φ(f) that at the mode.
                f += f.mean(axis=0) * (np.sqrt(1 + f.var(axis=0)) - 1)
            yield rows, ndtr(f, out=f)

    def responses(self, settings: Settings, features: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield batches of rows, each with its f, shaped (draws, rows)."""
        intercepts = self.intercepts[:, None].astype(np.float32)
        for rows, columns in self._columns(settings, features):
            columns = np.ascontiguousarray(columns.T)
            f = np.concatenate([matmul(beta, columns[used]) for used, beta in self._groups])
            yield rows, np.add(f, intercepts, out=f)

    def nearest(self, settings: Settings, features: Matrix) -> np.ndarray:
        """Return the centre nearest to each row, or -1 if there are none."""
        nearest, norms = np.full(features.shape[0], -1), squared_norms(self.centres)
        if not len(norms):
            return nearest
        for rows, points in self._points(settings, features):
            nearest[rows] = np.argmin(norms[None] - 2 * matmul(points, self.centres.T), axis=1)
        return nearest

    def without_draws(self) -> "Draws":
        """Return the centres alone."""
        return Draws(self.centres, self.instances, self.coefficients[:0], self.intercepts[:0])

    def take(self, chosen: np.ndarray) -> "Draws":
        """Return the draws at the `chosen` positions, with only the centres that they use."""
        coefficients = self.coefficients[chosen]
        used = np.unique(coefficients.indices)
        centres, instances = self.centres[used], self.instances[used]
        return Draws(
            centres, instances, coefficients[:, used], self.intercepts[chosen], self.delta2
        )

    def _columns(self, settings: Settings, features: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield batches of rows, each with its kernel values, shaped (rows, centres)."""
        for rows, points in self._points(settings, features):
            yield rows, settings.kernel.profile(settings.kernel.pairs(self.centres, points))

    def _points(self, settings: Settings, features: Matrix) -> Iterator[tuple[slice, Matrix]]:
        batch = max(_MAX_CELLS // max(len(self), len(self.instances)), _MIN_BATCH_ROWS)
        for rows in (slice(at, at + batch) for at in range(0, features.shape[0], batch)):
            yield rows, settings.scaling.points(features[rows])

    @cached_property
    def _groups(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each group of draws, the centres that it uses and its dense β on them."""
        size = _GROUP_DRAWS if self.delta2 is None else len(self)
        groups = []
        for start in range(0, len(self), size):
            coefficients = self.coefficients[start : start + size]
            used = np.unique(coefficients.indices)
            groups.append((used, coefficients[:, used].toarray()))
        return groups


def collect(
    record: dict[str, np.ndarray],
    features_of: Callable[[np.ndarray], np.ndarray],
    settings: Settings,
) -> Draws:
    """Compress the chains' records, keeping the features of the centres they used."""
    slots = record["centres"].reshape(-1, record["centres"].shape[-1])
    active = slots >= 0
    instances, columns = np.unique(slots[active], return_inverse=True)
    starts = np.concatenate([[0], np.cumsum(active.sum(axis=1))])
    values = record["coefficients"].reshape(slots.shape)[active]
    coefficients = sparse.csr_array((values, columns, starts), shape=(len(slots), len(instances)))
    centres = settings.scaling.points(settings.rank(features_of(instances)))
    return Draws(centres, instances, coefficients, record["intercept"].ravel())
