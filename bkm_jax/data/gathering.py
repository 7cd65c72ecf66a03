"""Checks all that `fit` is told about the labels, and makes a `Training` of it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.data.alignment import per_bag, per_instance
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.classes import encode_classes
from bkm_jax.data.training import Training
from bkm_jax.model.supervision import UNKNOWN


def gather(
    bags: BagArray,
    y: Any,
    pos_label: Any,
    *,
    instance_labels: Any = None,
    proportions: Any = None,
    min_positive: Any = None,
    min_negative: Any = None,
    groups: Any = None,
    sample_weight: np.ndarray | None = None,
    other_labels: np.ndarray | None = None,
) -> Training:
    """Return the `Training` for two classes, with its labels checked against each other.

    If these bags are one part of the data, `other_labels` has the values of y in all parts.
    """
    known = known_labels(bags, instance_labels)
    shares = _counts_or_shares(bags, proportions, "proportions", whole=False)
    classes, positive_index = np.array([0, 1]), 1
    if y is not None and other_labels is None and (shares > 0).all():
        # Bags that all hold some positives have one class, and y then adds nothing.
        y = None if len(set(per_bag(bags, y, "y").tolist())) == 1 else y
    if y is not None:
        local_y = per_bag(bags, y, "y")
        whole_y = local_y if other_labels is None else np.concatenate([local_y, other_labels])
        classes, positive_index, is_positive = encode_classes(whole_y, pos_label)
        is_positive = is_positive[: len(local_y)]
        label = is_positive.astype(float)
        if (contradicts := np.isfinite(shares) & ((shares > 0) != is_positive)).any():
            index = int(np.argmax(contradicts))
            raise ValueError(
                f"The proportion of {bags.name(index)} is {shares[index]}, against its label. "
                "A proportion is 0 for negative bags and only for them; correct one or omit y."
            )
    elif proportions is None and instance_labels is None:
        raise ValueError("fit needs labels: pass y, proportions or instance_labels.")
    else:
        # One positive instance makes a bag positive. It is negative only if all are known to be.
        by_instances = [
            1 if (labels == 1).any() else np.nan if labels.any() else 0
            for labels in bags.split(known)
        ]
        label = np.where(np.isfinite(shares), shares > 0, by_instances)
        if instance_labels is None and np.isnan(shares).any():
            raise ValueError(
                f"The proportion of {bags.name(int(np.argmax(np.isnan(shares))))} is missing. "
                "Fill it in, drop the bag, or pass y as well."
            )
    return replace(
        _unlabelled(bags, groups, sample_weight),
        classes=classes,
        positive_index=positive_index,
        label=label,
        known=known,
        proportions=shares,
        min_positive=_counts_or_shares(bags, min_positive, "min_positive", whole=True),
        min_negative=_counts_or_shares(bags, min_negative, "min_negative", whole=True),
        class_counts=np.array([np.sum(label[bags.sizes > 0] == c) for c in (0, 1)]),
    )


def gather_values(
    bags: BagArray, y: Any, *, groups: Any = None, sample_weight: np.ndarray | None = None
) -> Training:
    """Return the `Training` for a regressor, whose `y` has a finite number for each bag."""
    if y is None:
        raise ValueError("fit needs labels: pass y, with one number a bag.")
    given = per_bag(bags, y, "y")
    values = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    if (wrong := ~np.isfinite(values) | (given.dtype.kind in "cMm")).any():
        raise ValueError(
            f"y is {given[wrong.argmax()]} for {bags.name(wrong.argmax())}. Give a finite number "
            "or drop the bag; for classes, use BayesianKernelMachine."
        )
    _refuse_empty(bags)
    if len(values) < 3 or not np.ptp(values):
        raise ValueError("A regressor needs three bags or more, not all of one value. Add some.")
    return replace(_unlabelled(bags, groups, sample_weight), values=values)


def gather_follow_up(
    bags: BagArray, y: Any, *, groups: Any = None, sample_weight: np.ndarray | None = None
) -> Training:
    """Return the `Training` for survival. `y` is the (bags, 2) result of `read_follow_up`."""
    _refuse_empty(bags)
    if y[:, 1].sum() < 2:
        raise ValueError("Survival needs two events or more. Check that `event` is 1 for those.")
    return replace(_unlabelled(bags, groups, sample_weight), values=y)


def _refuse_empty(bags: BagArray) -> None:
    if not bags.sizes.all():
        raise ValueError(f"There are no instances in {bags.name(bags.sizes.argmin())}. Drop it.")


def _unlabelled(bags: BagArray, groups: Any, weights: np.ndarray | None) -> Training:
    """Return a `Training` with groups and weights, in which every label is unknown."""
    unknown = np.full(len(bags), np.nan)
    group_codes = np.arange(len(bags))
    if groups is not None:
        group_codes = pd.factorize(per_bag(bags, groups, "groups"), use_na_sentinel=False)[0]
    return Training(
        bags=bags,
        classes=np.array([0, 1]),
        positive_index=1,
        label=unknown,
        known=np.full(bags.num_instances, UNKNOWN, np.int8),
        proportions=unknown,
        min_positive=unknown,
        min_negative=unknown,
        groups=group_codes,
        weights=np.ones(len(bags)) if weights is None else weights,
        values=unknown,
        first=bags.starts,
        num_instances=bags.num_instances,
        class_counts=np.zeros(2, int),
    )


def _counts_or_shares(bags: BagArray, values: Any, argument: str, whole: bool) -> np.ndarray:
    """Return (bags,) floats, NaN where none is given: counts if `whole`, or else shares."""
    if values is None:
        return np.full(len(bags), np.nan)
    given = per_bag(bags, values, argument)
    numbers = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    is_valid = (numbers >= 0) & ((numbers == np.floor(numbers)) if whole else numbers <= 1)
    if (wrong := ~(is_valid & np.isfinite(numbers)) & ~pd.isna(given)).any():
        index = int(np.argmax(wrong))
        kind = "a whole number, 0 or more" if whole else "a share from 0 to 1 (0.3 for 30%)"
        raise ValueError(f"{argument} is {given[index]} for {bags.name(index)}; give {kind}.")
    return numbers


def known_labels(bags: BagArray, instance_labels: Any) -> np.ndarray:
    """Return 1, 0 or UNKNOWN for each instance, given the result of `read_instance_labels`."""
    if instance_labels is None:
        return np.full(bags.num_instances, UNKNOWN, np.int8)
    if isinstance(instance_labels, pd.DataFrame):
        listed = instance_labels.dropna(subset="label")
        flat = np.full(bags.num_instances, np.nan, object)
        flat[listed["row"]] = listed["label"]
        entries = bags.split(flat)
    else:
        entries = per_instance(bags, instance_labels, "instance_labels")
    known = []
    for index, (entry, size) in enumerate(zip(entries, bags.sizes, strict=True)):
        values = np.full(size, np.nan) if entry is None else np.ravel(entry)
        values = np.where(pd.isna(values), np.nan, values.astype(object))
        if len(values) != size:
            raise ValueError(
                f"instance_labels has {len(values)} values for the {size} instances of "
                f"{bags.name(index)}. Give one for each, NaN where unknown."
            )
        if (wrong := ~((values == 0) | (values == 1) | pd.isna(values))).any():
            raise ValueError(
                f"instance_labels holds {values[wrong][0]!r} for {bags.name(index)}. "
                "Use 1 for positive, 0 for negative and NaN for unknown."
            )
        known.append(np.where(pd.isna(values), UNKNOWN, values == 1).astype(np.int8))
    return np.concatenate(known)
