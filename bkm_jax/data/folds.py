"""Which bags each refit leaves out."""

import numpy as np

NUM_REFITS = 3
"""Each refit sees two thirds of the bags, so the left-out scores are a little pessimistic."""


def assign_folds(groups: np.ndarray, labels: np.ndarray, num_folds: int) -> np.ndarray:
    """Deal whole groups to folds in turn, in order of their labels, so that folds are alike."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).random(len(sizes))
    order = np.lexsort((shuffled, -sizes, np.bincount(group, labels) / sizes))
    return np.argsort(order)[group] % num_folds


def held_out_masks(groups: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each refit, or none if some refit would see only one value of `labels`."""
    folds = assign_folds(groups, np.nan_to_num(labels), NUM_REFITS)
    masks = [folds == fold for fold in np.unique(folds)]
    kept = (labels[~mask & np.isfinite(labels)] for mask in masks)
    return masks if all(len(set(own)) > 1 for own in kept) else []
