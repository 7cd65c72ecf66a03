"""Checks on the arrays that localisation, its metrics and its pictures take."""

import numpy as np
from numpy.typing import ArrayLike

from bkm_jax.vision.regions import Regions


def check_image(image: ArrayLike) -> np.ndarray:
    """Return a grey or RGB uint8 image as (height, width, 3)."""
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or not pixels.size or pixels.shape[2:] not in ((), (3,)):
        problem = f"{pixels.dtype} of shape {pixels.shape}"
    elif pixels.ndim < 2:
        problem = f"shape {pixels.shape}"
    else:
        return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    raise ValueError(
        f"Expected a uint8 image of shape (height, width, 3) or (height, width), got {problem}. "
        "Read files and convert other arrays with bkm_jax.vision.load_image."
    )


def check_regions(regions: Regions, probabilities: ArrayLike) -> np.ndarray:
    """Check that the regions are finite circles, and return their probabilities as float64."""
    if not np.isfinite([regions.x, regions.y, regions.radius]).all() or np.any(regions.radius < 0):
        raise ValueError("Regions must have finite centres and finite radii of at least 0.")
    return check_probabilities(probabilities, (regions.size,), "The regions")


def check_probabilities(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return probabilities of the given shape as float64."""
    probabilities = np.asarray(values, dtype=float)
    if probabilities.shape != shape:
        raise ValueError(
            f"{name}: expected probabilities of shape {shape}, got {probabilities.shape}."
        )
    if probabilities.size and not 0 <= probabilities.min() <= probabilities.max() <= 1:
        raise ValueError(
            f"{name}: probabilities must lie between 0 and 1, but run from "
            f"{probabilities.min():g} to {probabilities.max():g}."
        )
    return probabilities


def check_mask(mask: ArrayLike, name: str) -> np.ndarray:
    """Return a mask as (height, width) booleans."""
    values = np.asarray(mask)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a (height, width) array, non-zero on the object; "
            f"got {values.dtype} of shape {values.shape}."
        )
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ValueError(f"{name} holds NaN: use 0 for background, non-zero for the object.")
    return values != 0


def check_corners(boxes: ArrayLike, name: str) -> np.ndarray:
    """Return boxes as rows of x0, y0, x1, y1, without any scores."""
    rows = np.asarray(boxes, float)
    if not rows.size:
        return np.empty((0, 4))
    if rows.shape[1:] not in ((4,), (5,)) or not (rows[:, :2] < rows[:, 2:4]).all():
        raise ValueError(
            f"{name} must be rows of x0, y0, x1, y1, with x0 < x1 and y0 < y1. Write [box] for a "
            "single one, and add x and y to a width and a height."
        )
    return rows[:, :4]
