"""The extractor that a name stands for, and the model that suits it."""

import copy
from typing import Any

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.model.supervision import Constraints, GroupStatistics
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

    About a quarter of a positive image's regions are taken to lie on the object. The kernel
    width suits the scale of our own descriptors, and is chosen from the data for others.
    """
    settings: dict[str, Any] = {"supervision": Constraints(min_positive_fraction=0.25)}
    extractor = new_extractor(features)
    if isinstance(extractor, SiftFeatures):
        settings |= {"kernel_width": 0.3, "standardize": False}
    elif isinstance(extractor, DinoV2):
        # A firm share would force background patches into the positive class of a small object.
        supervision = GroupStatistics(fraction=0.25, confidence=30)
        settings = {"supervision": supervision, "kernel_width": 1.3, "standardize": False}
        # Descriptors this good need few centres, which makes the fit much quicker.
        settings["num_active"] = 64
    return BayesianKernelMachine(**settings | changes)


def new_extractor(features: str | FeatureExtractor) -> FeatureExtractor | None:
    """Return an extractor that is ours to fit, or None if descriptors come with the images."""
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
    return SiftFeatures(DETECTORS[features]) if features in DETECTORS else None
