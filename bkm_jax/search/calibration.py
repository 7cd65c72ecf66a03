"""Chooses how the paper's model pools its instances, and fits a logistic curve to the result."""

import numpy as np
from scipy.special import ndtr

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import Constraints, Supervision
from bkm_jax.posterior.pooling import METHODS, Pooling

# The least slope, for inputs of unit spread: more evidence never lowers a bag's probability.
_LEAST = np.array([0.05, 0, -np.inf])
_MAX_STEPS = 25


def calibrate(response: np.ndarray, training: Training, rule: Supervision, method: str) -> Pooling:
    """Return a pooling, given each instance's f with its bag left out. `method` may be "auto"."""
    labelled, bags = np.isfinite(training.label), training.bags
    sizes, is_positive = bags.sizes[labelled], training.label[labelled] == 1
    # Each is a method, and whether the bag's size counts too.
    options = [(name, False) for name in (METHODS if method == "auto" else [method])]
    # A few empty or pure bags among proportions are too little to calibrate on.
    if min(is_positive.sum(), (~is_positive).sum()) < (5 if training.has_proportions else 1):
        # Uncalibrated, only the maximum reads as "this bag holds a positive".
        return Pooling(options[0][0])
    if method == "auto" and np.ptp(sizes):
        options += [("mean", True), ("softmax", True)]
    chances, (names, sized) = ndtr(response), map(np.array, zip(*options, strict=True))
    links = np.array([one.link(one.pool(chances, bags))[labelled] for one in map(Pooling, names)])
    weights = training.weights[labelled]
    slope, size_slope, offset = fit_curves(links, sized, sizes, is_positive, weights).T
    log_odds = slope[:, None] * links + np.outer(size_slope, np.log(sizes)) + offset[:, None]
    losses = np.logaddexp(0, np.where(is_positive, -log_odds, log_odds)) @ weights
    # A pooling pays a nat unless it is the supervision's own, and one for a second slope.
    own = "max" if isinstance(rule, Constraints) and rule.required_positives(100) <= 1 else "mean"
    best = int(np.argmin(losses + (names != own) + sized))
    # A sample of the bags may have more of the rare class than the whole.
    stands_for = training.stands_for()[labelled]
    offset += np.log(stands_for[is_positive][0] / stands_for[~is_positive][0])
    curve = float(slope[best]), float(offset[best]), float(size_slope[best])
    return Pooling(options[best][0], *curve, (int(sizes.min()), int(sizes.max())))


def fit_curves(
    links: np.ndarray,
    sized: np.ndarray,
    sizes: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return (curves, 3): the slope on the link, that on the log of the size, and the offset.

    `links` is (curves, bags). Where `sized` marks a curve, a larger bag may count for more.
    """
    link, link_centre, link_spread = _standardized(links)
    (size,), size_centre, size_spread = _standardized(np.log(sizes)[None])
    powers = np.stack([size**2, size, np.ones_like(size)], axis=1)
    # Platt's softened targets keep the slope finite when the bags are separable.
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    target = np.float32(
        np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    )
    curves = np.tile([0.05, 0, np.log(positives / negatives)], (len(links), 1))
    moving = np.arange(len(links))
    counts = np.array([np.ones(len(sizes)) if weights is None else weights], np.float32)
    for _ in range(_MAX_STEPS):
        own, now = link[moving], curves[moving].astype(np.float32)
        chance = 0.5 + np.tanh((now[:, :1] * own + now[:, 1:] @ powers[:, 1:].T) / 2) / 2
        error, weight = (target - chance) * counts, chance * (1 - chance) * counts
        gradient = np.column_stack([np.vecdot(error, own), error @ powers[:, 1:]])
        plain, weight = weight @ powers, weight * own
        first = np.column_stack([np.vecdot(weight, own), weight @ powers[:, 1:]])
        rest = np.column_stack([first[:, 1], plain[:, :2], first[:, 2], plain[:, 1:]])
        hessian = np.column_stack([first, rest]).reshape(-1, 3, 3)
        # Newton's step in the parameters that are not held at a bound.
        free = (curves[moving] > _LEAST) | (gradient > 0)
        free[:, 1] &= sized[moving]
        hessian = hessian * free[:, :, None] * free[:, None, :] + 0.02 * np.eye(3)
        step = np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
        length = np.abs(step).max(axis=1)
        curves[moving] = np.maximum(curves[moving] + step / np.maximum(length, 1)[:, None], _LEAST)
        if not len(moving := moving[length > 0.01]):
            break
    slope, size_slope = curves[:, :1] / link_spread, curves[:, 1:2] / size_spread
    offset = curves[:, 2:] - slope * link_centre - size_slope * size_centre
    return np.hstack([slope, size_slope, offset])


def _standardized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    centre = rows.mean(axis=1, keepdims=True)
    spread = np.maximum(rows.std(axis=1, keepdims=True), 1e-3)
    return ((rows - centre) / spread).astype(np.float32), centre, spread
