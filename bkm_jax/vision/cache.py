"""A disk cache of extracted features, keyed on an image's content and an extractor's settings."""

import dataclasses
import hashlib
import os
import pickle
import uuid
import warnings
import zipfile
from pathlib import Path

import joblib
import numpy as np

from bkm_jax.model.types import FilePath
from bkm_jax.vision.features import FeatureExtractor, Features
from bkm_jax.vision.images import ImageSource, image_shape, load_image
from bkm_jax.vision.regions import Regions

# Part of every cache key. Raise it whenever the same image and settings would give other features.
_VERSION = 2


def content_key(source: ImageSource, pixels: int | None) -> str:
    """Hash a file's bytes, whatever its name, or the pixels of an image in memory."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    content = repr(image_shape(source)).encode() + load_image(source, pixels).tobytes()
    return hashlib.sha256(content).hexdigest()


class FeatureCache:
    """The stored features of one extractor at one working scale: a folder, one file per image."""

    def __init__(self, root: FilePath, extractor: FeatureExtractor, pixels: int | None):
        name = type(extractor).__name__
        self._folder = Path(root).expanduser() / f"{name}-{_settings_key(extractor, pixels)}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def read(self, key: str) -> Features | None:
        """Return the stored features, or None if they are missing or damaged."""
        try:
            with open(self._folder / f"{key}.npz", "rb") as file, np.load(file) as stored:
                return Regions(*stored["regions"]), stored["descriptors"].astype(np.float32)
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None

    def write(self, key: str, features: Features) -> None:
        """Store features. Readers see the whole file or none, even if this process is killed."""
        regions, descriptors = features
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            with open(partial, "wb") as file:
                np.savez(
                    file,
                    regions=np.stack(regions),
                    descriptors=_half_precision_if_exact(descriptors),
                )
            partial.replace(self._folder / f"{key}.npz")
        except OSError as error:
            partial.unlink(missing_ok=True)
            message = f"Features are not being cached in {self._folder}: {error.strerror}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _half_precision_if_exact(descriptors: np.ndarray) -> np.ndarray:
    """Use half precision if that loses nothing, as for SIFT and DINOv2."""
    with np.errstate(over="ignore"):
        narrow = descriptors.astype(np.float16)
    return narrow if np.array_equal(narrow, descriptors) else descriptors


def _settings_key(extractor: FeatureExtractor, pixels: int | None) -> str:
    """Hash the extractor's class and public attributes, and the working scale."""
    kind = type(extractor)
    names = set(getattr(extractor, "__dict__", ())) | set(getattr(extractor, "__slots__", ()))
    if dataclasses.is_dataclass(extractor):
        names |= {field.name for field in dataclasses.fields(extractor)}
    settings = {name: getattr(extractor, name, None) for name in names if not name.startswith("_")}
    try:
        return str(joblib.hash((_VERSION, kind.__module__, kind.__qualname__, settings, pixels)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The settings of {kind.__name__} cannot be made into a cache key ({error}). Begin the "
            "names of attributes that are not plain data with an underscore, or use no cache_dir."
        ) from error
