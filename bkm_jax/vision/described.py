"""Regions and descriptors that the user computed, and the checks that make them `Features`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bkm_jax.vision.features import Features
from bkm_jax.vision.images import ImageSource
from bkm_jax.vision.regions import Regions

PRECOMPUTED = "precomputed"

#: An image, its regions in that image's pixels, and one row of descriptors for each region.
Described = tuple[ImageSource, Regions | ArrayLike, ArrayLike]


def is_described(item: Any) -> bool:
    """Return whether `item` is a `Described` triple, not an image (even one of three lists)."""
    return isinstance(item, tuple | list) and len(item) == 3 and not isinstance(item[0], list)


def image_of(item: Any) -> ImageSource:
    """Return the image itself, whether or not descriptors come with it."""
    return item[0] if is_described(item) else item


def given_features(items: Sequence[Any]) -> list[Features]:
    """Return the regions and descriptors of each `Described` triple."""
    features = []
    for index, item in enumerate(items):
        if not is_described(item):
            raise ValueError(
                f"Image {index} has no descriptors. With features='precomputed', give "
                "(image, regions, descriptors) for each image."
            )
        _, regions, descriptors = item
        if not isinstance(regions, Regions):
            circles = np.asarray(regions, float)
            if circles.size and circles.shape[1:] != (3,):
                raise ValueError(
                    f"Image {index}: give its regions as Regions, or as rows of x, y and radius; "
                    f"got shape {circles.shape}."
                )
            x, y, radius = circles.reshape(-1, 3).T
            regions = Regions.of(x, y, radius, 1)
        features.append(checked_features(regions, descriptors, f"What described image {index}"))
    return features


def checked_features(regions: Regions, descriptors: ArrayLike, name: str) -> Features:
    """Return float32 features, or raise an error that begins with the `name` of their source."""
    regions, descriptors = Regions.of(*regions), np.asarray(descriptors, np.float32)
    if descriptors.ndim != 2 or len(descriptors) != regions.size:
        raise ValueError(
            f"{name} must return one row of descriptors a region, of shape ({regions.size}, d); "
            f"got {descriptors.shape}."
        )
    if not (np.isfinite(descriptors).all() and np.isfinite(regions).all()):
        raise ValueError(f"{name} returned NaN or inf. Leave those regions out.")
    return regions, descriptors
