"""Chooses how the paper's model pools its instances, and fits a logistic curve to the result."""

import numpy as np
from scipy.special import ndtr

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import Constraints, Supervision
from bkm_jax.model.thresholds import MIN_BAGS_WITH_PROPORTIONS
from bkm_jax.posterior.pooling import METHODS, Pooling

# The least slope, in log odds per standard deviation of the link. It is positive so that a higher
# pooled value always raises a bag's probability.
_MIN_SLOPE = 0.05
# The lower bounds on a curve's slope, its slope on the log size, and its offset.
_LOWER_BOUNDS = np.array([_MIN_SLOPE, 0, -np.inf])
# Newton steps for a curve. The limit bounds the time spent on a curve that does not settle.
_MAX_STEPS = 25
# Log odds. A curve is settled once a Newton step changes no parameter by more than this.
_STEP_TOLERANCE = 0.01
# Added to the Hessian's diagonal, which would be zero for a parameter that is held at its bound.
_DAMPING = 0.02
# Instances. A constraint counts as "at least one" if it asks no more than that of such a bag.
_REFERENCE_BAG_SIZE = 100


def calibrate(response: np.ndarray, training: Training, rule: Supervision, method: str) -> Pooling:
    """Return a calibrated pooling, given each instance's f with its bag left out.

    If `method` is "auto", the method with the lowest penalised log loss is chosen.
    """
    labelled, bags = np.isfinite(training.label), training.bags
    sizes, is_positive = bags.sizes[labelled], training.label[labelled] == 1
    # An option is a method, and whether its curve also has a slope on the bag's size.
    options = [(name, False) for name in (METHODS if method == "auto" else [method])]
    min_bags = MIN_BAGS_WITH_PROPORTIONS if training.has_proportions else 1
    if min(is_positive.sum(), (~is_positive).sum()) < min_bags:
        # Uncalibrated, only the maximum reads as "this bag holds a positive".
        return Pooling(options[0][0])
    if method == "auto" and np.ptp(sizes):
        options += [("mean", True), ("softmax", True)]
    chances = ndtr(response)
    names, sized = map(np.array, zip(*options, strict=True))
    poolings = map(Pooling, names)
    links = np.array([pooling.link(pooling.pool(chances, bags))[labelled] for pooling in poolings])
    weights = training.weights[labelled]
    slope, size_slope, offset = fit_curves(links, sized, sizes, is_positive, weights).T
    log_odds = slope[:, None] * links + np.outer(size_slope, np.log(sizes)) + offset[:, None]
    losses = np.logaddexp(0, np.where(is_positive, -log_odds, log_odds)) @ weights
    is_at_least_one = (
        isinstance(rule, Constraints) and rule.required_positives(_REFERENCE_BAG_SIZE) <= 1
    )
    # An option pays a nat if its method is not the supervision's default, and a nat for size.
    default_method = "max" if is_at_least_one else "mean"
    best = int(np.argmin(losses + (names != default_method) + sized))
    # A sample of the bags may have more of the rare class than the whole.
    sampling_weights = training.sampling_weights()[labelled]
    offset += np.log(sampling_weights[is_positive][0] / sampling_weights[~is_positive][0])
    curve = float(slope[best]), float(offset[best]), float(size_slope[best])
    return Pooling(options[best][0], *curve, (int(sizes.min()), int(sizes.max())))


def fit_curves(
    links: np.ndarray,
    sized: np.ndarray,
    sizes: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Fit log odds = slope · link + size_slope · log(size) + offset to each row of `links`.

    `links` is (curves, bags). The result is (curves, 3): the slope, size_slope and offset.
    size_slope is never negative, and is 0 for the curves that `sized` does not mark.
    """
    link, link_centre, link_spread = _standardized(links)
    (size,), size_centre, size_spread = _standardized(np.log(sizes)[None])
    powers = np.stack([size**2, size, np.ones_like(size)], axis=1)
    # Platt's softened targets keep the slope finite when the bags are separable.
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    target = np.float32(
        np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    )
    curves = np.tile([_MIN_SLOPE, 0, np.log(positives / negatives)], (len(links), 1))
    active = np.arange(len(links))
    bag_weights = np.array([np.ones(len(sizes)) if weights is None else weights], np.float32)
    for _ in range(_MAX_STEPS):
        x, current = link[active], curves[active].astype(np.float32)
        chance = 0.5 + np.tanh((current[:, :1] * x + current[:, 1:] @ powers[:, 1:].T) / 2) / 2
        error, curvature = (target - chance) * bag_weights, chance * (1 - chance) * bag_weights
        gradient = np.column_stack([np.vecdot(error, x), error @ powers[:, 1:]])
        # The Hessian is Σ curvature · v vᵀ over the bags, with v = (x, size, 1).
        size_sums, weighted_link = curvature @ powers, curvature * x
        top = np.column_stack([np.vecdot(weighted_link, x), weighted_link @ powers[:, 1:]])
        rest = np.column_stack([top[:, 1], size_sums[:, :2], top[:, 2], size_sums[:, 1:]])
        hessian = np.column_stack([top, rest]).reshape(-1, 3, 3)
        # Newton's step is taken in the parameters that are not held at a bound.
        free = (curves[active] > _LOWER_BOUNDS) | (gradient > 0)
        free[:, 1] &= sized[active]
        hessian = hessian * free[:, :, None] * free[:, None, :] + _DAMPING * np.eye(3)
        step = np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
        length = np.abs(step).max(axis=1)
        curves[active] = np.maximum(
            curves[active] + step / np.maximum(length, 1)[:, None], _LOWER_BOUNDS
        )
        active = active[length > _STEP_TOLERANCE]
        if not len(active):
            break
    slope, size_slope = curves[:, :1] / link_spread, curves[:, 1:2] / size_spread
    offset = curves[:, 2:] - slope * link_centre - size_slope * size_centre
    return np.hstack([slope, size_slope, offset])


def _standardized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows with mean 0 and standard deviation 1, and their means and deviations."""
    centre = rows.mean(axis=1, keepdims=True)
    spread = np.maximum(rows.std(axis=1, keepdims=True), 1e-3)
    return ((rows - centre) / spread).astype(np.float32), centre, spread
