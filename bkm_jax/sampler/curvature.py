"""The log-likelihood's curvature in f at the mode, kept for a sample of the rows.

The Hamiltonian move and the jumps take their mass matrix from it. Most instances are plainly
negative and add no curvature, so a sample that favours the rest does nearly as well as all rows.
"""

from typing import NamedTuple

import numpy as np

from bkm_jax.model.shapes import pad, round_up
from bkm_jax.model.types import AnyArray

# Rows of data for each row that is kept. More rows give a better mass matrix, but slower sweeps.
_ROWS_PER_SAMPLE = 8
# Rows. This many cost little, so small data keeps at least as many.
_MIN_ROWS = 256
# Rows. About ten for each slot estimate the mass matrix well enough, however large the data is.
_MAX_ROWS = 4096
# Rounds of rescaling and capping at 1, which bring the inclusion probabilities' sum to the count.
_NUM_RESCALINGS = 32


class RowCurvature(NamedTuple):
    """A weighted sample of rows, padded with weights of zero."""

    rows: AnyArray
    """(sample,) int32."""
    weights: AnyArray
    """(sample,) float32: each row's curvature, divided by its probability of being kept."""

    @classmethod
    def sample(cls, gradient: np.ndarray, num_rows: int) -> "RowCurvature":
        """Take a systematic sample, in proportion to the log-likelihood's absolute gradient in f.

        That stands in for the curvature, which is much like it but may be negative.
        """
        count = min(num_rows, round_up(num_rows // _ROWS_PER_SAMPLE, _MIN_ROWS, steps=2), _MAX_ROWS)
        curvature = np.abs(gradient)
        inclusion = curvature + 1e-12
        for _ in range(_NUM_RESCALINGS):
            inclusion = np.minimum(inclusion * count / inclusion.sum(), 1)
        rows = np.flatnonzero(np.diff(np.floor(np.cumsum(inclusion) + 0.5), prepend=0))[:count]
        weights = (curvature / inclusion)[rows]
        return cls(pad(rows.astype(np.int32), count), pad(weights.astype(np.float32), count))
