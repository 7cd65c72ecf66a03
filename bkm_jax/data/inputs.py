"""Converts the arguments of `fit`, in whichever form they came, to an entry for each bag."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bkm_jax.data.alignment import per_bag, per_instance
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.bags import as_bags, from_table
from bkm_jax.data.follow_up import is_follow_up, read_follow_up
from bkm_jax.data.sites import site_weights
from bkm_jax.data.streamed import in_blocks
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.io.leaks import repeats_label
from bkm_jax.model.thresholds import STREAM_ABOVE_VALUES

# Bags. With fewer, a feature could match the labels by chance, so no leak is reported.
_MIN_BAGS_FOR_LEAK = 12
# Columns. At most this many are checked for each label, since each takes a pass over the features.
_MAX_LEAK_COLUMNS = 5


@dataclass(frozen=True)
class Inputs:
    """The bags of a fit whose weight is above zero, and the other arguments of `fit` for them."""

    bags: BagArray
    y: np.ndarray | None
    """(bags,), or (bags, columns) for several labels or for survival."""
    labels: dict[str, Any]
    """The keyword arguments of `gather`."""
    label_names: np.ndarray | None
    """The columns of y, if it was a DataFrame."""
    num_classes: int
    """How many classes the whole data is known to have, or 0. These bags may have fewer."""
    ids: pd.Index
    """The ids of all the bags given, including the dropped ones."""
    is_kept: np.ndarray
    """For each of `ids`, whether the bag's weight is above zero."""
    dropped: BagArray
    """The bags of weight zero."""
    codes: dict[Any, int]
    """Each class's code, if y is the bags' labels as `cross_val_predict` recodes them; else {}."""
    grades: pd.Index | None
    """The classes from the lowest up, if y was an ordered `Categorical`."""


def read_inputs(
    data: Any,
    y: Any,
    may_stream: bool,
    bag_ids: Any = None,
    instance_labels: Any = None,
    follow_up: bool = False,
    **bag_values: Any,
) -> Inputs:
    """Read the features and the labels. `Bags` supply any labels and groups that are not given.

    With `may_stream`, large slides stay on disk. With `follow_up`, `y` holds times and events.
    `bag_values` are the other arguments of `fit` that have a value for each bag.
    """
    if isinstance(y, str) and bag_ids is not None and y in getattr(data, "columns", ()):
        y = data[y]
    # Columns that hold the labels must not be used as features.
    targets = y, instance_labels, bag_values.get("proportions")
    names = [target.name for target in targets if isinstance(target, pd.Series)]
    if isinstance(y, pd.DataFrame):
        names += list(y.columns)
    data = from_table(data, bag_ids)
    bags = as_bags(data, without=[name for name in names if isinstance(name, str)])
    if not (may_stream and math.prod(bags.features.shape) > STREAM_ABOVE_VALUES):
        bags = bags.loaded()
    num_classes = len(y.dtype.categories) if hasattr(getattr(y, "dtype", 0), "categories") else 0
    if isinstance(data, Bags):
        if bag_values.get("groups") is None:
            bag_values["groups"] = data.groups
        if y is None and bag_values.get("proportions") is None:
            y = data.labels
            if data.proportions is not None:
                bag_values["proportions"] = data.proportions
        num_classes = max(num_classes, data._num_classes)

    label_names = y.columns.to_numpy() if isinstance(y, pd.DataFrame) else None
    grades = y.dtype.categories if getattr(getattr(y, "dtype", 0), "ordered", False) else None
    if follow_up:
        y = read_follow_up(data, y)
        _warn_of_leaks(bags, y)
    elif is_follow_up(y):
        raise ValueError("These labels are times and events. Use BayesianKernelSurvival.")
    elif y is not None:
        y = per_bag(data, y.toarray() if sparse.issparse(y) else y, "y", columns=True)
        _warn_of_leaks(bags, y)
    labels: dict[str, Any] = {
        name: per_bag(data, given, name) for name, given in bag_values.items() if given is not None
    }
    is_kept = np.ones(len(bags), bool)
    if "sample_weight" in labels:
        labels["sample_weight"] = check_weights(labels["sample_weight"], bags)
        is_kept = labels["sample_weight"] > 0
    labels = {name: values[is_kept] for name, values in labels.items()}
    if isinstance(data, Bags) and data.sites is not None and y is not None:
        by_site = site_weights(np.asarray(data.sites)[is_kept], y[is_kept])
        labels["sample_weight"] = labels.get("sample_weight", 1) * by_site
    if instance_labels is not None:
        labels["instance_labels"] = read_instance_labels(data, instance_labels, bags, is_kept)
    return Inputs(
        bags=bags if is_kept.all() else bags.select(is_kept),
        y=None if y is None else y[is_kept],
        labels=labels,
        label_names=label_names,
        num_classes=num_classes,
        ids=bags.index,
        is_kept=is_kept,
        dropped=bags.select(~is_kept).loaded(),
        codes=_class_codes(data.labels, y) if isinstance(data, Bags) else {},
        grades=grades,
    )


def read_instance_labels(
    data: Any, given: Any, bags: BagArray, is_kept: np.ndarray
) -> list[Any] | pd.DataFrame:
    """Return the kept bags' instance labels: an entry for each bag, or a table with `row`."""
    if isinstance(given, pd.DataFrame) and "position" in given:
        return _listed_labels(given, bags, is_kept)
    entries = per_instance(data, given, "instance_labels")
    return [entries[index] for index in np.flatnonzero(is_kept)]


def _class_codes(bag_labels: Any, y: np.ndarray | None) -> dict[Any, int]:
    """Return each class's code if `y` numbers the sorted text labels `bag_labels`; else {}."""
    if y is None or y.dtype.kind not in "iu" or np.shape(bag_labels) != y.shape or y.ndim != 1:
        return {}
    codes, names = pd.factorize(np.asarray(bag_labels), sort=True)
    are_words = all(isinstance(name, str) for name in names.tolist())
    is_recoded = are_words and np.array_equal(codes, y)
    return {name: code for code, name in enumerate(names.tolist())} if is_recoded else {}


def check_weights(given: np.ndarray, bags: BagArray) -> np.ndarray:
    """Return (bags,) floats. Refuse weights that are negative, not finite or all zero."""
    weights = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"sample_weight is {given[wrong.argmax()]} for {bags.name(wrong.argmax())}; give a "
            "finite number, 0 or more."
        )
    if not (weights * bags.sizes).any():
        raise ValueError("sample_weight is zero for every bag. Give some bags a weight above zero.")
    return weights


def _listed_labels(table: pd.DataFrame, bags: BagArray, is_kept: np.ndarray) -> pd.DataFrame:
    """Add to a table of instance labels the column `row`: the index among the kept instances."""
    if not {"bag", "position", "label"} <= set(table.columns):
        raise ValueError(
            "A table of instance_labels needs the columns bag, position and label, as "
            f"suggest_labels gives them; got {table.columns.tolist()}."
        )
    numbers = {str(id): number for number, id in enumerate(bags.index)}
    bag = np.array([numbers.get(str(id), -1) for id in table["bag"]], int)
    position = pd.to_numeric(table["position"], errors="coerce").to_numpy(float)
    exists = (bag >= 0) & (position >= 0) & (position < bags.sizes[bag]) & (position % 1 == 0)
    if not exists.all():
        id, place = (table[name].tolist()[exists.argmin()] for name in ("bag", "position"))
        raise ValueError(
            f"instance_labels names position {place!r} of bag {id!r}, which is not among the "
            "bags. Positions count from 0 within a bag."
        )
    sizes = bags.sizes * is_kept
    rows = (np.cumsum(sizes) - sizes)[bag] + position.astype(int)
    return table.assign(row=rows)[is_kept[bag]]


def _warn_of_leaks(bags: BagArray, y: np.ndarray) -> None:
    """Warn of a feature that is constant within each bag and repeats the bag's label."""
    if sparse.issparse(bags.features) or np.count_nonzero(bags.sizes) < _MIN_BAGS_FOR_LEAK:
        return
    filled = bags.sizes > 0
    first_rows = bags.features[bags.starts[filled]]
    for values in y[filled].reshape(len(first_rows), -1).T:
        suspects = np.flatnonzero(repeats_label(first_rows, values))
        for column in suspects[:_MAX_LEAK_COLUMNS].tolist():
            blocks = in_blocks(bags.features)
            feature = np.concatenate([block[:, column].copy() for block in blocks])
            if (feature == np.repeat(first_rows[:, column], bags.sizes[filled])).all():
                name = repr(bags.feature_names[column]) if bags.feature_names else column
                warnings.warn(
                    f"Column {name} repeats the label, and is used as a feature. Drop it, or the "
                    "model will learn nothing else.",
                    stacklevel=2,
                )
