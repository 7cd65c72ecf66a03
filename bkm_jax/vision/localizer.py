"""The second model of a recognizer, which learns how far an object extends."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from bkm_jax.estimator.machine import BayesianKernelMachine
from bkm_jax.io import Bags
from bkm_jax.model.supervision import Constraints
from bkm_jax.vision.defaults import is_combination
from bkm_jax.vision.features import FeatureExtractor
from bkm_jax.vision.growth import PositiveImage, grow
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift_features import HISTOGRAMS, SiftFeatures

# The most images with the object, and the most without, that each class uses. It bounds the time.
_MAX_IMAGES = 128
# Roughly the most regions sampled from the images with the object. It also bounds the time.
_MAX_REGIONS = 8000
# Regions sampled from images without the object, for each region from images with it. More would
# teach the model to doubt every part that the object shares with something else, though the image's
# probability already fades such parts.
_NEGATIVE_RATIO = 0.5
# The most images of each kind for the model that picks the seeds, if it must search for its kernel
# width, which is slow.
_MAX_SEARCH_IMAGES = 48
# Kernel centres of both models. More can follow finer distinctions, and take longer to fit.
_NUM_CENTRES = 128
# The kernel width for SIFT on three detectors, whose histograms have unit length. A search takes a
# far wider kernel, which marks whole scenes. With one detector this does no better than the search.
_COMBINATION_WIDTH = 0.25
# A share of a positive image's regions. A model that marks more is taken to mark the surroundings.
_MAX_OBJECT_SHARE = 0.75
# A left-out log loss, in nats. Descriptors as good as DINOv2's stay under it, given enough images.
_MAX_LOG_LOSS = 0.15
# A probability. With such descriptors the lowest tenth of a positive image's regions are under
# 0.01, unless each descriptor has seen the object from afar.
_MAX_BACKGROUND = 0.1


def needs_growing(classifier: BayesianKernelMachine, extractor: FeatureExtractor | None) -> bool:
    """Return whether a pooled model's region probabilities fail to show an object's extent.

    The model marks all of an image if the surroundings also differ between the classes, as a sky
    does from a room, or if a lone mark on a plain surface tints every descriptor of a transformer.
    It marks too little with the few regions of one or two SIFT detectors, and with other
    descriptors if it has had too few images to learn from.
    """
    posterior = classifier._class_estimators()[0]._posterior
    if posterior.link.share.max() > _MAX_OBJECT_SHARE:
        return True
    if isinstance(extractor, SiftFeatures):
        return not is_combination(extractor)
    if posterior.link.probability_quantile(0.1).max() > _MAX_BACKGROUND:
        return True
    return posterior.left_out.get("log loss", np.inf) > _MAX_LOG_LOSS


class TrainingImage(NamedTuple):
    """One training image's regions and descriptors, and what is known of their labels."""

    regions: Regions
    descriptors: NDArray
    shown: NDArray[np.bool_]
    """(classes with a map,) whether the image shows each."""
    known: NDArray
    """(regions,) 1, 0 or NaN for unknown: whether a region is on the image's object."""
    boxed: NDArray
    """(regions,) as `known`, but with 1 for the unknown regions inside any boxes."""


class Localizer(NamedTuple):
    """Models of which regions lie on the object. Each field has an entry per class with a map."""

    models: list[BayesianKernelMachine]
    shares: NDArray
    """The mean share of an image's regions that were taken for the object."""
    base_rates: NDArray
    """The share of the training images that show the class."""

    @classmethod
    def fit(
        cls,
        classifier: BayesianKernelMachine,
        images: Sequence[TrainingImage],
        extractor: FeatureExtractor | None,
    ) -> "Localizer":
        """Guess each class's regions and learn them, with the kernel of the `classifier`."""
        inherited = "kernel", "kernel_width", "standardize", "random_state"
        template = BayesianKernelMachine(
            Constraints(),
            num_active=_NUM_CENTRES,
            pos_label=1,
            inference="laplace",
            progress_bar=False,
            **{name: getattr(classifier, name) for name in inherited},
        )
        kernel = template.kernel, template.kernel_width, template.standardize
        if is_combination(extractor) and kernel == ("gaussian", "auto", False):
            template.set_params(kernel_width=_COMBINATION_WIDTH)
        # Guesses ignore a region's position, or neighbours would agree most on half of each image.
        appearance = HISTOGRAMS if isinstance(extractor, SiftFeatures) else slice(None)
        shown = np.array([image.shown for image in images])
        fits = [
            _fit_class(template, images, appearance, column) for column in range(shown.shape[1])
        ]
        models, shares = zip(*fits, strict=True)
        return cls(list(models), np.array(shares), shown.mean(axis=0))

    def probabilities(self, bags: Bags, image_proba: NDArray) -> list[NDArray]:
        """Return each bag's region probabilities, faded in images unlikely to show the class.

        `image_proba` is (bags, classes with a map). For an image of probability p, the regions'
        probabilities are multiplied by min(2 p / min(base rate, 1/2), 1).
        """
        fades = np.minimum(2 * image_proba / np.minimum(self.base_rates, 0.5), 1)
        by_model = (model.predict_instance_proba(bags) for model in self.models)
        by_bag = zip(fades, *by_model, strict=True)
        return _squeeze_classes([np.column_stack(columns) * fade for fade, *columns in by_bag])

    def training_probabilities(self, images: Sequence[TrainingImage]) -> list[NDArray]:
        """Return the probabilities of the training images' regions, given the labels.

        A known region keeps its label, and a class that an image does not show gets 0.
        """
        by_image = [np.nan_to_num(image.known)[:, None] * image.shown for image in images]
        for column, model in enumerate(self.models):
            rows = [row for row, image in enumerate(images) if image.shown[column]]
            predictions = model.predict_instance_proba([images[row].descriptors for row in rows])
            for row, predicted in zip(rows, predictions, strict=True):
                np.copyto(by_image[row][:, column], predicted, where=np.isnan(images[row].known))
        return _squeeze_classes(by_image)


def _squeeze_classes(by_image: list[NDArray]) -> list[NDArray]:
    """Drop the last axis of (regions, classes) arrays if only one class has a map."""
    return [values[:, 0] if values.shape[1] == 1 else values for values in by_image]


def _fit_class(
    template: BayesianKernelMachine, images: Sequence[TrainingImage], appearance: slice, column: int
) -> tuple[BayesianKernelMachine, float]:
    """Grow the object of the class in `column`, and fit a model to a sample of the regions.

    Also return the mean share of an image's regions that were taken for the object. Growing sees
    only the `appearance` columns of the descriptors.
    """
    rng = np.random.default_rng(template.random_state)
    shuffled = [images[index] for index in rng.permutation(len(images))]
    positives = [image for image in shuffled if image.shown[column]]
    # A crop has no background to tell the object from, so crops are a last resort.
    positives = [image for image in positives if not np.all(image.known == 1)] or positives
    # Images with masks or boxes are the first to be kept.
    positives = sorted(positives, key=lambda image: np.isnan(image.boxed).all())[:_MAX_IMAGES]
    negatives = [image for image in shuffled if not image.shown[column]][:_MAX_IMAGES]

    guesses = grow(_score_regions(template, positives, negatives, appearance))
    positive_labels = [
        np.where(np.isnan(image.known), guess, image.known)
        for image, guess in zip(positives, guesses, strict=True)
    ]
    all_labels = [*positive_labels, *(np.zeros(image.regions.size) for image in negatives)]
    count = min(sum(map(len, positive_labels)), _MAX_REGIONS)
    quotas = [count / len(positives)] * len(positives)
    quotas += [_NEGATIVE_RATIO * count / len(negatives)] * len(negatives)
    bags, instance_labels = [], []
    for image, labels, quota in zip(positives + negatives, all_labels, quotas, strict=True):
        rows = rng.permutation(len(labels))[: int(np.ceil(quota))]
        # However small the object, one of its regions is in the sample.
        rows = rows if labels[rows].any() else np.union1d(rows, labels.argmax())
        bags.append(image.descriptors[rows])
        instance_labels.append(labels[rows])
    bag_labels = [int(labels.any()) for labels in instance_labels]
    model = copy(template).fit(bags, bag_labels, instance_labels)
    return model, float(np.mean([labels.mean() for labels in positive_labels]))


def _score_regions(
    template: BayesianKernelMachine,
    positives: list[TrainingImage],
    negatives: list[TrainingImage],
    appearance: slice,
) -> list[PositiveImage]:
    """Score the positive images' regions with a model of "at least one region is positive".

    Such a model marks little of the object, but seldom marks the surroundings.
    """
    limit = _MAX_SEARCH_IMAGES if isinstance(template.kernel_width, str) else None
    bags = [image.descriptors for image in positives[:limit] + negatives[:limit]]
    is_positive = np.arange(len(bags)) < len(positives[:limit])
    model = copy(template).fit(bags, is_positive.astype(int))
    predictions = model.predict_instance_proba([image.descriptors for image in positives])
    log_odds = [logit(predicted.clip(1e-9, 1 - 1e-6)) for predicted in predictions]
    return [
        PositiveImage(image.regions, image.descriptors[:, appearance], scores, image.boxed)
        for image, scores in zip(positives, log_odds, strict=True)
    ]
