"""Recognise and localise objects in photographs, from labels on whole images."""

from bkm_jax.vision.crf import CRF
from bkm_jax.vision.defaults import default_model
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.images import list_images, load_image, load_mask
from bkm_jax.vision.recognizer import ObjectRecognizer
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift import Sift
from bkm_jax.vision.sift_features import SiftFeatures

__all__ = [
    "CRF",
    "DinoV2",
    "FeatureExtractor",
    "ObjectRecognizer",
    "Regions",
    "Sift",
    "SiftFeatures",
    "default_model",
    "list_images",
    "load_image",
    "load_mask",
]
