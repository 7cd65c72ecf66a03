"""Choose between the usual working size and a larger one, which shows small objects better."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from sklearn.base import clone

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.sift_features import SiftFeatures
from bkm_jax.vision.training_set import TrainingSet

# The factor on an image's area, and on the cells of DINOv2's grid, that doubles each side.
_AREA_FACTOR = 4
# The factor on SIFT's regions per image. More would cover small objects better, but slow the fit.
_SIFT_REGIONS_FACTOR = 2
# A left-out AUC or accuracy. A fit that scores lower is taken to have missed the object.
_MIN_SCORE = 0.8
# The mean number of regions on the object. With fewer, it is too small to be outlined.
_MIN_OBJECT_REGIONS = 4.0
# A left-out log loss, in nats. If the usual size missed the object, the larger must do better by
# this much to be worth its cost. If the object was found but small, it may do worse by this much.
_LOG_LOSS_MARGIN = 0.05


def choose(
    usual: TrainingSet,
    prepare: Callable[[FeatureExtractor, int], TrainingSet],
    model: BayesianKernelMachine,
) -> tuple[TrainingSet, BayesianKernelMachine]:
    """Return the images at the size that suits them, and a Laplace fit of `model` to them.

    `prepare(extractor, pixels)` describes the same images at another size.
    """
    laplace = clone(model).set_params(inference="laplace")
    trial = usual.fit_model(clone(laplace))
    if not _object_may_be_small(trial):
        return usual, trial
    assert usual.extractor and usual.pixels
    larger = prepare(_with_more_regions(usual.extractor), _AREA_FACTOR * usual.pixels)
    larger.fit_model(laplace)
    return (larger, laplace) if _prefers_larger(laplace, trial) else (usual, trial)


def _with_more_regions(extractor: FeatureExtractor) -> DinoV2 | SiftFeatures:
    """Return a copy of a built-in extractor that finds more regions in each image."""
    if isinstance(extractor, DinoV2):
        return replace(extractor, num_patches=_AREA_FACTOR * extractor.num_patches)
    assert isinstance(extractor, SiftFeatures)
    return replace(extractor, regions_per_image=_SIFT_REGIONS_FACTOR * extractor.regions_per_image)


def _object_may_be_small(trial: BayesianKernelMachine) -> bool:
    """Return whether a fit's left-out scores show that it missed the object, or it found little."""
    if not _left_out_scores(trial):
        return False
    counts = [probabilities.sum() for probabilities in trial.instance_proba_ if probabilities.any()]
    return bool(_is_poor(trial) or np.mean(counts) < _MIN_OBJECT_REGIONS)


def _prefers_larger(larger: BayesianKernelMachine, usual: BayesianKernelMachine) -> bool:
    """Return whether to keep the fit at the larger size, by the two left-out log losses."""
    larger_loss = _left_out_scores(larger).get("log loss", np.inf)
    usual_loss = _left_out_scores(usual).get("log loss", np.inf)
    return larger_loss < usual_loss + (-_LOG_LOSS_MARGIN if _is_poor(usual) else _LOG_LOSS_MARGIN)


def _left_out_scores(trial: BayesianKernelMachine) -> dict[str, float]:
    return trial._class_estimators()[0]._posterior.left_out


def _is_poor(trial: BayesianKernelMachine) -> bool:
    scores = _left_out_scores(trial)
    return scores.get("AUC", scores.get("accuracy", 1)) < _MIN_SCORE
