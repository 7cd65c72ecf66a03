import numpy as np
import pytest

from bkm_jax.vision.boxes import boxes_of_mask, find_boxes
from bkm_jax.vision.metrics import corloc


def test_boxes_slice_out_their_parts_best_first_and_specks_are_dropped():
    values = np.full((40, 60), 0.4)
    values[:8, :10], values[20:40, 28:60], values[12, 12] = 0.9, 0.8, 1
    expected = [[28, 20, 60, 40, 0.8], [0, 0, 10, 8, 0.9 / 8**0.25]]
    np.testing.assert_allclose(find_boxes(values), expected)
    assert find_boxes(values, 0.3)[:, :4].tolist() == [[0, 0, 60, 40]]
    assert find_boxes(values / 4).shape == (0, 5)


def test_a_mask_has_a_box_for_every_part():
    mask = np.zeros((9, 9), np.uint8)
    mask[0, 8] = mask[3, 3] = mask[4:8, 4:9] = 255
    assert boxes_of_mask(mask).tolist() == [[8, 0, 9, 1], [3, 3, 9, 8]]
    assert boxes_of_mask(0 * mask).shape == (0, 4)


def test_corloc_scores_only_the_first_box_against_any_true_one():
    true = [[50, 50, 60, 60], [0, 0, 10, 10]]
    half, under, apart = [0, 0, 10, 5, 0.9], [0, 0, 10, 4.9, 0.9], [20, 20, 30, 30, 0.9]
    found = [[half], [under], [apart, half], [], [half]]
    assert corloc(found, [true] * 4 + [[]]) == 1 / 4
    assert corloc(found[:4], [true] * 4, min_overlap=0.4) == 2 / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_boxes(np.zeros((4, 4, 3))), "one map"),
        (lambda: find_boxes(np.full((4, 4), np.nan)), "between 0 and 1"),
        (lambda: find_boxes(np.zeros((4, 4)), 50), "threshold"),
        (lambda: corloc([[]], [[0, 0, 5, 5]]), r"Write \[box\]"),
        (lambda: corloc([[]], [[[10, 10, 5, 5]]]), "a width and a height"),
        (lambda: corloc([[]], [[]]), "no true boxes"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
