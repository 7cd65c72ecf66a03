"""Brings the arguments of `fit`, in whichever form they came, to one entry a bag."""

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

# With fewer bags, a feature could match the labels by chance.
_LEAST_TO_LEAK = 12


@dataclass(frozen=True)
class Inputs:
    """The bags of a fit, less those of weight zero, and the other arguments for them."""

    bags: BagArray
    y: np.ndarray | None
    """One value a bag, or one row for several labels."""
    labels: dict[str, Any]
    """The keyword arguments of `gather`."""
    label_names: np.ndarray | None
    """The columns of y, if it was a DataFrame."""
    num_classes: int
    """How many the data is known to have, though these bags may have fewer."""
    ids: pd.Index
    is_kept: np.ndarray
    """This and `ids` are for all the bags given."""
    dropped: BagArray
    codes: dict[Any, int]
    """If y numbers the classes of the bags' own labels, as `cross_val_predict` does: by name."""
    grades: pd.Index | None
    """The classes from the lowest up, if y was an ordered `Categorical`."""


def read_inputs(
    data: Any,
    y: Any,
    may_stream: bool,
    bag_ids: Any = None,
    instance_labels: Any = None,
    follow_up: bool = False,
    **others: Any,
) -> Inputs:
    """Read the features and labels. `Bags` supply what is not given. Survival takes `follow_up`."""
    if isinstance(y, str) and bag_ids is not None and y in getattr(data, "columns", ()):
        y = data[y]
    # What the model is to learn must not be among what it learns from.
    taught = y, instance_labels, others.get("proportions")
    names = [one.name for one in taught if isinstance(one, pd.Series) and isinstance(one.name, str)]
    if isinstance(y, pd.DataFrame):
        names += [name for name in y.columns if isinstance(name, str)]
    bags = as_bags(data := from_table(data, bag_ids), without=names)
    if not (may_stream and math.prod(bags.features.shape) > STREAM_ABOVE_VALUES):
        bags = bags.loaded()
    num_classes = len(y.dtype.categories) if hasattr(getattr(y, "dtype", 0), "categories") else 0
    if isinstance(data, Bags):
        if others.get("groups") is None:
            others["groups"] = data.groups
        if y is None and others.get("proportions") is None:
            y = data.labels
            others |= {} if data.proportions is None else {"proportions": data.proportions}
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
        name: per_bag(data, one, name) for name, one in others.items() if one is not None
    }
    is_kept = np.ones(len(bags), bool)
    if "sample_weight" in labels:
        labels["sample_weight"] = check_weights(labels["sample_weight"], bags)
        is_kept = labels["sample_weight"] > 0
    if isinstance(data, Bags) and data.sites is not None and y is not None:
        labels["sample_weight"] = labels.get("sample_weight", 1) * site_weights(data.sites, y)
    labels = {name: values[is_kept] for name, values in labels.items()}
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
        codes=_codes_of_names(data.labels, y) if isinstance(data, Bags) else {},
        grades=grades,
    )


def read_instance_labels(data: Any, given: Any, bags: BagArray, is_kept: np.ndarray) -> Any:
    """Return those of the kept bags: an entry for each, or a table with each label's `row`."""
    if isinstance(given, pd.DataFrame) and "position" in given:
        return _listed_labels(given, bags, is_kept)
    entries = per_instance(data, given, "instance_labels")
    return [entries[index] for index in np.flatnonzero(is_kept)]


def _codes_of_names(own: Any, y: np.ndarray | None) -> dict[Any, int]:
    if y is None or y.dtype.kind not in "iu" or np.shape(own) != y.shape or y.ndim != 1:
        return {}
    codes, names = pd.factorize(np.asarray(own), sort=True)
    are_words = all(isinstance(name, str) for name in names.tolist())
    is_recoded = are_words and np.array_equal(codes, y)
    return {name: code for code, name in enumerate(names.tolist())} if is_recoded else {}


def check_weights(given: np.ndarray, bags: BagArray) -> np.ndarray:
    """Return one weight a bag as floats."""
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
    """Give each row of a table like that of `suggest_labels` its `row` among the kept bags."""
    if not {"bag", "position", "label"} <= set(table.columns):
        raise ValueError(
            "A table of instance_labels needs the columns bag, position and label, as "
            f"suggest_labels gives them; got {table.columns.tolist()}."
        )
    numbers = {str(id): number for number, id in enumerate(bags.index)}
    bag = np.array([numbers.get(str(id), -1) for id in table["bag"]], int)
    position = pd.to_numeric(table["position"], errors="coerce").to_numpy(float)
    is_there = (bag >= 0) & (position >= 0) & (position < bags.sizes[bag]) & (position % 1 == 0)
    if not is_there.all():
        id, place = (table[name].tolist()[is_there.argmin()] for name in ("bag", "position"))
        raise ValueError(
            f"instance_labels names position {place!r} of bag {id!r}, which is not among the "
            "bags. Positions count from 0 within a bag."
        )
    sizes = bags.sizes * is_kept
    rows = (np.cumsum(sizes) - sizes)[bag] + position.astype(int)
    return table.assign(row=rows)[is_kept[bag]]


def _warn_of_leaks(bags: BagArray, y: np.ndarray) -> None:
    """Warn of a feature that is the same in all of a bag, and there repeats its label."""
    if sparse.issparse(bags.features) or np.count_nonzero(bags.sizes) < _LEAST_TO_LEAK:
        return
    filled = bags.sizes > 0
    of_bag = bags.features[bags.starts[filled]]
    for values in y[filled].reshape(len(of_bag), -1).T:
        for column in np.flatnonzero(repeats_label(of_bag, values))[:5].tolist():
            own = np.concatenate([block[:, column].copy() for block in in_blocks(bags.features)])
            if (own == np.repeat(of_bag[:, column], bags.sizes[filled])).all():
                name = repr(bags.feature_names[column]) if bags.feature_names else column
                warnings.warn(
                    f"Column {name} repeats the label, and is used as a feature. Drop it, or the "
                    "model will learn nothing else.",
                    stacklevel=2,
                )
