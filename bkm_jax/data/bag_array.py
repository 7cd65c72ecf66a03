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
    """Features of equal width, with the rows of each bag together."""

    features: Any
    """An ndarray, a `csr_array` or `Streamed`. It is finite once through an `Encoding`."""
    sizes: np.ndarray
    feature_names: list[str] | None = None
    ids: pd.Index | None = None
    """The bags' ids, if they have any."""
    categories: dict[int, list[str]] = field(default_factory=dict)
    """For each column that holds codes, what they stand for."""
    coords: np.ndarray | None = None
    """(instances, 1 or 2) places within the bags, with NaN where there is none."""
    covariates: Any = None
    """A row for each bag: a DataFrame, which an `Encoding` turns into numbers; or None."""

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def num_instances(self) -> int:
        return self.features.shape[0]

    @property
    def stored_width(self) -> int:
        """The numbers that the sampler keeps for an instance."""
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

    def cell(self, row: int, column: int, value: float) -> str:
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
            unfit = np.flatnonzero(~np.isfinite(self.features.sum(axis=1, dtype=np.float64)))
        if sparse.issparse(some := self.features[unfit]):
            wrong = ~np.isfinite((cells := some.tocoo()).data)
            return unfit[cells.row[wrong]], cells.col[wrong], cells.data[wrong]
        rows, columns = np.nonzero(~np.isfinite(some))
        return unfit[rows], columns, some[rows, columns]

    def fingerprints(self) -> np.ndarray:
        """Return a uint64 for each bag, which depends on its rows but not on their order."""
        if sparse.issparse(features := self.features):
            cells = np.column_stack([features.indices, features.data]).astype(np.float32)
            rows = np.split(cells, features.indptr[1:-1])
        else:
            rows = features
        marks = (zlib.crc32(np.ascontiguousarray(row, np.float32)) for row in rows)  # type: ignore[arg-type]
        found = np.zeros(len(self), np.uint64)
        np.add.at(found, self.owners(), pd.util.hash_array(np.fromiter(marks, np.uint64)))
        return found

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut one value an instance into one array a bag."""
        return np.split(values, self.starts[1:])

    def owners(self) -> np.ndarray:
        """Return each instance's bag."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def select(self, chosen: np.ndarray) -> "BagArray":
        """Keep the bags marked in a boolean array."""
        if isinstance(self.features, Streamed):
            features: Any = self.features.select(chosen)
        else:
            features = self.features[np.repeat(chosen, self.sizes)]
        sizes, ids = self.sizes[chosen], self.index[chosen]
        coords = self._coords_of(np.repeat(chosen, self.sizes))
        others = {"coords": coords, "covariates": self._covariates_of(chosen)}
        return replace(self, features=features, sizes=sizes, ids=ids, **others)

    def reordered(self, order: np.ndarray) -> "BagArray":
        """Return the bare bags in another order. Their features must be in memory."""
        rows = np.argsort(np.repeat(np.argsort(order), self.sizes), kind="stable")
        return BagArray(
            self.features[rows], self.sizes[order], covariates=self._covariates_of(order)
        )

    def stretches(self, most_instances: int, most_bags: int) -> Iterator["BagArray"]:
        """Yield consecutive bags, in memory and in parts of about the given size.

        A larger bag is not cut.
        """
        starts, numbers = self.starts, np.arange(len(self))
        is_first = np.diff(starts // most_instances + numbers // most_bags, prepend=-1) > 0
        for first, end in pairwise([*numbers[is_first], len(self)]):
            sizes = self.sizes[first:end]
            rows = slice(starts[first], starts[first] + sizes.sum())
            coords, covariates = self._coords_of(rows), self._covariates_of(slice(first, end))
            yield BagArray(self.features[rows], sizes, coords=coords, covariates=covariates)

    def _covariates_of(self, bags: Any) -> Any:
        return None if (own := self.covariates) is None else getattr(own, "iloc", own)[bags]

    def _coords_of(self, rows: Any) -> np.ndarray | None:
        return None if self.coords is None else self.coords[rows]

    def loaded(self) -> "BagArray":
        """Return the bags with their features in memory."""
        is_streamed = isinstance(self.features, Streamed)
        return replace(self, features=self.features.load()) if is_streamed else self

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Add up one value an instance, by bag."""
        return np.bincount(self.owners(), values, minlength=len(self))

    def highest(self, values: np.ndarray) -> np.ndarray:
        """Return the highest of one value an instance, by bag; -inf for an empty bag."""
        highest = np.full(len(self), -np.inf)
        np.maximum.at(highest, self.owners(), values)
        return highest

    def is_highest(self, values: np.ndarray) -> np.ndarray:
        """Mark the one instance of each bag that is the first with its highest value."""
        rows = np.flatnonzero(values == self.highest(values)[owners := self.owners()])
        return np.isin(np.arange(len(values)), rows[np.diff(owners[rows], prepend=-1) > 0])

    def highest_other(self, values: np.ndarray) -> np.ndarray:
        """Return, for each instance, the highest value in the rest of its bag."""
        is_top, owners = self.is_highest(values), self.owners()
        second = self.highest(np.where(is_top, -np.inf, values))
        return np.where(is_top, second[owners], self.highest(values)[owners])

    def sum_of_others(self, values: np.ndarray) -> np.ndarray:
        """Return, for each instance, the sum over the rest of its bag."""
        is_top, owners = self.is_highest(values), self.owners()
        # Taken from the whole sum, the highest value would leave only its rounding.
        lesser = self.sum(np.where(is_top, 0, values))
        return np.where(is_top, lesser[owners], self.sum(values)[owners] - values)
