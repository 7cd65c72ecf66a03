"""The second model of a recognizer, which learns how far an object extends."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.model.supervision import Constraints
from bkm_jax.vision.defaults import is_combination
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.growth import Example, grow
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift_features import HISTOGRAMS, SiftFeatures

# An object is grown in at most so many images, and learned from about so many regions of them.
_MOST_IMAGES, _MOST_REGIONS = 128, 8000
# For each of those, so many regions of other images. More would teach the model to doubt every
# part that the object shares with something else, and the image's own probability sees to that.
_OTHERS = 0.5
# A search for its seeds' model sees so many images with it, and as many without.
_SEARCHED_IMAGES, _CENTRES = 48, 128
# Left to search, the combination's models take a far wider kernel, which marks whole scenes.
# With one detector this width does no better than the search.
_COMBINATION_WIDTH = 0.25
# No object is taken to cover more than this share of its images.
_EVERYTHING = 0.75
# Descriptors as good as DINOv2's have a left-out log loss under this, given enough images.
_UNSETTLED = 0.15


def needs_growing(classifier: BayesianKernelMachine, extractor: FeatureExtractor | None) -> bool:
    """Say whether a pooled model's own probabilities are unfit to show how far an object extends.

    It takes all of an image for the object where the surroundings differ from the other images
    too, as a sky does from a room. It marks too little with the few regions of one detector, and
    with descriptors that are telling but that too few images have taught it.
    """
    posterior = classifier._members()[0]._posterior
    if posterior.link.share.max() > _EVERYTHING:
        return True
    if isinstance(extractor, SiftFeatures):
        return not is_combination(extractor)
    return posterior.left_out.get("log loss", np.inf) > _UNSETTLED


class Lesson(NamedTuple):
    """What is known of one training image."""

    regions: Regions
    descriptors: NDArray
    shown: NDArray[np.bool_]
    """Whether it shows each class that has a map."""
    known: NDArray
    """(regions,) 1, 0 or NaN: whether a region is on the object of the image's own class."""
    boxed: NDArray
    """The same, but with 1 throughout any boxes."""


class Localizer(NamedTuple):
    """For each class that has a map: its model of regions, and the figures that go with it."""

    models: list[BayesianKernelMachine]
    shares: NDArray
    """The mean share of an image's regions that were taken for the object."""
    base_rates: NDArray
    """The share of the training images that show it."""

    @classmethod
    def fit(
        cls,
        classifier: BayesianKernelMachine,
        lessons: Sequence[Lesson],
        extractor: FeatureExtractor | None,
    ) -> "Localizer":
        """Guess each class's regions and learn them, with the kernel of the `classifier`."""
        kept = "kernel", "kernel_width", "standardize", "random_state"
        template = BayesianKernelMachine(
            Constraints(),
            num_active=_CENTRES,
            pos_label=1,
            inference="laplace",
            progress_bar=False,
            **{name: getattr(classifier, name) for name in kept},
        )
        kernel = template.kernel, template.kernel_width, template.standardize
        if is_combination(extractor) and kernel == ("gaussian", "auto", False):
            template.set_params(kernel_width=_COMBINATION_WIDTH)
        # Guesses ignore a region's position, or neighbours would agree most on half of each image.
        looks = HISTOGRAMS if isinstance(extractor, SiftFeatures) else slice(None)
        shown = np.array([one.shown for one in lessons])
        fits = [_fit_class(template, lessons, looks, at) for at in range(shown.shape[1])]
        models, shares = zip(*fits, strict=True)
        return cls(list(models), np.array(shares), shown.mean(axis=0))

    def probabilities(self, bags: Sequence[NDArray], chances: NDArray) -> list[NDArray]:
        """Return those of each bag's regions, faded where its `chances` of a class are low."""
        fades = np.minimum(2 * chances / np.minimum(self.base_rates, 0.5), 1)
        by_model = (one.predict_instance_proba(bags) for one in self.models)
        by_bag = zip(fades, *by_model, strict=True)
        return _plain([np.column_stack(own) * fade for fade, *own in by_bag])

    def given_labels(self, lessons: Sequence[Lesson]) -> list[NDArray]:
        """Return those of training images' regions, whose classes and some labels are known."""
        found = [np.nan_to_num(one.known)[:, None] * one.shown for one in lessons]
        for column, model in enumerate(self.models):
            rows = [row for row, one in enumerate(lessons) if one.shown[column]]
            chances = model.predict_instance_proba([lessons[row].descriptors for row in rows])
            for row, own in zip(rows, chances, strict=True):
                np.copyto(found[row][:, column], own, where=np.isnan(lessons[row].known))
        return _plain(found)


def _plain(by_class: list[NDArray]) -> list[NDArray]:
    """Drop the axis of classes if only one has a map."""
    return [one[:, 0] if one.shape[1] == 1 else one for one in by_class]


def _fit_class(
    template: BayesianKernelMachine, lessons: Sequence[Lesson], looks: slice, column: int
) -> tuple[BayesianKernelMachine, float]:
    rng = np.random.default_rng(template.random_state)
    shuffled = [lessons[index] for index in rng.permutation(len(lessons))]
    own = [one for one in shuffled if one.shown[column]]
    # A crop has no background to tell the object from. Masks and boxes are the first to be kept.
    own = [one for one in own if not np.all(one.known == 1)] or own
    own = sorted(own, key=lambda one: np.isnan(one.boxed).all())[:_MOST_IMAGES]
    others = [one for one in shuffled if not one.shown[column]][:_MOST_IMAGES]

    guesses = grow(_seeded(template, own, others, looks))
    labels = [np.where(np.isnan(a.known), b, a.known) for a, b in zip(own, guesses, strict=True)]
    count = min(sum(map(len, labels)), _MOST_REGIONS)
    quotas = [count / len(own)] * len(own) + [_OTHERS * count / len(others)] * len(others)
    bags, known = [], []
    everything = [*labels, *(np.zeros(one.regions.size) for one in others)]
    for one, given, quota in zip(own + others, everything, quotas, strict=True):
        rows = rng.permutation(len(given))[: int(np.ceil(quota))]
        # However small the object, it is in the sample.
        rows = rows if given[rows].any() else np.union1d(rows, given.argmax())
        bags.append(one.descriptors[rows])
        known.append(given[rows])
    model = copy(template).fit(bags, [int(one.any()) for one in known], known)
    return model, float(np.mean([one.mean() for one in labels]))


def _seeded(
    template: BayesianKernelMachine, own: list[Lesson], others: list[Lesson], looks: slice
) -> list[Example]:
    """Score the regions under "at least one", which marks little, but seldom the surroundings."""
    count = _SEARCHED_IMAGES if isinstance(template.kernel_width, str) else None
    positives, negatives = own[:count], others[:count]
    bags = [one.descriptors for one in positives + negatives]
    model = copy(template).fit(bags, 1 * (np.arange(len(bags)) < len(positives)))
    chances = model.predict_instance_proba([one.descriptors for one in own])
    return [
        Example(one.regions, one.descriptors[:, looks], logit(p.clip(1e-9, 1 - 1e-6)), one.boxed)
        for one, p in zip(own, chances, strict=True)
    ]
