import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data

from bkm_jax.vision.detectors import HarrisLaplace, KadirBrady, LaplacianOfGaussian
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift import Sift

DETECTORS = [HarrisLaplace(), KadirBrady(), LaplacianOfGaussian()]
each_detector = pytest.mark.parametrize("detector", DETECTORS, ids=lambda d: type(d).__name__)
PHOTO = np.asarray(Image.fromarray(data.camera()).resize((256, 256), Image.Resampling.BICUBIC))
ROWS, COLUMNS = np.mgrid[:200, :240]


def disc(x, y, radius):
    coverage = np.clip(radius + 0.5 - np.hypot(COLUMNS - x, ROWS - y), 0, 1)
    return 0.2 + 0.6 * coverage


def turned(image, regions, degrees):
    """Rotate an image anticlockwise about its centre, and its regions with it."""
    cos, sin, centre = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 127.5
    x, y = regions.x - centre, regions.y - centre
    moved = Regions.of(centre + cos * x + sin * y, centre - sin * x + cos * y, *regions[2:])
    return np.asarray(Image.fromarray(image).rotate(degrees, Image.Resampling.BICUBIC)), moved


def central(regions, count):
    """The strongest regions that stay inside the picture when it is turned or halved."""
    reach = np.hypot(regions.x - 127.5, regions.y - 127.5) + regions.radius
    return regions.select((reach < 115) & (regions.radius > 9)).select(slice(count))


def share_found_again(expected, found):
    distance = np.hypot(expected.x[:, None] - found.x, expected.y[:, None] - found.y)
    ratio = np.abs(np.log(expected.radius[:, None] / found.radius))
    return ((distance < 0.3 * expected.radius[:, None]) & (ratio < np.log(1.3))).any(axis=1).mean()


@pytest.mark.parametrize("radius", [6, 11, 17, 30])
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    ("detector", "factor"),
    [(LaplacianOfGaussian(), 3 / 2**0.5), (KadirBrady(), 2**0.5), (HarrisLaplace(), 3 / 2**0.5)],
    ids=["log", "kadir_brady", "harris_laplace"],
)
def test_a_disc_is_found_at_its_place_and_theoretical_scale(detector, factor, radius, invert):
    image = disc(131.3, 92.6, radius)
    x, y, found_radius, _ = (field[0] for field in detector.detect(1 - image if invert else image))
    assert np.hypot(x - 131.3, y - 92.6) < 0.2 * radius
    assert found_radius == pytest.approx(factor * radius, rel=0.1)


def test_log_response_to_a_disc_is_two_over_e_times_its_contrast():
    strength = LaplacianOfGaussian().detect(disc(120, 100, 14)).strength[0]
    assert strength == pytest.approx(0.6 * 2 / np.e, rel=0.04)


def test_kadir_brady_saliency_of_a_disc_is_one_bit_times_a_weight_of_two():
    image = (disc(120, 100, 20) > 0.5).astype(float)
    assert KadirBrady().detect(image).strength[0] == pytest.approx(2 * np.log(2), rel=0.1)


def test_kadir_brady_finds_texture_that_has_the_brightness_of_its_surroundings():
    inside = np.hypot(COLUMNS - 90, ROWS - 110) < 20
    image = np.where(inside, (ROWS + COLUMNS) % 2, 0.5)
    regions = KadirBrady().detect(image)
    assert np.hypot(regions.x[0] - 90, regions.y[0] - 110) < 4
    assert 20 < regions.radius[0] < 30


def test_harris_laplace_finds_the_corners_of_a_square_and_not_its_sides():
    square = (abs(COLUMNS - 120) <= 50) & (abs(ROWS - 100) <= 50)
    # A perfectly sharp corner looks the same at every scale; a rounded one has a scale to find.
    image = gaussian_filter(square * 1.0, 5) > 0.5
    regions = HarrisLaplace().detect(image)
    regions = regions.select(regions.radius < 40)
    assert len(set(zip(regions.x > 120, regions.y > 100, strict=True))) == 4
    to_corner = np.hypot(abs(regions.x - 120) - 50, abs(regions.y - 100) - 50)
    assert (to_corner < regions.radius).all()


@each_detector
@pytest.mark.parametrize("degrees", [30, 90])
def test_regions_are_found_again_after_rotation(detector, degrees):
    image, expected = turned(PHOTO, central(detector.detect(PHOTO), 20), degrees)
    found = central(detector.detect(image), 80)
    assert share_found_again(expected, found) >= 0.6
    # By chance alone, few would match.
    assert share_found_again(central(detector.detect(PHOTO), 20), found) < 0.4


@each_detector
@pytest.mark.parametrize("side", [192, 410])
def test_regions_are_found_again_after_rescaling(detector, side):
    image = Image.fromarray(PHOTO).resize((side, side), Image.Resampling.BICUBIC)
    found = central(detector.detect(image).rescale((side, side), PHOTO.shape), 80)
    assert share_found_again(central(detector.detect(PHOTO), 20), found) >= 0.6


@each_detector
def test_regions_are_sorted_and_inside_the_image(detector):
    regions = detector.detect(PHOTO[:150])
    assert regions.size > 100
    assert all(field.dtype == np.float32 for field in regions)
    assert (np.diff(regions.strength) <= 0).all()
    assert ((regions.x >= 0) & (regions.x <= 255) & (regions.y >= 0) & (regions.y <= 149)).all()


@each_detector
def test_blank_and_tiny_images_have_no_regions(detector):
    blanks = [np.full((120, 160), value, np.uint8) for value in (0, 100, 255)]
    for image in [*blanks, PHOTO[:1, :1], PHOTO[90:106, 90:106], PHOTO[:3]]:
        regions = detector.detect(image)
        assert regions.size == 0
        assert Sift().describe(image, regions).shape == (0, 128)


@pytest.mark.parametrize("kind", [HarrisLaplace, KadirBrady, LaplacianOfGaussian])
def test_an_unresolvable_radius_is_refused(kind):
    with pytest.raises(ValueError, match="min_radius"):
        kind(min_radius=0)


def similarity(first, second):
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(axis=1) / norms


@pytest.mark.parametrize("radius", [6, 12, 24, 48])
def test_descriptors_do_not_change_with_scale(radius):
    regions = Regions.of([110, 128, 150], [100, 128, 110], radius, 1)
    large = Image.fromarray(PHOTO).resize((700, 700), Image.Resampling.BICUBIC)
    enlarged = Sift().describe(large, regions.rescale(PHOTO.shape, (700, 700)))
    assert similarity(Sift().describe(PHOTO, regions), enlarged).min() > 0.93


@pytest.mark.parametrize("degrees", [40, 90, 200])
def test_only_oriented_descriptors_survive_rotation(degrees):
    regions = central(LaplacianOfGaussian().detect(PHOTO), 40)
    rotated = turned(PHOTO, regions, degrees)
    upright, oriented = (
        np.median(similarity(sift.describe(PHOTO, regions), sift.describe(*rotated)))
        for sift in (Sift(upright=True), Sift(upright=False))
    )
    assert oriented > 0.97
    assert upright < 0.75


@pytest.mark.parametrize("upright", [True, False])
def test_every_region_gets_a_descriptor_even_at_the_border_or_outsized(upright):
    regions = Regions.of([0, 29, 15, 15], [0, 29, 15, 15], [5, 5, 0.5, 900], 1)
    descriptors = Sift(upright).describe(PHOTO[100:130, 100:130], regions)
    assert descriptors.shape == (4, 128)
    assert np.isfinite(descriptors).all()
