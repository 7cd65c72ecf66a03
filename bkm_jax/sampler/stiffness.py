"""How sharply the likelihood bends at the mode, kept for a sample of the rows.

The Hamiltonian move takes its mass from this. Most instances are plainly negative and bend
nothing, so a sample that favours the others does nearly as well as all of them.
"""

from typing import Any, NamedTuple

import numpy as np

from bkm_jax.model.shapes import pad, round_up

# Some ten rows a slot settle the mass well enough, however many there are.
_MOST_ROWS = 4096


class RowCurvature(NamedTuple):
    """Some rows, each weighted to stand in for those like it that are left out."""

    rows: Any
    weights: Any

    @classmethod
    def sample(cls, gradient: np.ndarray, num_rows: int) -> "RowCurvature":
        """Keep up to one row in eight, given the log-likelihood's gradient in f.

        The gradient's size stands for the curvature, which is much like it but may be negative.
        """
        count = min(num_rows, round_up(num_rows // 8, minimum=256, steps=2), _MOST_ROWS)
        chance = (weights := np.abs(gradient)) + 1e-12
        for _ in range(32):
            chance = np.minimum(chance * count / chance.sum(), 1)
        rows = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))[:count]
        kept = rows.astype(np.int32), (weights / chance)[rows].astype(np.float32)
        return cls(*(pad(values, count) for values in kept))
