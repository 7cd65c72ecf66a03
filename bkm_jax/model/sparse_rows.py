"""Sparse features in a fixed shape, which is how the sampler holds them."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from bkm_jax.model.types import AnyArray

# The entries of each row that `inner` handles in one iteration. More make fewer iterations, but
# each entry gathers a value for every centre.
STRIDE = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """The entries of each row, padded with zeros to a multiple of `STRIDE`."""

    values: AnyArray
    """(..., entries) float32."""
    columns: AnyArray
    """(..., entries) int32: the feature of each entry."""
    width: int = field(metadata={"static": True})
    """The number of features."""

    @classmethod
    def of(cls, matrix: sparse.csr_array, shape: tuple[int, ...]) -> "SparseRows":
        """Arrange a `csr_array` in a `shape` with room for all its rows and entries."""
        counts = np.diff(matrix.indptr)
        rows = np.repeat(np.arange(len(counts)), counts)
        places = rows * shape[-1] + np.arange(len(rows)) - matrix.indptr[rows]
        values, columns = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        values.flat[places], columns.flat[places] = matrix.data, matrix.indices
        return cls(values, columns, matrix.shape[1])

    def __getitem__(self, key: Any) -> "SparseRows":
        return SparseRows(self.values[key], self.columns[key], self.width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def dense(self) -> Array:
        """Return the rows as a dense (rows, width) array."""
        rows = jnp.arange(len(self.values))[:, None]
        return (
            jnp.zeros((len(rows), self.width), self.dtype).at[rows, self.columns].add(self.values)
        )

    def inner(self, centres: Array) -> Array:
        """Return the rows' inner products with dense `centres`, shaped (centres, rows)."""
        table = lax.optimization_barrier(centres.T)

        def add(total: Array, part: SparseRows) -> tuple[Array, None]:
            for entry in range(STRIDE):
                total += part.values[entry, :, None] * table[part.columns[entry]]
            return total, None

        parts = jax.tree.map(lambda array: array.T.reshape(-1, STRIDE, len(array)), self)
        return lax.scan(add, jnp.zeros((len(self.values), len(centres)), self.dtype), parts)[0].T
