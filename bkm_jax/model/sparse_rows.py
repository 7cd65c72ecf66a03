"""Sparse features in a fixed shape, which is how the sampler holds them."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The entries of each row that are taken at a time. Each needs a value for every centre.
STRIDE = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """The entries of each row, padded with zeros to a multiple of `STRIDE`."""

    values: Any
    """(..., entries) float32."""
    columns: Any
    """(..., entries) int32."""
    width: int = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Any, shape: tuple[int, ...]) -> "SparseRows":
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
    def dtype(self) -> Any:
        return self.values.dtype

    def dense(self) -> Array:
        """Return (rows, width)."""
        rows = jnp.arange(len(self.values))[:, None]
        return (
            jnp.zeros((len(rows), self.width), self.dtype).at[rows, self.columns].add(self.values)
        )

    def inner(self, centres: Array) -> Array:
        """Return (centres, rows): the inner products with some dense centres."""
        table = lax.optimization_barrier(centres.T)

        def add(total: Array, part: SparseRows) -> tuple[Array, None]:
            for at in range(STRIDE):
                total += part.values[at, :, None] * table[part.columns[at]]
            return total, None

        parts = jax.tree.map(lambda one: one.T.reshape(-1, STRIDE, len(one)), self)
        return lax.scan(add, jnp.zeros((len(self.values), len(centres)), self.dtype), parts)[0].T
