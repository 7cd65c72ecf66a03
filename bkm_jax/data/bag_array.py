"""The instances of all bags in one array, and values that go with the bags."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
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
    rows: np.ndarray | None = None
    """Each instance's row, if they came as one table."""
    categories: dict[int, list[str]] = field(default_factory=dict)
    """For each column that holds codes, what they stand for."""
    read_places: Callable[[], dict[str, np.ndarray]] = dict
    """Returns x and y, for the patches of slides."""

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
        return replace(self, features=features, sizes=sizes, ids=ids, rows=None, read_places=dict)

    def reordered(self, order: np.ndarray) -> "BagArray":
        """Return the bare bags in another order. Their features must be in memory."""
        rows = np.argsort(np.repeat(np.argsort(order), self.sizes), kind="stable")
        return BagArray(self.features[rows], self.sizes[order])

    def stretches(self, most_instances: int, most_bags: int) -> Iterator["BagArray"]:
        """Yield consecutive bags, in memory and in parts of about the given size.

        A larger bag is not cut.
        """
        starts, numbers = self.starts, np.arange(len(self))
        is_first = np.diff(starts // most_instances + numbers // most_bags, prepend=-1) > 0
        for first, end in pairwise([*numbers[is_first], len(self)]):
            sizes = self.sizes[first:end]
            yield BagArray(self.features[starts[first] : starts[first] + sizes.sum()], sizes)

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

    def per_bag(self, values: Any, argument: str, columns: bool = False) -> np.ndarray:
        """Return one value a bag, from that, from a map by id or, for a table, from one a row.

        With `columns`, a bag may have a row of values.
        """
        if is_keyed := self.ids is not None and self._is_keyed_by_id(values):
            values = pd.Series(values) if isinstance(values, Mapping) else values
            if len(missing := self.ids[~self.ids.isin(values.index)]):
                raise ValueError(
                    f"{argument} has no value for bag {missing.tolist()[0]!r}. Add one; for "
                    "cross-validation, put the values in the order of the bags."
                )
            values = values.loc[self.ids]
        array = np.asarray(values)
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        if array.ndim == 1 or (array.ndim == 2 and columns):
            if len(array) == len(self):
                if self.rows is not None and not is_keyed:
                    self._warn_of_order(argument)
                return array
            if self.rows is not None and len(array) == len(self.rows):
                return self._from_rows(array[self.rows], argument)
        raise ValueError(
            f"{argument} must have one value for each of the {len(self)} bags; "
            f"got shape {array.shape}."
        )

    def per_instance(self, values: Any, argument: str) -> list[Any]:
        """Return one array a bag, from that or, for a table, from one value a row."""
        entries = list(values.to_numpy() if isinstance(values, pd.DataFrame) else values)
        is_by_row = len(entries) != len(self) or all(np.ndim(entry) == 0 for entry in entries)
        if self.rows is not None and len(entries) == self.num_instances and is_by_row:
            entries = self.split(np.array(entries, object)[self.rows])
        if len(entries) != len(self):
            raise ValueError(
                f"{argument} must have one array for each of the {len(self)} bags (None for a "
                f"bag with no labels); got {len(entries)} entries."
            )
        return entries

    def _from_rows(self, array: np.ndarray, argument: str) -> np.ndarray:
        codes = pd.factorize(array.ravel())[0].reshape(len(array), -1)
        differs = np.any(codes != codes[self.starts][self.owners()], axis=1)
        if differs.any():
            raise ValueError(
                f"{argument} differs between the rows of {self.name(self.owners()[differs][0])}"
                ". Give a bag one value; labels of single rows go in instance_labels."
            )
        return array[self.starts]

    def _warn_of_order(self, argument: str) -> None:
        ids = self.index
        # With a row for each bag, the values are those of the rows.
        if len(self) < self.num_instances and not ids.is_monotonic_increasing:
            warnings.warn(
                f"{argument} is matched to the bags in the order in which their ids first appear "
                f"({', '.join(map(repr, ids[:3].tolist()))}, ...), which is not their sorted "
                "order. To leave no doubt, give one value a row, or a Series indexed by id.",
                stacklevel=2,
            )

    def _is_keyed_by_id(self, values: Any) -> bool:
        if not isinstance(values, pd.Series | pd.DataFrame):
            return isinstance(values, Mapping)
        ids = self.index
        # Some of the ids, as when scikit-learn has sliced the values in another order.
        if self.rows is None and values.index.dtype.kind == "O" and ids.isin(values.index).any():
            return values.index.is_unique
        if not (values.index.is_unique and ids.isin(values.index).all()):
            return False
        if self.rows is None:
            # Row numbers are not ids, though ids may be numbers.
            return values.index.name is not None or values.index.dtype.kind not in "iu"
        # A column of the table can have row numbers that look like ids.
        is_named = ids.name is not None and values.index.name == ids.name
        return is_named or len(values) != self.num_instances
