"""Assigns bags to folds, for the refits that score a model on left-out bags."""

import numpy as np

# Folds. More would cost more time. With three, each refit sees two thirds of the bags, so the
# left-out scores are a little pessimistic.
NUM_REFITS = 3


def assign_folds(groups: np.ndarray, labels: np.ndarray, num_folds: int) -> np.ndarray:
    """Return each bag's fold. Groups stay whole, and are stratified by their mean label."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).random(len(sizes))
    order = np.lexsort((shuffled, -sizes, np.bincount(group, labels) / sizes))
    return np.argsort(order)[group] % num_folds


def held_out_masks(groups: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return each refit's mask of left-out bags, or [] if a refit would see only one label."""
    folds = assign_folds(groups, np.nan_to_num(labels), NUM_REFITS)
    masks = [folds == fold for fold in np.unique(folds)]
    training_labels = (labels[~mask & np.isfinite(labels)] for mask in masks)
    return masks if all(len(set(fold_labels)) > 1 for fold_labels in training_labels) else []
