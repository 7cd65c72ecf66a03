import itertools
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from bkm_jax.vision.crf import CRF
from bkm_jax.vision.defaults import default_crf
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.localization import fit_crf, localize
from bkm_jax.vision.metrics import pixel_roc
from bkm_jax.vision.regions import Regions

QUICK = CRF(num_segments=40)
# For small, sparse regions.
SMOOTH = CRF(evidence="overlap", eta=0.2, edge_sensitivity=0.5, region_weight=1, floor=0.3)


def scene(seed, radius=7):
    """A red box on blue, with regions whose probabilities are weak and noisy."""
    rng = np.random.default_rng(seed)
    mask = np.zeros((60, 80), bool)
    top, left = rng.integers(5, 25, 2)
    mask[top : top + 30, left : left + 40] = True
    image = np.where(mask[..., None], [190, 70, 50], [60, 110, 160]) + rng.integers(
        0, 9, (60, 80, 3)
    )
    x, y = rng.integers(80, size=90), rng.integers(60, size=90)
    probabilities = (0.4 + 0.25 * mask[y, x] + rng.normal(0, 0.15, 90)).clip(0, 1)
    return image.astype(np.uint8), Regions.of(x, y, radius, 1), probabilities, mask


def test_the_papers_field_matches_its_equations():
    # Each pixel of a 2 x 2 image is a segment: contours of 4, borders of 1, in a ring.
    regions = Regions.of([0, 0.5], [0, 0], [0.4, 0.75], 1)
    crf = CRF.paper(num_segments=4, num_sweeps=2000)
    overlap, p = np.array([[1, 0.5], [0, 0.5]]), np.array([0.9, 0.2])
    phi = crf.floor + np.vstack([overlap @ np.stack([1 - p, p], axis=1), [[1, 0.01]] * 2])
    states = np.array(list(itertools.product([0, 1], repeat=4)))
    agree = states[:, [0, 0, 1, 2]] == states[:, [1, 2, 3, 3]]
    weight = phi[np.arange(4), states].prod(axis=1) * (0.1 + agree / 4).prod(axis=1)
    found = localize(np.zeros((2, 2, 3), np.uint8), regions, p, crf)
    np.testing.assert_allclose(found.ravel(), weight @ states / weight.sum(), atol=0.015)


def test_the_papers_field_ranks_doubtful_regions_above_empty_ground():
    image, _, _, mask = scene(3)
    y, x = np.argwhere(mask)[::7].T
    found = localize(image, Regions.of(x, y, 0.5, 1), np.full(len(x), 0.3), CRF.paper())
    assert pixel_roc([found], [mask]).auc > 0.9


def test_without_the_crf_a_pixel_takes_its_best_region():
    regions = Regions.of([5, 8, -50], [5, 5, 5], 3, 1)
    found = localize(np.zeros((12, 20), np.uint8), regions, [0.75, 0.25, 1], crf=None)
    assert found[5].tolist() == [0] * 2 + [0.75] * 7 + [0.25] * 3 + [0] * 8
    assert found[2, 2] == 0


def test_a_coarse_grid_gives_a_map_that_follows_the_edges():
    image, _, _, mask = scene(2)
    y, x = np.mgrid[5:60:10, 5:80:10].reshape(2, -1)
    grid, covered = Regions.of(x, y, 7.1, 1), mask.reshape(6, 10, 8, 10).mean(axis=(1, 3)).ravel()
    found = localize(image, grid, covered.clip(0.1, 0.9), default_crf(DinoV2(), True)) > 0.5
    best_by_cells = 100 * np.minimum(covered, 1 - covered).sum()
    assert (found != mask).sum() < best_by_cells / 2


def test_density_takes_several_regions_to_be_sure():
    def centre(count, evidence):
        regions = Regions.of([8] * count, [8] * count, 40, 1)
        crf = CRF(num_segments=1, evidence=evidence, region_weight=1, floor=1e-9)
        return localize(np.zeros((16, 16), np.uint8), regions, [0.8] * count, crf)[8, 8]

    assert centre(1, "mean") == pytest.approx(0.8, abs=0.01)
    assert centre(1, "density") == pytest.approx(0.4, abs=0.02)
    assert centre(7, "density") == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("superpixels", ["normalized_cuts", "slic"])
@pytest.mark.parametrize(("evidence", "radius", "least"), [("max", 7, 0.9), ("overlap", 3, 0.95)])
def test_the_crf_improves_on_the_regions(evidence, radius, least, superpixels):
    """The wide discs that "max" needs spill over the outline, so it has a bound of its own."""
    *inputs, mask = scene(0, radius)
    found = localize(*inputs, replace(QUICK, superpixels=superpixels, evidence=evidence))
    assert found.dtype == np.float32
    alone = pixel_roc([localize(*inputs, None)], [mask]).auc
    assert pixel_roc([found], [mask]).auc > max(least, alone + 0.03)


def test_the_edge_aware_potential_stops_at_an_outline():
    image, _, _, mask = scene(1)
    y, x = np.argwhere(mask)[::7].T
    inside = Regions.of(x, y, 0.5, 1), np.full(len(x), 0.99)
    crf = CRF.paper(num_segments=40, untouched=1, bias=-0.2)
    blind, aware = (localize(image, *inside, replace(crf, edge_sensitivity=v)) for v in (0, 2))
    assert aware[mask].mean() > 0.9
    assert aware[~mask].mean() < blind[~mask].mean() - 0.3


@pytest.mark.parametrize(("crf", "radius", "least"), [(CRF(), 7, 0.9), (SMOOTH, 3, 0.95)])
def test_a_large_image_is_mapped_at_its_own_size(crf, radius, least):
    image, regions, probabilities, mask = scene(2, radius)
    image, large = (array.repeat(9, axis=0).repeat(9, axis=1) for array in (image, mask))
    regions = regions.rescale(mask.shape, large.shape)
    found = localize(image, regions, probabilities, crf)
    assert pixel_roc([found], [large]).auc > least


@pytest.mark.parametrize("crf", [QUICK, CRF.paper(superpixels="slic", num_segments=40), None])
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (3, 2), (50, 40)])
def test_blank_and_tiny_images(shape, crf):
    image = np.full((*shape, 3), 128, np.uint8)
    assert not localize(image, Regions.of([], [], [], []), [], crf).any()
    found = localize(image, Regions.of(0, 0, 0, 1), [1.0], crf)
    assert found.shape == shape
    assert 0 <= found.min() <= found.max() <= 1
    assert found[0, 0] > 0


def test_learned_weights_do_better_on_new_images():
    def loss(crf):
        scenes = [scene(seed) for seed in range(10, 14)]
        found = [localize(*example[:3], crf) for example in scenes]
        return log_loss(np.ravel([example[3] for example in scenes]), np.ravel(found))

    learned = fit_crf((scene(seed) for seed in range(4)), QUICK)
    assert learned.num_segments == QUICK.num_segments
    assert loss(learned) < 0.6 * loss(QUICK)


def test_bad_input_is_named():
    image, regions, probabilities, mask = scene(0)
    with pytest.raises(ValueError, match=r"shape \(90,\)"):
        localize(image, regions, probabilities[1:])
    with pytest.raises(ValueError, match="between 0 and 1"):
        localize(image, regions, probabilities + 1)
    with pytest.raises(ValueError, match="finite"):
        localize(image, Regions.of(np.nan, 0, 1, 1), [0.5])
    with pytest.raises(TypeError, match="crf must be"):
        localize(image, regions, probabilities, "paper")
    with pytest.raises(ValueError, match="Mask 0 has shape"):
        fit_crf([(image, regions, probabilities, mask.T)])
    for examples in ([], [(image, regions, probabilities, 0 * mask)]):
        with pytest.raises(ValueError, match="both object"):
            fit_crf(examples)


@pytest.mark.parametrize(
    "setting",
    [
        {"eta": 0},
        {"evidence": "sum"},
        {"floor": np.nan},
        {"num_segments": 2.5},
        {"superpixels": "grid"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        CRF(**setting)
