import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage import data
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from bkm_jax import BayesianKernelMachine, Constraints, load
from bkm_jax.chains import checkpoint
from bkm_jax.data.bags import as_bags
from bkm_jax.data.gathering import gather
from bkm_jax.storage.archive import write_archive
from bkm_jax.vision import CRF, DinoV2, ObjectRecognizer, Regions, default_model
from bkm_jax.vision.boxes import boxes_of_mask
from bkm_jax.vision.defaults import new_extractor
from bkm_jax.vision.metrics import corloc

pytestmark = pytest.mark.short_chains

BACKDROPS = [data.brick(), data.gravel(), data.grass(), data.coins(), data.text()]
FACE = Image.fromarray(data.astronaut()[40:190, 150:300]).convert("L")
BLANK = np.full((120, 160), 128, np.uint8)


def scenes(count, seed):
    """Crops of photographs, every other one with a face pasted in; their labels and masks."""
    rng = np.random.default_rng(seed)
    images, masks = [], []
    for index in range(count):
        top, left = rng.integers(50), rng.integers(200)
        image = BACKDROPS[index // 2 % 5][top : top + 120, left : left + 160].copy()
        mask = np.zeros(image.shape, bool)
        if index % 2:
            side, top, left = rng.integers(65, 85), rng.integers(35), rng.integers(75)
            mask[top : top + side, left : left + side] = True
            image[mask] = np.ravel(FACE.resize((side, side)))
        images.append(image)
        masks.append(mask)
    return images, np.arange(count) % 2, masks


IMAGES, LABELS, MASKS = scenes(40, 0)
NEW_IMAGES, NEW_LABELS, NEW_MASKS = scenes(10, 1)


def make(features="log"):
    quick = default_model(
        num_chains=1, num_warmup=40, num_samples=40, num_active=60, progress_bar=False
    )
    return ObjectRecognizer(features, model=quick, working_pixels=120 * 160)


class Recorder(BayesianKernelMachine):
    """Checks and keeps what the model is given, to spare compiling a sampler for every test."""

    def fit(self, bags, y, checkpoint, **labels):
        training = gather(as_bags(bags, None), y, self.pos_label, **labels)
        self._posterior = SimpleNamespace(setting=lambda name: self.supervision)
        self.evidence_ = training.label_factors(self.supervision)
        self.classes_, self.labels_ = training.classes, labels
        self.instance_proba_ = [bag.known for bag in self.evidence_]
        self.inclusion_proba_ = np.zeros(sum(map(len, bags)))
        return self

    def decision_function(self, bags):
        return np.array([bag.max() for bag in bags])


@pytest.fixture(scope="module")
def fitted():
    return make().fit(IMAGES, LABELS)


def test_it_classifies_new_scenes_from_image_labels_alone(fitted):
    probabilities = fitted.predict_proba(NEW_IMAGES)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    assert roc_auc_score(NEW_LABELS, probabilities[:, 1]) > 0.95
    assert roc_auc_score(NEW_LABELS, fitted.decision_function(np.stack(NEW_IMAGES))) > 0.95
    assert fitted.score(NEW_IMAGES, NEW_LABELS) >= 0.9
    assert fitted.pos_label_ == 1 and "left-out AUC" in str(fitted.summary())
    assert {"supervision", "kernel_width"} <= set(fitted.model_.chosen_)


def test_an_overview_has_its_say_in_a_saved_recognizer_too(fitted, tmp_path):
    bags = fitted._extract(NEW_IMAGES)
    scores, regions_alone = (
        fitted.decision_function(NEW_IMAGES),
        fitted.model_.decision_function(bags),
    )
    assert roc_auc_score(NEW_LABELS, 2 * scores - regions_alone) > 0.95
    assert not np.allclose(scores, regions_alone, atol=0.1)
    fitted.save(tmp_path / "model.bkm")
    np.testing.assert_allclose(load(tmp_path / "model.bkm").decision_function(NEW_IMAGES), scores)


@pytest.mark.parametrize("crf", [True, False, CRF(superpixels="slic")])
def test_it_localises_at_the_size_of_the_image(fitted, crf):
    large = Image.fromarray(NEW_IMAGES[1]).resize((480, 360))
    probabilities = fitted.localize(large, crf=crf)
    assert probabilities.shape == (360, 480)
    assert probabilities.dtype == np.float32
    assert roc_auc_score(NEW_MASKS[1].ravel(), probabilities[1::3, 1::3].ravel()) > 0.8


def test_it_boxes_the_object_at_the_size_of_the_image(fitted):
    large = [Image.fromarray(image).resize((320, 240)) for image in NEW_IMAGES[1::2]]
    truth = [2 * boxes_of_mask(mask) for mask in NEW_MASKS[1::2]]
    assert corloc(map(fitted.detect, large), truth) >= 0.6
    assert fitted.detect(BLANK).shape == (0, 5)
    with pytest.raises(ValueError, match="only 1 has a map"):
        fitted.detect(BLANK, label=0)


def test_size_colour_and_format_do_not_change_the_verdict(fitted, tmp_path):
    for index, image in enumerate(NEW_IMAGES):
        Image.fromarray(image).convert("RGB").resize((800, 600)).save(tmp_path / f"{index}.JPG")
    paths = pd.Series([str(tmp_path / f"{index}.JPG") for index in range(10)], range(50, 60))
    np.testing.assert_array_equal(fitted.predict(paths), fitted.predict(NEW_IMAGES))


def test_blank_and_tiny_images_score_low(fitted):
    images = [BLANK, IMAGES[1][:8, :8], IMAGES[1][:1, :1]]
    assert fitted.predict_proba(images)[:, 1].max() < 0.2
    for image in images:
        np.testing.assert_array_equal(fitted.localize(image), np.zeros(image.shape))


def test_training_regions_line_up_with_their_probabilities(fitted):
    sizes = [regions.size for regions in fitted.regions_]
    assert [len(values) for values in fitted.inclusion_proba_] == sizes
    assert [len(values) for values in fitted.instance_proba_] == sizes
    assert not np.concatenate(fitted.instance_proba_[::2]).any()
    [(regions, probabilities)] = fitted.predict_regions(IMAGES[1:2])
    np.testing.assert_array_equal(regions, fitted.regions_[1])
    assert np.corrcoef(probabilities, fitted.instance_proba_[1])[0, 1] > 0.8


def test_pickle_and_clone(fitted):
    expected = fitted.predict_proba(NEW_IMAGES[:2])
    restored = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(restored.predict_proba(NEW_IMAGES[:2]), expected)
    with pytest.raises(NotFittedError):
        clone(fitted).localize(BLANK)
    refitted = clone(fitted).fit(IMAGES, LABELS)
    np.testing.assert_array_equal(refitted.predict_proba(NEW_IMAGES[:2]), expected)


def test_named_sift_knows_its_place_whatever_the_width(fitted):
    image = np.dstack([IMAGES[1]] * 3)
    regions, placed = fitted.features_.extract(image)
    np.testing.assert_allclose(np.linalg.norm(placed[:, :128], axis=1), 1, rtol=1e-5)
    places = np.column_stack([regions.x, regions.y, np.log(regions.radius)])
    assert np.diag(np.corrcoef(places.T, placed[:, 128:].T), 3).min() > 0.999
    plain = ObjectRecognizer("log", model=Recorder(Constraints(), kernel_width=0.3))
    assert plain.fit(IMAGES[:2], [0, 1]).features_.extract(image)[1].shape[1] == 131


def test_the_object_is_not_taken_for_a_side_of_the_image(fitted):
    regions, chances = zip(*fitted.predict_regions(NEW_IMAGES[1::2]), strict=True)
    heights = np.concatenate([found.y for found in regions])
    assert abs(np.corrcoef(heights, np.concatenate(chances))[0, 1]) < 0.5


@pytest.mark.medium
def test_a_checkpoint_with_release_1s_fixed_settings_goes_on_under_the_defaults(
    tmp_path, monkeypatch
):
    old = make().set_params(
        model__supervision=Constraints(min_positive_fraction=0.25), model__kernel_width=0.3
    )
    with monkeypatch.context() as patch:
        # Its descriptors held no places, and its plan named no model.
        patch.setattr("bkm_jax.vision.recognizer.recognizer_settings", lambda *_: ({}, False))
        old.fit(IMAGES, LABELS, checkpoint=tmp_path)
    plan = checkpoint._read(tmp_path, "plan")
    del plan.identity["model"]
    write_archive(tmp_path / "plan.bkm", "checkpoint", plan, checkpoint._TYPES)
    resumed = make().fit(IMAGES, LABELS, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.localize(IMAGES[1]), old.localize(IMAGES[1]))


def test_masks_and_crops_fix_labels_and_constraints_are_capped():
    images = [*IMAGES[:4], BLANK, BLANK, FACE]
    labels = np.array(["scene", "face"])[[0, 1, 0, 1, 1, 0, 1]]
    masks = [None, MASKS[1], MASKS[2], "", np.nan, None, None]
    model = Recorder(Constraints(min_positive=500, min_negative=3))
    recognizer = ObjectRecognizer("log", model=model, working_pixels=None, pos_label="face")
    with pytest.warns(UserWarning, match=r"no regions.*\[4\]"):
        recognizer.fit(images, labels, masks, np.arange(7) == 6, groups=list("abcdefg"))
    regions = recognizer.regions_[1]
    on_object = MASKS[1][np.rint(regions.y).astype(int), np.rint(regions.x).astype(int)]
    assert 0 < on_object.mean() < 1
    np.testing.assert_array_equal(recognizer.instance_proba_[1], on_object)
    assert set(recognizer.instance_proba_[6]) == {1}
    given = recognizer.model_.labels_
    assert given["groups"].tolist() == list("abcdg")
    assert given["min_positive"][3] == recognizer.regions_[3].size - 3
    assert given["min_negative"][3:] == [3, 0]


@pytest.mark.medium
def test_learning_the_crf_lowers_the_loss_on_other_images(fitted):
    others, _, masks = scenes(40, 1)

    def loss(recognizer):
        maps = np.stack([recognizer.localize(image) for image in others[1::2]])
        return -np.log(np.where(masks[1::2], maps, 1 - maps) + 1e-4).mean()

    plain = copy.copy(fitted).set_params(crf=CRF())
    plain.crf_ = CRF()
    learned = copy.copy(plain).fit_crf(IMAGES[1:10:2], MASKS[1:10:2])
    assert loss(learned) < loss(plain)


def test_the_crf_is_learned_afresh_from_the_one_that_is_set(fitted):
    recognizer = copy.copy(fitted).set_params(crf=CRF(superpixels="slic", num_segments=60))
    first = recognizer.fit_crf(IMAGES[1:2], MASKS[1:2]).crf_
    assert first.num_segments == 60 and first.eta != CRF().eta
    assert recognizer.fit_crf(IMAGES[1:2], MASKS[1:2]).crf_ == first


@dataclass
class Tiles:
    """A user's own extractor: a coarse thumbnail of each tile, less the training mean."""

    mean: float | None = None

    def fit(self, images):
        self.mean = float(np.mean(images))

    def extract(self, image):
        tiles = image[..., 0].reshape(6, 2, 10, 8, 2, 10).mean(axis=(2, 5)).transpose(0, 2, 1, 3)
        y, x = np.mgrid[10:120:20, 10:160:20].reshape(2, -1)
        return Regions.of(x, y, 14, 1), tiles.reshape(48, 4) - self.mean


def test_cross_validation_with_an_extractor_of_ones_own():
    images = [np.where(mask, 255, image // 2) for image, mask in zip(IMAGES, MASKS, strict=True)]
    extractor = Tiles()
    recognizer = ObjectRecognizer(extractor, model=Recorder(Constraints()), working_pixels=None)
    scores = cross_val_score(recognizer, images, LABELS, cv=2, scoring="roc_auc")
    assert scores.min() == 1
    assert extractor.mean is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": "folder"}, "list_images"),
        ({"images": np.dstack([BLANK] * 3)}, r"\[image\]"),
        ({"images": []}, "at least one"),
        ({"images": [IMAGES[0], BLANK]}, "No positive image has any regions"),
        ({"labels": [0, 1, 1]}, "labels must have one entry for each of the 2"),
        ({"labels": [1, 1]}, "class"),
        ({"labels": ["cat", "dog"]}, "pos_label"),
        ({"labels": np.eye(2)}, "one label an image"),
        ({"images": [(BLANK, [[1, 1, 1]], [[0.5]])] * 2}, "features='precomputed'"),
        ({"masks": [None]}, "masks must have one entry"),
        ({"masks": [MASKS[1], None]}, "Image 0 is labelled negative"),
        ({"masks": [None, MASKS[0]]}, "Image 1 is labelled positive"),
        ({"masks": [None, MASKS[1].T]}, "Mask 1.*proportions"),
        ({"all_object": [1, 0]}, "Image 0 is marked all_object"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        make().fit(**{"images": IMAGES[:2], "labels": [0, 1]} | arguments)


def test_larger_networks_have_names():
    assert new_extractor("dinov2-large") == DinoV2("facebook/dinov2-large")
    assert new_extractor("dinov2") == new_extractor("dinov2-small") == DinoV2()


def test_unknown_features_list_the_choices():
    with pytest.raises(ValueError, match="kadir_brady"):
        make("sift").fit(IMAGES, LABELS)
