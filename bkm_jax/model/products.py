"""Large matrix products for code that is driven from NumPy, and so compiles nothing on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, for `one_blas_thread` to find)
from scipy import sparse
from threadpoolctl import ThreadpoolController

Value = TypeVar("Value")


def has_accelerator() -> bool:
    """Whether JAX's default device is other than the CPU."""
    return jax.default_backend() != "cpu"


def once(values: Value) -> Value:
    """Have XLA work out some arrays once. It would compile their formula into each of its uses."""
    return jax.lax.optimization_barrier(values)


def squared_norms(rows: Any) -> np.ndarray:
    """Return each row's, of a dense or a sparse matrix."""
    return (rows * rows).sum(axis=1) if sparse.issparse(rows) else np.einsum("pd,pd->p", rows, rows)


def matmul(left: Any, right: Any) -> np.ndarray:
    """Return the product of two float32 matrices, made on JAX's accelerator if they are dense."""
    if sparse.issparse(left):
        return (left @ right).toarray()
    if has_accelerator():
        # GPUs would otherwise round the factors to ten bits.
        return np.array(jnp.matmul(left, right, precision="highest"))
    return left @ right


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS and LAPACK to one thread for the length of a block.

    Their threads spin while they wait. On a busy machine they make a small Cholesky
    factorisation a hundred times slower.
    """
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
