"""Cohorts as each tool lays them out, from their tables to maps in the right place."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from bkm_jax import BayesianKernelMachine, read_bags
from bkm_jax.plots import plot_heatmap

COHORTS = Path(__file__).parents[1] / "data" / "cohorts"
TOOLS, QUICK = COHORTS / "tools", ("-q", "--inference", "laplace")
LESION = {(x, y) for x in (2048, 2560) for y in (1024, 1536)}
SLIDES = {
    "clam": "clam/h5_files/slide_1.h5",
    "stamp": "stamp/uni-7c998680/slide_1.h5",
    "torchmil": "torchmil/patches_512/features/features_UNI/slide_1.npy",
    "trident": "trident_empty/20x_256px_0px_overlap/features_uni_v1/slide_1.h5",
    "slideflow": "slideflow/slide_1.npy",
}
SIZE = "--slide-size", 10240, 7680


@pytest.fixture(scope="module")
def model():
    slides = read_bags(TOOLS / "clam", labels=TOOLS / "labels.csv")
    settings = {"inference": "laplace", "pos_label": "tumor_tissue", "progress_bar": False}
    return BayesianKernelMachine(**settings).fit(slides)


@pytest.fixture
def heatmap(bkm, model, tmp_path):
    model.save(tmp_path / "m")
    return lambda *arguments: bkm("heatmap", tmp_path / "m", *arguments, "-o", tmp_path)


def tiles(path):
    """Return the corners of each tile, the most probable last."""
    found = json.loads(path.read_text())["features"]
    found.sort(key=lambda tile: tile["properties"]["measurements"]["probability"])
    return np.array([tile["geometry"]["coordinates"][0] for tile in found])


@pytest.mark.parametrize(
    ("tool", "options"),
    [
        ("clam", ()),
        ("trident", ()),
        ("stamp", ("--pixel-size", 0.5, *SIZE)),
        ("torchmil", SIZE),
        ("slideflow", SIZE),
    ],
)
def test_the_lesion_is_in_its_place(heatmap, tmp_path, tool, options):
    result = heatmap(TOOLS / SLIDES[tool], "--thumbnail", TOOLS / "thumb.png", *options)
    assert result.code == 0, result.err
    found = tiles(tmp_path / "slide_1.geojson")
    assert set(map(tuple, found[-4:, 0])) == LESION and (np.ptp(found, axis=1) == 512).all()


def test_clam_s_map_covers_only_its_part_of_the_picture(model):
    ax = plot_heatmap(model, TOOLS / SLIDES["clam"], thumbnail=TOOLS / "thumb.png")
    assert list(ax.images[0].get_extent()) == [0, 10240, 7680, 0]


def test_what_is_not_known_is_asked_for(heatmap, tmp_path):
    picture = "--thumbnail", TOOLS / "thumb.png"
    assert "--slide-size" in heatmap(TOOLS / SLIDES["slideflow"], *picture).err
    for slide in TOOLS / SLIDES["stamp"], COHORTS / "tables/physical_coords/bags/s00.h5":
        assert "micrometres" in (error := heatmap(slide).err) and "--pixel-size" in error
    Image.new("RGB", (100, 100)).save(square := tmp_path / "square.jpg")
    assert "1.00 times as wide" in heatmap(TOOLS / SLIDES["clam"], "--thumbnail", square).err
    small = "--slide-size", 1024, 768
    assert "beyond" in heatmap(TOOLS / SLIDES["torchmil"], *picture, *small).err
    assert not list(tmp_path.glob("*.geojson"))


def test_overlapping_patches_are_neighbours_by_their_stride(model):
    ax = plot_heatmap(model, TOOLS / "trident_overlap/slide_1.h5", smooth=True)
    assert np.sum(ax.collections[0].get_array() > 0.5) == 4


def test_a_slide_with_no_tissue_stops_no_maps(heatmap, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    for name in "slide_1.h5", "slide_3.h5":
        (folder / name).write_bytes((TOOLS / SLIDES["trident"]).with_name(name).read_bytes())
    result = heatmap(folder)
    assert result.code == 0 and "slide_3" in result.err and "slide_1" in result.out


def test_a_whole_slide_gives_the_scale_and_qupath_s_origin(
    heatmap, data_dir, tmp_path, monkeypatch
):
    openslide = pytest.importorskip("openslide")
    (folder := tmp_path / "slides").mkdir()
    (folder / "a.svs").symlink_to(data_dir / "cohorts/cmu-1-small-region.svs")
    with h5py.File(features := tmp_path / "a.h5", "w") as file:
        file["feats"], file["coords"] = np.zeros((1, 4)), [[499.0, 998.0]]
        file.attrs.update(unit="um", tile_size_um=49.9)
    assert heatmap(features, "--thumbnail", folder).code == 0
    np.testing.assert_allclose(tiles(tmp_path / "a.geojson")[0, :3:2], [[1000, 2000], [1100, 2100]])

    bounds = {"x": 300, "y": 500, "width": 1500, "height": 2000}
    properties = {f"openslide.bounds-{name}": str(value) for name, value in bounds.items()}
    monkeypatch.setattr(
        openslide.OpenSlide, "properties", properties | {"openslide.mpp-x": "0.499"}
    )
    assert heatmap(features, "--thumbnail", folder).code == 0
    np.testing.assert_allclose(tiles(tmp_path / "a.geojson")[0, 0], [700, 1500])


def test_the_command_says_what_it_took(bkm, tmp_path):
    tables = "--labels", TOOLS / "stamp_clini.csv", "--labels", TOOLS / "stamp_slide.csv"
    splits = "--splits", TOOLS / "splits_0_bool.csv"
    result = bkm("fit", TOOLS / "stamp", *tables, *splits, *QUICK, "-o", tmp_path / "m")
    assert result.code == 0, result.err
    slide, patient, label, split = result.err.splitlines()[:4]
    assert "'FILENAME' of stamp_slide.csv" in slide and "12 slides" in slide
    assert "'PATIENT'" in patient and "12 groups" in patient
    assert "'isMSIH' of stamp_clini.csv" in label and "6 'MSIH', 6 'nonMSIH'" in label
    assert "splits_0_bool.csv" in split and "'train'" in split


def test_a_redirected_table_is_utf_8(model, tmp_path):
    model.save(tmp_path / "m")
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/Łódź.npy", np.zeros((2, 4)))
    command = sys.executable, "-m", "bkm_jax", "predict", tmp_path / "m", tmp_path / "in"
    written = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "Łódź," in written.decode()
