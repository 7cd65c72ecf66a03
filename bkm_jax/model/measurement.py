"""What a bag's number says about its instances."""

from dataclasses import dataclass
from typing import Any

import numpy as np

POOLINGS = ("mean", "sum", "max", "min")


@dataclass(frozen=True)
class Measurement:
    """A bag's number is its instances' values, pooled, plus Gaussian noise.

    An instance's value is `offset` + `scale` · f. For "min" the scale is negative, so that the
    lowest value is at the highest f.
    """

    pooling: str
    offset: float
    scale: float
    noise: float
    """Its standard deviation, in the numbers' own units."""
    is_known: bool
    """Whether the user gave that. Otherwise it is an estimate, which centres a prior."""

    @classmethod
    def of(
        cls, pooling: str, values: np.ndarray, sizes: np.ndarray, noise: float | None
    ) -> "Measurement":
        """Choose the units in which the bags' numbers have a spread of about 1."""
        counts = sizes if pooling == "sum" else np.ones(len(sizes))
        offset = float(values.sum() / counts.sum())
        spread = float(max(np.std(values - offset * counts), 1e-3 * np.std(values)))
        scale = spread / float(counts.mean()) * (-1 if pooling == "min" else 1)
        return cls(pooling, offset, scale, noise or spread / 2, noise is not None)

    @property
    def is_linear(self) -> bool:
        return self.pooling in ("mean", "sum")

    def in_f(self, values: Any, sizes: np.ndarray) -> Any:
        """Return the pooled f that stands for each bag's number."""
        return (values - self._zero(sizes)) / self.scale

    def from_f(self, pooled: Any, sizes: np.ndarray) -> Any:
        """Undo `in_f`."""
        return self._zero(sizes) + self.scale * pooled

    def _zero(self, sizes: np.ndarray) -> Any:
        return self.offset * (sizes if self.pooling == "sum" else 1)
