"""The front door for photographs: from images with labels to a classifier and pixel maps."""

import os
from collections.abc import Iterable
from types import NoneType
from typing import Any, Self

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
from bkm_jax.posterior.diagnostics import Summary
from bkm_jax.storage.archive import Outside, own_kernels, write_archive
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
from bkm_jax.vision.localizer import Lesson, Localizer, needs_growing
from bkm_jax.vision.material import Material, as_bags
from bkm_jax.vision.overview import REGION_CENTRES, Overview
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift import Sift
from bkm_jax.vision.sift_features import SiftFeatures

_Item = ImageSource | Described


class ObjectRecognizer(ClassifierMixin, BaseEstimator):
    """Learn what an object looks like, and where it is, from labels on whole images.

    Each image becomes a bag of regions, which a `BayesianKernelMachine` classifies, and a
    conditional random field spreads the regions' probabilities over the pixels. With SIFT, a model
    of whole images has an equal say in their labels. Where the model's own probabilities cannot
    show the object's extent, it is grown from its most telling regions, and a second model learns
    that. With more than two classes, each has its own probabilities and map, on a last axis.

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
        In place of the model's own. "laplace" runs no chains.
    crf : CRF, optional
        The settings of `localize`, in place of those that suit the features.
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
        The sampler's seed, in place of the model's own.
    progress_bar : bool
        Whether to show the progress of extraction, and of the default model.

    Attributes
    ----------
    classes_, pos_label_
        The labels, sorted; and of two, that of the images with the object.
    model_, features_, crf_
        The fitted model, the fitted extractor, and the field that `localize` uses.
    working_pixels_
        The area that was given or chosen.
    localizer_
        The second model, or None if `model_` gives the regions' probabilities. Its `shares` say
        how much of an image the object was found to cover, for each class with a map.
    regions_ : list of Regions
        The regions of each training image, in its own pixels.
    instance_proba_ : list of ndarray
        The probability that each of those regions lies on the object, given the labels.
    inclusion_proba_ : list of ndarray
        How much each of them serves as a prototype.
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
        cache_dir: str | os.PathLike | None = None,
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
        checkpoint: str | os.PathLike | None = None,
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
        resumed, placed = recognizer_settings(stored_arguments(checkpoint), model)
        model_name = which_model(
            model.set_params(**resumed).get_params(), {}, stored_model(checkpoint)
        )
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
        flags = annotations.check_all_object(all_object, positive)
        if groups is not None:
            groups = np.asarray(annotations.check_per_image("groups", groups, len(items)))

        def prepare(extractor: FeatureExtractor | None, pixels: int | None) -> Material:
            regions, bags = zip(*self._describe(extractor, pixels, items, fit=True), strict=True)
            sources = list(map(image_of, items))
            known = annotations.region_labels(sources, regions, positive, mask_list, flags)
            known, boxed = annotations.with_boxes(known, regions, box_list)
            used = annotations.images_with_regions(regions, labels, positive)
            lessons = [Lesson(regions[i], bags[i], shown[i], known[i], boxed[i]) for i in used]
            own_groups = None if groups is None else np.asarray(groups)[used]
            return Material(extractor, pixels, list(regions), lessons, labels[used], own_groups)

        pixels: Any = WORKING_PIXELS if self.working_pixels == "auto" else self.working_pixels
        material, trial = prepare(extractor, pixels), None
        is_named = isinstance(self.features, str) and extractor is not None
        if self.working_pixels == "auto" and is_named and model_name != PAPER:
            material, trial = working_size.choose(material, prepare, model)
        lessons, localizer, overview = material.lessons, None, None
        try:
            if trial is not None and model.inference == "laplace":
                model = trial.set_params(**model.get_params())
            else:
                material.teach(model, checkpoint)
            is_open = model.supervision == "auto" and any(np.isnan(a.known).any() for a in lessons)
            if is_open and (
                model_name == PAPER or any(map(len, box_list)) or needs_growing(model, extractor)
            ):
                localizer = Localizer.fit(model, lessons, material.extractor)
            if wants_overview:
                bags = [one.descriptors for one in lessons]
                overview = Overview.fit(model, bags, material.labels, material.groups)
        finally:
            # After Ctrl-C the model has the draws so far, and so should we.
            if hasattr(model, "instance_proba_"):
                self.model_, self.localizer_, self.features_ = model, localizer, material.extractor
                self._overview, self.crf_ = overview, self._first_crf()
                self.classes_, self.regions_ = model.classes_, material.regions
                self.working_pixels_ = material.pixels
                chances = localizer.given_labels(lessons) if localizer else model.instance_proba_
                ends = np.cumsum([found.size for found in self.regions_])[:-1]
                self.instance_proba_ = np.split(np.concatenate(chances), ends)
                self.inclusion_proba_ = np.split(_inclusion(model), ends)
        return self

    @property
    def pos_label_(self) -> Any:
        return self.model_.pos_label_

    def summary(self) -> Summary:
        """Return the model's settings and diagnostics, as `BayesianKernelMachine.summary` does."""
        check_is_fitted(self)
        return self.model_.summary()

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted recognizer to one file, for `bkm_jax.load`."""
        check_is_fitted(self)
        outside = own_kernels(self.model_.kernel, getattr(self.model, "kernel", None))
        for extractor in self.features, self.features_:
            if type(extractor) not in (str, NoneType, *RECOGNIZER_TYPES.values()):
                description = f"fitted extractor {type(extractor).__name__}"
                outside[id(extractor)] = Outside("features", description)
        write_archive(path, "recognizer", self, RECOGNIZER_TYPES, outside)

    def fit_crf(self, images: Iterable[_Item], masks: Iterable[ImageSource | None]) -> Self:
        """Learn the weights of `crf_` from a few masks, after `fit`; None skips an image.

        Use masks that `fit` was not given, or the field will trust the regions too much. With
        several classes, a mask is taken to show its image's most probable one.
        """
        check_is_fitted(self)
        items, examples = as_image_list(images), []
        for source, mask in zip(items, annotations.check_masks(masks, len(items)), strict=True):
            if mask is not None:
                image, regions, probabilities, _ = self._evidence(source, None, of_one=True)
                examples.append((image, regions, probabilities, load_mask(mask, image.shape)))
        self.crf_ = localization.fit_crf(examples, self._first_crf())
        return self

    def predict(self, images: Iterable[_Item]) -> NDArray:
        """Return each image's label."""
        chances = self.predict_proba(images)
        return self.classes_[chances.argmax(axis=1)]

    def predict_proba(self, images: Iterable[_Item]) -> NDArray:
        """Return the probability of each class, (images, classes), in the order of `classes_`."""
        return self._chances(self._extract(images))

    def decision_function(self, images: Iterable[_Item]) -> NDArray:
        """Return one score an image, higher for ``classes_[1]``; or one for each of several."""
        return self._log_odds(self._extract(images))

    def predict_interval(self, images: Iterable[_Item], level: float = 0.9) -> NDArray:
        """Return a credible interval for each image's probability, as the model's own method does.

        Any overview moves the interval with the probability, and adds no doubt of its own.
        """
        bags = self._extract(images)
        ends = self.model_.predict_interval(bags, level)
        if self._overview is None:
            return ends
        own, shown = self.model_.decision_function(bags), self._chances(bags)
        shift = logit((shown[:, 1] if own.ndim == 1 else shown).clip(1e-15, 1 - 1e-15)) - own
        return expit(logit(ends) + shift[..., None])

    def novelty(self, images: Iterable[_Item]) -> NDArray:
        """Return, for each image, the share of the training images that are less strange."""
        bags = self._extract(images)
        return self.model_.novelty(bags)

    def predict_regions(self, images: Iterable[_Item]) -> list[tuple[Regions, NDArray]]:
        """Return each image's regions, in its own pixels, and the probability of the object."""
        regions, bags = self._regions_and_bags(images)
        return list(zip(regions, self._of_regions(bags), strict=True))

    def localize(
        self, image: _Item, crf: bool | CRF = True, *, label: Any = None
    ) -> NDArray[np.float32]:
        """Return the probability that each pixel shows the object, at the image's own size.

        With ``crf=False`` a pixel takes the highest probability of the regions that cover it,
        or 0 if none does. A `CRF` is used in place of `crf_`. Several classes give maps of
        shape (height, width, classes), or the one of `label`.
        """
        return self._map(image, crf, self._evidence(image, label, of_one=label is not None)[:3])

    def detect(
        self, image: _Item, threshold: float = 0.5, *, crf: bool | CRF = True, label: Any = None
    ) -> NDArray[np.float64]:
        """Return a row of x0, y0, x1, y1 and score for each object found, best first.

        They are the parts of `localize`'s map that reach `threshold`: see `find_boxes`. Of
        several classes they are those of `label`, by default the image's most probable. An image
        that `predict` puts in another class has none.
        """
        found = self._evidence(image, label, of_one=True)
        boxes = find_boxes(self._map(image, crf, found[:3]), threshold)
        return boxes if found[3] else boxes[:0]

    def _first_crf(self) -> CRF:
        is_whole = self.localizer_ is not None or isinstance(self.model_.supervision_, Pooled)
        return self.crf or default_crf(self.features_, is_whole)

    def _map(
        self, item: _Item, crf: bool | CRF, evidence: tuple[NDArray, Regions, NDArray]
    ) -> NDArray[np.float32]:
        field = crf if isinstance(crf, CRF) else self.crf_ if crf else None
        small, shape = localization.localize(*evidence, crf=field), image_shape(image_of(item))
        layers = map(Image.fromarray, np.moveaxis(np.atleast_3d(small), 2, 0))
        enlarged = [one.resize(shape[::-1], Image.Resampling.BILINEAR) for one in layers]
        return (
            np.dstack(list(map(np.asarray, enlarged))).reshape(shape + small.shape[2:]).clip(0, 1)
        )

    def _new_model(self) -> BayesianKernelMachine:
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
        found = self._describe(self.features_, self.working_pixels_, as_image_list(images))
        return [regions for regions, _ in found], as_bags(found)

    def _extract(self, images: Iterable[_Item]) -> Bags:
        return self._regions_and_bags(images)[1]

    def _log_odds(self, bags: Any) -> NDArray:
        own = self.model_.decision_function(bags)
        return own if self._overview is None else self._overview.averaged_with(own, bags)

    def _chances(self, bags: Any) -> NDArray:
        scores = self._log_odds(bags)
        chances = expit(np.column_stack([-scores, scores]) if scores.ndim == 1 else scores)
        return chances / chances.sum(axis=1, keepdims=True)

    def _of_regions(self, bags: Any) -> list[NDArray]:
        if self.localizer_ is None:
            return self.model_.predict_instance_proba(bags)
        chances = self._chances(bags)
        if len(self.localizer_.models) == 1:
            chances = chances[:, self.classes_ == self.pos_label_]
        return self.localizer_.probabilities(bags, chances)

    def _evidence(
        self, item: _Item, label: Any, of_one: bool
    ) -> tuple[NDArray, Regions, NDArray, bool]:
        """Return the image at the working scale, its regions there, and their probabilities.

        Last comes whether it is classed as showing the object.
        """
        [regions], bags = self._regions_and_bags([item])
        classes = self.classes_.tolist()
        likeliest = classes[self._chances(bags).argmax()]
        [probabilities] = self._of_regions(bags)
        if probabilities.ndim == 1 and label not in (None, self.pos_label_):
            raise ValueError(f"Of two classes only {self.pos_label_!r} has a map. Drop label.")
        if probabilities.ndim == 2 and of_one:
            label = likeliest if label is None else label
            check_choice("label", label, classes)
            probabilities = probabilities[:, classes.index(label)]
        is_shown = likeliest == (label if len(classes) > 2 else self.pos_label_)
        image = load_image(source := image_of(item), self.working_pixels_)
        return image, regions.rescale(image_shape(source), image.shape), probabilities, is_shown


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


def _inclusion(model: BayesianKernelMachine) -> NDArray:
    if not hasattr(model, "estimators_"):
        return model.inclusion_proba_
    return np.column_stack([one.inclusion_proba_ for one in model.estimators_])
