import matplotlib.pyplot as plt
import numpy as np
import pytest

from bkm_jax.vision.overlay import overlay
from bkm_jax.vision.plots import plot_localization, plot_prototypes, plot_regions
from bkm_jax.vision.regions import Regions

IMAGE = np.zeros((40, 60, 3), np.uint8)
NO_REGIONS = Regions.of([], [], [], [])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_likeliest_region_is_drawn_last_and_the_view_stays_on_the_image():
    _, ax = plt.subplots()
    assert plot_regions(IMAGE, Regions.of([10, 55], [20, 5], [4, 30], 1), [0.9, 0.1], ax=ax) is ax
    ax.figure.canvas.draw()
    (circles,) = ax.collections
    np.testing.assert_allclose(circles.get_paths()[-1].get_extents().bounds, [6, 16, 8, 8])
    np.testing.assert_allclose(circles.get_edgecolor(), plt.get_cmap("viridis")([0.1, 0.9]))
    assert ax.get_xlim() == (-0.5, 59.5)
    assert not plot_regions(IMAGE, NO_REGIONS, []).collections[0].get_paths()


def test_the_map_is_shown_on_a_fixed_scale_with_its_outline():
    values = np.full((40, 60), 0.2)
    assert not plot_localization(IMAGE, values).collections
    values[10:20, 30:50] = 0.7
    ax = plot_localization(IMAGE, values)
    assert ax.images[1].get_clim() == (0, 1)
    assert ax.collections[0].get_paths()[0].get_extents().bounds == (29.5, 9.5, 20, 10)
    with pytest.raises(ValueError, match="shape"):
        plot_localization(IMAGE, values.T)


def test_only_the_object_is_tinted():
    photograph = np.random.default_rng(0).integers(200, size=IMAGE.shape, dtype=np.uint8)
    values = np.tile(np.linspace(0, 1, 60), (40, 1))
    is_changed = (np.asarray(overlay(photograph, values, 0.3)) != photograph).any(axis=2)
    np.testing.assert_array_equal(is_changed, values >= 0.3)
    ax = plot_localization(photograph, values, boxes=[[30, 0, 60, 40, 0.75]])
    np.testing.assert_array_equal(ax.images[0].get_array(), photograph)
    np.testing.assert_array_equal(ax.images[1].to_rgba(values)[..., 3] > 0, values >= 0.5)
    assert ax.patches[0].get_bbox().bounds == (29.5, -0.5, 30, 40)


def test_prototypes_are_cut_from_the_right_images_best_first():
    red, blue = IMAGE.copy(), IMAGE.copy()
    red[5:15, 40:50, 0] = blue[25:35, 5:15, 2] = 255
    images = [red, "never read.jpg", blue]
    regions = [Regions.of([45, 5], 10, 2, 1), NO_REGIONS, Regions.of(10, 30, 2, 1)]
    for scores in ([[0.4, 0], [], [0.8]], np.array([0.4, 0, 0.8])):
        ax = plot_prototypes(images, regions, scores)
        sheet = ax.images[0].get_array()
        assert sheet[32, [32, 100]].tolist() == [[0, 0, 255], [255, 0, 0]]
        assert [text.get_text() for text in ax.texts] == ["0.80", "0.40"]
    assert not plot_prototypes(images, regions, np.zeros(3)).texts
    with pytest.raises(ValueError, match="one score a region"):
        plot_prototypes(images, regions, np.ones(2))
