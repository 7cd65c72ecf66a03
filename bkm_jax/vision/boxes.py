"""Boxes around the objects in a map or a mask."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from bkm_jax.vision.checks import check_mask, check_probabilities

# A part's area over the largest part's. A smaller part is taken for a stray piece of the map.
_MIN_RELATIVE_AREA = 0.1
# The power of that relative area in a box's score. It ranks a speck below a slightly less probable
# object, and is small so that size does not decide alone.
_AREA_POWER = 0.25


def find_boxes(probabilities: ArrayLike, threshold: float = 0.5) -> NDArray[np.float64]:
    """Return a box around each connected part of a map that reaches `threshold`, best first.

    Parts under a tenth of the largest one's area are left out, and objects that touch share a box.

    Returns
    -------
    ndarray of shape (boxes, 5)
        Rows of x0, y0, x1, y1 and score; the box is ``image[y0:y1, x0:x1]``. The score is the
        part's mean probability, times the fourth root of its area over the largest part's.
    """
    values = check_probabilities(probabilities, np.shape(probabilities), "The map")
    if values.ndim != 2 or not values.size:
        raise ValueError(f"Expected one map of shape (height, width), got shape {values.shape}.")
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must lie between 0 and 1, got {threshold!r}.")
    parts, corners = _connected_parts(values >= threshold)
    areas = np.bincount(parts.ravel())[1:]
    masses = np.bincount(parts.ravel(), values.ravel())[1:]
    relative_areas = areas / areas.max(initial=1)
    scores = masses / areas * relative_areas**_AREA_POWER
    boxes = np.column_stack([corners, scores])[relative_areas >= _MIN_RELATIVE_AREA]
    return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def boxes_of_mask(mask: ArrayLike) -> NDArray[np.float64]:
    """Return x0, y0, x1, y1 for each connected part of a mask that is non-zero on the objects."""
    return _connected_parts(check_mask(mask, "The mask"))[1]


def _connected_parts(mask: NDArray[np.bool_]) -> tuple[NDArray, NDArray[np.float64]]:
    """Number the parts from 1, joining pixels that share a corner, and find their boxes."""
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    corners = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(parts)]
    return parts, np.array(corners, float).reshape(-1, 4)
