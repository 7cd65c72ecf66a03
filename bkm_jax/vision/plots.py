"""Pictures of what was found in an image. Each draws on `ax`, or on new axes, and returns them."""

import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import Colormap, Normalize
from matplotlib.patches import Circle, Rectangle
from numpy.typing import ArrayLike
from PIL import Image

from bkm_jax.vision.checks import check_probabilities, check_regions
from bkm_jax.vision.images import ImageSource, load_image
from bkm_jax.vision.overlay import tint
from bkm_jax.vision.regions import Regions

_COLORMAP = "viridis"
# The side of a prototype's tile, in pixels: large enough to make out, with eight in a row.
_TILE_SIDE = 64
# Pixels of white between tiles, to keep them apart.
_TILE_GAP = 4
# How far a tile reaches from its region's centre, in radii. SIFT's default grid reaches as far.
_TILE_REACH = 2.0


def plot_regions(
    image: ImageSource,
    regions: Regions,
    probabilities: ArrayLike,
    *,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw regions as circles coloured by probability, the likeliest on top (Fig. 14).

    Parameters
    ----------
    image : path, PIL image or array
    regions : Regions
        In the pixels of `image`.
    probabilities : array of shape (regions,)
    colorbar : bool
    ax : Axes, optional
    """
    values = check_regions(regions, probabilities)
    ax = _show(_grey(image), ax)
    order = np.argsort(values)
    circles = [Circle((regions.x[i], regions.y[i]), regions.radius[i]) for i in order]
    colors = plt.get_cmap(_COLORMAP)(values[order])
    widths = 0.6 + 1.2 * values[order]
    outlines = PatchCollection(circles, facecolor="none", edgecolor=colors, linewidth=widths)
    ax.add_collection(outlines, autolim=False)
    if colorbar:
        _add_colorbar(ax, _COLORMAP)
    return ax


def plot_localization(
    image: ImageSource,
    probabilities: ArrayLike,
    *,
    boxes: ArrayLike = (),
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Tint and outline the parts of an image where its map passes 0.5 (Fig. 20).

    Parameters
    ----------
    image : path, PIL image or array
    probabilities : array of shape (height, width)
        As `localize` returns them.
    boxes : array of shape (boxes, 5)
        Boxes to draw, as `detect` returns them.
    colorbar : bool
    ax : Axes, optional
    """
    pixels = load_image(image)
    values = check_probabilities(probabilities, pixels.shape[:2], "The map")
    ax = _show(pixels, ax)
    ax.imshow(values, cmap=tint(0.5), vmin=0, vmax=1)
    for x0, y0, x1, y1, *_ in np.asarray(boxes):
        corner = x0 - 0.5, y0 - 0.5
        ax.add_artist(Rectangle(corner, x1 - x0, y1 - y0, fill=False, color="cyan", linewidth=1.5))
    if min(values.shape) > 1 and values.min() < 0.5 < values.max():
        ax.contour(values > 0.5, levels=[0.5], colors="white", linewidths=1)
    if colorbar:
        _add_colorbar(ax, tint(0.5))
    return ax


def plot_prototypes(
    images: Sequence[ImageSource],
    regions: Sequence[Regions],
    scores: Sequence[ArrayLike] | np.ndarray,
    *,
    count: int = 24,
    columns: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """Tile the image patches with the highest scores, best first, each with its score.

    Parameters
    ----------
    images : sequence of paths, PIL images or arrays
        Only the images that hold a chosen patch are read.
    regions : sequence of Regions
        Each image's regions, in that image's pixels.
    scores : one array an image, or those arrays joined
        The model's `inclusion_proba_` shows its prototypes: the regions that serve as kernel
        centres, for the object or against it.
    count, columns : int
        The most patches to show, in all and in a row. Patches that score 0 are left out.
    ax : Axes, optional
    """
    sizes = [circles.size for circles in regions]
    values = np.hstack([[], *scores])
    if len(images) != len(regions) or len(values) != sum(sizes):
        raise ValueError(
            f"Expected one set of regions an image and one score a region; got {len(images)} "
            f"images, {len(regions)} sets holding {sum(sizes)} regions, and {len(values)} scores."
        )
    if count < 1 or columns < 1:
        raise ValueError(f"count and columns must be at least 1, got {count} and {columns}.")
    best = np.argsort(-values, kind="stable")[:count]
    best = best[values[best] > 0]
    image_indices = np.repeat(np.arange(len(sizes)), sizes)[best]
    chosen = Regions.concatenate(regions).select(best)

    columns = max(min(columns, len(best)), 1)
    rows = max(math.ceil(len(best) / columns), 1)
    step = _TILE_SIDE + _TILE_GAP
    corners = [(slot % columns * step, slot // columns * step) for slot in range(len(best))]
    sheet = Image.new("RGB", (columns * step - _TILE_GAP, rows * step - _TILE_GAP), "white")
    for image_index in np.unique(image_indices):
        picture = Image.fromarray(load_image(images[image_index]))
        for slot in np.flatnonzero(image_indices == image_index):
            tile = _cut_tile(picture, chosen.x[slot], chosen.y[slot], chosen.radius[slot])
            sheet.paste(tile, corners[slot])

    ax = _show(np.asarray(sheet), ax)
    backing = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
    for (left, top), value in zip(corners, values[best], strict=True):
        ax.text(left + 2, top + 2, f"{value:.2f}", color="white", size=7, va="top", bbox=backing)
    return ax


def _cut_tile(picture: Image.Image, x: float, y: float, radius: float) -> Image.Image:
    reach = max(round(_TILE_REACH * radius), 1)
    left, top = round(x) - reach, round(y) - reach
    patch = picture.crop((left, top, left + 2 * reach + 1, top + 2 * reach + 1))
    return patch.resize((_TILE_SIDE, _TILE_SIDE), Image.Resampling.BICUBIC)


def _grey(image: ImageSource) -> np.ndarray:
    """Drop an image's colours, which would be mistaken for probabilities."""
    return np.asarray(Image.fromarray(load_image(image)).convert("L").convert("RGB"))


def _show(pixels: np.ndarray, ax: Axes | None) -> Axes:
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    ax.imshow(pixels)
    ax.set_axis_off()
    return ax


def _add_colorbar(ax: Axes, colormap: str | Colormap) -> None:
    scale = ScalarMappable(Normalize(0, 1), colormap)
    ax.figure.colorbar(scale, cax=ax.inset_axes((1.02, 0, 0.035, 1)), label="P(object)")
