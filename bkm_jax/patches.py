"""The heat map of a slide: its patches' positions and predictions, as a figure or as GeoJSON."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm, Normalize

from bkm_jax.data.bags import slide_files
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.value_model import ValueModel
from bkm_jax.io import Bags
from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.cohort import read_slide
from bkm_jax.io.placement import Placement, stride
from bkm_jax.io.source import MAX_BYTES
from bkm_jax.model.types import FilePath
from bkm_jax.thumbnails import Thumbnail

if TYPE_CHECKING:
    from bkm_jax.vision.images import ImageSource

_COLORMAP = "inferno"
_TITLES = {
    "probability": "P(patch is positive)",
    "value": "the patch's value",
    "risk": "the patch's part in the log hazard ratio",
}
# The relative difference allowed between a thumbnail's size or proportions and its slide's, besides
# rounding. A larger one suggests margins or another slide, which would misplace the patches.
_SHAPE_TOLERANCE = 0.02
# The least range of the colour scale to either side of 0, in log hazard ratios. It keeps a slide
# whose patches all matter little from being drawn in strong colours.
_MIN_RISK_RANGE = 0.5
# The least top of the colour scale for standard deviations, in the mapped quantity's unit. It keeps
# a slide whose patches are all certain from looking uncertain.
_MIN_STD_RANGE = 0.1
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


class PatchMap(NamedTuple):
    """A model's prediction for each patch of one slide, and where each patch lies."""

    coords: np.ndarray
    """(patches, 2) top-left corners, y downwards. In pixels, unless `placement` says otherwise."""
    placement: Placement
    probability: np.ndarray
    """(patches,) the posterior mean of `quantity`, which is a probability only for a classifier."""
    std: np.ndarray
    """(patches,) its posterior standard deviation."""
    thumbnail: Thumbnail | None
    quantity: str = "probability"
    """What is mapped: "probability", a regressor's "value" or a survival model's "risk"."""

    @classmethod
    def of(
        cls,
        model: BagModel,
        slide: FilePath | Bags,
        smooth: bool = True,
        label: Any = None,
        thumbnail: "ImageSource | None" = None,
        pixel_size: float | None = None,
        slide_size: tuple[float, float] | None = None,
        needs_pixels: bool = False,
    ) -> "PatchMap":
        """Predict for a slide's file, or for `Bags` of one slide. See `plot_heatmap`.

        `needs_pixels` refuses coordinates that cannot be converted from micrometres, as GeoJSON
        requires. A thumbnail implies it.
        """
        if isinstance(slide, str | os.PathLike):
            slide = read_slide(Path(slide), MAX_BYTES)
        if not isinstance(slide, Bags) or len(slide) != 1:
            raise ValueError(
                "A heat map is of one slide. Give its file, or Bags such as bags[[0]]."
            )
        if (coords := slide._coords()) is None or coords.shape[1] != 2:
            raise ValueError(
                f"Slide {slide.ids[0]!r} has no coordinates. Save 'coords' with its features."
            )
        if not isinstance(model, BagModel):
            raise ValueError("A heat map is of a slide's patches. Give a model fitted on bags.")
        picture = None if thumbnail is None else Thumbnail.of(thumbnail)
        coords, placement = _in_pixels(slide, coords, picture, pixel_size, slide_size)
        if placement.in_micrometres and (needs_pixels or picture):
            raise ValueError(
                f"The coordinates of slide {slide.ids[0]!r} are in micrometres (um), and the size "
                "of its pixels is not known. Set pixel_size, in micrometres, or give the "
                "whole-slide file as `thumbnail`."
            )
        if picture is not None:
            picture = _with_bounds(picture, coords, placement, f"slide {slide.ids[0]!r}")
        slide = slide if smooth else replace(slide, coords=None)
        if model._encoding.covariates and slide.covariates is None:
            # Missing covariates count as average, which moves all of a slide's patches alike.
            names = list(dict.fromkeys(covariate.name for covariate in model._encoding.covariates))
            slide = replace(slide, covariates=pd.DataFrame(np.nan, slide.ids, names))
        if isinstance(model, ValueModel):
            if label is not None:
                raise ValueError("This model has no classes. Give no label.")
            [mean], [std] = model.predict_instances(slide, return_std=True)
            quantity = "risk" if hasattr(model, "predict_survival") else "value"
            return cls(coords, placement, mean, std, picture, quantity)
        [mean], [std] = model.predict_instance_proba(slide, return_std=True)
        names = [str(name) for name in model.classes_]
        if mean.ndim == 2:
            if str(label) not in names:
                raise ValueError(f"The model has several classes. Give the label to map: {names}.")
            column = names.index(str(label))
            mean, std = mean[:, column], std[:, column]
        elif label is not None and str(label) != str(model.pos_label_):
            raise ValueError(f"This model maps only {model.pos_label_!r}. Give no label.")
        return cls(coords, placement, mean, std, picture)

    def outlines(self, side: float | None = None) -> np.ndarray:
        """Return each patch's closed outline, (patches, 5, 2). A shorter `side` shrinks it."""
        size = self.placement.patch_size or 1.0
        side = min(side or size, size)
        return self.coords[:, None] + (size - side) / 2 + side * _UNIT_SQUARE

    def color_scale(self) -> ScalarMappable:
        """Return the mapping from the patches' predictions to colours."""
        if self.quantity == "probability":
            return ScalarMappable(Normalize(0, 1), _COLORMAP)
        if self.quantity == "value":
            return ScalarMappable(
                Normalize(self.probability.min(), self.probability.max()), _COLORMAP
            )
        half_range = max(np.abs(self.probability).max(), _MIN_RISK_RANGE)
        return ScalarMappable(CenteredNorm(0, half_range), "coolwarm")

    def draw(self, ax: Axes, uncertainty: bool) -> Axes:
        """Shade the patches by prediction or by standard deviation, over any thumbnail."""
        low, high = self.outlines().min(axis=(0, 1)), self.outlines().max(axis=(0, 1))
        if self.thumbnail and self.thumbnail.bounds:
            low, high = np.cumsum(np.reshape(self.thumbnail.bounds, (2, 2)), axis=0)
            ax.imshow(self.thumbnail.picture, extent=(low[0], high[0], high[1], low[1]))
        if uncertainty:
            scale = ScalarMappable(Normalize(0, max(self.std.max(), _MIN_STD_RANGE)), "viridis")
        else:
            scale = self.color_scale()
        squares = PolyCollection(
            # Overlapping patches would hide one another, so they shrink to the step between them.
            self.outlines(stride(self.coords)),  # type: ignore[arg-type]
            array=self.std if uncertainty else self.probability,
            cmap=scale.cmap,
            norm=scale.norm,
            alpha=1 if self.thumbnail is None else 0.55,
            antialiased=False,
            linewidth=0,
        )
        ax.add_collection(squares)
        name = "posterior standard deviation" if uncertainty else _TITLES[self.quantity]
        ax.figure.colorbar(squares, ax=ax, label=name, shrink=0.8)
        ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
        ax.set_xlabel("micrometres" if self.placement.in_micrometres else "pixels")
        return ax

    def write_geojson(self, path: Path) -> None:
        """Write each patch as one of QuPath's tiles, with its colour, prediction and "std"."""
        # QuPath counts from the corner of the part that was scanned.
        origin = self.thumbnail.bounds[:2] if self.thumbnail and self.thumbnail.bounds else 0
        colours = self.color_scale().to_rgba(self.probability, bytes=True)[:, :3].tolist()
        values = np.column_stack([self.probability, self.std]).astype(float).round(5).tolist()
        outlines = (self.outlines() - origin).tolist()
        tiles = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [outline]},
                "properties": {
                    "objectType": "tile",
                    "color": colour,
                    "measurements": {self.quantity: mean, "std": std},
                },
            }
            for outline, colour, (mean, std) in zip(outlines, colours, values, strict=True)
        ]
        with atomic_write(path, "w") as file:
            # Unlike `json.dump`, this encodes in C.
            file.write(json.dumps({"type": "FeatureCollection", "features": tiles}))


def _in_pixels(
    slide: Bags,
    coords: np.ndarray,
    thumbnail: Thumbnail | None,
    pixel_size: float | None,
    slide_size: tuple[float, float] | None,
) -> tuple[np.ndarray, Placement]:
    """Return the coordinates and their placement, in pixels unless a pixel's size is unknown."""
    lengths = [length for length in (pixel_size, *(slide_size or ())) if length is not None]
    if not all(0 < length < np.inf for length in lengths):
        raise ValueError("pixel_size and slide_size must be above zero. Correct them.")
    files = slide_files(slide)
    stored = files.slides[0].placement if files else Placement()
    stored_size = slide.patch_sizes[0] if slide.patch_sizes else None
    size = stored_size or stride(coords) or 1.0
    pixel_size = pixel_size or (thumbnail.pixel_size if thumbnail else None)
    if stored.in_micrometres and pixel_size:
        return coords / float(pixel_size), Placement(size / pixel_size, slide_size)
    return coords, Placement(size, slide_size or stored.extent, stored.in_micrometres)


def _with_bounds(
    thumbnail: Thumbnail, coords: np.ndarray, placement: Placement, name: str
) -> Thumbnail:
    """Return the thumbnail with its `bounds` set, or refuse one that may not match the slide."""
    if (extent := thumbnail.extent or placement.extent) is None:
        raise ValueError(
            f"Nothing gives the size of {name}, so the picture cannot be put in its place. Set "
            "slide_size to its width and height in pixels, give the whole-slide file as "
            "`thumbnail`, or leave that out."
        )
    height, width = thumbnail.picture.shape[:2]
    stated = placement.extent or extent
    if thumbnail.extent:
        fits = np.allclose(extent, stated, rtol=_SHAPE_TOLERANCE)
        shown = f"{extent[0]} x {extent[1]} pixels"
    else:
        tolerance = _SHAPE_TOLERANCE + 2 / min(height, width)
        fits = np.isclose(width / height, extent[0] / extent[1], tolerance)
        shown = f"{width / height:.2f} times as wide as it is high"
    if not fits:
        raise ValueError(
            f"The picture is {shown}, but {name} is {stated[0]:.0f} x {stated[1]:.0f} pixels. Give "
            "a picture of all of that slide, with no margins."
        )
    if np.any(coords.max(axis=0) > extent):
        raise ValueError(
            f"Some patches of {name} lie beyond its {extent[0]:.0f} x {extent[1]:.0f} pixels. "
            "Check that the picture is of this slide, and any pixel_size or slide_size."
        )
    return thumbnail._replace(bounds=thumbnail.bounds or (0, 0, *extent))
