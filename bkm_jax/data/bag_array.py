"""The instances of all bags in one array, and values that go with the bags."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bkm_jax.data.streamed import Streamed


@dataclass(frozen=True)
class BagArray:
    """The instances of all bags as the rows of one matrix, bag after bag."""

    features: Any
    """(instances, features): an ndarray, `csr_array` or `Streamed`. `Encoding` makes it finite."""
    sizes: np.ndarray
    """(bags,) the number of instances in each bag."""
    feature_names: list[str] | None = None
    ids: pd.Index | None = None
    """The bags' ids, if they have any."""
    categories: dict[int, list[str]] = field(default_factory=dict)
    """For each categorical column, the category that each code stands for."""
    coords: np.ndarray | None = None
    """(instances, 1 or 2) coordinates within the bags, with NaN where they are unknown."""
    covariates: Any = None
    """A row for each bag: a DataFrame, which an `Encoding` turns into numbers; or None."""

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def num_instances(self) -> int:
        return self.features.shape[0]

    @property
    def stored_width(self) -> int:
        """How many numbers the sampler stores for each instance."""
        if sparse.issparse(self.features):
            return 3 * int(np.diff(self.features.indptr).max())
        return self.features.shape[1]

    @property
    def starts(self) -> np.ndarray:
        """Each bag's first row."""
        return np.cumsum(self.sizes) - self.sizes

    @property
    def index(self) -> pd.Index:
        """The bags' ids, or else their numbers."""
        return pd.RangeIndex(len(self)) if self.ids is None else self.ids

    def name(self, index: int | np.integer) -> str:
        """Name a bag for a message."""
        return f"bag {self.index.tolist()[index]!r}"

    def describe_cell(self, row: int, column: int, value: float) -> str:
        """Describe a feature's value for a message."""
        bag = self.owners()[row]
        name = repr(self.feature_names[column]) if self.feature_names else column
        return (
            f"In {self.name(bag)}, instance {row - self.starts[bag]} has {value} for feature {name}"
        )

    def not_finite(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, columns and values of the features that are NaN or infinite."""
        # A row's sum is finite only if all of it is, and takes far less memory than a mask.
        with np.errstate(invalid="ignore", over="ignore"):
            suspect_rows = np.flatnonzero(~np.isfinite(self.features.sum(axis=1, dtype=np.float64)))
        suspects = self.features[suspect_rows]
        if sparse.issparse(suspects):
            cells = suspects.tocoo()
            wrong = ~np.isfinite(cells.data)
            return suspect_rows[cells.row[wrong]], cells.col[wrong], cells.data[wrong]
        rows, columns = np.nonzero(~np.isfinite(suspects))
        return suspect_rows[rows], columns, suspects[rows, columns]

    def fingerprints(self) -> np.ndarray:
        """Return a uint64 for each bag, which depends on its rows but not on their order."""
        if sparse.issparse(features := self.features):
            cells = np.column_stack([features.indices, features.data]).astype(np.float32)
            rows = np.split(cells, features.indptr[1:-1])
        else:
            rows = features
        checksums = (zlib.crc32(np.ascontiguousarray(row, np.float32)) for row in rows)  # type: ignore[arg-type]
        totals = np.zeros(len(self), np.uint64)
        np.add.at(totals, self.owners(), pd.util.hash_array(np.fromiter(checksums, np.uint64)))
        return totals

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut an array over the instances into an array for each bag."""
        return np.split(values, self.starts[1:])

    def owners(self) -> np.ndarray:
        """Return (instances,): the number of each instance's bag."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def select(self, chosen: np.ndarray) -> "BagArray":
        """Keep the bags marked in a boolean array."""
        if isinstance(self.features, Streamed):
            features: Any = self.features.select(chosen)
        else:
            features = self.features[np.repeat(chosen, self.sizes)]
        return replace(
            self,
            features=features,
            sizes=self.sizes[chosen],
            ids=self.index[chosen],
            coords=self._coords_of(np.repeat(chosen, self.sizes)),
            covariates=self._covariates_of(chosen),
        )

    def reordered(self, order: np.ndarray) -> "BagArray":
        """Return the bags in another order, with only their features and covariates."""
        rows = np.argsort(np.repeat(np.argsort(order), self.sizes), kind="stable")
        return BagArray(
            self.features[rows], self.sizes[order], covariates=self._covariates_of(order)
        )

    def stretches(self, max_instances: int, max_bags: int) -> Iterator["BagArray"]:
        """Yield runs of consecutive bags, in memory, each of about the given size at most.

        No bag is cut, so a run may have more than `max_instances`.
        """
        starts, numbers = self.starts, np.arange(len(self))
        is_first = np.diff(starts // max_instances + numbers // max_bags, prepend=-1) > 0
        for first, end in pairwise([*numbers[is_first], len(self)]):
            sizes = self.sizes[first:end]
            rows = slice(starts[first], starts[first] + sizes.sum())
            coords, covariates = self._coords_of(rows), self._covariates_of(slice(first, end))
            yield BagArray(self.features[rows], sizes, coords=coords, covariates=covariates)

    def _covariates_of(self, bags: np.ndarray | slice) -> pd.DataFrame | np.ndarray | None:
        table = self.covariates
        return None if table is None else getattr(table, "iloc", table)[bags]

    def _coords_of(self, rows: np.ndarray | slice) -> np.ndarray | None:
        return None if self.coords is None else self.coords[rows]

    def loaded(self) -> "BagArray":
        """Return the bags with their features in memory."""
        is_streamed = isinstance(self.features, Streamed)
        return replace(self, features=self.features.load()) if is_streamed else self

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return (bags,): the sum of `values` over each bag's instances."""
        return np.bincount(self.owners(), values, minlength=len(self))

    def highest(self, values: np.ndarray) -> np.ndarray:
        """Return (bags,): the maximum of `values` in each bag, or -inf for an empty bag."""
        highest = np.full(len(self), -np.inf)
        np.maximum.at(highest, self.owners(), values)
        return highest

    def is_highest(self, values: np.ndarray) -> np.ndarray:
        """Mark the instance with the highest value in each bag. Of tied ones, mark the first."""
        owners = self.owners()
        rows = np.flatnonzero(values == self.highest(values)[owners])
        return np.isin(np.arange(len(values)), rows[np.diff(owners[rows], prepend=-1) > 0])

    def highest_other(self, values: np.ndarray) -> np.ndarray:
        """Return, for each instance, the highest value in the rest of its bag."""
        is_top, owners = self.is_highest(values), self.owners()
        second = self.highest(np.where(is_top, -np.inf, values))
        return np.where(is_top, second[owners], self.highest(values)[owners])

    def sum_of_others(self, values: np.ndarray) -> np.ndarray:
        """Return, for each instance, the sum over the rest of its bag."""
        is_top, owners = self.is_highest(values), self.owners()
        # Subtracting a dominant value from the whole sum would leave only rounding error.
        without_top = self.sum(np.where(is_top, 0, values))
        return np.where(is_top, without_top[owners], self.sum(values)[owners] - values)
