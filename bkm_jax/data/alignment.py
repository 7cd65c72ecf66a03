"""The one rule by which values, such as labels or weights, are matched to bags."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io.bag_sequence import Bags


def per_bag(bags: Any, values: Any, argument: str, columns: bool = False) -> np.ndarray:
    """Return one value a bag, or with `columns` perhaps a row of them.

    They may come in the bags' order. For `Bags` they may also be keyed by id, or have one entry
    for each row of the table that the bags came from.
    """
    if is_keyed := isinstance(bags, Bags) and _is_keyed(bags, values, argument):
        values = _by_id(
            bags, pd.Series(values) if isinstance(values, Mapping) else values, argument
        )
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 or (array.ndim == 2 and columns):
        if len(array) == len(bags):
            if isinstance(bags, Bags) and not is_keyed:
                _warn_of_order(bags, array, argument)
            return array
        if (rows := _table_rows(bags, len(array))) is not None:
            return _from_rows(bags, array, rows, argument)
    raise ValueError(
        f"{argument} must have one value for each of the {len(bags)} bags; got shape {array.shape}."
    )


def per_instance(bags: Any, values: Any, argument: str) -> list[Any]:
    """Return one array a bag, from that or from one value for each row of the bags' table."""
    entries = list(values.to_numpy() if isinstance(values, pd.DataFrame) else values)
    is_by_row = len(entries) != len(bags) or all(np.ndim(entry) == 0 for entry in entries)
    if is_by_row and (rows := _table_rows(bags, len(entries))) is not None:
        by_row = np.array(entries, object)
        entries = [by_row[own] for own in rows]
    if len(entries) != len(bags):
        raise ValueError(
            f"{argument} must have one array for each of the {len(bags)} bags (None for a "
            f"bag with no labels); got {len(entries)} entries."
        )
    return entries


def _table_rows(bags: Any, count: int) -> list[np.ndarray] | None:
    """Return each bag's rows, if the bags are all of one table of `count` rows."""
    if not isinstance(bags, Bags) or bags.rows is None or sum(map(len, bags.rows)) != count:
        return None
    return (
        bags.rows if np.array_equal(np.sort(np.concatenate(bags.rows)), np.arange(count)) else None
    )


def _from_rows(bags: Bags, array: np.ndarray, rows: list[np.ndarray], argument: str) -> np.ndarray:
    codes = pd.factorize(array.ravel())[0].reshape(len(array), -1)
    firsts = np.array([own[0] for own in rows])
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    if (differs := np.any(codes[np.concatenate(rows)] != codes[firsts][owners], axis=1)).any():
        raise ValueError(
            f"{argument} differs between the rows of bag {list(bags.ids)[owners[differs][0]]!r}. "
            "Give a bag one value; labels of single rows go in instance_labels."
        )
    return array[firsts]


def _texts(ids: Any) -> pd.Index:
    """Write ids so that 7, 7.0 and a file's "7" are the same."""
    whole = (int(one) if isinstance(one, float) and one.is_integer() else one for one in ids)
    return pd.Index(list(map(str, whole)), object)


def _is_keyed(bags: Bags, values: Any, argument: str) -> bool:
    """Say whether the index of some values holds the bags' ids, rather than numbers of rows."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return isinstance(values, Mapping)
    if values is bags.labels or not values.index.is_unique:
        return False
    keys, ids, is_nameless = _texts(values.index), _texts(bags.ids), values.index.name is None
    if values.index.dtype.kind not in "iuf":
        return bool(ids.isin(keys).any())
    # A column of the bags' own table has numbers of rows, which may look like ids.
    if _table_rows(bags, len(values)) is not None and (is_nameless or len(values) != len(bags)):
        return False
    if is_nameless and (bags._all_ids is None or _counts_rows(bags, values, argument)):
        return False
    # Other ids of the same data, as when scikit-learn has sliced values that were in another order.
    are_others = bags._all_ids is not None and keys.isin(_texts(bags._all_ids)).all()
    return bool(ids.isin(keys).all() or are_others)


def _counts_rows(bags: Bags, values: Any, argument: str) -> bool:
    """Say whether a nameless index numbers the bags, now or as they were before any slicing."""
    keys, ids = _texts(values.index), _texts(bags.ids)
    if len(values) != len(bags) or keys.equals(ids):
        return False
    numbered = [
        own
        for own in (ids, _texts(bags._all_ids))
        if own.is_unique and np.array_equal(own.get_indexer(ids), values.index)
    ]
    if any(own.isin(_texts(range(len(own)))).all() for own in numbered):
        raise ValueError(
            f"The index of {argument} counts from 0, and so do the bags' ids, in another order "
            f"({', '.join(ids[:3])}, ...). If it holds ids, name it, as with "
            f"{argument}.rename_axis('id'); to go by position, pass {argument}.to_numpy()."
        )
    return bool(numbered)


def _by_id(bags: Bags, values: Any, argument: str) -> Any:
    places = _texts(values.index).get_indexer(_texts(bags.ids))
    if places.min() < 0:
        raise ValueError(
            f"{argument} has no value for bag {list(bags.ids)[places.argmin()]!r}. Add one; for "
            "cross-validation, put the values in the order of the bags."
        )
    return values.iloc[places]


def _warn_of_order(bags: Bags, array: np.ndarray, argument: str) -> None:
    """Warn where values that go by position may have been meant for the ids in sorted order."""
    if (
        bags._all_ids is None
        or pd.Index(bags._all_ids, tupleize_cols=False).is_monotonic_increasing
    ):
        return
    # With a row for each bag, the values are those of the rows.
    if _table_rows(bags, len(array)) is not None or _follows_own(bags, array):
        return
    warnings.warn(
        f"{argument} is matched to the bags in the order in which their ids first appear "
        f"({', '.join(map(repr, list(bags._all_ids)[:3]))}, ...), which is not their sorted order. "
        "To leave no doubt, give one value a row, or a Series indexed by id.",
        stacklevel=2,
    )


def _follows_own(bags: Bags, array: np.ndarray) -> bool:
    """Say whether values are some that the bags carry, or are worked out from their classes."""
    given = pd.DataFrame(array).astype(str)
    for own in bags.labels, bags.groups, bags.proportions, getattr(bags, "weights", None):
        if own is not None:
            known = pd.DataFrame(np.asarray(own)).astype(str)
            count = len(known.drop_duplicates())
            follows = len(pd.concat([known, given], axis=1).drop_duplicates()) == count
            if given.equals(known) or (follows and 2 * count <= len(bags)):
                return True
    return False
