"""The colours in which a map is laid over its image. The background is left as it is."""

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, ListedColormap
from PIL import Image

from bkm_jax.vision.images import ImageSource, load_image

# The tint's alpha, from 0 to 1. A higher one shows the map more clearly, and the image less.
_OPACITY = 0.5
_LEVELS = np.linspace(0, 1, 256)


def tint(threshold: float) -> Colormap:
    """Return colours for probabilities: clear under `threshold`, and rising to yellow at 1."""
    alpha = np.where(threshold <= _LEVELS, _OPACITY, 0.0)
    return ListedColormap(matplotlib.colormaps["plasma"](_LEVELS, alpha))


def overlay(image: ImageSource, probabilities: np.ndarray, threshold: float) -> Image.Image:
    """Return the image, tinted by probability wherever that reaches `threshold`."""
    picture = Image.fromarray(load_image(image))
    colours = tint(0)((255 * probabilities).astype(np.uint8), bytes=True)
    colours[probabilities < threshold] = 0
    layer = Image.fromarray(colours)
    picture.paste(layer, mask=layer)
    return picture
