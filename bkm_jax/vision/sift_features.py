"""The paper's features: SIFT descriptors on about 100 regions an image from each detector."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bkm_jax.vision.detectors import Detector, HarrisLaplace, KadirBrady, LaplacianOfGaussian
from bkm_jax.vision.features import Features
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift import Sift

DETECTORS: dict[str, tuple[Detector, ...]] = {
    "harris_laplace": (HarrisLaplace(),),
    "kadir_brady": (KadirBrady(),),
    "log": (LaplacianOfGaussian(),),
    "combo": (HarrisLaplace(), KadirBrady(), LaplacianOfGaussian()),
}
#: The columns of a descriptor that hold the SIFT histograms. Any position and size follow them.
HISTOGRAMS = slice(128)
# Factors on a region's x and y, as shares of the image, and on its log radius. The histograms have
# unit length, so larger factors let position and size count for more against appearance.
_POSITION_WEIGHTS = np.array([0.5, 0.8, 0.25], np.float32)


@dataclass(frozen=True)
class Candidates:
    """An extractor of one detector's strongest regions and their descriptors.

    They depend on no fitted threshold, so one cached copy serves every training set.
    """

    detector: Detector
    descriptor: Sift
    limit: int

    def extract(self, image: NDArray[np.uint8]) -> Features:
        """Return up to `limit` regions, strongest first, with rows of histograms, x, y and size."""
        regions = self.detector.detect(image).select(slice(self.limit))
        height, width = image.shape[:2]
        size = np.log(regions.radius / np.sqrt(height * width))
        # Half precision keeps the cache small.
        places = np.column_stack([regions.x / width, regions.y / height, size]).astype(np.float16)
        return regions, np.hstack([self.descriptor.describe(image, regions), places])


@dataclass
class SiftFeatures:
    """Interest regions from one or more detectors, described with SIFT (§6.1).

    Parameters
    ----------
    detectors : tuple
        Any of `HarrisLaplace`, `KadirBrady` and `LaplacianOfGaussian`; all three by default.
    descriptor : Sift
        The descriptor's settings.
    regions_per_image : int
        `fit` sets each detector's threshold to keep this many, on average, of a training image.
    spread : float
        A busy image keeps at most this many times the average, and a faint one at least the
        average divided by this, if it has that many. 1 gives every image the same number.
    root : bool
        Take square roots of the histograms (RootSIFT). Descriptors have unit length either way.
    placed : bool
        Append to the 128 histogram values three for the region's position and size in its image.

    Attributes
    ----------
    thresholds : tuple of float
        The least strength kept, one for each detector. Set by `fit`.
    """

    detectors: tuple[Detector, ...] = DETECTORS["combo"]
    descriptor: Sift = field(default_factory=Sift)
    regions_per_image: int = 100
    spread: float = 2.0
    root: bool = True
    thresholds: tuple[float, ...] | None = None
    placed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.detectors, tuple | list) or not self.detectors:
            raise ValueError(f"detectors must be a tuple of detectors, got {self.detectors!r}.")
        if not (self.regions_per_image >= 1 and 1 <= self.spread < np.inf):
            raise ValueError(
                "regions_per_image and spread must be at least 1, "
                f"got {self.regions_per_image} and {self.spread}."
            )

    def fit(self, images: Sequence[NDArray[np.uint8]]) -> "SiftFeatures":
        """Choose the thresholds on these images."""
        self.fit_thresholds(
            [[detector.detect(image) for detector in self.detectors] for image in images]
        )
        return self

    def extract(self, image: NDArray[np.uint8]) -> Features:
        """Return the regions of all detectors, one after another, and their descriptors."""
        return self.select([source.extract(image) for source in self.candidates()])

    def candidates(self) -> list[Candidates]:
        """Return an extractor per detector for the costly first stage, which can be cached."""
        return [
            Candidates(detector, self.descriptor, self._max_regions) for detector in self.detectors
        ]

    def fit_thresholds(self, candidates: Sequence[Sequence[Regions]]) -> None:
        """Choose the thresholds. `candidates[i][d]` holds detector d's regions in image i."""
        thresholds = []
        for per_image in zip(*candidates, strict=True):
            # Each image keeps its strongest few whatever the threshold, which decides the rest.
            assured = sum(min(regions.size, self._min_regions) for regions in per_image)
            wanted = round(self.regions_per_image * len(per_image)) - assured
            rest = np.concatenate(
                [regions.strength[self._min_regions : self._max_regions] for regions in per_image]
            )
            thresholds.append(float(np.sort(rest)[-wanted]) if 0 < wanted < len(rest) else 0.0)
        self.thresholds = tuple(thresholds)

    def select(self, candidates: Sequence[Features]) -> Features:
        """Apply the thresholds to one image's candidates, and normalise the descriptors."""
        if self.thresholds is None:
            raise ValueError("These features have no thresholds yet. Call fit(images) first.")
        kept, histograms = [], []
        for (regions, descriptors), threshold in zip(candidates, self.thresholds, strict=True):
            count = max(int(np.sum(regions.strength >= threshold)), self._min_regions)
            kept.append(regions.select(slice(count)))
            histograms.append(descriptors[:count])
        vectors, positions = np.hsplit(
            np.concatenate(histograms, dtype=np.float32), [HISTOGRAMS.stop]
        )
        if self.root:
            vectors = np.sqrt(vectors)
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
        if self.placed:
            vectors = np.hstack([vectors, positions * _POSITION_WEIGHTS])
        return Regions.concatenate(kept), vectors

    @property
    def _min_regions(self) -> int:
        return int(self.regions_per_image / self.spread)

    @property
    def _max_regions(self) -> int:
        return round(self.regions_per_image * self.spread)
