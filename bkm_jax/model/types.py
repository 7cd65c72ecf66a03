"""Names for the kinds of array that pass between the library's parts."""

import os
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    import jax

AnyArray: TypeAlias = "np.ndarray | jax.Array"
"""An array in a formula that runs under both NumPy and JAX."""
Matrix: TypeAlias = np.ndarray | sparse.csr_array
"""(rows, features) in memory, dense or sparse."""
FilePath: TypeAlias = str | os.PathLike[str]
