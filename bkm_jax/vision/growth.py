"""Guess the whole of an object from the few regions that give its image's label away.

A cow's back tells it from a sheep, so a classifier need mark no more. But in images of cows, the
direction from the average region to those seeds leads to the rest of the cow as well.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from skimage.filters import threshold_otsu

from bkm_jax.vision.regions import Regions

_SEED_SHARE, _NEIGHBOURS = 0.05, 4
# In units of the descriptors' mean variance. A small ridge keeps to what is like the seeds, and a
# large one reaches for whatever stands out.
_RIDGES, _STEPS = (0.1, 1.0, 10.0), 12
# The halves of one normal clump lie 2.6 of their own standard deviations apart, and those of an
# even spread √12. More than that is taken for two clumps.
_TWO_CLUMPS = 12**0.5
# With some truth to choose by, these shares of the regions are tried beside Otsu's split.
_SHARES = np.geomspace(0.02, 0.8, 24)


class Example(NamedTuple):
    """An image that shows the object."""

    regions: Regions
    descriptors: NDArray
    scores: NDArray
    """A classifier's log odds for each region."""
    truth: NDArray
    """1 for a region in a mask or a box, 0 outside it, and NaN if the image has neither."""


def grow(examples: Sequence[Example]) -> list[NDArray[np.bool_]]:
    """Return which regions of each image seem to lie on the object.

    Of many guesses it takes the one that best matches any `truth`. With none, it takes the one on
    which neighbouring regions agree most, or the classifier's own if no other is clear.
    """
    _, *arrays = zip(*examples, strict=True)
    descriptors, scores, truth = map(np.concatenate, arrays)
    starts = np.cumsum([0, *(one.regions.size for one in examples)])
    nearby = np.vstack(
        [_nearest(one.regions) + at for one, at in zip(examples, starts, strict=False)]
    )
    seeds = np.concatenate([_highest(one.scores, _SEED_SHARE) for one in examples])
    own = scores + scores[nearby].mean(axis=1)
    # Seeds that form a clump of their own would never spread, so their neighbours are tried too.
    grown = list(_projections(descriptors, [seeds, seeds | seeds[nearby].any(axis=1)]))
    if np.nansum(truth):
        guesses = (
            guess
            for values in (own, *grown)
            for guess in (
                _split(values),
                *(values >= at for at in np.quantile(values, 1 - _SHARES)),
            )
        )
        seen = np.flatnonzero(np.isfinite(truth))
        best = max(guesses, key=lambda guess: _overlap(guess[seen], truth[seen] == 1))
    else:
        clear = [_split(values) for values in grown if _is_clear(values, seeds)]
        best = max(clear, key=lambda guess: _agreement(guess, nearby), default=_at_most_half(own))
    return np.split(best, starts[1:-1])


def _projections(descriptors: NDArray, starts: list[NDArray[np.bool_]]) -> Iterator[NDArray]:
    """Yield Fisher's discriminant of each start, then that of its upper clump, and so on."""
    centred = descriptors - descriptors.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    rotated = centred @ axes
    for marked, ridge in product(starts, _RIDGES):
        for _ in range(_STEPS):
            if marked.all() or not marked.any():
                break
            direction = marked @ rotated / (variances + ridge * variances.mean() + 1e-30)
            yield (values := rotated @ direction)
            marked = _split(values)


def _split(values: NDArray) -> NDArray[np.bool_]:
    return values > threshold_otsu(values)


def _at_most_half(values: NDArray) -> NDArray[np.bool_]:
    return values >= max(threshold_otsu(values), np.median(values))


def _highest(values: NDArray, share: float) -> NDArray[np.bool_]:
    return values >= np.quantile(values, 1 - share)


def _is_clear(values: NDArray, seeds: NDArray[np.bool_]) -> bool:
    """Whether there are two clumps, and the upper one still draws the seeds."""
    upper = _split(values)
    if not 0 < 1.5 * upper.mean() < upper[seeds].mean():
        return False
    low, high = values[~upper].mean(), values[upper].mean()
    return bool(high - low > _TWO_CLUMPS * np.std(values - np.where(upper, high, low)))


def _nearest(regions: Regions) -> NDArray:
    """Return each region's neighbours. In an image with too few, the region stands in."""
    centres = np.column_stack([regions.x, regions.y])
    found = KDTree(centres).query(centres, _NEIGHBOURS + 1)[1]
    return np.where(found < regions.size, found, found[:, :1])[:, 1:]


def _agreement(guess: NDArray[np.bool_], nearby: NDArray) -> float:
    """Return Cohen's κ between a region's label and its neighbours'."""
    share = guess.mean()
    return float((guess[nearby[guess]].mean() - share) / (1 - share))


def _overlap(guess: NDArray[np.bool_], truth: NDArray[np.bool_]) -> float:
    return float((guess & truth).sum() / (guess | truth).sum())
