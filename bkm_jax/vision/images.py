"""Read photographs and masks as people really save them, and bring them to a common scale."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bkm_jax.io.images import IMAGE_SUFFIXES

ImageSource = str | os.PathLike | Image.Image | np.ndarray

#: The area, in pixels, that images are resized to by default: 320 x 240 for a 4:3 photograph.
#: A larger one shows smaller objects, and takes longer to describe.
WORKING_PIXELS = 76_800
#: An area in pixels. To bound memory, a larger image is refused from its header, before decoding.
MAX_PIXELS = 150_000_000
#: A factor on each side. Enlarging adds no detail, so a thumbnail stays below the working scale.
MAX_ENLARGEMENT = 2.0
# The log of the ratio by which a mask's proportions may differ from its image's, besides rounding.
# A larger difference suggests that the mask is turned or cropped, or belongs to another image.
_ASPECT_TOLERANCE = 0.01
# The brightest pixel in this many, or the brightest of a smaller image, is ignored in finding the
# white level, since it may be a sensor's hot pixel.
_PIXELS_PER_HOT_PIXEL = 10_000
# An area in pixels. In a smaller image every pixel matters, so none is taken to be hot.
_MIN_PIXELS_FOR_HOT = 100
# The share by which float values may overshoot their range, as they do after filtering.
_FLOAT_OVERSHOOT = 0.25

_Item = TypeVar("_Item")
_BITS_PER_SAMPLE = ExifTags.Base.BitsPerSample
_HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")


def list_images(folder: str | os.PathLike) -> list[Path]:
    """List the image files in a folder and its subfolders, sorted by path.

    Extensions match in any letter case. Other files, and hidden files and folders such as
    `.DS_Store` or `._photo.jpg`, are skipped.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if not paths:
        raise ValueError(f"{folder} holds no images (JPEG, PNG, TIFF, WebP, ...).")
    return paths


def as_image_list(images: Iterable[_Item]) -> list[_Item]:
    """Return several images as a list, refusing one image that would be mistaken for many."""
    # A stack of grey images has three axes too, but is wider than a pixel has channels.
    is_single_array = (
        isinstance(images, np.ndarray)
        and images.dtype.kind in "buif"
        and (images.ndim < 3 or (images.ndim == 3 and images.shape[2] <= 4))
    )
    if is_single_array or isinstance(images, str | os.PathLike | Image.Image):
        raise ValueError(
            "Expected several images. Write [image] for a single one, and list_images(folder) "
            "for a folder."
        )
    if hasattr(images, "columns"):
        raise ValueError("Expected several images, got a table. Pass its column of paths.")
    sources = list(images)
    if not sources:
        raise ValueError("Expected at least one image, got none.")
    return sources


def load_image(source: ImageSource, pixels: int | None = None) -> NDArray[np.uint8]:
    """Read an image as upright 8-bit RGB, of shape (height, width, 3).

    Parameters
    ----------
    source : path, PIL image or array
        Grey, RGB, RGBA, palette, CMYK or 16-bit. Transparency is laid over white and EXIF
        rotation is applied. Arrays have channels last; floats run from 0 to 1 or to 255.
    pixels : int, optional
        Resize to about this area, keeping the aspect ratio and enlarging at most twofold.
        By default the image keeps its own size.
    """
    with _opened(source) as image:
        pixels_16_bit = _read_16_bit(image, source)
        height, width = _working_shape(_upright_shape(image), pixels)
        if pixels is not None and image is not source:
            # JPEG decodes at 1/2, 1/4 or 1/8 scale for a fraction of the cost. Staying above twice
            # the target leaves the last step, and so the sharpness, the same for every format.
            image.draft(None, _working_shape((image.width, image.height), 4 * pixels))
        if pixels_16_bit is not None:
            opacity = (pixels_16_bit[..., 3:4] >> 8).astype(np.uint8)
            image = _from_array(np.dstack([_to_bytes(pixels_16_bit[..., :3]), opacity]))
        upright = _grey_or_rgb(ImageOps.exif_transpose(image))
        resized = upright.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0)
        return np.array(resized.convert("RGB"))


def image_shape(source: ImageSource) -> tuple[int, int]:
    """Return the (height, width) of an image as it is displayed, after EXIF rotation."""
    with _opened(source) as image:
        return _upright_shape(image)


def load_mask(source: ImageSource, shape: tuple[int, ...] | None = None) -> NDArray[np.bool_]:
    """Read a mask: black, zero or transparent is background, and anything else is the object.

    In a palette image with no black or transparent pixel, index 0 is background. With `shape`, the
    mask is resized to that (height, width), whose proportions it must share.
    """
    with _opened(source) as image:
        pixels_16_bit = _read_16_bit(image, source)
        upright = ImageOps.exif_transpose(image)
        if pixels_16_bit is None and upright.mode in _HIGH_DEPTH_MODES:
            values = np.abs(np.asarray(upright))
        else:
            pixels = np.asarray(upright.convert("RGBA")) if pixels_16_bit is None else pixels_16_bit
            has_transparency = pixels.shape[2] == 4 and np.ptp(pixels[..., 3]) > 0
            values = pixels[..., 3] if has_transparency else pixels[..., :3].max(axis=2)
            # Where no colour is black, a palette's colours only show its indices.
            if upright.mode == "P" and values.all():
                values = np.asarray(upright)
        # Lossy formats leave faint ripples in the background.
        lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
        mask = values > (values.max() / 2 if lossy else 0)
    if shape is None or mask.shape == shape[:2]:
        return mask
    height, width = shape[:2]
    rounding = 1 / min(height, width) + 1 / min(mask.shape)
    if abs(np.log(mask.shape[0] * width / (mask.shape[1] * height))) > _ASPECT_TOLERANCE + rounding:
        raise ValueError(
            f"{_name(source)} is a mask of {mask.shape[1]} x {mask.shape[0]} pixels, but its image "
            f"has the proportions {width} x {height}. Give it the image's size and orientation."
        )
    coverage = Image.fromarray(mask).convert("L").resize((width, height), Image.Resampling.BOX)
    return np.asarray(coverage) > 127


def _name(source: ImageSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The image"


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open any source lazily, and put its name on whatever goes wrong while it is decoded."""
    if not isinstance(source, str | os.PathLike):
        image = source if isinstance(source, Image.Image) else _from_array(np.asarray(source))
        _check_size(image.width, image.height)
        yield image
        return
    with open(source, "rb") as file:
        try:
            image = Image.open(file)
            _check_size(image.width, image.height)
            yield image
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"Cannot read {_name(source)}: it has more than the limit of "
                f"{MAX_PIXELS // 10**6} megapixels. Shrink it, or cut it into tiles."
            ) from error
        except ValueError as error:
            raise ValueError(f"Cannot read {_name(source)}: {error}") from error
        except UnidentifiedImageError as error:
            raise ValueError(
                f"Cannot read {_name(source)}: it is damaged or in an unknown format. "
                "Remove it, or save it again as JPEG, PNG, TIFF or WebP."
            ) from error
        except (OSError, SyntaxError, EOFError, TypeError, RuntimeError) as error:
            # The decoders report damage with any of these.
            raise ValueError(
                f"Cannot read {_name(source)}: it is damaged ({error}). Remove or replace it."
            ) from error


def _read_16_bit(image: Any, source: ImageSource) -> NDArray | None:
    """Read a 16-bit TIFF or colour PNG as upright (height, width, channels), or return None.

    Pillow keeps only the high bytes of colours, and misreads some kinds of such TIFF.
    """
    if not isinstance(source, str | os.PathLike):
        return None
    if image.format == "TIFF" and np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 8)) == 16:
        import tifffile

        with tifffile.TiffFile(source) as file:
            page: Any = file.pages.first
            if page.photometric.name not in ("RGB", "MINISWHITE"):
                return None
            pixels = (
                np.moveaxis(page.asarray(), page.axes.index("S"), 2)
                if "S" in page.axes
                else page.asarray()[..., None]
            )
            pixels = np.invert(pixels) if page.photometric.name == "MINISWHITE" else pixels
    elif image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0][3]):
        import imagecodecs

        pixels = imagecodecs.png_decode(Path(source).read_bytes())
    else:
        return None
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    for plane in planes:
        plane.info["exif"] = exif.tobytes()
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"An image must have between 1 pixel and {MAX_PIXELS // 10**6} megapixels, got "
            f"{width} x {height}. Shrink a large one, or cut it into tiles."
        )


def _from_array(array: NDArray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (2, 3, 4))
    if not shaped or array.dtype.kind not in "buif":
        raise ValueError(
            "An image must be a path, a PIL image or a numeric array of shape (height, width) or "
            f"(height, width, 3 or 4), got {array.dtype} of shape {array.shape}."
        )
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(_to_bytes(array))


def _to_bytes(array: NDArray) -> NDArray[np.uint8]:
    """Map pixel values to 0..255, judging white from their type and range."""
    if array.dtype == np.uint8:
        return array
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("The image holds NaN or inf. Replace those pixels.")
    count = array.shape[0] * array.shape[1]
    if count >= _MIN_PIXELS_FOR_HOT and array.dtype.kind != "b":
        brightest = array.reshape(count, -1).max(axis=1)
        rank = count - 1 - max(count // _PIXELS_PER_HOT_PIXEL, 1)
        high = float(np.partition(brightest, rank)[rank]) or high
    # 4095 is for cameras that store 12 bits in 16.
    whites = {"b": [1], "f": [1, 255, 4095, 65535]}.get(array.dtype.kind, [255, 4095, 65535])
    slack = _FLOAT_OVERSHOOT if array.dtype.kind == "f" else 0.0
    for white in whites:
        if low >= -slack * max(high, 1) and high <= (1 + slack) * white:
            return np.rint(array.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
    raise ValueError(
        f"The image's values run from {low:g} to {high:g}. Rescale them to 0..1 or 0..255."
    )


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit grey or RGB, laying any transparency over white."""
    if image.mode in _HIGH_DEPTH_MODES:
        # Pillow's own conversion would clip at 255 rather than scale.
        return Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _upright_shape(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF by itself, and reports the turned size.
    orientation = None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    turned = orientation in range(5, 9)  # These EXIF codes swap the two axes.
    return (image.width, image.height) if turned else (image.height, image.width)


def _working_shape(shape: tuple[int, int], pixels: int | None) -> tuple[int, int]:
    """Scale `shape` to an area of about `pixels`, enlarging by at most `MAX_ENLARGEMENT`."""
    if pixels is None:
        return shape
    factor = min((pixels / (shape[0] * shape[1])) ** 0.5, MAX_ENLARGEMENT)
    return max(round(shape[0] * factor), 1), max(round(shape[1] * factor), 1)
