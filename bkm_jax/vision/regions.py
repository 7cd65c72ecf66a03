"""Circular image regions: the instances of an image's bag."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Regions(NamedTuple):
    """Circles in an image, as four float32 arrays of shape (n,).

    Coordinates are in pixels of the image they were found in, with the centre of the
    top-left pixel at (0, 0).

    Attributes
    ----------
    x, y : ndarray
        Column and row of each centre.
    radius : ndarray
        The extent that counts for drawing, for masks and for overlap with superpixels.
    strength : ndarray
        The detector's response. It is comparable within one detector only.
    """

    x: NDArray[np.float32]
    y: NDArray[np.float32]
    radius: NDArray[np.float32]
    strength: NDArray[np.float32]

    @classmethod
    def of(cls, x: ArrayLike, y: ArrayLike, radius: ArrayLike, strength: ArrayLike) -> "Regions":
        """Build regions from any numbers, broadcasting scalars."""
        fields = np.broadcast_arrays(*map(np.atleast_1d, (x, y, radius, strength)))
        return cls(*(field.astype(np.float32) for field in fields))

    @classmethod
    def concatenate(cls, parts: Iterable["Regions"]) -> "Regions":
        """Join several sets of regions, in order. No parts give no regions."""
        return cls(*map(np.concatenate, zip(cls.of([], [], [], []), *parts, strict=True)))

    @property
    def size(self) -> int:
        """The number of regions (`len` counts the tuple's four fields)."""
        return len(self.x)

    def select(self, which: NDArray | slice) -> "Regions":
        """Keep the regions picked by a boolean mask, an index array or a slice."""
        return Regions(*(field[which] for field in self))

    def rescale(self, source: tuple[int, ...], target: tuple[int, ...]) -> "Regions":
        """Move the regions from an image of shape `source` to its copy of shape `target`."""
        vertical, horizontal = target[0] / source[0], target[1] / source[1]
        return Regions.of(
            (self.x + 0.5) * horizontal - 0.5,
            (self.y + 0.5) * vertical - 0.5,
            self.radius * np.sqrt(horizontal * vertical),
            self.strength,
        )
