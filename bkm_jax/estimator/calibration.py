"""Sets the level of a fitted classifier's instance probabilities from labels or a known share."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.pooled.classifier import PooledClassifier


def calibrated(
    posterior: PooledClassifier,
    bags: BagArray,
    known: np.ndarray | None,
    share: np.ndarray | None,
    in_training: list[np.ndarray | None],
) -> tuple[PooledClassifier, list[np.ndarray | None]]:
    """Return the posterior with a new link, and `in_training` under that link.

    `known` is (instances, outputs) labels, and `share` is (outputs,). `in_training` has an entry
    for each bag: its instances' probabilities given its label, or None if the model was not fitted
    on it. No bag may be empty.
    """
    values, bag_proba = posterior.mean_values(bags), posterior.positive_probabilities(bags)
    # A bag from training is known to be positive or not.
    labels = np.array(
        [
            predicted if fitted is None else np.minimum(fitted.sum(axis=0), 1)
            for predicted, fitted in zip(bag_proba, in_training, strict=True)
        ]
    )
    if known is None:
        known = np.full(values.shape, UNKNOWN)
    labels = np.maximum(labels, np.maximum.reduceat(known == 1, bags.starts))
    weights = np.repeat(labels, bags.sizes, axis=0)
    link = posterior.fitted_link.given_labels(values, known, weights)
    posterior = replace(posterior, link=link, shifts=None)
    if share is not None:
        posterior = posterior.with_share(share, bags, values, bag_proba)
    proba = weights * expit(posterior.link.given_positive_bag(values, bags.sizes))
    updated: list[np.ndarray | None] = []
    for old, new, given in zip(in_training, bags.split(proba), bags.split(known), strict=True):
        if old is None:
            updated.append(None)
        else:
            # An instance that was certain, at exactly 0 or 1, stays so unless it is given a label.
            updated.append(np.where(given != UNKNOWN, given, np.where(old % 1 == 0, old, new)))
    return posterior, updated


def read_share(share: Any, names: list[Any] | None) -> np.ndarray:
    """Return a share for each class in `names`, or NaN if it has none; without names, one share."""
    if names and isinstance(share, dict | pd.Series) and set(share.keys()) <= set(names):
        share = [share.get(name, np.nan) for name in names]
    numbers = pd.to_numeric(np.ravel(np.array(share, object)), errors="coerce")
    shares = np.ravel(numbers).astype(float)
    expected = len(names) if names else 1
    if len(shares) != expected or np.isnan(shares).all() or np.any(abs(shares - 0.5) >= 0.5):
        hint = f" for each class, or a dict of them by any of {names}" if names else ""
        raise ValueError(f"share is {share!r}. Give a number between 0 and 1 (0.3 for 30%){hint}.")
    return shares
