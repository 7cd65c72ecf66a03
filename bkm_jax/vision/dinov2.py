"""Dense patch features from a pretrained DINOv2 transformer."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from PIL import Image

from bkm_jax.vision.checks import check_image
from bkm_jax.vision.features import Features
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.transformer import forward, load_network

# The channel statistics of ImageNet, by which DINOv2's inputs are normalised.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_STD = np.array([0.229, 0.224, 0.225], np.float32)
# The most images from which the principal components are found. More would steady the components,
# but all their patches are held in memory at once.
_NUM_FIT_IMAGES = 48


@dataclass(frozen=True)
class Patches:
    """An extractor of the network's features for each patch, before any projection.

    They depend on nothing fitted, so one cached copy serves every training set.
    """

    weights: str
    num_patches: int
    color: bool
    checksum: str  # Keeps the cached patches of other weights of the same name apart.

    def extract(self, image: NDArray[np.uint8]) -> Features:
        """Return the grid's cells, and for each its token and key, of unit length, side by side."""
        image = check_image(image)
        network = load_network(self.weights)
        picture = Image.fromarray(image).convert("RGB" if self.color else "L")
        is_blank = not np.ptp(np.asarray(picture), axis=(0, 1)).any()
        if is_blank or min(picture.size) < network.patch_size:
            return Regions.of([], [], [], []), np.empty((0, 0), np.float32)

        rows = round((self.num_patches * picture.height / picture.width) ** 0.5)
        rows = min(max(rows, 1), self.num_patches)
        columns = self.num_patches // rows
        size = (columns * network.patch_size, rows * network.patch_size)
        resized = picture.resize(size, Image.Resampling.BICUBIC).convert("RGB")
        pixels = (np.asarray(resized, np.float32) / 255 - _MEAN) / _STD
        halves = forward(network, pixels, self.num_patches)
        tokens = np.hstack([half / np.linalg.norm(half, axis=1, keepdims=True) for half in halves])

        # Half precision halves the cache. Rounding here keeps results the same without one.
        tokens = tokens.astype(np.float16).astype(np.float32)

        y, x = np.indices((rows, columns)).reshape(2, -1)
        # Circles through the cells' corners leave no pixel uncovered.
        return Regions.of(x, y, 0.5**0.5, 1).rescale((rows, columns), image.shape), tokens


@dataclass
class DinoV2:
    """Describes every cell of a grid with DINOv2 (Oquab et al., 2024), run in JAX.

    A descriptor joins the token that enters the network's last block to that block's attention
    key, and keeps their leading principal components. The network's output tokens are not used:
    each knows the whole image, so the background of a positive image looks positive too.

    Needs the extra: ``pip install '.[dinov2]'`` in a clone.

    Parameters
    ----------
    weights : str or path
        A Hugging Face model name, such as "facebook/dinov2-base" or "facebook/dinov2-large", or
        a folder with `config.json` and `model.safetensors`.
    num_patches : int
        Each image is resized to a grid of its own proportions with at most this many cells.
    num_components : int
        The length of a descriptor.
    color : bool
        Let the network see colour. By default it sees grey, so that a set of grey negatives
        cannot give the label away.

    Attributes
    ----------
    mean, projection : ndarray
        The principal components. Set by `fit`.
    checksum : str or None
        The SHA-256 of the weights that `fit` used. Other weights are refused afterwards.
    """

    weights: str | os.PathLike = "facebook/dinov2-small"
    num_patches: int = 300
    num_components: int = 64
    color: bool = False
    mean: np.ndarray | None = field(default=None, repr=False, compare=False)
    projection: np.ndarray | None = field(default=None, repr=False, compare=False)
    checksum: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("num_patches", "num_components"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}.")

    def fit(self, images: Sequence[NDArray[np.uint8]]) -> "DinoV2":
        """Find the principal components on a fixed sample of up to 48 of these images."""
        self.checksum = None
        [patches] = self.candidates()
        self.fit_components(len(images), lambda index: patches.extract(images[index]))
        return self

    def fit_components(self, num_images: int, patches_of: Callable[[int], Features]) -> None:
        """Find the principal components. `patches_of(i)` gives image i's unprojected features."""
        sample: list[np.ndarray] = []
        # Not every k-th image, which would see only one class if the labels alternate.
        for index in np.random.default_rng(0).permutation(num_images).tolist():
            regions, tokens = patches_of(index)
            if regions.size:
                sample.append(tokens)
            if len(sample) == _NUM_FIT_IMAGES:
                break
        if not sample:
            raise ValueError("DinoV2 cannot be fitted: every image is blank or tiny.")
        tokens = np.concatenate(sample, dtype=float)
        width = tokens.shape[1]
        if self.num_components > width:
            raise ValueError(
                f"num_components is {self.num_components}, but these weights give at most {width}."
            )

        mean = tokens.mean(axis=0)
        # Keys vary far less than tokens do, so each half is scaled to the same total variance.
        variance = tokens.var(axis=0).reshape(2, -1).sum(axis=1)
        scale = np.repeat(np.maximum(2 * variance, 1e-12) ** -0.5, width // 2)
        scaled = (tokens - mean) * scale
        leading = (width - self.num_components, width - 1)
        _, axes = scipy.linalg.eigh(scaled.T @ scaled, subset_by_index=leading)
        self.mean = mean.astype(np.float32)
        self.projection = (scale[:, None] * axes[:, ::-1]).astype(np.float32)
        self.checksum = load_network(os.fspath(self.weights)).checksum

    def extract(self, image: NDArray[np.uint8]) -> Features:
        """Return the circle around each cell, row by row, and its descriptor.

        A blank image, or one narrower than a patch of the network, has no regions.
        """
        return self.select([source.extract(image) for source in self.candidates()])

    def candidates(self) -> list[Patches]:
        """Return the extractor for the costly first stage of `extract`, which can be cached."""
        source = os.fspath(self.weights)
        checksum = load_network(source).checksum
        if self.checksum not in (None, checksum):
            raise ValueError(
                f"The weights of {source!r} are not those that this model was fitted with: their "
                f"SHA-256 checksum is {checksum}, not {self.checksum}. Set features_.weights to a "
                "folder that holds the old ones, or fit again."
            )
        return [Patches(source, self.num_patches, self.color, checksum)]

    def select(self, candidates: Sequence[Features]) -> Features:
        """Project one image's first-stage features on the principal components."""
        if self.mean is None or self.projection is None:
            raise ValueError("DinoV2 has no principal components yet. Call fit(images) first.")
        [(regions, tokens)] = candidates
        return regions, (tokens.reshape(-1, len(self.mean)) - self.mean) @ self.projection
