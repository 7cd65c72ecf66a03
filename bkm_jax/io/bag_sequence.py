"""Bags that carry their ids, labels and groups through scikit-learn's slicing."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

LEFT_OUT = "bkm_jax.left_out"
"""The key in a bag's `DataFrame.attrs` that holds its left-out columns, as float64 bytes."""
# Columns. An error message lists this many, to give the idea of a wide table and stay short.
_MAX_LISTED_COLUMNS = 12
_UNSET = ...
# The fields that describe the whole collection, and so are not sliced.
_UNSLICED_FIELDS = ("feature_names", "sources", "_num_classes", "_all_ids")


@dataclass(frozen=True, eq=False, repr=False)
class Bags:
    """A sequence of bags, with what is known of each. A slice of it is a `Bags` too.

    `fit` and `score` take from it the labels, proportions and groups that they are not given.
    Every attribute but `feature_names` has one entry a bag, or is None.

    Attributes
    ----------
    bags : list of (instances, features) arrays, DataFrames or sparse matrices
    labels : ndarray, or a DataFrame with a column for each of several labels
    ids : list
    feature_names : list of str
    instance_labels : list of ndarray
        1, 0, or NaN for an instance that is not annotated. `fit` uses them only if passed.
    proportions : ndarray
        The share of positive instances, or NaN for a bag that gives none.
    groups : ndarray
        Bags of one group are left out together.
    rows : list of ndarray
        Each instance's position in the table or file, counted from 0.
    coords : sequence of ndarray
        Each instance's place on a line or a plane, as (instances,) or (instances, 2), or None.
        Neighbours may then inform each other. For slides it is a patch's top left corner.
    patch_sizes : list of float
        The side of a slide's patches in the same pixels, or None.
    covariates : DataFrame
        What else is known of each bag, such as an age or a stage: numbers or categories, with NaN
        for unknown. Its rows are in the bags' order, or are indexed by their ids.
    sites : ndarray
        Where each bag came from, such as its hospital. The more a site's bags share their label,
        the less each counts in a fit; and `evaluate` also holds out whole sites.
    kept : list of DataFrame
        Columns that are not features, and that `explain` carries into its table.

    Examples
    --------
    >>> table = pd.DataFrame({"molecule": list("bab"), "x": [1, 2, 3], "active": [1, 0, 1]})
    >>> bags = Bags.from_frame(table, bag="molecule", label="active")
    >>> bags.ids, bags.labels.tolist(), bags[1:].ids
    (['b', 'a'], [1, 0], ['a'])
    """

    bags: Any
    labels: Any = None
    ids: Any = None
    feature_names: list[str] | None = None
    instance_labels: list[np.ndarray] | None = None
    proportions: np.ndarray | None = None
    groups: np.ndarray | None = None
    rows: list[np.ndarray] | None = None
    coords: Sequence[np.ndarray | None] | None = field(default=None, kw_only=True)
    patch_sizes: list[float | None] | None = field(default=None, kw_only=True)
    covariates: pd.DataFrame | None = field(default=None, kw_only=True)
    sites: np.ndarray | None = field(default=None, kw_only=True)
    kept: list[pd.DataFrame] | None = field(default=None, kw_only=True)
    # Columns that a reader took for row numbers or the like. A stored model may still need them.
    _left_out: list[dict[str, np.ndarray]] | None = field(default=None, kw_only=True)
    # The number of classes before any slicing, since a fold may hold only two of several.
    _num_classes: int = field(default=0, kw_only=True)
    # The ids before any slicing, or None if the bags were given none and are only numbered.
    _all_ids: Any = field(default=_UNSET, kw_only=True)

    def __post_init__(self) -> None:
        if self._all_ids is _UNSET:
            object.__setattr__(self, "_all_ids", self.ids)
        if self.ids is None:
            object.__setattr__(self, "ids", list(range(len(self))))
        if self.covariates is not None:
            object.__setattr__(
                self,
                "covariates",
                _align_covariates(None if self._all_ids is None else self.ids, self.covariates),
            )
        for name, values in self._by_bag().items():
            if len(values) != len(self):
                raise ValueError(
                    f"{name} must have one entry for each of the {len(self)} bags; got "
                    f"{len(values)}."
                )
        has_one_label_column = np.ndim(self.labels) == 1 and not np.asarray(self.labels).dtype.names
        if not self._num_classes and has_one_label_column:
            object.__setattr__(self, "_num_classes", len(set(self.labels)))

    @classmethod
    def from_frame(
        cls,
        table: pd.DataFrame,
        bag: Hashable,
        label: Any = None,
        *,
        group: Hashable | None = None,
        features: Sequence[Hashable] | None = None,
        coords: Any = None,
        keep: Any = None,
        covariates: Any = None,
        site: Hashable | None = None,
    ) -> "Bags":
        """Gather a table's rows into bags, in the order in which their ids first appear.

        Parameters
        ----------
        table
            One row an instance.
        bag
            The column, or level of the index, that holds each row's bag.
        label
            The column of the bags' classes or values, a list of columns of 0 and 1, or for survival
            the columns `time` and `event`.
        group
            A column with one value a bag, such as its patient or scaffold.
        features
            The columns to learn from; by default, all that no other argument names.
        coords
            One or two columns with each instance's place in its bag.
        keep
            Columns to carry into `explain`, such as an instance's name.
        covariates, site
            Columns with one value a bag, for the attributes `covariates` and `sites`.
        """
        if not isinstance(table, pd.DataFrame) or table.empty:
            raise ValueError("from_frame needs a pandas DataFrame with at least one row.")
        labels, coords, keep, covariates = map(_as_list, (label, coords, keep, covariates))
        ids, codes, order = group_rows(_column(table, bag))
        ends = np.cumsum(np.bincount(codes))
        starts = np.r_[0, ends[:-1]]

        def value_per_bag(name: Hashable, keep_dtype: bool = False) -> Any:
            column = _column(table, name)
            value_codes = pd.factorize(column)[0]
            if (differs := value_codes != value_codes[order[starts]][codes]).any():
                raise ValueError(
                    f"{name!r} differs between the rows of bag "
                    f"{ids.tolist()[codes[differs.argmax()]]!r}. Give a bag one value; labels of "
                    "single rows go in fit's instance_labels."
                )
            values = column.iloc[order[starts]]
            is_ordered = getattr(values.dtype, "ordered", False)
            return values.array if keep_dtype or is_ordered else np.asarray(values)

        if features is None:
            taken = bag, group, *labels, *coords, *keep, *covariates, site
            features = [name for name in table.columns if name not in taken]
        if unknown := [name for name in (*features, *coords, *keep) if name not in table.columns]:
            raise _missing_column_error(table, unknown[0])
        if not len(features):
            raise ValueError("No column is left for the features. Add some.")
        label_values = {name: value_per_bag(name) for name in labels}

        def split_into_bags(names: Sequence[Hashable]) -> list[pd.DataFrame]:
            # The copy joins the columns of one type, which makes each bag quick to slice and read.
            ordered = table[list(names)].iloc[order].copy()
            return [ordered.iloc[start:end] for start, end in zip(starts, ends, strict=True)]

        coordinates = _as_coords(table[coords], "coords") if coords else None
        return Bags(
            bags=split_into_bags(features),
            labels=pd.DataFrame(label_values)
            if len(label_values) > 1
            else next(iter(label_values.values()), None),
            ids=ids.tolist(),
            feature_names=column_names(table.iloc[:0][list(features)]),
            groups=None if group is None else value_per_bag(group),
            rows=np.split(order, ends[:-1]),
            coords=None if coordinates is None else np.split(coordinates[order], ends[:-1]),
            covariates=pd.DataFrame(
                {name: value_per_bag(name, keep_dtype=True) for name in covariates}, ids.tolist()
            )
            if covariates
            else None,
            sites=None if site is None else value_per_bag(site),
            kept=split_into_bags(keep) if keep else None,
        )

    def named_bags(self) -> list[Any]:
        """Return the bags as DataFrames, which a model matches to its features by name.

        Nothing is copied. Without feature names they are returned as they are.
        """
        if self.feature_names is None:
            return self.bags
        columns = pd.Index(self.feature_names)
        frames = [
            pd.DataFrame(bag, columns=columns, copy=False) if isinstance(bag, np.ndarray) else bag
            for bag in self.bags
        ]
        for frame, left_out in zip(frames, self._left_out or (), strict=False):
            # pandas compares `attrs` with ==, so they cannot be arrays.
            frame.attrs[LEFT_OUT] = {name: values.tobytes() for name, values in left_out.items()}
        return frames

    def _coords(self) -> np.ndarray | None:
        """Return the `coords` of all instances, with NaN for the bags that have none."""
        if self.coords is None:
            return None
        sizes = [shape[0] for shape in self._shapes()]
        by_bag = {}
        for index, coords in enumerate(self.coords):
            if coords is not None and sizes[index]:
                name = f"The coords of bag {self.ids[index]!r}"
                by_bag[index] = _as_coords(coords, name)
                expected = sizes[index], next(iter(by_bag.values())).shape[1]
                if by_bag[index].shape != expected:
                    raise ValueError(
                        f"{name} have the shape {by_bag[index].shape}, but {expected} is needed: a "
                        "row for each instance, and the same columns in all bags."
                    )
        if not by_bag:
            return None
        return np.vstack(
            [
                by_bag[index] if index in by_bag else np.full((size, expected[1]), np.nan)
                for index, size in enumerate(sizes)
                if size
            ]
        )

    def _instance_columns(self) -> dict[Any, Any]:
        """Return the extra columns of a table of instances: any coords as x and y, and `kept`."""
        coords = self._coords()
        columns: dict[Any, Any] = {} if coords is None else dict(zip("xy", coords.T, strict=False))
        kept = {} if self.kept is None else pd.concat(self.kept, ignore_index=True)
        return columns | {name: column.array for name, column in kept.items()}

    @property
    def shape(self) -> tuple[int]:
        """The number of bags. Without it scikit-learn would slice them into plain lists."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self.bags)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.bags)

    def __getitem__(self, key: Any) -> Any:
        return self.bags[int(key)] if isinstance(key, Integral) else self._take(key)

    def __repr__(self) -> str:
        shapes = self._shapes()
        noun = "unlabelled bags" if self.labels is None else "bags"
        return (
            f"{type(self).__name__}({len(self)} {noun}, "
            f"{sum(shape[0] for shape in shapes)} instances, "
            f"{max((shape[-1] for shape in shapes), default=0)} features)"
        )

    def _shapes(self) -> list[tuple[int, ...]]:
        """Return each bag's shape, without reading the bags if they are files of slides."""
        return getattr(self.bags, "shapes", None) or list(map(np.shape, self))

    def _take(self, key: Any) -> Self:
        chosen = np.atleast_1d(np.arange(len(self))[key])

        def pick(values: Any) -> Any:
            if isinstance(values, list | tuple):
                return [values[index] for index in chosen]
            return values.take(chosen, axis=0)

        return replace(self, **{name: pick(values) for name, values in self._by_bag().items()})

    def _by_bag(self) -> dict[str, Any]:
        """Return, by name, the fields that have one entry for each bag and are not None."""
        names = (
            attribute.name for attribute in fields(self) if attribute.name not in _UNSLICED_FIELDS
        )
        return {name: values for name in names if (values := getattr(self, name)) is not None}


@dataclass(frozen=True, eq=False)
class TableRows(Sequence[Any]):
    """Bags held as row positions in one table, which can be checked whole and not bag by bag."""

    table: Any
    rows: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self.table, "iloc", self.table)[self.rows[key]]


def group_rows(bag_ids: pd.Series) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return the distinct ids, each row's position among them, and the rows sorted by bag.

    The ids are in order of first appearance.
    """
    codes, ids = pd.factorize(bag_ids)
    if codes.min() < 0:
        raise ValueError(f"Row {codes.argmin()} has no bag id. Fill it in or drop the row.")
    return ids.rename(bag_ids.name), codes, np.argsort(codes, kind="stable")


def column_names(table: Any) -> list[str] | None:
    """Return a DataFrame's column names if they are distinct strings, and otherwise None."""
    columns = table.columns.tolist() if isinstance(table, pd.DataFrame) else []
    named = all(isinstance(name, str) for name in columns) and len(set(columns)) == len(columns)
    return columns if columns and named else None


def _align_covariates(ids: Any, covariates: Any) -> pd.DataFrame:
    """Return the covariates with one row for each bag, in the order of `ids`.

    Rows are matched by the index, or else by position if that is an unnamed integer index. A
    default index 0, 1, ... that holds the ids in another order could mean either, and is refused.
    """
    table = pd.DataFrame(covariates)
    if ids is None or table.index.tolist() == list(ids):
        return table
    is_numbered = table.index.name is None and table.index.equals(pd.RangeIndex(len(ids)))
    index, id_texts = table.index.astype(str), pd.Index(list(map(str, ids)))
    if index.is_unique and id_texts.isin(index).all():
        if not is_numbered:
            return table.iloc[index.get_indexer(id_texts)].set_axis(list(ids))
    elif len(table) == len(ids) and table.index.name is None and table.index.dtype.kind == "i":
        return table.set_axis(list(ids))
    raise ValueError(
        "It is unclear which row of covariates belongs to which bag. Index them by the bags' ids, "
        "each once, and give that index a name."
    )


def _as_list(names: Any) -> list[Hashable]:
    if names is None:
        return []
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _as_coords(values: Any, name: str) -> np.ndarray:
    """Return coordinates as (instances, 1 or 2) numbers."""
    try:
        coords = np.asarray(values, None if isinstance(values, np.ndarray) else float)
        coords = coords[:, None] if coords.ndim == 1 else coords
        if coords.dtype.kind in "iuf" and coords.shape[1:] in ((1,), (2,)):
            return coords
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be one or two columns of numbers. Convert or drop the others.")


def _column(table: pd.DataFrame, name: Hashable) -> pd.Series:
    if name in table.columns:
        if (column := table[name]).ndim > 1:
            raise ValueError(f"Several columns are called {name!r}. Rename or drop all but one.")
        return column
    if name is not None and name in table.index.names:
        return table.index.get_level_values(name).to_series()
    raise _missing_column_error(table, name)


def _missing_column_error(table: pd.DataFrame, name: Hashable) -> ValueError:
    listed = table.columns[:_MAX_LISTED_COLUMNS].tolist()
    return ValueError(f"The table has no column {name!r}. It has {listed}.")
