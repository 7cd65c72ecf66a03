"""The extractor that a name stands for, and the model and the field that suit it."""

import copy
from dataclasses import replace
from typing import Any

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.vision.crf import CRF
from bkm_jax.vision.described import PRECOMPUTED
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.sift_features import DETECTORS, SiftFeatures

_NETWORKS = {"dinov2": DinoV2.weights} | {
    f"dinov2-{size}": f"facebook/dinov2-{size}" for size in ("small", "base", "large")
}


def default_model(
    features: str | FeatureExtractor = "combo", **changes: Any
) -> BayesianKernelMachine:
    """Return the model that `ObjectRecognizer` fits to `features`, with any `changes`.

    It is the pooled model, unless the changes ask for the paper's. Our own descriptors are left on
    their own scale.
    """
    settings: dict[str, Any] = {}
    extractor = new_extractor(features)
    if isinstance(extractor, SiftFeatures | DinoV2):
        settings["standardize"] = False
    if isinstance(extractor, DinoV2):
        # Descriptors this good need few centres, which makes the fit much quicker.
        settings["num_active"] = 128
    return BayesianKernelMachine(**settings | changes)


def is_combination(extractor: FeatureExtractor | None) -> bool:
    """Return whether it is SIFT on three or more detectors, whose regions crowd an image."""
    return isinstance(extractor, SiftFeatures) and len(extractor.detectors) > 2


def default_crf(extractor: FeatureExtractor | None, is_grown: bool) -> CRF:
    """Return the field for an extractor's regions, given whether they mark whole objects."""
    fine = CRF(num_segments=400, superpixels="slic", eta=0.1)
    if isinstance(extractor, DinoV2):
        return replace(fine, evidence="mean")
    if is_grown and is_combination(extractor):
        # The bias makes up for the background region that "density" adds, which would outweigh
        # the few regions of one detector.
        return replace(fine, evidence="density", eta=0.15, region_weight=0.15, bias=0.33)
    return CRF()


def new_extractor(
    features: str | FeatureExtractor, placed: bool = False
) -> FeatureExtractor | None:
    """Return an extractor that is ours to fit, or None if descriptors come with the images.

    `placed` is for a `SiftFeatures` that is given by name.
    """
    if isinstance(features, FeatureExtractor) and not isinstance(features, type):
        return copy.deepcopy(features)
    names = [*DETECTORS, *_NETWORKS, PRECOMPUTED]
    if not isinstance(features, str) or features not in names:
        raise ValueError(
            f"features must be one of {names}, or an object with an extract(image) method such "
            f"as SiftFeatures(); got {features!r}."
        )
    if features in _NETWORKS:
        return DinoV2(_NETWORKS[features])
    return SiftFeatures(DETECTORS[features], placed=placed) if features in DETECTORS else None
