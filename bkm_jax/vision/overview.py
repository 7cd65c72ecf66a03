"""A model of whole images, for descriptors that tell little one at a time.

A model of regions can afford a few hundred centres, which are too few for SIFT. This one takes
thousands, since it pools each one's kernel over the image before it learns anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight

from bkm_jax.data.folds import assign_folds
from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.model.products import matmul, squared_norms
from bkm_jax.search.calibration import fit_curves

REGION_CENTRES = 128
"""As many as a model of regions needs, with an overview beside it."""
# The width is for descriptors of about unit length.
_CENTRES, _WIDTH = 2048, 0.2
_RIDGES, _FOLDS = np.geomspace(1e-3, 100, 8), 5


class Overview(NamedTuple):
    """A linear classifier on how near an image's regions come to each of some centres."""

    centres: NDArray
    width: float
    coefficients: NDArray
    """(2 · centres, columns): one column for two classes, or one for each of several."""
    intercepts: NDArray

    @classmethod
    def fit(
        cls,
        classifier: BayesianKernelMachine,
        bags: Sequence[NDArray],
        labels: NDArray,
        groups: NDArray | None,
    ) -> "Overview | None":
        """Learn from the images of a fitted `classifier`, unless they are too few to calibrate."""
        shown = labels[:, None] == classifier.classes_
        groups = np.arange(len(bags)) if groups is None else groups.astype(str)
        if min(len(set(groups[rows])) for rows in shown.T) < _FOLDS:
            return None
        regions, rng = np.concatenate(bags), np.random.default_rng(classifier.random_state)
        centres = regions[rng.permutation(len(regions))[:_CENTRES]]
        pooled = _pool(bags, centres, _WIDTH).astype(float)
        ridge = RidgeCV(_RIDGES).fit(pooled, 1.0 * shown)

        folds = PredefinedSplit(assign_folds(groups, shown.argmax(axis=1), _FOLDS))
        left_out = cross_val_predict(Ridge(ridge.alpha_), pooled, 1.0 * shown, cv=folds)
        ones, weights = np.ones(len(bags)), compute_sample_weight(classifier.class_weight, labels)
        curves = [
            fit_curves(scores[None], np.array([False]), ones, is_shown, weights)[0]
            for scores, is_shown in zip(left_out.T, shown.T, strict=True)
        ]
        slope, _, offset = np.transpose(curves)
        coefficients, intercepts = ridge.coef_.T * slope, ridge.intercept_ * slope + offset
        first = int(len(slope) == 2)
        return cls(centres, _WIDTH, coefficients[:, first:], intercepts[first:])

    def averaged_with(self, log_odds: NDArray, bags: Sequence[NDArray]) -> NDArray:
        """Return the mean of a classifier's `log_odds` and ours. A blank image keeps the former."""
        ours = _pool(bags, self.centres, self.width) @ self.coefficients + self.intercepts
        shares = np.array([[0.5 * (len(bag) > 0)] for bag in bags])
        return (shares * ours + (1 - shares) * log_odds.reshape(ours.shape)).reshape(log_odds.shape)


def _pool(bags: Sequence[NDArray], centres: NDArray, width: float) -> NDArray:
    """Return the roots of each kernel's mean and maximum in each bag, on about one scale."""
    pooled, norms = np.zeros((len(bags), 2, len(centres)), np.float32), squared_norms(centres)
    for row, bag in zip(pooled, bags, strict=True):
        if len(bag):
            distances = squared_norms(bag)[:, None] + norms - 2 * matmul(bag, centres.T)
            kernel = np.exp(distances / -width)
            row[:] = 10 * kernel.mean(axis=0), kernel.max(axis=0)
    return np.sqrt(pooled).reshape(len(bags), -1)
