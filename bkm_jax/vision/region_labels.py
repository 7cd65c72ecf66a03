"""Turn what a user knows about training images into supervision for their regions (§6.3)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bkm_jax.data.classes import encode_classes, split_classes
from bkm_jax.model.supervision import Constraints
from bkm_jax.vision.checks import check_corners
from bkm_jax.vision.images import ImageSource, image_shape, load_mask
from bkm_jax.vision.regions import Regions


def check_per_image(name: str, values: object, count: int) -> list:
    """Return `values` as a list, having checked that it holds one entry an image."""
    sized = hasattr(values, "__len__") and not isinstance(values, str)
    entries = list(values) if sized else None  # type: ignore[call-overload]
    if entries is None or len(entries) != count:
        got = repr(values) if entries is None else len(entries)
        raise ValueError(f"{name} must have one entry for each of the {count} images, got {got}.")
    return entries


def classes_shown(labels: NDArray, pos_label: Any) -> NDArray[np.bool_]:
    """Return which classes each image shows: (images, classes), or (images, 1) for two classes."""
    if labels.ndim != 1:
        raise ValueError(
            f"Expected one label an image, got shape {labels.shape}. For objects that can appear "
            "together, fit a recognizer for each."
        )
    if len(set(labels.tolist())) > 2 and (several := split_classes(labels, None, pos_label, 0)):
        return several.present
    return encode_classes(labels, pos_label).is_positive[:, None]


def check_masks(masks: object, count: int) -> list[ImageSource | None]:
    """Return one mask or None an image. An empty cell of a table, "" or NaN, is no mask."""
    if masks is None:
        return [None] * count
    return [
        None if isinstance(mask, str | float) and (mask == "" or mask != mask) else mask
        for mask in check_per_image("masks", masks, count)
    ]


def check_boxes(boxes: object, positive: NDArray[np.bool_]) -> list[NDArray]:
    """Return rows of x0, y0, x1, y1 for each image, and none for one that is not annotated."""
    count = len(positive)
    given = [None] * count if boxes is None else check_per_image("boxes", boxes, count)
    by_image = [
        check_corners([] if entry is None else entry, f"Image {index}'s boxes")
        for index, entry in enumerate(given)
    ]
    for index, corners in enumerate(by_image):
        if len(corners) and not positive[index]:
            raise ValueError(
                f"Image {index} is labelled negative but has a box. Correct one of the two."
            )
    return by_image


def check_all_object(all_object: ArrayLike | None, positive: NDArray[np.bool_]) -> NDArray:
    """Return one boolean an image, having checked that only positive images are all object."""
    if all_object is None:
        return np.zeros_like(positive)
    flags = np.array(check_per_image("all_object", all_object, len(positive)))
    if not np.isin(flags, [0, 1]).all():
        raise ValueError("all_object must hold only True and False, or 1 and 0.")
    flags = flags.astype(bool)
    if (flags & ~positive).any():
        raise ValueError(
            f"Image {np.argmax(flags & ~positive)} is marked all_object but labelled negative. "
            "Correct one of the two."
        )
    return flags


def region_labels(
    images: Sequence[ImageSource],
    regions: Sequence[Regions],
    positive: NDArray[np.bool_],
    masks: Sequence[ImageSource | None],
    all_object: NDArray[np.bool_],
) -> list[NDArray]:
    """Return, for each image, its regions' labels: 1, 0 or NaN for unknown.

    With a mask, a region is on the object if its centre is.
    """
    labels = []
    for index, (circles, source) in enumerate(zip(regions, masks, strict=True)):
        known = np.full(circles.size, np.nan if positive[index] else 0.0)
        if all_object[index]:
            known[:] = 1
        elif source is not None:
            try:
                mask = load_mask(source, image_shape(images[index]))
            except ValueError as error:
                raise ValueError(f"Mask {index}: {error}") from error
            if mask.any() != positive[index]:
                raise ValueError(
                    f"Image {index} is labelled positive but its mask is empty. Give None for an "
                    "image that is not annotated."
                    if positive[index]
                    else f"Image {index} is labelled negative but its mask shows an object. "
                    "Correct one of the two."
                )
            rows = np.rint(circles.y).astype(int).clip(0, mask.shape[0] - 1)
            columns = np.rint(circles.x).astype(int).clip(0, mask.shape[1] - 1)
            known[:] = mask[rows, columns]
        labels.append(known)
    return labels


def with_boxes(
    known: Sequence[NDArray], regions: Sequence[Regions], boxes: Sequence[NDArray]
) -> tuple[list[NDArray], list[NDArray]]:
    """Label as background the regions whose centres lie outside their image's boxes.

    Also return those labels with 1 for the unknown regions inside.
    """
    labels, boxed = [], []
    for index, (given, circles, corners) in enumerate(zip(known, regions, boxes, strict=True)):
        centres = np.column_stack([circles.x, circles.y])[:, None] + 0.5
        within = (centres >= corners[:, :2]) & (centres < corners[:, 2:])
        inside = (within[..., 0] & within[..., 1]).any(axis=1)
        if len(corners) and circles.size and not inside.any():
            raise ValueError(
                f"No region of image {index} lies in its boxes. Give them in the image's pixels, "
                "or None if the object is too small to have regions."
            )
        is_decided_by_boxes = np.isnan(given) & inside.any()
        labels.append(np.where(is_decided_by_boxes & ~inside, 0, given))
        boxed.append(np.where(is_decided_by_boxes, inside, given))
    return labels, boxed


def images_with_regions(regions: Sequence[Regions], labels: NDArray, positive: NDArray) -> NDArray:
    """Return the indices of the training images that have regions: the rest teach nothing."""
    empty = np.array([circles.size == 0 for circles in regions])
    names = labels if positive.all() else np.where(positive, "positive", "negative")
    for name in np.unique(names)[::-1]:
        if empty[names == name].all():
            raise ValueError(
                f"No {name} image has any regions: they are blank or tiny. Add larger images "
                "with some detail."
            )
    if (empty & positive).any():
        lost = np.flatnonzero(empty & positive).tolist()
        warnings.warn(
            f"{len(lost)} positive image(s) are blank or tiny, have no regions and are left out "
            f"of training; the first are at indices {lost[:5]}.",
            stacklevel=3,
        )
    return np.flatnonzero(~empty)


def by_class(known: list[NDArray], shown: NDArray[np.bool_]) -> list[NDArray]:
    """Give region labels a column per class, with 0 for the classes that their image lacks."""
    if shown.shape[1] == 1:
        return known
    return [
        np.where(is_shown, labels[:, None], 0)
        for labels, is_shown in zip(known, shown, strict=True)
    ]


def capped_constraints(supervision: object, known: Sequence[NDArray]) -> dict[str, Any]:
    """Return `fit`'s arguments n₊ and n₋ for each image, lowered to what its regions allow."""
    if not isinstance(supervision, Constraints):
        return {}
    positives, negatives = [], []
    for labels in known:
        size = len(labels)
        on, off = int(np.sum(labels == 1)), int(np.sum(labels == 0))
        # n₋ must leave room for one positive, or a small positive image would turn negative.
        negatives.append(min(supervision.min_negative, size - max(on, 1)))
        positives.append(min(supervision.required_positives(size), size - max(off, negatives[-1])))
    return {"min_positive": positives, "min_negative": negatives}
