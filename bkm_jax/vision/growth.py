"""Guess the whole of an object from the few regions that reveal its image's label.

A cow's back tells it from a sheep, so a classifier need mark no more. Those regions are the seeds.
Within images of cows, the direction from the average descriptor to the seeds' descriptors leads to
the rest of the cow as well.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from skimage.filters import threshold_otsu

from bkm_jax.vision.regions import Regions

# The share of an image's regions that are seeds. A small share is likelier to be all on the object.
_SEED_SHARE = 0.05
# The nearest regions that count as a region's neighbours: on a grid, the ones that share a side.
_NUM_NEIGHBOURS = 4
# Ridges, in units of the descriptors' mean variance. A small ridge keeps to what is like the seeds,
# and a large one reaches for whatever stands out.
_RIDGES = (0.1, 1.0, 10.0)
# Rounds of growth for each ridge. Each round gives one more guess to compare, and takes time.
_NUM_ROUNDS = 12
# The gap between two groups' means, in standard deviations within a group, above which they count
# as two clusters. The halves of a normal distribution lie 2.6 apart, and of a uniform one √12.
_MIN_SEPARATION = 12**0.5
# How many times likelier a seed must be than any region to lie in the upper cluster. With less, the
# growth has drifted from the seeds to something else.
_MIN_SEED_ENRICHMENT = 1.5
# Shares of the regions to try as the object, beside Otsu's split, if masks or boxes can judge them.
# They span small objects to ones that nearly fill the image.
_OBJECT_SHARES = np.geomspace(0.02, 0.8, 24)


class PositiveImage(NamedTuple):
    """A training image that shows the object, with a classifier's scores for its regions."""

    regions: Regions
    descriptors: NDArray
    scores: NDArray
    """A classifier's log odds for each region."""
    truth: NDArray
    """1 for a region in a mask or a box, 0 outside it, and NaN if the image has neither."""


def grow(images: Sequence[PositiveImage]) -> list[NDArray[np.bool_]]:
    """Return which regions of each image seem to lie on the object.

    Of many guesses, it takes the best match to any `truth`. With no truth, it takes the well
    separated guess on which neighbouring regions agree most. If no guess is well separated, it
    splits the classifier's scores, smoothed over neighbours.
    """
    descriptors = np.concatenate([image.descriptors for image in images])
    scores = np.concatenate([image.scores for image in images])
    truth = np.concatenate([image.truth for image in images])
    starts = np.cumsum([0, *(image.regions.size for image in images)])
    neighbours = np.vstack(
        [_neighbours(image.regions) + start for image, start in zip(images, starts, strict=False)]
    )
    seeds = np.concatenate([_top_share(image.scores, _SEED_SHARE) for image in images])
    smoothed = scores + scores[neighbours].mean(axis=1)
    # Seeds that form a separate cluster would never spread, so their neighbours are tried too.
    projections = list(_projections(descriptors, [seeds, seeds | seeds[neighbours].any(axis=1)]))
    if np.nansum(truth):
        guesses = (
            guess
            for values in (smoothed, *projections)
            for guess in (
                _otsu_split(values),
                *(values >= threshold for threshold in np.quantile(values, 1 - _OBJECT_SHARES)),
            )
        )
        known = np.flatnonzero(np.isfinite(truth))
        best = max(guesses, key=lambda guess: _jaccard(guess[known], truth[known] == 1))
    else:
        separated = [_otsu_split(values) for values in projections if _is_separated(values, seeds)]
        fallback = _at_most_half(smoothed)
        best = max(separated, key=lambda guess: _agreement(guess, neighbours), default=fallback)
    return np.split(best, starts[1:-1])


def _projections(descriptors: NDArray, seed_sets: list[NDArray[np.bool_]]) -> Iterator[NDArray]:
    """Yield the regions' projections on Fisher's discriminant of marked against other regions.

    Each set of seeds is marked first. Each later round marks the last projection's upper cluster.
    """
    centred = descriptors - descriptors.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    rotated = centred @ axes
    for marked, ridge in product(seed_sets, _RIDGES):
        for _ in range(_NUM_ROUNDS):
            if marked.all() or not marked.any():
                break
            direction = marked @ rotated / (variances + ridge * variances.mean() + 1e-30)
            values = rotated @ direction
            yield values
            marked = _otsu_split(values)


def _otsu_split(values: NDArray) -> NDArray[np.bool_]:
    return values > threshold_otsu(values)


def _at_most_half(values: NDArray) -> NDArray[np.bool_]:
    """Mark the values that reach both Otsu's threshold and the median."""
    return values >= max(threshold_otsu(values), np.median(values))


def _top_share(values: NDArray, share: float) -> NDArray[np.bool_]:
    return values >= np.quantile(values, 1 - share)


def _is_separated(values: NDArray, seeds: NDArray[np.bool_]) -> bool:
    """Return whether the values form two clusters, of which the upper is rich in seeds."""
    upper = _otsu_split(values)
    if not 0 < _MIN_SEED_ENRICHMENT * upper.mean() < upper[seeds].mean():
        return False
    low, high = values[~upper].mean(), values[upper].mean()
    return bool(high - low > _MIN_SEPARATION * np.std(values - np.where(upper, high, low)))


def _neighbours(regions: Regions) -> NDArray:
    """Return (regions, neighbours) indices. In an image with too few, a region stands in itself."""
    centres = np.column_stack([regions.x, regions.y])
    nearest = KDTree(centres).query(centres, _NUM_NEIGHBOURS + 1)[1]
    return np.where(nearest < regions.size, nearest, nearest[:, :1])[:, 1:]


def _agreement(guess: NDArray[np.bool_], neighbours: NDArray) -> float:
    """Return Cohen's κ between a region's label and its neighbours'."""
    share = guess.mean()
    return float((guess[neighbours[guess]].mean() - share) / (1 - share))


def _jaccard(guess: NDArray[np.bool_], truth: NDArray[np.bool_]) -> float:
    return float((guess & truth).sum() / (guess | truth).sum())
