"""Warns of features whose values look like a row number, an id, a fold or a label."""

import numpy as np
import pandas as pd

from bkm_jax.io.errors import quote, warn
from bkm_jax.io.table import Table

# Rows. Only features that are whole numbers in these first rows are examined, which saves time.
_SAMPLE_ROWS = 50
# Warnings. More than this about one file would bury its other messages.
_MAX_WARNINGS = 8

# Each minimum below keeps a small table from showing a pattern by chance, at the cost of missing
# a real leak in such a table.
# Rows, to examine a table at all; and steps within bags, to say that a feature counts the rows.
_MIN_ROWS = 5
# Rows, to say that distinct values in any order number the rows.
_MIN_ROWS_NUMBERED = 20
# Bags, to say that a feature holds the instances' labels.
_MIN_BAGS_LABELLED = 4
# Bags, to say that a feature counts the bags.
_MIN_BAGS_COUNTED = 3
# Bags, to say that distinct values are ids.
_MIN_BAGS_WITH_IDS = 10
# Folds. A feature with only two values is more likely to be a flag.
_MIN_FOLDS = 3
# Bags in each fold, to say that equal counts are deliberate.
_MIN_BAGS_PER_FOLD = 3

# Folds. Cross-validation seldom uses more.
_MAX_FOLDS = 10
# A value. Distinct whole numbers that are all this large are taken for ids, however far apart.
_MIN_SPARSE_ID = 1000
# A bound on n² / span. Above it, n uniform draws from `span` values are all distinct with a
# probability of about exp(-n² / (2 span)) < 0.001.
_DENSE_ABOVE_RATIO = 14


def warn_of_leaks(
    table: Table,
    names: list[str],
    matrix: np.ndarray,
    bag: np.ndarray,
    labels: np.ndarray | None,
    has_label_column: bool,
) -> None:
    """Warn of each column of the (rows, features) `matrix` that looks like an id or a label.

    Such features are kept: dropping a column for its values alone could leave a training file and a
    test file with different features.
    """
    head = matrix[:_SAMPLE_ROWS]
    firsts = np.unique(bag, return_index=True)[1]
    leaks = {}
    for j in np.flatnonzero((head == np.round(head)).all(axis=0) & (len(bag) >= _MIN_ROWS)):
        values = matrix[:, j]
        if (values != values[firsts][bag]).any() or len(firsts) == len(bag):
            leaks[j] = _row_leak(values, bag, labels)
        if not leaks.get(j) and (values == values[firsts][bag]).all():
            may_be_label = not has_label_column and len(firsts) < len(bag)
            leaks[j] = _bag_leak(values[firsts], labels, may_be_label)
    for j, description in [pair for pair in leaks.items() if pair[1]][:_MAX_WARNINGS]:
        warn(
            table.path,
            f"column {quote(names[j])} {description} but is read as a feature. "
            "Name it in `ignore_columns` to leave it out.",
        )


def _row_leak(values: np.ndarray, bag: np.ndarray, labels: np.ndarray | None) -> str | None:
    """Describe how a feature's (rows,) values look like a leak, or return None."""
    same_bag, counts_up = np.diff(bag) == 0, np.diff(values) == 1
    if counts_up.all() or (same_bag.sum() >= _MIN_ROWS and counts_up[same_bag].all()):
        return "counts the rows"
    if len(np.unique(values)) == len(values) >= _MIN_ROWS_NUMBERED and _is_dense(values):
        return "numbers the rows"
    if (
        labels is not None
        and len(labels) >= _MIN_BAGS_LABELLED
        and same_bag.any()
        and np.isin(values, (0, 1, -1)).all()
    ):
        has_positive = np.bincount(bag, values == 1) > 0
        if not has_positive.all() and repeats_label(1 * has_positive[:, None], labels)[0]:
            return "looks like the instances' labels (if so, set `instance_label_column`)"
    return None


def _is_dense(values: np.ndarray) -> bool:
    """Say whether distinct whole numbers only rise, or lie so close that measurements would tie."""
    span = np.ptp(values) + 1
    return bool(len(values) ** 2 > _DENSE_ABOVE_RATIO * span or (np.diff(values) > 0).all())


def _bag_leak(values: np.ndarray, labels: np.ndarray | None, may_be_label: bool) -> str | None:
    """Describe how a feature's (bags,) values look like a leak, or return None."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(values) >= _MIN_BAGS_COUNTED and (np.diff(values) == 1).all():
        return "counts the bags"
    is_unique = len(distinct) == len(values) >= _MIN_BAGS_WITH_IDS
    if is_unique and (_is_dense(values) or distinct[0] >= _MIN_SPARSE_ID):
        return "has another whole number for each bag, like an id,"
    if len(distinct) == 2 and may_be_label:
        return "looks like a label (if so, set `label_column`)"
    if labels is not None and repeats_label(values[:, None], labels)[0]:
        return "repeats the label"
    is_even = (
        _MIN_FOLDS <= len(distinct) <= _MAX_FOLDS
        and counts.min() >= _MIN_BAGS_PER_FOLD
        and np.ptp(counts) <= 1
    )
    if is_even and distinct[0] in (0, 1) and (np.diff(distinct) == 1).all():
        return "deals the bags out evenly, like a fold,"
    return None


def repeats_label(bag_values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return whether each column of the (bags, columns) `bag_values` gives away the label.

    A column does so if it has one distinct value for each class. If most labels differ, as numeric
    targets do, it must equal them.
    """
    codes, classes = pd.factorize(labels.astype(str))
    if len(classes) > max(len(codes) / 2, 2):
        return np.all(bag_values == pd.to_numeric(labels, errors="coerce")[:, None], axis=0)
    by_class = bag_values[np.unique(codes, return_index=True)[1]]
    are_distinct = np.all(np.diff(np.sort(by_class, axis=0), axis=0) > 0, axis=0)
    return np.all(bag_values == by_class[codes], axis=0) & are_distinct & (len(classes) > 1)
