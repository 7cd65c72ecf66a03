"""Descriptors computed elsewhere, which also make for quick tests of several classes."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score

import bkm_jax
from bkm_jax.vision import ObjectRecognizer, Regions
from bkm_jax.vision.boxes import boxes_of_mask
from bkm_jax.vision.metrics import corloc

COLOURS = {"blue": (30, 40, 220), "green": (40, 200, 40), "red": (220, 30, 30)}
Y, X = np.mgrid[4:48:8, 4:64:8].reshape(2, -1)


def scenes(labels, seed=0):
    """Grey scenes with a coloured block, described by their colours on a grid; and the masks."""
    rng, items, masks = np.random.default_rng(seed), [], []
    for label in labels:
        mask, (top, left) = np.zeros((48, 64), bool), 8 * rng.integers(4, size=2)
        mask[top : top + 24, left : left + 32] = label in COLOURS
        image = np.where(mask[..., None], COLOURS.get(label, 0), 110) + rng.integers(20, size=3)
        descriptors = image[Y, X] + rng.normal(0, 8, (len(X), 3))
        items.append((image.astype(np.uint8), np.c_[X, Y, np.full(len(X), 5)], descriptors))
        masks.append(mask)
    return items, masks


def make():
    return ObjectRecognizer("precomputed", inference="laplace", progress_bar=False)


@pytest.fixture(scope="module")
def several():
    labels = [*COLOURS] * 6
    items, masks = scenes(labels)
    return make().fit(items, labels, [masks[0], *[None] * 17])


def test_given_descriptors_are_fitted_saved_and_localised(tmp_path):
    labels = ["red", "no red"] * 8
    items, _ = scenes(labels)
    assert cross_val_score(make(), items, labels, cv=2).min() == 1
    make().fit(items, labels).save(tmp_path / "model")
    recognizer, ([item], [mask]) = bkm_jax.load(tmp_path / "model"), scenes(["red"], 1)
    assert recognizer.model_.inference == "laplace"
    assert corloc([recognizer.detect(item)], [boxes_of_mask(mask)], 0.7) == 1
    same = [item[0], Regions.of(X, Y, 5, 1), item[2]]
    np.testing.assert_array_equal(recognizer.localize(same), recognizer.localize(item))


def test_each_of_several_classes_has_its_own_map(several, tmp_path):
    several.save(tmp_path / "model")
    recognizer, (items, masks) = bkm_jax.load(tmp_path / "model"), scenes(COLOURS, 1)
    assert recognizer.predict(items).tolist() == [*COLOURS]
    maps = recognizer.localize(items[2])
    assert maps.shape == (48, 64, 3) and maps[..., :2].max() < 0.5
    assert np.mean((maps[..., 2] > 0.5) == masks[2]) > 0.9
    np.testing.assert_array_equal(recognizer.localize(items[2], label="red"), maps[..., 2])
    assert corloc(map(recognizer.detect, items), map(boxes_of_mask, masks), 0.7) == 1
    assert not len(recognizer.detect(items[2], label="blue"))
    with pytest.raises(ValueError, match="'green'"):
        recognizer.localize(items[2], label="pink")


def test_a_mask_speaks_of_its_images_class_alone(several):
    on_object = scenes(["blue"])[1][0][Y, X]
    np.testing.assert_array_equal(several.instance_proba_[0], np.outer(on_object, [1, 0, 0]))
    assert several.inclusion_proba_[0].shape == (len(X), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image, *_: image, "Image 0 has no descriptors"),
        (lambda image, circles, rows: (image, circles[:, :2], rows), "x, y and radius"),
        (lambda image, circles, rows: (image, circles, rows[1:]), r"image 0.*\(48, d\)"),
        (lambda image, circles, rows: (image, circles, rows * np.nan), "NaN"),
    ],
)
def test_mistakes_are_explained(several, change, message):
    with pytest.raises(ValueError, match=message):
        several.predict([change(*scenes(["red"])[0][0])])
