"""The extractor that a name stands for, and the model and the CRF that suit it."""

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
# Kernel centres. DINOv2's descriptors need few of them, which makes the fit much quicker.
_DINOV2_CENTRES = 128


def default_model(
    features: str | FeatureExtractor = "combo", **changes: Any
) -> BayesianKernelMachine:
    """Return the model that `ObjectRecognizer` fits to `features`, with any `changes`.

    It is the pooled model, unless the changes ask for the paper's. SIFT and DINOv2 descriptors
    are not standardised.
    """
    settings: dict[str, Any] = {}
    extractor = new_extractor(features)
    if isinstance(extractor, SiftFeatures | DinoV2):
        settings["standardize"] = False
    if isinstance(extractor, DinoV2):
        settings["num_active"] = _DINOV2_CENTRES
    return BayesianKernelMachine(**settings | changes)


def is_combination(extractor: FeatureExtractor | None) -> bool:
    """Return whether the extractor is SIFT on three or more detectors, as "combo" is."""
    return isinstance(extractor, SiftFeatures) and len(extractor.detectors) > 2


def default_crf(extractor: FeatureExtractor | None, is_grown: bool) -> CRF:
    """Return the CRF for an extractor. `is_grown` says that its regions mark whole objects."""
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
    """Return a new extractor that is safe to fit in place, or None for "precomputed".

    `placed` is passed to a `SiftFeatures` that is given by name.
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
