"""Bags that carry their ids, labels and groups through scikit-learn's slicing."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

LEFT_OUT = "bkm_jax.left_out"
"""The key, in a named bag's `attrs`, of the float64 bytes of columns that were left out."""
_UNSET = ...
_OF_ALL_BAGS = ("feature_names", "sources", "_num_classes", "_all_ids")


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
        Columns that are no features, and that `explain` carries into its table.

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
    # Before any slicing, by which a fold with two classes is known to be part of more.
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
                _in_order_of(None if self._all_ids is None else self.ids, self.covariates),
            )
        for name, values in self._by_bag().items():
            if len(values) != len(self):
                raise ValueError(
                    f"{name} must have one entry for each of the {len(self)} bags; got "
                    f"{len(values)}."
                )
        is_plain = np.ndim(self.labels) == 1 and not np.asarray(self.labels).dtype.names
        if not self._num_classes and is_plain:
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
            The columns to learn from; by default all the others.
        coords
            One or two columns with each instance's place in its bag.
        keep
            Columns to carry into `explain`, such as an instance's name.
        covariates, site
            Columns with one value a bag, for the attributes `covariates` and `sites`.
        """
        if not isinstance(table, pd.DataFrame) or table.empty:
            raise ValueError("from_frame needs a pandas DataFrame with at least one row.")
        labels, coords, keep, covariates = map(_listed, (label, coords, keep, covariates))
        ids, codes, order = group_rows(_column(table, bag))
        ends = np.cumsum(np.bincount(codes))
        starts = np.r_[0, ends[:-1]]

        def per_bag(name: Hashable, has_categories: bool = False) -> Any:
            column = _column(table, name)
            kinds = pd.factorize(column)[0]
            if (differs := kinds != kinds[order[starts]][codes]).any():
                raise ValueError(
                    f"{name!r} differs between the rows of bag "
                    f"{ids.tolist()[codes[differs.argmax()]]!r}. Give a bag one value; labels of "
                    "single rows go in fit's instance_labels."
                )
            own = column.iloc[order[starts]]
            is_ordered = getattr(own.dtype, "ordered", False)
            return own.array if has_categories or is_ordered else np.asarray(own)

        if features is None:
            taken = bag, group, *labels, *coords, *keep, *covariates, site
            features = [name for name in table.columns if name not in taken]
        if unknown := [name for name in (*features, *coords, *keep) if name not in table.columns]:
            raise _no_column(table, unknown[0])
        if not len(features):
            raise ValueError("No column is left for the features. Add some.")
        found = {name: per_bag(name) for name in labels}

        def cut(names: Sequence[Hashable]) -> list[pd.DataFrame]:
            # The copy joins the columns of one type, which makes each bag quick to cut and to read.
            ordered = table[list(names)].iloc[order].copy()
            return [ordered.iloc[start:end] for start, end in zip(starts, ends, strict=True)]

        places = _as_places(table[coords], "coords") if coords else None
        return Bags(
            bags=cut(features),
            labels=pd.DataFrame(found) if len(found) > 1 else next(iter(found.values()), None),
            ids=ids.tolist(),
            feature_names=column_names(table.iloc[:0][list(features)]),
            groups=None if group is None else per_bag(group),
            rows=np.split(order, ends[:-1]),
            coords=None if places is None else np.split(places[order], ends[:-1]),
            covariates=pd.DataFrame(
                {name: per_bag(name, True) for name in covariates}, ids.tolist()
            )
            if covariates
            else None,
            sites=None if site is None else per_bag(site),
            kept=cut(keep) if keep else None,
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
        for frame, spare in zip(frames, self._left_out or (), strict=False):
            # pandas compares these with ==, so they cannot be arrays.
            frame.attrs[LEFT_OUT] = {name: values.tobytes() for name, values in spare.items()}
        return frames

    def _coords(self) -> np.ndarray | None:
        """Return the `coords` of all instances, with NaN for the bags that have none."""
        if self.coords is None:
            return None
        sizes, found = [shape[0] for shape in self._shapes()], {}
        for index, own in enumerate(self.coords):
            if own is not None and sizes[index]:
                found[index] = _as_places(own, name := f"The coords of bag {self.ids[index]!r}")
                expected = sizes[index], next(iter(found.values())).shape[1]
                if found[index].shape != expected:
                    raise ValueError(
                        f"{name} have the shape {found[index].shape}, but {expected} is needed: a "
                        "row for each instance, and the same columns in all bags."
                    )
        if not found:
            return None
        return np.vstack(
            [
                found[index] if index in found else np.full((size, expected[1]), np.nan)
                for index, size in enumerate(sizes)
                if size
            ]
        )

    def _instance_columns(self) -> dict[Any, Any]:
        """Return what tables of instances show of each: any place as x and y, and kept columns."""
        coords = self._coords()
        found: dict[Any, Any] = {} if coords is None else dict(zip("xy", coords.T, strict=False))
        kept = {} if self.kept is None else pd.concat(self.kept, ignore_index=True)
        return found | {name: column.array for name, column in kept.items()}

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
        return (
            f"{type(self).__name__}({len(self)} {'unlabelled ' * (self.labels is None)}bags, "
            f"{sum(shape[0] for shape in shapes)} instances, "
            f"{max((shape[-1] for shape in shapes), default=0)} features)"
        )

    def _shapes(self) -> list[Any]:
        """Files of slides know theirs without being read."""
        return getattr(self.bags, "shapes", None) or list(map(np.shape, self))

    def _take(self, key: Any) -> Self:
        chosen = np.atleast_1d(np.arange(len(self))[key])

        def pick(values: Any) -> Any:
            if isinstance(values, list | tuple):
                return [values[index] for index in chosen]
            return values.take(chosen, axis=0)

        return replace(self, **{name: pick(values) for name, values in self._by_bag().items()})

    def _by_bag(self) -> dict[str, Any]:
        names = (one.name for one in fields(self) if one.name not in _OF_ALL_BAGS)
        return {name: values for name in names if (values := getattr(self, name)) is not None}


@dataclass(frozen=True, eq=False)
class TableRows(Sequence[Any]):
    """The bags of one table, which can then be checked whole instead of bag by bag."""

    table: Any
    rows: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self.table, "iloc", self.table)[self.rows[key]]


def group_rows(bag_ids: pd.Series) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return the ids as they first appear, each row's number among them, and the rows by bag."""
    codes, ids = pd.factorize(bag_ids)
    if codes.min() < 0:
        raise ValueError(f"Row {codes.argmin()} has no bag id. Fill it in or drop the row.")
    return ids.rename(bag_ids.name), codes, np.argsort(codes, kind="stable")


def column_names(table: Any) -> list[str] | None:
    """Return a DataFrame's columns, if they are distinct texts."""
    columns = table.columns.tolist() if isinstance(table, pd.DataFrame) else []
    named = all(isinstance(name, str) for name in columns) and len(set(columns)) == len(columns)
    return columns if columns and named else None


def _in_order_of(ids: Any, covariates: Any) -> pd.DataFrame:
    """Return a table with a row for each bag, indexed by any ids."""
    table = pd.DataFrame(covariates)
    if ids is None or table.index.tolist() == list(ids):
        return table
    is_numbered = table.index.name is None and table.index.equals(pd.RangeIndex(len(ids)))
    index, wanted = table.index.astype(str), pd.Index(list(map(str, ids)))
    if index.is_unique and wanted.isin(index).all():
        if not is_numbered:
            return table.iloc[index.get_indexer(wanted)].set_axis(list(ids))
    elif len(table) == len(ids) and table.index.name is None and table.index.dtype.kind == "i":
        return table.set_axis(list(ids))
    raise ValueError(
        "It is unclear which row of covariates belongs to which bag. Index them by the bags' ids, "
        "each once, and give that index a name."
    )


def _listed(names: Any) -> list[Hashable]:
    return list(names) if pd.api.types.is_list_like(names) else [names] * (names is not None)


def _as_places(values: Any, name: str) -> np.ndarray:
    """Return coordinates as (instances, 1 or 2) numbers."""
    try:
        places = np.asarray(values, None if isinstance(values, np.ndarray) else float)
        places = places[:, None] if places.ndim == 1 else places
        if places.dtype.kind in "iuf" and places.shape[1:] in ((1,), (2,)):
            return places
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
    raise _no_column(table, name)


def _no_column(table: pd.DataFrame, name: Hashable) -> ValueError:
    return ValueError(f"The table has no column {name!r}. It has {table.columns[:12].tolist()}.")
