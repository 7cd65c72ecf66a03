"""An object is found whole, whatever its size, though only a part of it tells the classes apart."""

import numpy as np
import pytest

import bkm_jax
from bkm_jax import Constraints, Prior
from bkm_jax.cli.demo import compose_scenes
from bkm_jax.vision import ObjectRecognizer, Regions, default_model
from bkm_jax.vision.growth import PositiveImage, grow

Y, X = np.mgrid[4:96:8, 4:96:8].reshape(2, -1)
GRID, CANVAS = Regions.of(X, Y, 6, 1), np.full((96, 96), 128, np.uint8)
UNKNOWN = np.full(len(X), np.nan)


def field(rng, side, kind):
    """Grass and a square animal. All animals look alike, but for a top row that tells `kind`."""
    left, top = 8 * rng.integers(13 - side, size=2)
    box = [left, top, left + 8 * side, top + 8 * side]
    body = (left < X) & (box[2] > X) & (top < Y) & (box[3] > Y)
    descriptors = rng.normal(0, 0.3, (len(X), 6))
    descriptors[body, 0] += 2
    descriptors[body & (top + 8 > Y), 1 + kind] += 2
    return descriptors, body, box


def fields(side, kinds, seed=0):
    rng = np.random.default_rng(seed)
    descriptors, bodies, boxes = zip(*(field(rng, side, kind) for kind in kinds), strict=True)
    return [(CANVAS, GRID, one) for one in descriptors], np.array(bodies), list(boxes)


def make(**changes):
    """The paper's model marks only the telling part, so its objects are always grown."""
    changes = {"prior": Prior()} | changes
    model = default_model(
        "precomputed", standardize=False, num_active=32, progress_bar=False, **changes
    )
    return ObjectRecognizer("precomputed", model=model, inference="laplace", working_pixels=None)


def marked(recognizer, items):
    return np.array([values > 0.5 for _, values in recognizer.predict_regions(items)])


def overlap(found, truth):
    return (found & truth).sum() / (found | truth).sum()


KINDS = np.arange(24) % 2


@pytest.mark.parametrize("side", [3, 8])
def test_the_whole_object_is_marked_whatever_its_size(side):
    recognizer = make().fit(fields(side, KINDS)[0], KINDS)
    assert recognizer.localizer_.shares == pytest.approx([side**2 / 144], abs=0.01)
    new, bodies, _ = fields(side, KINDS[:8], seed=1)
    found = marked(recognizer, new)
    assert overlap(found[1::2], bodies[1::2]) > 0.9
    assert not found[::2].any(), "the other animal has the same body, but its image says no"


def test_the_pooled_model_grows_only_where_the_surroundings_differ_too():
    items, bodies, _ = fields(5, [1] * 24)
    for _, _, descriptors in items[::2]:
        descriptors[:] = np.random.default_rng(len(descriptors[descriptors > 0])).normal(
            0, 0.3, (144, 6)
        )
    for grass, is_grown in (0, False), (1.5, True):
        own = [
            (*item[:2], item[2] + grass * kind * np.eye(6)[5])
            for item, kind in zip(items, KINDS, strict=True)
        ]
        recognizer = make(prior=None).fit(own, KINDS)
        assert (recognizer.localizer_ is not None) == is_grown
        assert is_grown or overlap(marked(recognizer, own[1::2]), bodies[1::2]) > 0.8
        assert [len(recognizer.detect(one, threshold=0)) for one in own[:2]] == [0, 1]


def test_a_supervision_that_is_set_is_left_to_say_how_much():
    recognizer = make(supervision=Constraints()).fit(fields(6, KINDS)[0], KINDS)
    new, bodies, _ = fields(6, [1] * 4, seed=1)
    assert recognizer.localizer_ is None
    assert overlap(marked(recognizer, new), bodies) < 0.3


@pytest.mark.parametrize("kind", ["masks", "boxes"])
def test_two_annotations_say_how_far_to_grow(kind):
    """Here the object is the top row alone, as a face is part of a person."""
    items, _, boxes = fields(6, KINDS)
    given = [None] * len(items)
    for index in 1, 3:
        left, top, right, _ = boxes[index]
        mask = np.zeros((96, 96), bool)
        mask[top : top + 8, left:right] = True
        given[index] = mask if kind == "masks" else [[left, top, right, top + 8]]
    recognizer = make().fit(items, KINDS, **{kind: given})
    new, _, _ = fields(6, [1] * 4, seed=1)
    assert overlap(marked(recognizer, new), np.array([one[:, 2] > 1 for *_, one in new])) > 0.8


def test_each_of_several_classes_is_grown_and_saved(tmp_path):
    kinds = np.arange(30) % 3
    recognizer = make().fit(fields(5, kinds)[0], kinds)
    new, bodies, _ = fields(5, [0, 1, 2], seed=1)
    found = marked(recognizer, new)
    assert overlap(found[[0, 1, 2], :, [0, 1, 2]], bodies) > 0.8
    np.testing.assert_array_equal(found.any(axis=1), np.eye(3))
    assert not recognizer.instance_proba_[0][:, 1:].any()
    recognizer.save(tmp_path / "animals.bkm")
    loaded = bkm_jax.load(tmp_path / "animals.bkm")
    np.testing.assert_array_equal(loaded.localize(new[0]), recognizer.localize(new[0]))


def test_one_clump_of_descriptors_keeps_to_the_classifiers_scores():
    rng = np.random.default_rng(0)
    scores = np.where(X < 24, 3.0, -3.0)
    examples = [
        PositiveImage(GRID, rng.normal(size=(len(X), 6)), scores, UNKNOWN) for _ in range(6)
    ]
    assert overlap(np.array(grow(examples)), np.tile(X < 24, (6, 1))) > 0.7


def test_a_single_region_or_identical_ones_can_be_grown():
    one = PositiveImage(GRID.select(slice(1)), np.ones((1, 2)), np.zeros(1), UNKNOWN[:1])
    assert [guess.tolist() for guess in grow([one, one])] == [[True], [True]]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([None], "boxes must have one entry"),
        ([[[0, 0, 9, 9]], None], "Image 0 is labelled negative but has a box"),
        ([None, [0, 0, 9, 9]], r"Write \[box\]"),
        ([None, [[0.1, 0.1, 0.5, 0.5]]], "in the image's pixels"),
    ],
)
def test_mistakes_with_boxes_are_explained(boxes, message):
    with pytest.raises(ValueError, match=message):
        make().fit(fields(4, [0, 1])[0], [0, 1], boxes=boxes)


@pytest.mark.parametrize(
    ("features", "given", "used"),
    [("combo", "auto", 0.25), ("combo", 0.7, 0.7), ("log", "auto", "auto")],
)
def test_only_the_combination_gets_a_narrow_kernel_unless_one_is_set(features, given, used):
    scenes, labels, _ = compose_scenes(8, range(60), seed=0)
    model = default_model(
        features, kernel_width=given, num_active=16, prior=Prior(), progress_bar=False
    )
    recognizer = ObjectRecognizer(features, model=model, inference="laplace").fit(scenes, labels)
    [localizer] = recognizer.localizer_.models
    assert localizer.kernel_width == used
    if used != "auto":
        assert localizer.kernel_width_ == used


def test_an_object_that_tints_its_whole_image_is_still_marked_alone():
    rng, spots = np.random.default_rng(0), fields(3, [1] * 40)[1]
    labels, descriptors = np.arange(40) % 2, rng.normal(0, 0.3, (40, 144, 6))
    descriptors[1::2, :, 0] += 0.3 + 3 * spots[1::2]
    items = [(CANVAS, GRID, rows) for rows in descriptors]
    recognizer = make(prior=None).fit(items, labels)
    found = marked(recognizer, items[1::2])
    assert recognizer.localizer_ is not None
    assert overlap(found, spots[1::2]) > 0.9
