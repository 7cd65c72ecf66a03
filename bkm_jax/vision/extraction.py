"""Run a feature extractor over many images: in parallel, with a progress bar and a disk cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from joblib import Parallel, delayed
from tqdm.auto import tqdm

from bkm_jax.model.types import FilePath
from bkm_jax.vision.cache import FeatureCache, content_key
from bkm_jax.vision.described import checked_features
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.features import FeatureExtractor, Features
from bkm_jax.vision.images import WORKING_PIXELS, ImageSource, image_shape, load_image
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift_features import SiftFeatures

_Result = TypeVar("_Result")
# An area in pixels. A smaller `working_pixels` is more likely a side's length, given by mistake.
_MIN_WORKING_PIXELS = 32 * 32


@dataclass(frozen=True)
class Extraction:
    """How to run an extractor. Regions come back in the pixels of each image at its own size.

    Parameters
    ----------
    working_pixels : int or None
        The area that images are resized to; None leaves them as they are.
    cache_dir : path, optional
        Where to keep features between runs.
    n_jobs : int or None
        The number of threads, as in joblib: -1 is one a core.
    progress_bar : bool
        Whether to show progress on standard error, once a run has lasted a second.
    """

    working_pixels: int | None = WORKING_PIXELS
    cache_dir: FilePath | None = None
    n_jobs: int | None = -1
    progress_bar: bool = False

    def __post_init__(self) -> None:
        if self.working_pixels is not None and not self.working_pixels >= _MIN_WORKING_PIXELS:
            raise ValueError(
                "working_pixels is an area, such as 320 * 240, and must be at least 1024; "
                f"got {self.working_pixels}."
            )

    def fit_extract(
        self, extractor: FeatureExtractor, images: Sequence[ImageSource]
    ) -> list[Features]:
        """Fit the extractor in place, if it learns anything, and return each image's features."""
        if isinstance(extractor, SiftFeatures):
            candidates = self._map(self._processor(extractor.candidates(), list), images)
            extractor.fit_thresholds([[regions for regions, _ in parts] for parts in candidates])
            return [extractor.select(parts) for parts in candidates]
        if isinstance(extractor, DinoV2):
            extractor.checksum = None
            process = self._processor(extractor.candidates(), _first)
            extractor.fit_components(len(images), partial(_apply_at, process, images))
        elif hasattr(extractor, "fit"):
            extractor.fit(self._map(lambda image: load_image(image, self.working_pixels), images))
        return self.extract(extractor, images)

    def extract(self, extractor: FeatureExtractor, images: Sequence[ImageSource]) -> list[Features]:
        """Return each image's regions and descriptors."""
        if isinstance(extractor, SiftFeatures | DinoV2):
            return self._map(self._processor(extractor.candidates(), extractor.select), images)
        return self._map(self._processor([extractor], _first), images)

    def _processor(
        self, extractors: Sequence[FeatureExtractor], finish: Callable[[list[Features]], _Result]
    ) -> Callable[[ImageSource], _Result]:
        """Return a function that runs the extractors on an image, and `finish` on their results.

        The image is not decoded for an extractor whose features are in the cache.
        """
        pixels = self.working_pixels
        caches = [
            None if self.cache_dir is None else FeatureCache(self.cache_dir, extractor, pixels)
            for extractor in extractors
        ]

        def process(source: ImageSource) -> _Result:
            key = "" if self.cache_dir is None else content_key(source, pixels)
            image = None
            parts = []
            for extractor, cache in zip(extractors, caches, strict=True):
                features = cache.read(key) if cache else None
                if features is None:
                    if image is None:
                        image, shape = load_image(source, pixels), image_shape(source)
                    regions, descriptors = _checked(extractor.extract(image), extractor)
                    features = regions.rescale(image.shape, shape), descriptors
                    if cache:
                        cache.write(key, features)
                parts.append(features)
            return finish(parts)

        return process

    def _map(
        self, function: Callable[[ImageSource], _Result], images: Sequence[ImageSource]
    ) -> list[_Result]:
        # Pillow, OpenCV and JAX release the GIL, and threads need not import them all again.
        parallel = Parallel(self.n_jobs, prefer="threads", return_as="generator")
        results = parallel(delayed(_apply_at)(function, images, i) for i in range(len(images)))
        hidden = not self.progress_bar
        return list(tqdm(results, "Images", len(images), unit="image", delay=1, disable=hidden))


def _apply_at(
    function: Callable[[ImageSource], _Result], images: Sequence[ImageSource], index: int
) -> _Result:
    """Return `function(images[index])`, adding the index to the message of any ValueError."""
    try:
        return function(images[index])
    except ValueError as error:
        raise ValueError(f"Image {index}: {error}") from error


def _first(parts: list[Features]) -> Features:
    return parts[0]


def _checked(features: Features, extractor: FeatureExtractor) -> Features:
    """Check what an extractor returned, since the user may have written it."""
    name = f"{type(extractor).__name__}.extract"
    if not (
        isinstance(features, tuple) and len(features) == 2 and isinstance(features[0], Regions)
    ):
        raise TypeError(f"{name} must return (Regions, descriptors).")
    return checked_features(*features, name)
