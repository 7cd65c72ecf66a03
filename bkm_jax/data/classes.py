"""Finds which of two class labels is the positive one, and splits several classes into columns."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bkm_jax.io.words import BINARY_CLASS_NAMES, BINARY_LETTERS, BINARY_WORDS

# For each label that plainly means "positive", the labels that are its negative.
_NEGATIVE_OF = {
    positive: (negative,)
    for positive, negative in (BINARY_WORDS | BINARY_LETTERS | BINARY_CLASS_NAMES).items()
} | {"1": ("0", "-1"), "+1": ("0", "-1"), "1.0": ("0.0", "-1.0")}
# Classes. Labels with more distinct values than this, and than half the bags, look continuous.
_MAX_PLAUSIBLE_CLASSES = 20


class TwoClasses(NamedTuple):
    """Two class labels, and which bags have the positive one."""

    classes: np.ndarray
    """Both labels, sorted."""
    positive_index: int
    """The index of the positive label in `classes`."""
    is_positive: np.ndarray
    """(bags,) bool."""


class SeveralLabels(NamedTuple):
    """More classes than two, or several labels a bag."""

    classes: np.ndarray
    present: np.ndarray
    """(bags, classes) bool: whether each bag has each class."""
    is_exclusive: bool
    """True for classes, of which a bag has exactly one, and False for several labels a bag."""


def split_classes(
    y: np.ndarray | None, names: np.ndarray | None, pos_label: Any, num_classes: int
) -> SeveralLabels | None:
    """Return the classes if each needs an output of the model, or None if one output serves.

    Two classes with no plain positive also get an output each if `num_classes`, the number that the
    whole data is known to have, is above two. `names` are the columns of a two-dimensional `y`.
    """
    if y is None:
        return None
    if y.ndim == 2:
        names = np.arange(y.shape[1]) if names is None else names
        values = np.where(pd.isna(y), np.nan, y.astype(object))
        if (wrong := (values != 0) & (values != 1)).any():
            bag, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"With several labels a bag, y holds 0 and 1, but bag {bag} has "
                f"{values[bag, column]!r} for {names.tolist()[column]!r}. Use MultiLabelBinarizer."
            )
        several = SeveralLabels(names, values == 1, False)
    else:
        classes = _distinct(y)
        is_clear = len(classes) != 2 or _negates(*classes) or _negates(*classes[::-1])
        if len(classes) <= 2 and (is_clear or pos_label is not None or num_classes <= 2):
            return None
        is_fraction = y.dtype.kind == "f" and np.any(classes % 1 != 0)
        if is_fraction or len(classes) > max(len(y) / 2, _MAX_PLAUSIBLE_CLASSES):
            raise ValueError(
                f"y has {len(classes)} values ({', '.join(map(repr, classes[:4].tolist()))}, ...), "
                "which look continuous. For numbers use BayesianKernelRegressor; for shares of "
                "positives, fit(bags, proportions=...)."
            )
        several = SeveralLabels(classes, y[:, None] == classes[None, :], True)
    if pos_label is not None:
        raise ValueError(
            f"pos_label is for two classes, but there are {len(several.classes)}. Drop it, or pass "
            f"y == {pos_label!r} to find that class alone."
        )
    return several


def class_weights(class_weight: dict[Any, float], classes: list[Any]) -> np.ndarray:
    """Return the weight of each class, which is 1 where the user's dict has none."""
    if unknown_keys := [key for key in class_weight if key not in classes]:
        problem = f"class_weight has the keys {unknown_keys}, but the classes are {classes}. "
        # A fold may lack a rare class. That does no harm if every class in the fold has a weight.
        if not set(classes) <= set(class_weight):
            raise ValueError(problem + "Use those, or 'balanced'.")
        warnings.warn(problem + "They are not used.", stacklevel=2)
    return np.array([class_weight.get(name, 1) for name in classes], float)


def with_codes(params: dict[str, Any], codes: dict[Any, int]) -> dict[str, Any]:
    """Restate an estimator's arguments for labels in which each class has become its code."""
    pos_label, weights = params["pos_label"], params["class_weight"]
    if pos_label is None and len(codes) == 2:
        first, second = codes
        pos_label = first if _negates(second, first) else None
    if isinstance(weights, dict):
        weights = {codes.get(name, name): weight for name, weight in weights.items()}
    return params | {"pos_label": codes.get(pos_label, pos_label), "class_weight": weights}


def _distinct(labels: np.ndarray) -> np.ndarray:
    """Return the sorted distinct labels. Refuse missing ones, mixed types and lists."""
    if (missing := pd.isna(labels)).any():
        raise ValueError(f"The label of bag {np.argmax(missing)} is missing. Label it or drop it.")
    try:
        if labels.dtype != object or not isinstance(labels[0], list | tuple | set):
            return np.unique(labels)
    except TypeError:
        raise ValueError("The labels mix text and numbers. Use one kind for all bags.") from None
    raise ValueError("Give several labels a bag as columns of 0 and 1: see MultiLabelBinarizer.")


def encode_classes(y: Any, pos_label: Any = None) -> TwoClasses:
    """Find the positive class. The model is not symmetric, so unclear names need `pos_label`."""
    labels = np.asarray(y)
    classes = _distinct(labels)
    shown = ", ".join(map(repr, classes[:6].tolist()))
    if len(classes) < 2:
        raise ValueError(
            f"Every bag has the same class ({shown}). Add bags of the other class, or give each "
            "bag's share of positives with fit(bags, proportions=...)."
        )
    if len(classes) > 2:
        raise ValueError(
            f"Expected two classes but got {len(classes)} ({shown}). Your own chains and "
            "distribute='bags' take one class at a time: pass labels == that class."
        )
    first, second = classes.tolist()
    if pos_label is not None:
        if pos_label not in (first, second):
            raise ValueError(
                f"pos_label={pos_label!r} is not among the labels; use one of {shown}. "
                "cross_val_predict and VotingClassifier recode sorted labels as 0 and 1."
            )
        index = int(pos_label == second)
    elif _negates(first, second) or _negates(second, first):
        index = int(_negates(first, second))
    else:
        raise ValueError(
            f"Cannot tell which of {shown} marks the bags that hold a positive instance. "
            f"Set pos_label={first!r} or pos_label={second!r}."
        )
    return TwoClasses(classes, index, labels == classes[index])


def _negates(negative: Any, positive: Any) -> bool:
    """Whether the first label is plainly the absence of the second, as "no car" is of "car"."""
    absent, present = str(negative).strip().lower(), str(positive).strip().lower()
    prefixed = re.fullmatch(rf"(non[ _-]?|(no|not|without)[ _-]){re.escape(present)}", absent)
    return absent in _NEGATIVE_OF.get(present, ()) or prefixed is not None
