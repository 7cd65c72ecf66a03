"""The front door for photographs: from images with labels to a classifier and pixel maps."""

from collections.abc import Iterable
from types import NoneType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy.special import expit, logit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from bkm_jax.chains.checkpoint import stored_arguments, stored_model
from bkm_jax.estimator.machine import MODEL_TYPES, BayesianKernelMachine
from bkm_jax.fit.parameters import PAPER, which_model
from bkm_jax.io import Bags
from bkm_jax.model.checks import check_choice
from bkm_jax.model.supervision import Pooled
from bkm_jax.model.types import FilePath
from bkm_jax.posterior.diagnostics import Summary
from bkm_jax.storage.archive import UserCode, user_kernels, write_archive
from bkm_jax.storage.old_checkpoints import recognizer_settings
from bkm_jax.vision import localization, working_size
from bkm_jax.vision import region_labels as annotations
from bkm_jax.vision.boxes import find_boxes
from bkm_jax.vision.crf import CRF
from bkm_jax.vision.defaults import default_crf, default_model, new_extractor
from bkm_jax.vision.described import Described, given_features, image_of, is_described
from bkm_jax.vision.detectors import HarrisLaplace, KadirBrady, LaplacianOfGaussian
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.features import FeatureExtractor, Features
from bkm_jax.vision.images import (
    WORKING_PIXELS,
    ImageSource,
    as_image_list,
    image_shape,
    load_image,
    load_mask,
)
from bkm_jax.vision.localizer import Localizer, TrainingImage, needs_growing
from bkm_jax.vision.overview import REGION_CENTRES, Overview
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift import Sift
from bkm_jax.vision.sift_features import SiftFeatures
from bkm_jax.vision.training_set import TrainingSet, as_bags

_Item = ImageSource | Described


class _ScoredImage(NamedTuple):
    """An image at the working scale, with its regions at that scale and their probabilities."""

    image: NDArray
    regions: Regions
    probabilities: NDArray
    shows_object: bool
    """Whether the image is classed as showing the object."""


class ObjectRecognizer(ClassifierMixin, BaseEstimator):
    """Learn what an object looks like, and where it is, from labels on whole images.

    Each image becomes a bag of regions, which a `BayesianKernelMachine` classifies, and a
    conditional random field spreads the regions' probabilities over the pixels. With SIFT, an
    image's log odds are averaged with a second opinion from a model of whole images. Where the
    regions' probabilities cannot show the object's extent, the object is grown from its most
    telling regions, and a second model of regions learns the result. With more than two classes,
    probabilities and maps gain a last axis over the classes.

    Parameters
    ----------
    features : str or FeatureExtractor
        "harris_laplace", "kadir_brady" or "log" for SIFT on that detector's regions, "combo" for
        all three, "dinov2", "dinov2-base" or "dinov2-large" for dense transformer features, or an
        extractor such as `SiftFeatures`. With "precomputed", every method takes each image as
        ``(image, regions, descriptors)``.
    model : BayesianKernelMachine, optional
        A configured model, which is cloned. By default `default_model(features)`.
    inference : {"auto", "gibbs", "laplace"}, optional
        Overrides the model's `inference`. "laplace" runs no chains.
    crf : CRF, optional
        The settings of `localize`. By default they are chosen to suit the features.
    working_pixels : int, None or "auto"
        The area that every image is resized to. None leaves images at their own sizes. "auto" is
        the area of 320 × 240; or, for features given by name, four times that if the object
        proves too small.
    pos_label : optional
        The label of the images that show the object, where the labels' names leave it unclear.
    cache_dir : path, optional
        A folder in which to keep extracted features between runs.
    n_jobs : int or None
        The number of threads that extract features; -1 is one a core.
    random_state : int, optional
        Overrides the model's seed.
    progress_bar : bool
        Whether to show the progress of extraction, and of the default model.

    Attributes
    ----------
    classes_, pos_label_
        The sorted labels and, with two classes, the label of the images that show the object.
    model_, features_, crf_
        The fitted model, the fitted extractor, and the CRF that `localize` uses.
    working_pixels_
        The area that was given or chosen.
    localizer_
        The second model, or None if `model_` gives the regions' probabilities. Its `shares` say
        how much of an image the object was found to cover, for each class with a map.
    regions_ : list of Regions
        The regions of each training image, in its own pixels.
    instance_proba_ : list of ndarray
        The probability that each training region lies on the object, given the labels.
    inclusion_proba_ : list of ndarray
        How much each training region serves as a prototype.
    """

    _overview: Overview | None = None

    def __init__(
        self,
        features: str | FeatureExtractor = "combo",
        *,
        model: BayesianKernelMachine | None = None,
        inference: str | None = None,
        crf: CRF | None = None,
        working_pixels: int | str | None = "auto",
        pos_label: Any = None,
        cache_dir: FilePath | None = None,
        n_jobs: int | None = -1,
        random_state: int | None = None,
        progress_bar: bool = True,
    ) -> None:
        self.features = features
        self.model = model
        self.inference = inference
        self.crf = crf
        self.working_pixels = working_pixels
        self.pos_label = pos_label
        self.cache_dir = cache_dir
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.progress_bar = progress_bar

    def fit(
        self,
        images: Iterable[_Item],
        labels: ArrayLike,
        masks: Iterable[ImageSource | None] | None = None,
        all_object: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        boxes: Iterable[ArrayLike | None] | None = None,
        checkpoint: FilePath | None = None,
    ) -> Self:
        """Learn from images that do and do not show the object.

        Parameters
        ----------
        images : sequence of paths, PIL images or arrays
        labels : array of shape (images,)
            0 and 1, -1 and 1, booleans or strings; or one of several classes an image.
        masks : sequence, optional
            For each image a mask, non-zero on the object of its class, or None. A mask fixes the
            labels of its image's regions, and guides how far the object is grown in the others.
        all_object : array of bool, optional
            True for an image cropped to the object, all of whose regions are then positive.
        groups : array, optional
            Images that belong together, such as frames of one film, are held out together when
            the model tunes itself.
        boxes : sequence, optional
            For each image the rows of x0, y0, x1, y1 around all its objects, or None. Regions
            outside them are background, and they guide the growing as masks do.
        checkpoint : path, optional
            A folder from which an interrupted fit goes on, as for `BayesianKernelMachine.fit`.
        """
        items = as_image_list(images)
        labels = np.asarray(annotations.check_per_image("labels", labels, len(items)))
        model = self._new_model()
        resumed_settings, placed = recognizer_settings(stored_arguments(checkpoint), model)
        model.set_params(**resumed_settings)
        model_name = which_model(model.get_params(), {}, stored_model(checkpoint))
        extractor = new_extractor(self.features, placed)
        wants_overview = model.supervision == "auto" and isinstance(extractor, SiftFeatures)
        if wants_overview and model_name == PAPER and not (model.num_active or model.prior):
            model.set_params(num_active=REGION_CENTRES)
        if not isinstance(self.crf, CRF | None):
            raise TypeError(f"crf must be a CRF, such as CRF(), or None; got {self.crf!r}.")
        shown = annotations.classes_shown(labels, model.pos_label)
        positive = shown.sum(axis=1) > 0
        mask_list = annotations.check_masks(masks, len(items))
        box_list = annotations.check_boxes(boxes, positive)
        is_all_object = annotations.check_all_object(all_object, positive)
        if groups is not None:
            groups = np.asarray(annotations.check_per_image("groups", groups, len(items)))

        def prepare(extractor: FeatureExtractor | None, pixels: int | None) -> TrainingSet:
            """Fit the extractor, and describe and label the images' regions at one working size."""
            regions, bags = zip(*self._describe(extractor, pixels, items, fit=True), strict=True)
            sources = list(map(image_of, items))
            known = annotations.region_labels(sources, regions, positive, mask_list, is_all_object)
            known, boxed = annotations.with_boxes(known, regions, box_list)
            used = annotations.images_with_regions(regions, labels, positive)
            kept = [TrainingImage(regions[i], bags[i], shown[i], known[i], boxed[i]) for i in used]
            kept_groups = None if groups is None else np.asarray(groups)[used]
            return TrainingSet(extractor, pixels, list(regions), kept, labels[used], kept_groups)

        pixels: Any = WORKING_PIXELS if self.working_pixels == "auto" else self.working_pixels
        training = prepare(extractor, pixels)
        trial = localizer = overview = None
        is_named = isinstance(self.features, str) and extractor is not None
        if self.working_pixels == "auto" and is_named and model_name != PAPER:
            training, trial = working_size.choose(training, prepare, model)
        try:
            if trial is not None and model.inference == "laplace":
                # The trial that chose the working size is already the fit that was asked for.
                model = trial.set_params(**model.get_params())
            else:
                training.fit_model(model, checkpoint)
            may_grow = model.supervision == "auto" and any(
                np.isnan(image.known).any() for image in training.images
            )
            if may_grow and (
                model_name == PAPER or any(map(len, box_list)) or needs_growing(model, extractor)
            ):
                localizer = Localizer.fit(model, training.images, training.extractor)
            if wants_overview:
                bags = [image.descriptors for image in training.images]
                overview = Overview.fit(model, bags, training.labels, training.groups)
        finally:
            # After Ctrl-C the model keeps the draws so far, so the recognizer is usable too.
            if hasattr(model, "instance_proba_"):
                self._set_fitted(model, training, localizer, overview)
        return self

    def _set_fitted(
        self,
        model: BayesianKernelMachine,
        training: TrainingSet,
        localizer: Localizer | None,
        overview: Overview | None,
    ) -> None:
        self.model_ = model
        self.localizer_ = localizer
        self.features_ = training.extractor
        self._overview = overview
        self.crf_ = self._initial_crf()
        self.classes_ = model.classes_
        self.regions_ = training.regions
        self.working_pixels_ = training.pixels
        if localizer is None:
            probabilities = model.instance_proba_
        else:
            probabilities = localizer.training_probabilities(training.images)
        # Splitting anew gives an empty array to each image that was left out for having no regions.
        ends = np.cumsum([regions.size for regions in self.regions_])[:-1]
        self.instance_proba_ = np.split(np.concatenate(probabilities), ends)
        self.inclusion_proba_ = np.split(_inclusion_proba(model), ends)

    @property
    def pos_label_(self) -> Any:
        """The label of the images that show the object, if there are two classes."""
        return self.model_.pos_label_

    def summary(self) -> Summary:
        """Return the model's settings and diagnostics, as `BayesianKernelMachine.summary` does."""
        check_is_fitted(self)
        return self.model_.summary()

    def save(self, path: FilePath) -> None:
        """Write the fitted recognizer to one file, for `bkm_jax.load`."""
        check_is_fitted(self)
        outside = user_kernels(self.model_.kernel, getattr(self.model, "kernel", None))
        for extractor in self.features, self.features_:
            if type(extractor) not in (str, NoneType, *RECOGNIZER_TYPES.values()):
                description = f"fitted extractor {type(extractor).__name__}"
                outside[id(extractor)] = UserCode("features", description)
        write_archive(path, "recognizer", self, RECOGNIZER_TYPES, outside)

    def fit_crf(self, images: Iterable[_Item], masks: Iterable[ImageSource | None]) -> Self:
        """Learn the weights of `crf_` from a few masks, after `fit`; None skips an image.

        Use masks that `fit` was not given, or the CRF will trust the regions too much. With
        several classes, a mask is taken to show its image's most probable class.
        """
        check_is_fitted(self)
        items = as_image_list(images)
        examples = []
        for source, mask in zip(items, annotations.check_masks(masks, len(items)), strict=True):
            if mask is not None:
                image, regions, probabilities, _ = self._score_image(source, None, one_class=True)
                examples.append((image, regions, probabilities, load_mask(mask, image.shape)))
        self.crf_ = localization.fit_crf(examples, self._initial_crf())
        return self

    def predict(self, images: Iterable[_Item]) -> NDArray:
        """Return each image's label."""
        probabilities = self.predict_proba(images)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_proba(self, images: Iterable[_Item]) -> NDArray:
        """Return the probability of each class, (images, classes), in the order of `classes_`."""
        return self._image_proba(self._extract(images))

    def decision_function(self, images: Iterable[_Item]) -> NDArray:
        """Return each image's log odds of ``classes_[1]``, or of each class if there are more."""
        return self._log_odds(self._extract(images))

    def predict_interval(self, images: Iterable[_Item], level: float = 0.9) -> NDArray:
        """Return a credible interval for each image's probability, from the model of regions.

        With SIFT, the model of whole images shifts the interval along with the probability, but
        adds no uncertainty to it.
        """
        bags = self._extract(images)
        ends = self.model_.predict_interval(bags, level)
        if self._overview is None:
            return ends
        model_log_odds = self.model_.decision_function(bags)
        probabilities = self._image_proba(bags)
        if model_log_odds.ndim == 1:
            probabilities = probabilities[:, 1]
        shift = logit(probabilities.clip(1e-15, 1 - 1e-15)) - model_log_odds
        return expit(logit(ends) + shift[..., None])

    def novelty(self, images: Iterable[_Item]) -> NDArray:
        """Return, for each image, the share of the training images that are less strange."""
        bags = self._extract(images)
        return self.model_.novelty(bags)

    def predict_regions(self, images: Iterable[_Item]) -> list[tuple[Regions, NDArray]]:
        """Return each image's regions, in its own pixels, and the probability of the object."""
        regions, bags = self._regions_and_bags(images)
        return list(zip(regions, self._region_proba(bags), strict=True))

    def localize(
        self, image: _Item, crf: bool | CRF = True, *, label: Any = None
    ) -> NDArray[np.float32]:
        """Return the probability that each pixel shows the object, at the image's own size.

        With ``crf=False`` a pixel takes the highest probability of the regions that cover it,
        or 0 if none does. A `CRF` is used in place of `crf_`. Several classes give maps of
        shape (height, width, classes), or only the map of the class `label`.
        """
        scored = self._score_image(image, label, one_class=label is not None)
        return self._pixel_map(image, crf, scored)

    def detect(
        self, image: _Item, threshold: float = 0.5, *, crf: bool | CRF = True, label: Any = None
    ) -> NDArray[np.float64]:
        """Return a row of x0, y0, x1, y1 and score for each object found, best first.

        The objects are the parts of `localize`'s map that reach `threshold`: see `find_boxes`. With
        several classes the map is that of `label`, by default the image's most probable class. An
        image that `predict` puts in another class has no boxes.
        """
        scored = self._score_image(image, label, one_class=True)
        boxes = find_boxes(self._pixel_map(image, crf, scored), threshold)
        return boxes if scored.shows_object else boxes[:0]

    def _initial_crf(self) -> CRF:
        """Return the user's CRF or the default for the features, before any `fit_crf`."""
        is_whole = self.localizer_ is not None or isinstance(self.model_.supervision_, Pooled)
        return self.crf or default_crf(self.features_, is_whole)

    def _pixel_map(self, item: _Item, crf: bool | CRF, scored: _ScoredImage) -> NDArray[np.float32]:
        """Localise at the working scale, and resize the map to the size of the image `item`."""
        settings = crf if isinstance(crf, CRF) else (self.crf_ if crf else None)
        small = localization.localize(scored.image, scored.regions, scored.probabilities, settings)
        shape = image_shape(image_of(item))
        layers = [
            np.asarray(Image.fromarray(layer).resize(shape[::-1], Image.Resampling.BILINEAR))
            for layer in np.moveaxis(np.atleast_3d(small), 2, 0)
        ]
        return np.dstack(layers).reshape(shape + small.shape[2:]).clip(0, 1)

    def _new_model(self) -> BayesianKernelMachine:
        """Return an unfitted model, with the recognizer's overrides applied."""
        if self.model is None:
            model = default_model(self.features, progress_bar=self.progress_bar)
        elif isinstance(self.model, BayesianKernelMachine):
            model = clone(self.model)
        else:
            raise TypeError(f"model must be a BayesianKernelMachine or None, got {self.model!r}.")
        names = "inference", "pos_label", "random_state"
        overrides = {name: getattr(self, name) for name in names}
        return model.set_params(**{k: v for k, v in overrides.items() if v is not None})

    def _describe(
        self,
        extractor: FeatureExtractor | None,
        pixels: int | None,
        items: list[Any],
        fit: bool = False,
    ) -> list[Features]:
        """Return each image's regions and descriptors. With `fit`, fit the extractor first."""
        if extractor is None:
            return given_features(items)
        if any(map(is_described, items)):
            raise ValueError(
                "Descriptors came with the images, but this recognizer makes its own. Give the "
                "images alone, or fit one with features='precomputed'."
            )
        extraction = Extraction(pixels, self.cache_dir, self.n_jobs, self.progress_bar)
        return (extraction.fit_extract if fit else extraction.extract)(extractor, items)

    def _regions_and_bags(self, images: Iterable[_Item]) -> tuple[list[Regions], Bags]:
        check_is_fitted(self)
        features = self._describe(self.features_, self.working_pixels_, as_image_list(images))
        return [regions for regions, _ in features], as_bags(features)

    def _extract(self, images: Iterable[_Item]) -> Bags:
        """Return the images as bags of descriptors."""
        return self._regions_and_bags(images)[1]

    def _log_odds(self, bags: Bags) -> NDArray:
        log_odds = self.model_.decision_function(bags)
        return log_odds if self._overview is None else self._overview.averaged_with(log_odds, bags)

    def _image_proba(self, bags: Bags) -> NDArray:
        scores = self._log_odds(bags)
        probabilities = expit(np.column_stack([-scores, scores]) if scores.ndim == 1 else scores)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _region_proba(self, bags: Bags) -> list[NDArray]:
        if self.localizer_ is None:
            return self.model_.predict_instance_proba(bags)
        image_proba = self._image_proba(bags)
        if len(self.localizer_.models) == 1:
            image_proba = image_proba[:, self.classes_ == self.pos_label_]
        return self.localizer_.probabilities(bags, image_proba)

    def _score_image(self, item: _Item, label: Any, one_class: bool) -> _ScoredImage:
        """Describe and classify one image and its regions.

        With several classes, `one_class` keeps only the probabilities of `label`, or of the most
        probable class if that is None.
        """
        [regions], bags = self._regions_and_bags([item])
        classes = self.classes_.tolist()
        likeliest = classes[self._image_proba(bags).argmax()]
        [probabilities] = self._region_proba(bags)
        if probabilities.ndim == 1 and label not in (None, self.pos_label_):
            raise ValueError(f"Of two classes only {self.pos_label_!r} has a map. Drop label.")
        if probabilities.ndim == 2 and one_class:
            label = likeliest if label is None else label
            check_choice("label", label, classes)
            probabilities = probabilities[:, classes.index(label)]
        is_shown = likeliest == (label if len(classes) > 2 else self.pos_label_)
        source = image_of(item)
        image = load_image(source, self.working_pixels_)
        regions = regions.rescale(image_shape(source), image.shape)
        return _ScoredImage(image, regions, probabilities, is_shown)


RECOGNIZER_TYPES = MODEL_TYPES | {
    "CRF": CRF,
    "DinoV2": DinoV2,
    "HarrisLaplace": HarrisLaplace,
    "KadirBrady": KadirBrady,
    "LaplacianOfGaussian": LaplacianOfGaussian,
    "Localizer": Localizer,
    "ObjectRecognizer": ObjectRecognizer,
    "Overview": Overview,
    "Regions": Regions,
    "Sift": Sift,
    "SiftFeatures": SiftFeatures,
}


def _inclusion_proba(model: BayesianKernelMachine) -> NDArray:
    """Return the model's `inclusion_proba_`, with a column per class if each has an estimator."""
    if not hasattr(model, "estimators_"):
        return model.inclusion_proba_
    return np.column_stack([estimator.inclusion_proba_ for estimator in model.estimators_])
