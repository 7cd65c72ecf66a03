"""A model of whole images, for descriptors that say little individually.

A model of regions can afford a few hundred centres, which are too few for SIFT. The overview takes
thousands, since it pools each centre's kernel over the image before it learns anything.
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
from bkm_jax.io import Bags
from bkm_jax.model.products import matmul, squared_norms
from bkm_jax.search.calibration import fit_curves

#: Kernel centres for the paper's model of regions, which needs few with an overview beside it.
REGION_CENTRES = 128
# The overview's kernel centres. More describe an image more finely, and cost time and file size.
_NUM_CENTRES = 2048
# The width w of the kernel exp(-‖x - c‖² / w), which suits descriptors of about unit length.
_WIDTH = 0.2
# A factor on each kernel's mean over an image, which brings it nearer the scale of the maximum.
_MEAN_SCALE = 10
# The ridge penalties among which leave-one-out error chooses, from hardly any to heavy.
_RIDGES = np.geomspace(1e-3, 100, 8)
# Folds for the calibration, and so the fewest images or groups that each class must have.
_NUM_FOLDS = 5


class Overview(NamedTuple):
    """A linear classifier on how near an image's regions come to each of some centres."""

    centres: NDArray
    """(centres, features): descriptors drawn at random from the training regions."""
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
        if min(len(set(groups[rows])) for rows in shown.T) < _NUM_FOLDS:
            return None
        regions = np.concatenate(bags)
        rng = np.random.default_rng(classifier.random_state)
        centres = regions[rng.permutation(len(regions))[:_NUM_CENTRES]]
        pooled = _pool_kernels(bags, centres, _WIDTH).astype(float)
        targets = shown.astype(float)
        ridge = RidgeCV(_RIDGES).fit(pooled, targets)

        # Platt scaling on left-out scores turns the regression's outputs into log odds.
        folds = PredefinedSplit(assign_folds(groups, shown.argmax(axis=1), _NUM_FOLDS))
        left_out = cross_val_predict(Ridge(ridge.alpha_), pooled, targets, cv=folds)
        sizes = np.ones(len(bags))
        weights = compute_sample_weight(classifier.class_weight, labels)
        curves = [
            fit_curves(scores[None], np.array([False]), sizes, is_shown, weights)[0]
            for scores, is_shown in zip(left_out.T, shown.T, strict=True)
        ]
        slope, _, offset = np.transpose(curves)
        coefficients = ridge.coef_.T * slope
        intercepts = ridge.intercept_ * slope + offset
        first = 1 if len(slope) == 2 else 0  # Of two classes, only the second needs a column.
        return cls(centres, _WIDTH, coefficients[:, first:], intercepts[first:])

    def averaged_with(self, log_odds: NDArray, bags: Sequence[NDArray] | Bags) -> NDArray:
        """Average a classifier's `log_odds` with the overview's, except in empty bags."""
        scores = _pool_kernels(bags, self.centres, self.width) @ self.coefficients + self.intercepts
        weights = np.array([[0.5 if len(bag) else 0.0] for bag in bags])
        average = weights * scores + (1 - weights) * log_odds.reshape(scores.shape)
        return average.reshape(log_odds.shape)


def _pool_kernels(bags: Sequence[NDArray] | Bags, centres: NDArray, width: float) -> NDArray:
    """Return (bags, 2 · centres): square roots of each kernel's scaled mean, then its maximum."""
    pooled = np.zeros((len(bags), 2, len(centres)), np.float32)
    norms = squared_norms(centres)
    for row, bag in zip(pooled, bags, strict=True):
        if len(bag):
            distances = squared_norms(bag)[:, None] + norms - 2 * matmul(bag, centres.T)
            kernel = np.exp(distances / -width)
            row[:] = _MEAN_SCALE * kernel.mean(axis=0), kernel.max(axis=0)
    return np.sqrt(pooled).reshape(len(bags), -1)
