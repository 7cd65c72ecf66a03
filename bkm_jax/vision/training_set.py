"""A recognizer's training images, as bags of descriptors with their labels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bkm_jax.chains.checkpoint import stored_model
from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.fit.parameters import PAPER, which_model
from bkm_jax.io import Bags
from bkm_jax.model.types import FilePath
from bkm_jax.vision import region_labels
from bkm_jax.vision.features import FeatureExtractor, Features
from bkm_jax.vision.localizer import TrainingImage
from bkm_jax.vision.regions import Regions


class TrainingSet(NamedTuple):
    """The training images, described at one working size."""

    extractor: FeatureExtractor | None
    """The fitted extractor, or None if the descriptors came with the images."""
    pixels: int | None
    """The working size, as an area."""
    regions: list[Regions]
    """The regions of every image. The fields below leave out the images that have none."""
    images: list[TrainingImage]
    labels: NDArray
    groups: NDArray | None

    def fit_model(
        self, model: BayesianKernelMachine, checkpoint: FilePath | None = None
    ) -> BayesianKernelMachine:
        """Fit `model` in place to these images, and return it."""
        known = [image.known for image in self.images]
        shown = np.array([image.shown for image in self.images])
        # In the pooled model each known label is a term of the likelihood. Labels that only repeat
        # that an image is negative would teach it that every region is negative.
        is_annotated = any(
            image.shown.any() and np.isfinite(image.known).any() for image in self.images
        )
        is_paper = which_model(model.get_params(), {}, stored_model(checkpoint)) == PAPER
        instance_labels = region_labels.by_class(known, shown) if is_annotated or is_paper else None
        return model.fit(
            as_bags((image.regions, image.descriptors) for image in self.images),
            self.labels,
            instance_labels=instance_labels,
            groups=self.groups,
            checkpoint=checkpoint,
            **region_labels.capped_constraints(model.supervision, known),
        )


def as_bags(features: Iterable[Features]) -> Bags:
    """Return the images' descriptors, with their regions' centres for coordinates."""
    regions_by_image, descriptors = zip(*features, strict=True)
    centres = [np.column_stack([regions.x, regions.y]) for regions in regions_by_image]
    return Bags(list(descriptors), coords=centres)
