"""The picture under a heat map: a whole-slide file, or a plain picture of all of a slide."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from bkm_jax.io.errors import DataFileError, library_errors

if TYPE_CHECKING:
    from bkm_jax.vision.images import ImageSource

WHOLE_SLIDE_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide"}
WHOLE_SLIDE_SUFFIXES |= {".czi", ".dcm"}
# The approximate area of a thumbnail, in pixels. More would add memory that a figure cannot show.
_THUMBNAIL_PIXELS = 2**21
# Pixels read from a slide at a time (64 MB as RGBA), since even its smallest level may be huge.
_BAND_PIXELS = 2**24


class Thumbnail(NamedTuple):
    """A reduced picture of a slide, and what its file says of the slide's geometry.

    Lengths are in the slide's pixels at its full size. A plain picture's file gives none of them.
    """

    picture: np.ndarray
    """(height, width, 3) uint8 RGB."""
    extent: tuple[float, float] | None = None
    """The whole slide's width and height."""
    bounds: tuple[float, float, float, float] | None = None
    """The x, y, width and height of the part that was scanned, which the picture shows."""
    pixel_size: float | None = None
    """The side of one of the slide's pixels, in micrometres."""

    @classmethod
    def of(cls, source: "ImageSource") -> "Thumbnail":
        """Read a path, a PIL image or an array."""
        if isinstance(source, str | os.PathLike) and _is_whole_slide(path := Path(source)):
            return _from_whole_slide(path)
        from bkm_jax.vision.images import load_image

        return cls(load_image(source, _THUMBNAIL_PIXELS))


def _is_whole_slide(path: Path) -> bool:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return path.suffix.lower() in WHOLE_SLIDE_SUFFIXES
    import tifffile

    # A scanner's TIFF is tiled, and has reduced copies of itself.
    with library_errors(path, "TIFF"), tifffile.TiffFile(path) as file:
        return file.pages.first.is_tiled and len(file.pages) > 1


def _from_whole_slide(path: Path) -> Thumbnail:
    """Read the scanned part of a slide in horizontal bands, and reduce each band as it comes."""
    try:
        import openslide
    except ImportError:
        problem = "a whole-slide file needs the extra bkm_jax[openslide]: "
        raise DataFileError(path, problem + "pip install openslide-python openslide-bin") from None
    with library_errors(path, "whole-slide"), openslide.OpenSlide(path) as slide:
        defaults = dict(zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True))
        x, y, width, height = (
            int(slide.properties.get(f"openslide.bounds-{name}", default))
            for name, default in defaults.items()
        )
        wanted_downsample = max((width * height / _THUMBNAIL_PIXELS) ** 0.5, 1)
        level = slide.get_best_level_for_downsample(wanted_downsample)
        downsample = slide.level_downsamples[level]
        factor = max(round(wanted_downsample / downsample), 1)
        columns, rows = round(width / downsample), round(height / downsample)
        step = factor * max(_BAND_PIXELS // (factor * columns), 1)
        bands = []
        for top in range(0, rows, step):
            size = columns, min(step, rows - top)
            band = slide.read_region((x, y + round(top * downsample)), level, size)
            band = Image.alpha_composite(Image.new("RGBA", size, "white"), band)
            bands.append(np.asarray(band.convert("RGB").reduce(factor)))
        pixel_size = float(slide.properties.get("openslide.mpp-x", 0)) or None
        return Thumbnail(np.vstack(bands), slide.dimensions, (x, y, width, height), pixel_size)
