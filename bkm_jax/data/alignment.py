"""Matches values, such as labels or weights, to bags: by position, by id or by table row."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io.bag_sequence import Bags


def per_bag(bags: Any, values: Any, argument: str, columns: bool = False) -> np.ndarray:
    """Return `values` as a (bags,) array. With `columns`, (bags, columns) is allowed too.

    The values may come in the bags' order. For `Bags` they may also be keyed by id, or have an
    entry for each row of the table that the bags came from. `argument` names them in messages.
    """
    is_keyed = isinstance(bags, Bags) and _is_keyed(bags, values, argument)
    if is_keyed:
        keyed = pd.Series(values) if isinstance(values, Mapping) else values
        values = _by_id(bags, keyed, argument)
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
    """Return an array for each bag. `values` has an array a bag, or a value for each table row."""
    entries = list(values.to_numpy() if isinstance(values, pd.DataFrame) else values)
    is_by_row = len(entries) != len(bags) or all(np.ndim(entry) == 0 for entry in entries)
    if is_by_row and (rows := _table_rows(bags, len(entries))) is not None:
        by_row = np.array(entries, object)
        entries = [by_row[bag_rows] for bag_rows in rows]
    if len(entries) != len(bags):
        raise ValueError(
            f"{argument} must have one array for each of the {len(bags)} bags (None for a "
            f"bag with no labels); got {len(entries)} entries."
        )
    return entries


def _table_rows(bags: Any, count: int) -> list[np.ndarray] | None:
    """Return each bag's row numbers if the bags make up a table of `count` rows, or else None."""
    if not isinstance(bags, Bags) or bags.rows is None or sum(map(len, bags.rows)) != count:
        return None
    covers_table = np.array_equal(np.sort(np.concatenate(bags.rows)), np.arange(count))
    return bags.rows if covers_table else None


def _from_rows(bags: Bags, array: np.ndarray, rows: list[np.ndarray], argument: str) -> np.ndarray:
    """Reduce a value for each table row to a value for each bag, whose rows must all agree."""
    codes = pd.factorize(array.ravel())[0].reshape(len(array), -1)
    firsts = np.array([bag_rows[0] for bag_rows in rows])
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    if (differs := np.any(codes[np.concatenate(rows)] != codes[firsts][owners], axis=1)).any():
        raise ValueError(
            f"{argument} differs between the rows of bag {list(bags.ids)[owners[differs][0]]!r}. "
            "Give a bag one value; labels of single rows go in instance_labels."
        )
    return array[firsts]


def _ids_as_text(ids: Any) -> pd.Index:
    """Return ids as strings, so that 7, 7.0 and a file's "7" are the same."""
    normalized = (int(id) if isinstance(id, float) and id.is_integer() else id for id in ids)
    return pd.Index(list(map(str, normalized)), object)


def _is_keyed(bags: Bags, values: Any, argument: str) -> bool:
    """Say whether `values` are keyed by the bags' ids, rather than by position."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return isinstance(values, Mapping)
    if values is bags.labels or not values.index.is_unique:
        return False
    keys, ids = _ids_as_text(values.index), _ids_as_text(bags.ids)
    is_nameless = values.index.name is None
    if values.index.dtype.kind not in "iuf":
        return bool(ids.isin(keys).any())
    # A column of the bags' own table is indexed by row numbers, which may look like ids.
    if _table_rows(bags, len(values)) is not None and (is_nameless or len(values) != len(bags)):
        return False
    if is_nameless and (bags._all_ids is None or _has_positional_index(bags, values, argument)):
        return False
    # The keys may be ids of other bags of the same data, if scikit-learn has sliced values that
    # were in another order than the bags.
    are_from_same_data = bags._all_ids is not None and keys.isin(_ids_as_text(bags._all_ids)).all()
    return bool(ids.isin(keys).all() or are_from_same_data)


def _has_positional_index(bags: Bags, values: Any, argument: str) -> bool:
    """Say whether a nameless index holds the bags' positions, before or after any slicing."""
    keys, ids = _ids_as_text(values.index), _ids_as_text(bags.ids)
    if len(values) != len(bags) or keys.equals(ids):
        return False
    matching_orders = [
        order
        for order in (ids, _ids_as_text(bags._all_ids))
        if order.is_unique and np.array_equal(order.get_indexer(ids), values.index)
    ]
    if any(order.isin(_ids_as_text(range(len(order)))).all() for order in matching_orders):
        raise ValueError(
            f"The index of {argument} counts from 0, and so do the bags' ids, in another order "
            f"({', '.join(ids[:3])}, ...). If it holds ids, name it, as with "
            f"{argument}.rename_axis('id'); to go by position, pass {argument}.to_numpy()."
        )
    return bool(matching_orders)


def _by_id(bags: Bags, values: pd.Series | pd.DataFrame, argument: str) -> pd.Series | pd.DataFrame:
    positions = _ids_as_text(values.index).get_indexer(_ids_as_text(bags.ids))
    if positions.min() < 0:
        raise ValueError(
            f"{argument} has no value for bag {list(bags.ids)[positions.argmin()]!r}. Add one; for "
            "cross-validation, put the values in the order of the bags."
        )
    return values.iloc[positions]


def _warn_of_order(bags: Bags, array: np.ndarray, argument: str) -> None:
    """Warn where values that go by position may have been meant for the ids in sorted order."""
    if (
        bags._all_ids is None
        or pd.Index(bags._all_ids, tupleize_cols=False).is_monotonic_increasing
    ):
        return
    # If the table has one row a bag, the order of the rows is the order of the bags.
    if _table_rows(bags, len(array)) is not None or _follows_carried_values(bags, array):
        return
    warnings.warn(
        f"{argument} is matched to the bags in the order in which their ids first appear "
        f"({', '.join(map(repr, list(bags._all_ids)[:3]))}, ...), which is not their sorted order. "
        "To leave no doubt, give one value a row, or a Series indexed by id.",
        stacklevel=2,
    )


def _follows_carried_values(bags: Bags, array: np.ndarray) -> bool:
    """Say whether `array` equals a field of the bags, or is a function of one with few values.

    Such values were probably taken from the bags, and so are in the bags' order.
    """
    given = pd.DataFrame(array).astype(str)
    for carried in bags.labels, bags.groups, bags.proportions, getattr(bags, "weights", None):
        if carried is not None:
            known = pd.DataFrame(np.asarray(carried)).astype(str)
            count = len(known.drop_duplicates())
            follows = len(pd.concat([known, given], axis=1).drop_duplicates()) == count
            if given.equals(known) or (follows and 2 * count <= len(bags)):
                return True
    return False
