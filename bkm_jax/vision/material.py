"""The training images as a model of bags is given them."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bkm_jax.chains.checkpoint import stored_model
from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.fit.parameters import PAPER, which_model
from bkm_jax.io import Bags
from bkm_jax.vision import region_labels
from bkm_jax.vision.features import FeatureExtractor, Features
from bkm_jax.vision.localizer import Lesson
from bkm_jax.vision.regions import Regions


class Material(NamedTuple):
    """The images at one working size. All but `regions` leave out those that have no regions."""

    extractor: FeatureExtractor | None
    pixels: int | None
    regions: list[Regions]
    lessons: list[Lesson]
    labels: NDArray
    groups: NDArray | None

    def teach(
        self, model: BayesianKernelMachine, checkpoint: str | os.PathLike | None = None
    ) -> BayesianKernelMachine:
        """Fit a model in place."""
        known, shown = [one.known for one in self.lessons], [one.shown for one in self.lessons]
        # Known labels are terms of their own in the pooled model, and those that only repeat that
        # an image is negative would teach it that every region is.
        is_told = any(
            own.any() and np.isfinite(k).any() for own, k in zip(shown, known, strict=True)
        )
        is_told |= which_model(model.get_params(), {}, stored_model(checkpoint)) == PAPER
        return model.fit(
            as_bags(one[:2] for one in self.lessons),
            self.labels,
            instance_labels=region_labels.by_class(known, np.array(shown)) if is_told else None,
            groups=self.groups,
            checkpoint=checkpoint,
            **region_labels.capped_constraints(model.supervision, known),
        )


def as_bags(features: Iterable[Features]) -> Bags:
    """Return the images' descriptors, with their regions' centres for coordinates."""
    regions, descriptors = zip(*features, strict=True)
    return Bags(list(descriptors), coords=[np.column_stack([one.x, one.y]) for one in regions])
