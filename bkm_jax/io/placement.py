"""The size and extent of a slide's patches, from the attributes that each extractor writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_MICROMETRES = ("um", "µm", "μm", "micron", "microns", "micrometer", "micrometre")
# A quantile of the distances to the nearest patch. In sparse tissue many patches have no adjacent
# one, so the median would be too long.
_STRIDE_QUANTILE = 0.25


class Placement(NamedTuple):
    """A slide's patch size and extent, in the unit of its coordinates, or None where unknown."""

    patch_size: float | None = None
    extent: tuple[float, float] | None = None
    """The whole slide's width and height."""
    in_micrometres: bool = False
    """Whether the unit is the micrometre, and not the pixel of the full-size slide."""

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Placement":
        """Read the HDF5 attributes of Trident, CLAM or STAMP."""
        unit = attributes.get("unit", "")
        if (unit.decode() if isinstance(unit, bytes) else str(unit)).casefold() in _MICROMETRES:
            size = attributes.get("tile_size_um", attributes.get("tile_size", 0))
            return cls(float(size) or None, None, True)
        if "downsample" in attributes:
            # CLAM gives the size and the extent at the level from which it cut the patches.
            factors = np.broadcast_to(attributes["downsample"], 2)
            size = factors[0] * attributes.get("patch_size", 0)
            extent = factors * attributes.get(
                "downsampled_level_dim", attributes.get("level_dim", 0)
            )
        else:
            size = attributes.get("patch_size_level0", 0)
            extent = [attributes.get(f"level0_{side}", 0) for side in ("width", "height")]
        width, height = map(float, extent)
        return cls(float(size) or None, (width, height) if width and height else None)


def stride(coords: np.ndarray) -> float:
    """Return the usual step between patches. That is less than their size if they overlap."""
    from scipy.spatial import KDTree  # Slow to import, and most files do not need it.

    if len(distinct := np.unique(coords, axis=0)) < 2:
        return 0.0
    distances = KDTree(distinct).query(distinct, k=[2], p=np.inf)[0]
    return float(np.quantile(distances, _STRIDE_QUANTILE, method="lower"))
