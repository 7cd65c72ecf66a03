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
    """Return the posterior, and `in_training` under its link. No bag may be empty.

    `known` is (instances, outputs), and `share` (outputs,). `in_training` has, for each bag that
    the model was fitted on, its instances' probabilities given its label.
    """
    values, of_bags = posterior.mean_values(bags), posterior.positive_chances(bags)
    # A bag from training is known to be positive or not.
    labels = np.array(
        [
            chance if own is None else np.minimum(own.sum(axis=0), 1)
            for chance, own in zip(of_bags, in_training, strict=True)
        ]
    )
    if known is None:
        known = np.full(values.shape, UNKNOWN)
    labels = np.maximum(labels, np.maximum.reduceat(known == 1, bags.starts))
    weights = np.repeat(labels, bags.sizes, axis=0)
    link = posterior.fitted_link.given_labels(values, known, weights)
    posterior = replace(posterior, link=link, shifts=None)
    if share is not None:
        posterior = posterior.with_share(share, bags, values, of_bags)
    chances = weights * expit(posterior.link.given_positive_bag(values, bags.sizes))
    return posterior, [
        None if old is None else np.where(told != UNKNOWN, told, np.where(old % 1 == 0, old, new))
        for old, new, told in zip(in_training, bags.split(chances), bags.split(known), strict=True)
    ]


def read_share(share: Any, names: list[Any] | None) -> np.ndarray:
    """Return a share for each of several classes by their `names`, with NaN for none; or one."""
    if names and isinstance(share, dict | pd.Series) and set(share.keys()) <= set(names):
        share = [share.get(name, np.nan) for name in names]
    found = np.ravel(pd.to_numeric(np.ravel(np.array(share, object)), errors="coerce")).astype(
        float
    )
    if len(found) != len(names or [1]) or np.isnan(found).all() or np.any(abs(found - 0.5) >= 0.5):
        each = f" for each class, or a dict of them by any of {names}" if names else ""
        raise ValueError(f"share is {share!r}. Give a number between 0 and 1 (0.3 for 30%){each}.")
    return found
