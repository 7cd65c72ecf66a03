"""How well images are classified and objects localised (paper §6.2 and §6.4)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve

from bkm_jax.vision.checks import check_corners, check_mask, check_probabilities
from bkm_jax.vision.regions import Regions

# Pixels are counted in bins of log-odds, which resolve 1e-9 from 1e-8 as well as 0.4 from 0.6.
# The bins reach this far to either side of 0, and more extreme pixels count as tied.
_MAX_LOG_ODDS = 64
# Bins for each unit of log-odds. More leave fewer ties, and take more memory.
_BINS_PER_UNIT = 1024


class PixelROC(NamedTuple):
    """The ROC curve of pooled pixels, from the highest threshold to the lowest, and its summary.

    Attributes
    ----------
    false_positive_rate, true_positive_rate : ndarray
        The curve, from (0, 0) to (1, 1).
    auc : float
        The area under it.
    precision_at_equal_error : float
        Precision at the threshold where it equals recall.
    """

    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    auc: float
    precision_at_equal_error: float


def equal_error_accuracy(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the accuracy at the point of the ROC curve where both error rates are equal.

    Tied scores are split at random, in expectation, so a constant score gets 0.5.

    Parameters
    ----------
    labels : array of shape (n,)
        0 and 1, -1 and 1, or booleans.
    scores : array of shape (n,)
        Higher for the positive class.
    """
    labels, scores = np.asarray(labels), np.asarray(scores, dtype=float)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(
            f"Expected one score a label, got shapes {scores.shape} and {labels.shape}. "
            "From predict_proba, pass the positive class's column."
        )
    classes = set(labels.tolist())
    if classes not in ({0, 1}, {-1, 1}):
        raise ValueError(
            "labels must hold both classes, as 0 and 1, -1 and 1, or booleans; got "
            f"{sorted(classes, key=str)[:5]}. For named classes, pass `labels == positive_name`."
        )
    false_rate, true_rate, _ = roc_curve(labels == 1, scores)
    return float(np.interp(1, true_rate + false_rate, true_rate))


def region_precision_recall(
    regions: Iterable[Regions], probabilities: Iterable[ArrayLike], masks: Iterable[ArrayLike]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and recall of region labels, pooled over images (Fig. 12).

    A region belongs to the object when its centre lies on the mask.

    Parameters
    ----------
    regions, probabilities, masks : iterables with one item an image
        The regions, their probabilities, and a (height, width) mask, non-zero on the object,
        in whose pixels the regions are given.

    Returns
    -------
    precision, recall : ndarray
        One entry for each distinct probability, from the highest down. As in the paper, recall
        is the mean *number* of object regions found an image, so that detectors that return
        different numbers of regions can be compared.
    """
    truths, scores = [], []
    images = zip(regions, probabilities, masks, strict=True)
    for index, (circles, values, mask) in enumerate(images):
        on_object = check_mask(mask, name=f"Mask {index}")
        rows = np.rint(circles.y).astype(int).clip(0, on_object.shape[0] - 1)
        columns = np.rint(circles.x).astype(int).clip(0, on_object.shape[1] - 1)
        truths.append(on_object[rows, columns])
        scores.append(check_probabilities(values, (circles.size,), f"Image {index}'s regions"))
    if not sum(map(len, scores)):
        raise ValueError("There are no regions to score: pass at least one image that has some.")
    _, rank = np.unique(-np.concatenate(scores), return_inverse=True)
    true_positives = np.bincount(rank, weights=np.concatenate(truths)).cumsum()
    return true_positives / np.bincount(rank).cumsum(), true_positives / len(scores)


def pixel_roc(maps: Iterable[ArrayLike], masks: Iterable[ArrayLike]) -> PixelROC:
    """Score localisation maps against masks, pooling the pixels of all images (Fig. 19).

    Only a histogram is kept, so generators of any number of images fit in memory.
    Probabilities whose log-odds differ by less than 0.001 may count as tied.

    Parameters
    ----------
    maps : iterable of (height, width) arrays
        Probabilities, as `localize` returns them.
    masks : iterable of (height, width) arrays
        Non-zero on the object.
    """
    counts = np.zeros((2 * _MAX_LOG_ODDS * _BINS_PER_UNIT + 1, 2), np.int64)
    for index, (values, mask) in enumerate(zip(maps, masks, strict=True)):
        on_object = check_mask(mask, name=f"Mask {index}")
        pixels = check_probabilities(values, on_object.shape, f"Map {index}")
        with np.errstate(divide="ignore"):
            log_odds = np.log(pixels / (1 - pixels)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        rank = ((_MAX_LOG_ODDS - log_odds) * _BINS_PER_UNIT).astype(np.intp)
        counts += np.bincount((2 * rank + on_object).ravel(), minlength=counts.size).reshape(-1, 2)
    if not counts.sum(axis=0).all():
        raise ValueError("The masks must hold both object (non-zero) and background (0) pixels.")

    cumulative = np.vstack([[0, 0], counts[counts.any(axis=1)]]).cumsum(axis=0)
    false_positives, true_positives = cumulative.T
    false_rate = false_positives / false_positives[-1]
    true_rate = true_positives / true_positives[-1]
    # Precision equals recall when as many pixels are chosen as belong to the object.
    precision = np.interp(true_positives[-1], true_positives + false_positives, true_rate)
    auc = np.trapezoid(true_rate, false_rate)
    return PixelROC(false_rate, true_rate, float(auc), float(precision))


def corloc(
    detections: Iterable[ArrayLike], boxes: Iterable[ArrayLike], min_overlap: float = 0.5
) -> float:
    """Return the share of images whose best box finds an object (Deselaers et al., 2012).

    Parameters
    ----------
    detections : iterable of (n, 5) arrays
        As `detect` returns them, best first. An image with none counts as a miss.
    boxes : iterable of (m, 4) arrays
        Each image's true x0, y0, x1, y1; from a mask, `boxes_of_mask`. An image with none is
        not counted.
    min_overlap : float
        The least area of intersection over area of union.
    """
    hits = []
    for index, (detected, true_boxes) in enumerate(zip(detections, boxes, strict=True)):
        best = check_corners(detected, f"Image {index}'s detections")[:1]
        true_boxes = check_corners(true_boxes, f"Image {index}'s boxes")
        if len(true_boxes):
            hits.append(len(best) > 0 and _iou(best, true_boxes).max() >= min_overlap)
    if not hits:
        raise ValueError("There are no true boxes to score. Pass images that show the object.")
    return float(np.mean(hits))


def _iou(box: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """Return the intersection over union of a (1, 4) box with each of (m, 4) true boxes."""
    sides = np.minimum(box, true_boxes)[:, 2:] - np.maximum(box, true_boxes)[:, :2]
    intersection = sides.clip(min=0).prod(axis=1)
    area, true_areas = ((rows[:, 2:] - rows[:, :2]).prod(axis=1) for rows in (box, true_boxes))
    return intersection / (area + true_areas - intersection)
