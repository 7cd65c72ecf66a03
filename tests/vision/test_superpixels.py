import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data, measure

from bkm_jax.vision.superpixels import normalized_cuts, segment_graph, slic, to_lab


def count_connected(segments):
    return measure.label(segments, background=-1, connectivity=1).max()


@pytest.mark.parametrize("count", [1, 7, 120])
def test_normalized_cuts_gives_exactly_the_count(count):
    segments = normalized_cuts(data.astronaut()[::4, ::4], count)
    np.testing.assert_array_equal(np.unique(segments), np.arange(count))
    assert count_connected(segments) == count


@pytest.mark.parametrize(("method", "count"), [(normalized_cuts, 6), (slic, 60)])
def test_segments_follow_an_outline(method, count):
    rows, columns = np.ogrid[:90, :120]
    disc = (rows - 40) ** 2 + (columns - 70) ** 2 < 27**2
    noise = np.random.default_rng(0).integers(0, 20, (90, 120, 3))
    image = np.where(disc[..., None], [200, 60, 40], [40, 110, 160]) + noise
    segments = method(image.astype(np.uint8), count).ravel()
    on_disc = np.bincount(segments, disc.ravel()) / np.bincount(segments) > 0.5
    assert np.mean(on_disc[segments] == disc.ravel()) > 0.995


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.sampled_from([1, 256]))
def test_any_blank_or_noisy_image_is_segmented(height, width, count, levels):
    image = np.random.default_rng(0).integers(0, levels, (height, width, 3), dtype=np.uint8)
    cut, quick = normalized_cuts(image, count), slic(image, count)
    assert cut.shape == quick.shape == (height, width)
    assert count_connected(cut) == cut.max() + 1 == min(count, height * width)
    assert count_connected(quick) == quick.max() + 1


def test_borders_and_contours_are_counted_in_pixel_sides():
    segments = np.array([[0, 0, 1], [0, 0, 1], [2, 2, 2]])
    graph = segment_graph(segments, to_lab(np.uint8(255) * (segments == 2)))
    assert graph.edges.tolist() == [[0, 1], [0, 2], [1, 2]]
    assert graph.border.tolist() == [2, 2, 1]
    assert graph.contour.tolist() == [8, 6, 8]
    np.testing.assert_allclose(graph.contrast, [0, 1.5, 1.5])


@pytest.mark.parametrize("method", [normalized_cuts, slic])
def test_bad_input_is_named(method):
    with pytest.raises(ValueError, match="num_segments"):
        method(np.zeros((8, 8), np.uint8), 0)
    with pytest.raises(ValueError, match="uint8"):
        method(np.zeros((8, 8, 3)), 4)
