"""Whether the training images call for a closer look than the usual working size gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.material import Material
from bkm_jax.vision.sift_features import SiftFeatures

# A closer look has so many times the pixels, and as many times the cells of a grid.
_CLOSER = 4
# It is tried if the left-out AUC or accuracy is below this, or if the object seems to cover fewer
# than so many regions of an image.
_POOR, _FEWEST_REGIONS = 0.8, 4.0
# It is kept unless its left-out log loss is higher, by this much if the object was seen but small.
_SLACK = 0.05


def choose(
    usual: Material,
    prepare: Callable[[FeatureExtractor, int], Material],
    model: BayesianKernelMachine,
) -> tuple[Material, BayesianKernelMachine]:
    """Return the images at the size that suits them, and the model at its mode on those."""
    quick = clone(model).set_params(inference="laplace")
    if not _may_be_small(trial := usual.teach(clone(quick))):
        return usual, trial
    assert usual.extractor and usual.pixels
    closer = prepare(_closer(usual.extractor), _CLOSER * usual.pixels)
    return (closer, quick) if _is_better(closer.teach(quick), trial) else (usual, trial)


def _closer(extractor: FeatureExtractor) -> Any:
    """Return one of our named extractors with more regions an image."""
    if isinstance(extractor, DinoV2):
        return replace(extractor, num_patches=_CLOSER * extractor.num_patches)
    assert isinstance(extractor, SiftFeatures)
    return replace(extractor, regions_per_image=2 * extractor.regions_per_image)


def _may_be_small(trial: BayesianKernelMachine) -> bool:
    """Say whether a fit missed the object, or found very little of it."""
    counts = [own.sum() for own in trial.instance_proba_ if own.any()]
    return bool(_left_out(trial)) and bool(_is_poor(trial) or np.mean(counts) < _FEWEST_REGIONS)


def _is_better(closer_trial: BayesianKernelMachine, trial: BayesianKernelMachine) -> bool:
    """Say whether the closer look is to be kept."""
    new, old = (_left_out(one).get("log loss", np.inf) for one in (closer_trial, trial))
    return new < old + (-_SLACK if _is_poor(trial) else _SLACK)


def _left_out(trial: BayesianKernelMachine) -> dict[str, float]:
    return trial._members()[0]._posterior.left_out


def _is_poor(trial: BayesianKernelMachine) -> bool:
    return _left_out(trial).get("AUC", _left_out(trial).get("accuracy", 1)) < _POOR
