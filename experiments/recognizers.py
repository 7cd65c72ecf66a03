"""Trains and scores a recognizer on an image task. The tables and figures share these runs."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bkm_jax import BayesianKernelMachine
from bkm_jax.vision import CRF, DinoV2, ObjectRecognizer, SiftFeatures
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.images import load_mask
from bkm_jax.vision.metrics import PixelROC, corloc, equal_error_accuracy, pixel_roc
from bkm_jax.vision.sift_features import DETECTORS
from experiments.image_tasks import Split, read_split, true_boxes
from experiments.peers.translation import TranslationModel
from experiments.runner import Runner

#: Ways to localise. The last learns the default's weights from a few training masks.
FIELDS = "regions alone", "paper's CRF", "default CRF", "learned CRF"

# Under the paper's prior K soon falls far below 200, so a larger pool would only cost time.
_PAPER_POOL = 192
_QUICK_IMAGES = 4
_ROC_POINTS = 500
_CRF_MASKS = 10
_TIMED_IMAGES = 30


def paper_model(runner: Runner, num_sweeps: int = 300, **changes: Any) -> BayesianKernelMachine:
    """Return the model of §6.1 with n₊ = 15."""
    settings = runner.chain(num_sweeps) | {"pool_size": _PAPER_POOL, "progress_bar": False}
    return BayesianKernelMachine.paper(**settings | changes)


def paper_features(runner: Runner, detector: str) -> SiftFeatures:
    """Return plain SIFT on 100 regions an image for each detector; quickly, 100 in all."""
    count = 100 // len(DETECTORS[detector]) if runner.quick else 100
    return SiftFeatures(DETECTORS[detector], regions_per_image=count, root=False)


def our_features(runner: Runner, method: str) -> SiftFeatures | DinoV2:
    """Return what "dinov2" or "combo" stands for; quickly, with a third of the regions."""
    if method == "dinov2":
        return DinoV2(num_patches=100) if runner.quick else DinoV2()
    return SiftFeatures(regions_per_image=33 if runner.quick else 100, placed=True)


def splits(runner: Runner, task: str, quick_images: int = _QUICK_IMAGES) -> Iterator[Split]:
    """Yield a task's train rows and then its test rows."""
    for name in "train", "test":
        yield read_split(task, name, quick_images if runner.quick else None)


@dataclass
class Trial:
    """One method on one task. Each result is computed when first asked for, and then cached.

    The paper's methods are its four kinds of regions, which take `num_sweeps`, and its baseline,
    "translation". Ours are "default" and "dinov2", which take `inference`.
    """

    runner: Runner
    task: str
    method: str
    num_sweeps: int = 300
    inference: str = "laplace"

    def __post_init__(self) -> None:
        # Four images of a class cannot tell an object from what they happen to have around it.
        count = 10 if self.method == "dinov2" else _QUICK_IMAGES
        self.train, self.test = splits(self.runner, self.task, count)
        self._extraction = Extraction(cache_dir=self.runner.features)

    @cached_property
    def recognizer(self) -> ObjectRecognizer:
        return self._step("fit", self._fit)[0].set_params(cache_dir=self.runner.features)

    @cached_property
    def result(self) -> dict[str, Any]:
        """The test images' `scores`, the `accuracy` at equal error, and facts about the fit."""
        result = self._step("test", self._translate if self.method == "translation" else self._test)
        return result | {"accuracy": equal_error_accuracy(self.test.labels, result["scores"])}

    def accuracy_by_mean(self) -> float:
        """Return the accuracy if an image's score is its regions' mean, not the paper's sum."""

        def means() -> list[float]:
            found = self.recognizer.predict_regions(self.test.images)
            return [values.sum() / max(len(values), 1) for _, values in found]

        return equal_error_accuracy(self.test.labels, self._step("means", means))

    def pixels(self, field: str) -> PixelROC:
        """Score the maps of the test images that have a mask, all of which show the object."""
        return self._step(f"pixels-{FIELDS.index(field)}", partial(self._localize, field))

    def corloc(self) -> float:
        """Return the CorLoc of the test images that have boxes or a mask, or NaN if none has."""

        def measure() -> float:
            truth = true_boxes(self.task, self.test)
            return corloc(map(self.recognizer.detect, truth), truth.values()) if truth else np.nan

        return self._step("corloc", measure)

    def extraction_seconds(self) -> float:
        """Return the CPU time to extract the training images, from that of a sample uncached."""

        def measure() -> float:
            images, extract = self.train.images, Extraction().extract
            some = images[:: -(-len(images) // _TIMED_IMAGES)]
            features = self.recognizer.features_
            assert features
            extract(features, some[:1])
            start = time.process_time()
            extract(features, some)
            return (time.process_time() - start) * len(images) / len(some)

        return self._step("extraction", measure)

    def _step(self, name: str, compute: Any) -> Any:
        prefix = f"images/{self.task}-{self.method}-{self.num_sweeps}-{self.inference}"
        return self.runner.step(f"{prefix}-{name}", compute)

    def _fit(self) -> tuple[ObjectRecognizer, float]:
        runner = self.runner
        features: SiftFeatures | DinoV2
        settings: dict[str, Any] = {"cache_dir": runner.features, "progress_bar": False}
        if self.method in DETECTORS:
            features = paper_features(runner, self.method)
            settings["model"] = paper_model(runner, self.num_sweeps)
        else:
            features, settings["inference"] = our_features(runner, self.method), self.inference
        # Fill the cache first, so that the time is that of learning alone.
        self._extraction.fit_extract(features, self.train.images)
        recognizer = ObjectRecognizer(features, **settings)
        start = time.process_time()
        recognizer.fit(self.train.images, self.train.labels, all_object=self.train.all_object)
        return recognizer, time.process_time() - start

    def _test(self) -> dict[str, Any]:
        posterior = self.recognizer.model_.posterior_
        return {
            "scores": self.recognizer.decision_function(self.test.images),
            "cpu_seconds": self._step("fit", self._fit)[1],
        } | {
            name: posterior[name].mean()
            for name in ("num_active", "pool_full")
            if name in posterior
        }

    def _translate(self) -> dict[str, Any]:
        features = paper_features(self.runner, "harris_laplace")
        bags = [found for _, found in self._extraction.fit_extract(features, self.train.images)]
        start = time.process_time()
        model = TranslationModel().fit(bags, self.train.labels)
        seconds = time.process_time() - start
        bags = [found for _, found in self._extraction.extract(features, self.test.images)]
        return {"scores": model.decision_function(bags), "cpu_seconds": seconds}

    def _localize(self, field: str) -> PixelROC:
        crf: bool | CRF = CRF.paper() if field == "paper's CRF" else field != "regions alone"
        if field == "learned CRF":
            examples = (paths[:_CRF_MASKS] for paths in self.train.annotated())
            crf = copy.copy(self.recognizer).fit_crf(*examples).crf_
        images, masks = self.test.annotated()
        maps = (self.recognizer.localize(image, crf=crf) for image in images)
        curve = pixel_roc(maps, map(load_mask, masks))
        rates = np.linspace(0, 1, _ROC_POINTS)
        found = np.interp(rates, curve.false_positive_rate, curve.true_positive_rate)
        return curve._replace(false_positive_rate=rates, true_positive_rate=found)
