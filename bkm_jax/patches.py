"""A slide's patches with their probabilities, as a heat map is made of them."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm, Normalize

from bkm_jax.data.bags import slide_files
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.valued import ValueModel
from bkm_jax.io import Bags
from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.cohort import read_slide
from bkm_jax.io.placement import Placement, stride
from bkm_jax.io.source import MAX_BYTES
from bkm_jax.thumbnails import Thumbnail

_COLOURS = "inferno"
_TITLES = {
    "probability": "P(patch is positive)",
    "value": "the patch's value",
    "risk": "the patch's part in the log hazard ratio",
}
# A picture's proportions may differ from its slide's by this share, besides its rounding.
_SLACK = 0.02
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


class PatchMap(NamedTuple):
    """Positions have y downwards. They are in the slide's pixels, unless `placement` says not."""

    coords: np.ndarray
    placement: Placement
    probability: np.ndarray
    """Or under a model of numbers or of survival, each patch's value."""
    spread: np.ndarray
    thumbnail: Thumbnail | None
    quantity: str = "probability"

    @classmethod
    def of(
        cls,
        model: Any,
        slide: Any,
        smooth: bool = True,
        label: Any = None,
        thumbnail: Any = None,
        pixel_size: float | None = None,
        slide_size: tuple[float, float] | None = None,
        needs_pixels: bool = False,
    ) -> "PatchMap":
        """Predict for a slide's file, or for `Bags` of one slide. See `plot_heatmap`.

        GeoJSON `needs_pixels`, as a thumbnail does. A plain figure can be in micrometres.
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
        picture = picture and _placed(picture, coords, placement, f"slide {slide.ids[0]!r}")
        slide = slide if smooth else replace(slide, coords=None)
        if model._encoding.covariates and slide.covariates is None:
            # They then count as average, which moves all of a slide's patches alike.
            names = [*dict.fromkeys(one.name for one in model._encoding.covariates)]
            slide = replace(slide, covariates=pd.DataFrame(np.nan, slide.ids, names))
        if isinstance(model, ValueModel):
            if label is not None:
                raise ValueError("This model has no classes. Give no label.")
            [mean], [spread] = model.predict_instances(slide, return_std=True)
            quantity = "risk" if hasattr(model, "predict_survival") else "value"
            return cls(coords, placement, mean, spread, picture, quantity)
        [mean], [spread] = model.predict_instance_proba(slide, return_std=True)
        names = [str(name) for name in model.classes_]
        if mean.ndim == 2:
            if str(label) not in names:
                raise ValueError(f"The model has several classes. Give the label to map: {names}.")
            mean, spread = (one[:, names.index(str(label))] for one in (mean, spread))
        elif label is not None and str(label) != str(model.pos_label_):
            raise ValueError(f"This model maps only {model.pos_label_!r}. Give no label.")
        return cls(coords, placement, mean, spread, picture)

    def outlines(self, side: float | None = None) -> np.ndarray:
        """Return (patches, 5, 2): each square, closed, or its middle part with a shorter `side`."""
        size = self.placement.patch_size or 1.0
        side = min(side or size, size)
        return self.coords[:, None] + (size - side) / 2 + side * _CORNERS

    def shading(self) -> ScalarMappable:
        """Return the colours of the patches' probabilities, values or parts in the risk."""
        if self.quantity == "probability":
            return ScalarMappable(Normalize(0, 1), _COLOURS)
        if self.quantity == "value":
            return ScalarMappable(
                Normalize(self.probability.min(), self.probability.max()), _COLOURS
            )
        return ScalarMappable(CenteredNorm(0, max(np.abs(self.probability).max(), 0.5)), "coolwarm")

    def draw(self, ax: Axes, uncertainty: bool) -> Axes:
        """Shade the patches by probability or by spread, over any picture of the slide."""
        low, high = self.outlines().min(axis=(0, 1)), self.outlines().max(axis=(0, 1))
        if self.thumbnail and self.thumbnail.bounds:
            low, high = np.cumsum(np.reshape(self.thumbnail.bounds, (2, 2)), axis=0)
            ax.imshow(self.thumbnail.picture, extent=(low[0], high[0], high[1], low[1]))
        squares = PolyCollection(
            # Overlapping patches would hide one another.
            list(self.outlines(stride(self.coords))),
            array=self.spread if uncertainty else self.probability,
            cmap="viridis" if uncertainty else self.shading().cmap,
            norm=Normalize(0, max(self.spread.max(), 0.1)) if uncertainty else self.shading().norm,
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
        """Write each patch as one of QuPath's tiles, with its colour and two measurements."""
        # QuPath counts from the corner of the part that was scanned.
        origin = self.thumbnail.bounds[:2] if self.thumbnail and self.thumbnail.bounds else 0
        colours = self.shading().to_rgba(self.probability, bytes=True)[:, :3]
        values = np.column_stack([self.probability, self.spread]).astype(float).round(5)
        tiles = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [outline.tolist()]},
                "properties": {
                    "objectType": "tile",
                    "color": colour.tolist(),
                    "measurements": dict(zip((self.quantity, "std"), own.tolist(), strict=True)),
                },
            }
            for outline, colour, own in zip(self.outlines() - origin, colours, values, strict=True)
        ]
        with atomic_write(path, "w") as file:
            json.dump({"type": "FeatureCollection", "features": tiles}, file)


def _in_pixels(
    slide: Bags,
    coords: np.ndarray,
    thumbnail: Thumbnail | None,
    pixel_size: float | None,
    slide_size: tuple[float, float] | None,
) -> tuple[np.ndarray, Placement]:
    """Complete what a slide's file says, and convert any micrometres if a pixel's size is known."""
    lengths = [one for one in (pixel_size, *(slide_size or ())) if one is not None]
    if not all(0 < one < np.inf for one in lengths):
        raise ValueError("pixel_size and slide_size must be above zero. Correct them.")
    own = files.slides[0].placement if (files := slide_files(slide)) else Placement()
    size = (slide.patch_sizes or [None])[0] or stride(coords) or 1.0
    pixel_size = pixel_size or (thumbnail.pixel_size if thumbnail else None)
    if own.in_micrometres and pixel_size:
        return coords / float(pixel_size), Placement(size / pixel_size, slide_size)
    return coords, Placement(size, slide_size or own.extent, own.in_micrometres)


def _placed(thumbnail: Thumbnail, coords: np.ndarray, placement: Placement, name: str) -> Thumbnail:
    """Say which part of the slide a picture covers, or refuse one that may not fit it."""
    if (extent := thumbnail.extent or placement.extent) is None:
        raise ValueError(
            f"Nothing gives the size of {name}, so the picture cannot be put in its place. Set "
            "slide_size to its width and height in pixels, give the whole-slide file as "
            "`thumbnail`, or leave that out."
        )
    (height, width), stated = thumbnail.picture.shape[:2], placement.extent or extent
    if thumbnail.extent:
        fits, shown = np.allclose(extent, stated, rtol=_SLACK), f"{extent[0]} x {extent[1]} pixels"
    else:
        fits = np.isclose(width / height, extent[0] / extent[1], _SLACK + 2 / min(height, width))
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
