"""Turns the features that users pass into one checked array."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.streamed import Streamed, float_type
from bkm_jax.io.bag_sequence import LEFT_OUT, Bags, TableRows, column_names, group_rows
from bkm_jax.io.slide import SlideFiles
from bkm_jax.model.types import Matrix

_FORMS_HINT = (
    "Pass a list with one (instances, features) array for each bag, Bags.from_frame(table, ...), "
    "or a table and bag_ids."
)
# Instances. In a larger bag, a float32 random number cannot pick a position uniformly.
MAX_BAG_SIZE = 10_000_000

Categories = dict[int, list[str]]
"""For each categorical column, by its number, the category that each code stands for."""


def from_table(data: Any, bag_ids: Any) -> Any:
    """Turn a table and its rows' `bag_ids` into `Bags`. Without `bag_ids`, `data` is bags."""
    if bag_ids is None:
        return list(data) if isinstance(data, Iterator) else data
    if isinstance(data, Bags):
        raise ValueError("Bags have their ids already. Drop bag_ids.")
    if isinstance(bag_ids, str):
        if bag_ids not in getattr(data, "columns", ()):
            raise ValueError(
                f"The table has no column {bag_ids!r}. Name a DataFrame's column in bag_ids, "
                "or pass one id for each row."
            )
        data, bag_ids = data.drop(columns=bag_ids), data[bag_ids]
    count = data.shape[0] if hasattr(data, "shape") else len(data)
    if np.shape(bag_ids) != (count,) or not count:
        raise ValueError(
            f"bag_ids must have one id for each of the table's {count} rows (at least one); got "
            f"shape {np.shape(bag_ids)}."
        )
    ids, codes, order = group_rows(pd.Series(bag_ids))
    rows = np.split(order, np.cumsum(np.bincount(codes))[:-1])
    return Bags(TableRows(data, rows), ids=ids.tolist(), rows=rows)


def as_bags(
    data: Any,
    feature_names: Sequence[str] | None = None,
    num_features: int | None = None,
    categories: Categories | None = None,
    without: Collection[Any] = (),
) -> BagArray:
    """Check and gather features, with NaN for missing values and codes for categories.

    A fitted model passes the names, width and categories that it expects. A fit passes the columns
    to drop as `without`. Slides stay on disk, as `Streamed`, if their columns need no change.
    """
    names = None if feature_names is None else list(feature_names)
    if (files := slide_files(data)) and not categories:
        columns, streamed = getattr(data, "feature_names", None), Streamed.of(files)
        names_match = not columns or (names in (None, columns) and set(columns).isdisjoint(without))
        if names_match and num_features in (None, streamed.width):
            return _checked(BagArray(streamed, streamed.sizes, names or columns), data)
    is_table = isinstance(data, Bags) and isinstance(data.bags, TableRows)
    if is_table:
        tables, places = [data.bags.table], ["the table"]
    else:
        tables = list_bags(data)
        ids = data.ids if isinstance(data, Bags) else range(len(tables))
        places = [f"bag {id!r}" for id in ids]
    tables = [_drop(table, without) for table in tables] if without else tables
    if names is None and num_features is None:
        names = next(filter(None, map(column_names, tables)), None)
    tables = [_in_column_order(*pair, names) for pair in zip(tables, places, strict=True)]
    categories = _categories_of(tables) if categories is None else categories
    arrays = [_to_array(*pair, categories) for pair in zip(tables, places, strict=True)]
    features = _stack(arrays, places, num_features)
    sizes = [array.shape[0] for array in arrays]
    if is_table:
        features = features[np.concatenate(data.rows)]
        sizes = [len(rows) for rows in data.rows]
    return _checked(BagArray(features, np.array(sizes), names, categories=categories), data)


def slide_files(data: Any) -> SlideFiles | None:
    """Return the files that hold the bags, or None if the bags are in memory."""
    files = data.bags if isinstance(data, Bags) else data
    return files if isinstance(files, SlideFiles) else None


def list_bags(data: Any) -> list[Any]:
    """Return any sequence of bags as a list. Refuse a single table, and an empty sequence."""
    is_table = getattr(data, "ndim", 1) == 2 or sparse.issparse(data)
    if is_table or isinstance(data, str | Mapping) or not hasattr(data, "__iter__"):
        shape = f" of shape {data.shape}" if hasattr(data, "shape") else ""
        raise ValueError(f"Expected bags but got one {type(data).__name__}{shape}. {_FORMS_HINT}")
    if not (bags := list(data.named_bags() if isinstance(data, Bags) else data)):
        raise ValueError(f"There are no bags. {_FORMS_HINT}")
    return bags


def stack_rows(tables: list[Any]) -> Any:
    """Stack arrays, DataFrames or sparse matrices. If any is sparse, so is the result."""
    if any(map(sparse.issparse, tables)):
        stacked = sparse.vstack(list(map(sparse.csr_array, tables)), format="csr")
        stacked.sum_duplicates()
        return stacked
    if all(isinstance(table, pd.DataFrame | pd.Series) for table in tables):
        return pd.concat(tables, ignore_index=True)
    return np.concatenate(tables) if len(tables) > 1 else tables[0]


def _drop(table: Any, columns: Collection[Any]) -> Any:
    if isinstance(table, pd.DataFrame) and any(name in table.columns for name in columns):
        return table.drop(columns=list(columns), errors="ignore")
    return table


def _in_column_order(table: Any, where: str, names: list[str] | None) -> Any:
    """Return the table with the columns `names`, in that order. `where` names it in messages."""
    columns = column_names(table)
    if not (names and columns and columns != names and len(table)):
        return table
    # A column that was set aside from the features is put back if the model expects it.
    for name, stored in table.attrs.get(LEFT_OUT, {}).items():
        is_needed = name in names and name not in columns
        if is_needed and len(values := np.frombuffer(stored)) == len(table):
            table, columns = table.assign(**{name: values}), [*columns, name]
    if missing := sorted(set(names) - set(columns), key=names.index):
        raise ValueError(
            f"Features {missing[:5]} are missing from {where}. Columns are matched by name: "
            "add or rename them."
        )
    return table[names]


def _categories_of(tables: list[Any]) -> Categories:
    """Return the sorted categories of each column that is categorical in the first DataFrame."""
    frames = [table for table in tables if isinstance(table, pd.DataFrame) and len(table)]
    frames = [frame for frame in frames if frame.shape[1] == frames[0].shape[1]]
    return {
        column: sorted(
            {text for frame in frames for text in _factorize_as_text(frame.iloc[:, column])[1]}
        )
        for column, dtype in enumerate(frames[0].dtypes if frames else ())
        if isinstance(dtype, pd.CategoricalDtype)
    }


def _factorize_as_text(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return a column's codes and its categories as text, in which 1, 1.0 and "1" are the same."""
    codes, values = pd.factorize(column)
    return codes, [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values]


def _with_codes(table: Any, categories: Categories) -> pd.DataFrame:
    """Replace each category by its code, which is -1 for one that is missing or unknown."""
    frame = table.copy(deep=False) if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    for column, known in categories.items():
        if column < frame.shape[1]:
            codes, texts = _factorize_as_text(frame.iloc[:, column])
            frame.isetitem(column, np.append(pd.Index(known).get_indexer(texts), -1)[codes])
    return frame


def _to_array(table: Any, where: str, categories: Categories) -> Matrix:
    """Convert a table to floats, dense or sparse. `where` names it in messages."""
    try:
        if isinstance(table, pd.DataFrame) and hasattr(table, "sparse") and table.size:
            if all(dtype.fill_value == 0 for dtype in table.dtypes):
                table = table.sparse.to_coo()
        elif categories:
            table = _with_codes(table, categories)
        array = sparse.csr_array(table) if sparse.issparse(table) else np.asarray(table)
        if array.dtype.kind in "cMm":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        array = array.astype(float_type(array.dtype), copy=False)
    except (TypeError, ValueError) as error:
        kinds = table.dtypes.items() if isinstance(table, pd.DataFrame) else ()
        wrong = [name for name, dtype in kinds if not pd.api.types.is_numeric_dtype(dtype)]
        remedy = f"Drop the columns {wrong[:5]}, or use" if wrong else "Make its rows alike; use"
        raise ValueError(
            f"Cannot read {where} as a table of real numbers: {error}. {remedy} "
            "astype('category') on a DataFrame's columns of text."
        ) from None
    if array.shape[:1] != (0,) and (array.ndim != 2 or not array.shape[1]):
        raise ValueError(
            f"Expected (instances, features) for {where} but got shape {array.shape}. Use "
            f"reshape(1, -1) for one instance or reshape(-1, 1) for one feature. {_FORMS_HINT}"
        )
    return array


def _stack(arrays: list[Matrix], places: list[str], width: int | None) -> Matrix:
    """Stack arrays that must all have `width` columns, or if that is None, the same number."""
    source = "the model was fitted on"
    for array, where in zip(arrays, places, strict=True):
        if array.shape[0] and width is None:
            width, source = array.shape[1], f"{where} has"
        if array.shape[0] and array.shape[1] != width:
            raise ValueError(
                f"There are {array.shape[1]} features in {where} but {source} {width}. "
                "Give every instance the same features, one instance a row."
            )
    if width is None:
        raise ValueError(f"There are no instances. {_FORMS_HINT}")
    filled = [array for array in arrays if array.shape[0]] or [np.zeros((0, width))]
    return stack_rows(filled)


def _checked(bags: BagArray, data: Any) -> BagArray:
    """Add any ids, coordinates and covariates of `data`. Refuse huge bags and infinite values."""
    if isinstance(data, Bags):
        bags = replace(
            bags,
            ids=pd.Index(data.ids, tupleize_cols=False),
            coords=data._coords(),
            covariates=data.covariates,
        )
    if bags.sizes.max() > MAX_BAG_SIZE:
        raise ValueError(
            f"There are {bags.sizes.max():,} instances in {bags.name(bags.sizes.argmax())}, above "
            f"the limit of {MAX_BAG_SIZE:,} a bag. Use a random sample of them."
        )
    if isinstance(bags.features, Streamed):
        return bags
    rows, columns, values = bags.not_finite()
    if (is_infinite := np.isinf(values)).any():
        at = is_infinite.argmax()
        raise ValueError(
            f"{bags.describe_cell(rows[at], columns[at], values[at])}. Replace infinite values "
            "by finite ones, or by NaN for missing."
        )
    return bags
