"""Features whose values are those of a row number, an id, a fold or a label."""

import numpy as np
import pandas as pd

from bkm_jax.io.errors import quote, warn
from bkm_jax.io.table import Table


def warn_of_leaks(
    table: Table,
    names: list[str],
    matrix: np.ndarray,
    bag: np.ndarray,
    labels: np.ndarray | None,
    has_label_column: bool,
) -> None:
    """Name such features.

    They are kept: dropping a column for its values alone could leave a training file and a test
    file with different features.
    """
    head, firsts = matrix[:50], np.unique(bag, return_index=True)[1]
    found = {}
    for j in np.flatnonzero((head == np.round(head)).all(axis=0) & (len(bag) >= 5)):
        values = matrix[:, j]
        if (values != values[firsts][bag]).any() or len(firsts) == len(bag):
            found[j] = _of_rows(values, bag, labels)
        if not found.get(j) and (values == values[firsts][bag]).all():
            may_label = not has_label_column and len(firsts) < len(bag)
            found[j] = _of_bags(values[firsts], labels, may_label)
    for j, what in [pair for pair in found.items() if pair[1]][:8]:
        warn(
            table.path,
            f"column {quote(names[j])} {what} but is read as a feature. "
            "Name it in `ignore_columns` to leave it out.",
        )


def _of_rows(values: np.ndarray, bag: np.ndarray, labels: np.ndarray | None) -> str | None:
    same_bag, counts_up = np.diff(bag) == 0, np.diff(values) == 1
    if counts_up.all() or (same_bag.sum() >= 5 and counts_up[same_bag].all()):
        return "counts the rows"
    if len(np.unique(values)) == len(values) >= 20 and _is_dense(values):
        return "numbers the rows"
    if (
        labels is not None
        and len(labels) >= 4
        and same_bag.any()
        and np.isin(values, (0, 1, -1)).all()
    ):
        has_one = np.bincount(bag, values == 1) > 0
        if not has_one.all() and repeats_label(1 * has_one[:, None], labels)[0]:
            return "looks like the instances' labels (if so, set `instance_label_column`)"
    return None


def _is_dense(values: np.ndarray) -> bool:
    """Whether distinct whole numbers lie so close that measurements would have repeated."""
    span = np.ptp(values) + 1
    return bool(len(values) ** 2 > 14 * span or (np.diff(values) > 0).all())


def _of_bags(values: np.ndarray, labels: np.ndarray | None, may_label: bool) -> str | None:
    kinds, counts = np.unique(values, return_counts=True)
    if len(values) >= 3 and (np.diff(values) == 1).all():
        return "counts the bags"
    if len(kinds) == len(values) >= 10 and (_is_dense(values) or kinds[0] >= 1000):
        return "has another whole number for each bag, like an id,"
    if len(kinds) == 2 and may_label:
        return "looks like a label (if so, set `label_column`)"
    if labels is not None and repeats_label(values[:, None], labels)[0]:
        return "repeats the label"
    is_even = 3 <= len(kinds) <= 10 and counts.min() >= 3 and np.ptp(counts) <= 1
    if is_even and kinds[0] in (0, 1) and (np.diff(kinds) == 1).all():
        return "deals the bags out evenly, like a fold,"
    return None


def repeats_label(of_bags: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mark the columns, with a row a bag, that have one value for each class or equal a number."""
    codes, classes = pd.factorize(labels.astype(str))
    if len(classes) > max(len(codes) / 2, 2):
        return np.all(of_bags == pd.to_numeric(labels, errors="coerce")[:, None], axis=0)
    by_class = of_bags[np.unique(codes, return_index=True)[1]]
    are_distinct = np.all(np.diff(np.sort(by_class, axis=0), axis=0) > 0, axis=0)
    return np.all(of_bags == by_class[codes], axis=0) & are_distinct & (len(classes) > 1)
