from dataclasses import dataclass, field

import numpy as np
import pytest
from PIL import Image
from skimage import data

from bkm_jax.vision.detectors import LaplacianOfGaussian
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.sift_features import DETECTORS, SiftFeatures

PHOTOS = [data.camera()[::3, ::3], data.chelsea()[::2, ::2], data.coffee()[::3, ::3]]


@dataclass
class MeanColour:
    gain: float = 1.0
    _calls: list = field(default_factory=list)

    def extract(self, image):
        self._calls.append(image.shape)
        height, width, _ = image.shape
        regions = Regions.of((width - 1) / 2, (height - 1) / 2, height / 2, 1)
        return regions, self.gain * image.mean(axis=(0, 1))[None]


def assert_same(first, second):
    for (regions, descriptors), (others, other_descriptors) in zip(first, second, strict=True):
        np.testing.assert_array_equal(regions, others)
        np.testing.assert_array_equal(descriptors, other_descriptors)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(len(PHOTOS))]
    for path, photo in zip(paths, PHOTOS, strict=True):
        Image.fromarray(photo).save(path)
    return paths


@pytest.mark.parametrize("name", DETECTORS)
def test_thresholds_give_the_average_number_of_regions_asked_for(name):
    features = SiftFeatures(DETECTORS[name], regions_per_image=30, spread=2)
    found = Extraction(None).fit_extract(features, PHOTOS)
    counts = np.array([regions.size for regions, _ in found]) / len(features.detectors)
    assert counts.mean() == pytest.approx(30, abs=0.5)
    assert 15 <= counts.min() < counts.max() <= 60
    np.testing.assert_allclose(np.linalg.norm(found[0][1], axis=1), 1, rtol=1e-5)
    alone = SiftFeatures(DETECTORS[name], regions_per_image=30, spread=2).fit(PHOTOS)
    assert alone.thresholds == features.thresholds
    np.testing.assert_array_equal(alone.extract(PHOTOS[1])[1], found[1][1])


def test_regions_come_back_in_the_pixels_of_the_original():
    extractor = MeanColour()
    [(regions, _)] = Extraction(40 * 30).extract(extractor, [np.zeros((300, 400), np.uint8)])
    assert extractor._calls == [(30, 40, 3)]
    np.testing.assert_allclose(np.ravel(regions), [199.5, 149.5, 150, 1])


def test_threads_and_the_cache_change_nothing(files, tmp_path):
    plain = Extraction(30_000, n_jobs=1).fit_extract(SiftFeatures(), PHOTOS)
    for _ in range(2):
        extraction = Extraction(30_000, tmp_path / "cache", n_jobs=2)
        assert_same(extraction.fit_extract(SiftFeatures(), files), plain)


def test_one_detection_serves_every_training_set_and_combination(files, tmp_path, monkeypatch):
    extraction = Extraction(30_000, tmp_path / "cache")
    extraction.fit_extract(SiftFeatures(), files)
    monkeypatch.delattr(LaplacianOfGaussian, "detect")
    found = extraction.fit_extract(SiftFeatures(DETECTORS["log"]), files[1:])
    assert np.mean([regions.size for regions, _ in found]) == 100


def test_the_cache_follows_content_and_settings_but_not_names(files, tmp_path):
    def calls(images, gain=1.0, pixels=2000):
        extractor = MeanColour(gain)
        found = Extraction(pixels, tmp_path / "cache").extract(extractor, images)
        assert_same(found, Extraction(pixels).extract(MeanColour(gain), images))
        return len(extractor._calls)

    assert calls(files) == 3
    files[0] = files[0].rename(tmp_path / "renamed.png")
    assert calls(files) == 0
    Image.fromarray(255 - PHOTOS[1]).save(files[1])
    assert calls(files) == 1
    assert calls(files, gain=2.0) == 3
    assert calls(files, pixels=3000) == 3
    assert [calls([PHOTOS[0].copy()]) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("length", [0, 3, 200])
def test_a_damaged_cache_entry_is_made_again(files, tmp_path, length):
    extraction, extractor = Extraction(2000, tmp_path / "cache"), MeanColour()
    expected = extraction.extract(extractor, files)
    entry = next((tmp_path / "cache").rglob("*.npz"))
    entry.write_bytes(entry.read_bytes()[:length])
    for _ in range(2):
        assert_same(extraction.extract(extractor, files), expected)
    assert len(extractor._calls) == len(files) + 1


def test_a_full_disk_warns_and_still_returns_the_features(files, tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.warns(RuntimeWarning, match="No space"):
        found = Extraction(2000, tmp_path / "cache", n_jobs=1).extract(MeanColour(), files)
    assert len(found) == 3
    assert not list((tmp_path / "cache").glob("*/*"))


def test_a_bad_image_is_named(files):
    files[2].write_text("not a picture")
    with pytest.raises(ValueError, match=r"Image 2.*2\.png"):
        Extraction().extract(MeanColour(), files)


def test_an_extractor_that_breaks_the_interface_is_named():
    with pytest.raises(ValueError, match=r"MeanColour\.extract returned NaN"):
        Extraction().extract(MeanColour(np.nan), PHOTOS)
    with pytest.raises(ValueError, match="one row of descriptors a region"):
        Extraction().extract(MeanColour(np.ones((2, 1))), PHOTOS)
