"""The interface between pixels and bags of feature vectors."""

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from bkm_jax.vision.regions import Regions

#: An image's n regions and their (n, d) descriptors.
Features = tuple[Regions, NDArray[np.float32]]


@runtime_checkable
class FeatureExtractor(Protocol):
    """Anything that turns an image into regions, each with a descriptor.

    An extractor that must learn something first also has ``fit(images)``, which is given the
    training images as a sequence of arrays and updates the extractor in place.

    Keep extractors plain data, such as a dataclass of settings and fitted numbers or arrays.
    Attributes whose names do not begin with an underscore form the key of the disk cache.
    """

    def extract(self, image: NDArray[np.uint8]) -> Features:
        """Return n regions and their (n, d) descriptors; n may be 0.

        `image` is RGB, of shape (height, width, 3), and already at the working scale.
        """
        ...
