"""A slide's patches with their probabilities, as a heat map is made of them."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from scipy.spatial import KDTree

from bkm_jax.data.bags import slide_files
from bkm_jax.io import Bags
from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.cohort import read_slides
from bkm_jax.io.source import MAX_BYTES

_COLOURS = "inferno"
_THUMBNAIL_PIXELS = 2**21
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


class PatchMap(NamedTuple):
    """Positions are in the slide's pixels at level 0, with y downwards."""

    coords: np.ndarray
    size: float
    extent: tuple[float, float] | None
    probability: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, model: Any, slide: Any, smooth: bool = False, label: Any = None) -> "PatchMap":
        """Predict for a slide's file, or for `Bags` of one slide."""
        if isinstance(slide, str | os.PathLike):
            slide = read_slides([Path(slide)], MAX_BYTES)
        if not isinstance(slide, Bags) or len(slide) != 1:
            raise ValueError(
                "A heat map is of one slide. Give its file, or Bags such as bags[[0]]."
            )
        if slide.coords is None or (coords := slide.coords[0]) is None:
            raise ValueError(
                f"Slide {slide.ids[0]!r} has no coordinates. Save 'coords' with its features."
            )
        if not hasattr(model, "predict_instance_proba"):
            raise ValueError(
                "A heat map shows probabilities. Give a model of classes, fitted on bags."
            )
        [mean], [spread] = model.predict_instance_proba(slide, return_std=True)
        names = [str(name) for name in model.classes_]
        if mean.ndim == 2:
            if str(label) not in names:
                raise ValueError(f"The model has several classes. Give the label to map: {names}.")
            mean, spread = (one[:, names.index(str(label))] for one in (mean, spread))
        elif label is not None and str(label) != str(model.pos_label_):
            raise ValueError(f"This model maps only {model.pos_label_!r}. Give no label.")
        size = (slide.patch_sizes or [None])[0] or _spacing(coords)
        extent = files.slides[0].extent if (files := slide_files(slide)) else None
        return cls(coords, size, extent, smoothed(mean, coords, size) if smooth else mean, spread)

    def outlines(self) -> np.ndarray:
        """Return (patches, 5, 2): each square, closed."""
        return self.coords[:, None] + self.size * _CORNERS

    def draw(self, ax: Axes, uncertainty: bool, thumbnail: Any) -> Axes:
        """Shade the patches by probability or by spread, over a picture of the slide if given."""
        low, high = self.coords.min(axis=0), self.coords.max(axis=0) + self.size
        if thumbnail is not None:
            from bkm_jax.vision.images import load_image

            picture = load_image(thumbnail, _THUMBNAIL_PIXELS)
            shape = np.array(picture.shape[1::-1])
            low, high = np.zeros(2), np.array(self.extent or shape * max(high / shape))
            ax.imshow(picture, extent=(0, high[0], high[1], 0))
        squares = PolyCollection(
            list(self.outlines()),
            array=self.spread if uncertainty else self.probability,
            cmap="viridis" if uncertainty else _COLOURS,
            clim=(0, max(self.spread.max(), 0.1) if uncertainty else 1),
            alpha=1 if thumbnail is None else 0.55,
            antialiased=False,
            linewidth=0,
        )
        ax.add_collection(squares)
        name = "posterior standard deviation" if uncertainty else "P(patch is positive)"
        ax.figure.colorbar(squares, ax=ax, label=name, shrink=0.8)
        ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
        return ax

    def write_geojson(self, path: Path) -> None:
        """Write each patch as one of QuPath's tiles, with its colour and two measurements."""
        colours = colormaps[_COLOURS](self.probability, bytes=True)[:, :3]
        values = np.column_stack([self.probability, self.spread]).astype(float).round(5)
        tiles = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [outline.tolist()]},
                "properties": {
                    "objectType": "tile",
                    "color": colour.tolist(),
                    "measurements": dict(zip(("probability", "std"), own.tolist(), strict=True)),
                },
            }
            for outline, colour, own in zip(self.outlines(), colours, values, strict=True)
        ]
        with atomic_write(path, "w") as file:
            json.dump({"type": "FeatureCollection", "features": tiles}, file)


def smoothed(probability: np.ndarray, coords: np.ndarray, size: float) -> np.ndarray:
    """Return the marginals of the paper's CRF, with each patch for a segment."""
    # These need OpenCV, which nothing else about slides does.
    from bkm_jax.vision.crf.model import CRF, Field, Weights, log_potentials
    from bkm_jax.vision.crf.tree_sampler import marginals

    edges, crf = KDTree(coords).query_pairs(1.2 * size, output_type="ndarray"), CRF.paper()
    if not len(edges):
        return probability
    # Two squares share a quarter of each one's border.
    evidence, border = np.column_stack([1 - probability, probability]), np.full(len(edges), 0.25)
    log_odds, coupling = log_potentials(Weights.of(crf), Field(evidence, edges, border, 0 * border))
    return marginals(log_odds, edges, coupling, crf.num_sweeps, crf.random_state)


def _spacing(coords: np.ndarray) -> float:
    """Return the usual distance from a patch to the next."""
    if len(distinct := np.unique(coords, axis=0)) < 2:
        return 1.0
    return float(np.median(KDTree(distinct).query(distinct, k=[2], p=np.inf)[0]))
