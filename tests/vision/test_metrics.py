import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bkm_jax.vision.metrics import equal_error_accuracy, pixel_roc, region_precision_recall
from bkm_jax.vision.regions import Regions


@pytest.mark.parametrize(
    ("labels", "scores", "expected"),
    [
        ([0, 0, 1, 1], [1, 2, 3, 4], 1),
        ([1, 1, -1, -1], [1, 2, 3, 4], 0),
        ([True, False, False, False], [7, 7, 7, 7], 0.5),
        ([0, 0, 0, 1, 0, 1, 1, 1], range(8), 0.75),
        ([0, 0, 1, 1], [0, 1, 1, 2], 0.75),
        ([0, 0, 1, 1], [0, 1, 1, 1], 2 / 3),
    ],
)
def test_equal_error_accuracy(labels, scores, expected):
    assert equal_error_accuracy(labels, scores) == pytest.approx(expected)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4))))
def test_equal_error_accuracy_treats_the_classes_alike(rows):
    labels, scores = np.array([(1, 2), (0, 2), *rows]).T
    mirrored = equal_error_accuracy(1 - labels[::-1], -scores[::-1])
    assert equal_error_accuracy(labels, scores) == pytest.approx(mirrored)


def test_region_recall_is_a_count_per_image():
    mask = np.array([[0, 255], [0, 0]])
    regions = [Regions.of([1, 0, 1.2], [0, 1, -0.3], 1, 1), Regions.of([], [], [], [])]
    precision, recall = region_precision_recall(regions, [[0.9, 0.4, 0.4], []], [mask, mask])
    np.testing.assert_allclose(precision, [1, 2 / 3])
    np.testing.assert_allclose(recall, [0.5, 1])


@pytest.mark.parametrize("scale", [1, 1e-12])
def test_pooled_pixels_agree_with_sorting_them_all(scale):
    rng = np.random.default_rng(0)
    masks = [rng.random(shape) < 0.3 for shape in [(40, 50), (70, 20)]]
    maps = [
        scale * (0.3 * mask + rng.normal(0.3, 0.3, mask.shape)).clip(0, 0.999) for mask in masks
    ]
    truth, scores = (np.concatenate([a.ravel() for a in arrays]) for arrays in (masks, maps))
    roc = pixel_roc(iter(maps), iter(masks))
    assert roc.auc == pytest.approx(roc_auc_score(truth, scores), abs=1e-4)
    best = np.argsort(-scores)[: truth.sum()]
    assert roc.precision_at_equal_error == pytest.approx(truth[best].mean(), abs=1e-3)


def test_constant_and_perfect_maps():
    mask = np.eye(4)
    assert pixel_roc([np.zeros((4, 4))], [mask])[2:] == (0.5, 0.25)
    assert pixel_roc([mask], [mask])[2:] == (1, 1)


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (equal_error_accuracy, ([1, 1], [0, 1]), "both classes"),
        (equal_error_accuracy, (["cat", "dog"], [0, 1]), "named classes"),
        (equal_error_accuracy, ([0, 1], np.eye(2)), "column"),
        (equal_error_accuracy, ([0, 1], [0, np.nan]), "NaN"),
        (pixel_roc, ([np.eye(2)], [np.eye(3)]), "Map 0.*shape"),
        (pixel_roc, ([np.full((2, 2), np.nan)], [np.eye(2)]), "between 0 and 1"),
        (pixel_roc, ([np.eye(2)], [np.zeros((2, 2))]), "both object"),
        (pixel_roc, ([np.eye(2)], [None]), "Mask 0"),
        (region_precision_recall, ([], [], []), "no regions"),
    ],
)
def test_bad_input_is_named(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric(*arguments)
