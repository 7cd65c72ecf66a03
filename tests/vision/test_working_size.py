"""A recognizer looks closer only if that shows it more."""

import numpy as np
import pytest

from bkm_jax.vision import Regions, SiftFeatures, default_model, working_size
from bkm_jax.vision.localizer import TrainingImage
from bkm_jax.vision.training_set import TrainingSet

LABELS, UNKNOWN = np.arange(40) % 2, np.full(30, np.nan)
REGIONS = Regions.of(np.arange(30), np.zeros(30), 1, 1)


def described(extractor, pixels, num_on_object):
    bags = np.random.default_rng(0).normal(size=(40, 30, 2))
    bags[1::2, :num_on_object] += 5
    images = [
        TrainingImage(REGIONS, bag, np.array([label == 1]), UNKNOWN, UNKNOWN)
        for bag, label in zip(bags, LABELS, strict=True)
    ]
    return TrainingSet(extractor, pixels, [REGIONS] * 40, images, LABELS, None)


@pytest.mark.parametrize(
    ("usual", "closer", "pixels"), [(10, 20, 100), (0, 10, 400), (1, 6, 400), (0, 0, 100)]
)
def test_the_size_follows_the_regions_on_the_object(usual, closer, pixels):
    chosen, model = working_size.choose(
        described(SiftFeatures(), 100, usual),
        lambda extractor, area: described(extractor, area, closer),
        default_model(progress_bar=False),
    )
    assert chosen.pixels == pixels and model.inference == "laplace"
    assert chosen.extractor.regions_per_image == (100 if pixels == 100 else 200)
