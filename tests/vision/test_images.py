import io
import runpy
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from skimage import data

from bkm_jax.vision import opencv
from bkm_jax.vision.images import image_shape, list_images, load_image, load_mask

PHOTO = Image.fromarray(data.astronaut()[:384]).resize((160, 120))
RGB, GREY = np.asarray(PHOTO), np.asarray(PHOTO.convert("L"))


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "RGB"),
        ("a.jpg", "L"),
        ("a.jpeg", "CMYK"),
        ("größe 写真.png", "RGB"),
        ("a.png", "RGBA"),
        ("a.png", "LA"),
        ("a.png", "P"),
        ("a.gif", "P"),
        ("a.TIFF", "CMYK"),
        ("a.tif", "F"),
        ("a.webp", "RGB"),
    ],
)
def test_every_format_and_mode_reads_as_the_same_picture(tmp_path, name, mode):
    image = PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)
    image.save(tmp_path / name, **({} if "tif" in name.lower() else {"quality": 95}))
    expected = np.dstack([GREY] * 3) if mode in ("L", "LA", "F") else RGB
    loaded = load_image(tmp_path / name)
    assert loaded.dtype == np.uint8
    assert difference(loaded, expected) < 5


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_files_are_scaled_rather_than_clipped(tmp_path, name, white):
    Image.fromarray((GREY * (white / 255)).round().astype(np.uint16)).save(tmp_path / name)
    np.testing.assert_array_equal(load_image(tmp_path / name)[..., 0], GREY)


@pytest.mark.parametrize(
    "array",
    [RGB / 255, RGB.astype(np.float32), RGB.astype(int), RGB.astype(np.uint16) * 257, RGB.tolist()],
    ids=["unit", "float", "int", "16-bit", "list"],
)
def test_arrays_of_any_type_read_alike(array):
    np.testing.assert_array_equal(load_image(array), RGB)


def test_booleans_are_black_and_white_and_transparency_is_white():
    np.testing.assert_array_equal(load_image(GREY > 99)[..., 1], 255 * (GREY > 99))
    assert (load_image(np.dstack([RGB, 0 * GREY])) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_exif_rotation_is_applied(tmp_path, name, orientation):
    undo = {3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    PHOTO.transpose(Image.Transpose[undo]).save(tmp_path / name, exif=exif)
    assert image_shape(tmp_path / name) == (120, 160)
    assert difference(load_image(tmp_path / name), RGB) < 8
    assert difference(load_image(tmp_path / name, 1200), load_image(RGB, 1200)) < 8
    with Image.open(tmp_path / name) as opened:
        for _ in range(2):
            assert difference(load_image(opened), RGB) < 8


def test_a_phone_picture_is_brought_to_the_working_scale(tmp_path):
    PHOTO.resize((5664, 4248), Image.Resampling.NEAREST).save(tmp_path / "phone.jpg")
    assert image_shape(tmp_path / "phone.jpg") == (4248, 5664)
    assert difference(load_image(tmp_path / "phone.jpg", 160 * 120), RGB) < 4


@given(st.integers(1, 400), st.integers(1, 400))
def test_the_working_scale_keeps_proportions_and_enlarges_at_most_twofold(height, width):
    loaded = load_image(np.zeros((height, width), np.uint8), 10_000)
    factor = min(2, 100 / np.sqrt(height * width))
    assert loaded.shape == pytest.approx((factor * height, factor * width, 3), abs=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_named(tmp_path, kind, share):
    buffer = io.BytesIO()
    PHOTO.save(buffer, kind)
    (tmp_path / "broken.img").write_bytes(buffer.getvalue()[: int(share * buffer.tell())])
    with pytest.raises(ValueError, match=r"broken\.img"):
        load_image(tmp_path / "broken.img")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_image(tmp_path / "absent.jpg")


@pytest.mark.parametrize("side", [13_000, 50_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    buffer = io.BytesIO()
    PHOTO.save(buffer, "PNG")
    content = bytearray(buffer.getvalue())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"huge\.png.*150 megapixels"):
        load_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 50, 50)), "shape"),
        (None, "path"),
        (np.zeros((0, 5)), "1 pixel"),
        (np.full((5, 5), np.nan), "NaN"),
        (np.full((5, 5), -100.0), "Rescale"),
    ],
)
def test_bad_arrays_are_explained(array, message):
    with pytest.raises(ValueError, match=message):
        load_image(array)


def test_listing_skips_stray_files(tmp_path):
    wanted = ["B.JPG", "sub/é.webp"]
    for name in [*wanted, ".DS_Store", "._B.JPG", "Thumbs.db", ".cache/a.png", "__MACOSX/a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="no images"):
        list_images(tmp_path / "empty")


def test_masks_read_alike_however_they_were_saved(tmp_path):
    mask = np.zeros((120, 160), bool)
    mask[20:70, 42:100] = True
    drawn = Image.fromarray(mask).convert("L")
    drawn.save(tmp_path / "mask.jpg")
    ImageOps.colorize(drawn, "black", "navy").quantize().save(tmp_path / "palette.png")
    cut_out = np.dstack([0 * RGB, np.asarray(drawn)])
    files = [tmp_path / "mask.jpg", tmp_path / "palette.png"]
    for source in [mask, mask * 1, mask * 1.0, mask.astype(np.uint16), drawn, cut_out, *files]:
        np.testing.assert_array_equal(load_mask(source), mask)
    np.testing.assert_array_equal(load_mask(mask, (60, 80)), mask[::2, ::2])
    with pytest.raises(ValueError, match="proportions"):
        load_mask(mask, (160, 120))


def test_a_missing_libgl_comes_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(ImportError, match=r"(?s)needs libGL.*opencv-python-headless"):
        runpy.run_path(opencv.__file__)


AWKWARD = Path(__file__).parents[1] / "data" / "awkward"


def test_twelve_bits_of_colour_fill_the_range():
    image = load_image(AWKWARD / "rgb12.png")
    assert image.max() == 255 and len(np.unique(image)) > 32


@pytest.mark.parametrize("name", ["m16.png", "pal.png"])
def test_deep_and_palette_masks(name):
    assert load_mask(AWKWARD / name).mean() == 0.25


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_hot_pixel_does_not_set_the_white_level(tmp_path, name, channels):
    pixels = np.full((20, 30, channels), 4095, np.uint16)
    pixels[..., 1:], pixels[0, 0] = 2048, 65535
    cv2.imwrite(str(tmp_path / name), pixels)
    assert load_image(tmp_path / name)[5, 5].tolist() == [255 if channels == 1 else 128] * 2 + [255]


@pytest.mark.parametrize(
    ("name", "shape", "corner"),
    [
        ("planar16z.tif", (40, 80), np.s_[:10, :20]),
        ("miniswhite16.tif", (40, 80), np.s_[:10, :20]),
        ("rgba16_o6.png", (80, 40), np.s_[:20, -10:]),
    ],
)
def test_sixteen_bits_by_plane_inverted_or_turned(name, shape, corner):
    image, expected = load_image(AWKWARD / name), np.zeros(shape, bool)
    expected[corner] = True
    assert image_shape(AWKWARD / name) == shape
    np.testing.assert_array_equal(image[..., 0] > 127, expected)
    assert "white" in name or image[expected, 1:].max() < 128


@pytest.mark.parametrize(
    "options", [{"compression": "lzw"}, {"byteorder": ">"}, {"tile": (16, 16)}]
)
def test_a_deep_tiff_is_turned_as_a_plain_one_is(tmp_path, options):
    turned = {"photometric": "rgb", "extratags": [(274, "H", 1, 8)]}
    tifffile.imwrite(tmp_path / "deep.tif", RGB.astype(np.uint16) * 257, **turned, **options)
    np.testing.assert_array_equal(load_image(tmp_path / "deep.tif"), np.rot90(RGB))
