"""Matrix products and threads, for code that runs in NumPy."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, for `one_blas_thread` to find)
from joblib import cpu_count
from scipy import sparse
from threadpoolctl import ThreadpoolController

from bkm_jax.model.types import Matrix

Item = TypeVar("Item")
Value = TypeVar("Value")

# Threads. More than this would wait for one another on Python's lock.
_MAX_THREADS = 4


def squared_norms(rows: Matrix) -> np.ndarray:
    """Return the squared norm of each row of a dense or a sparse matrix."""
    return (rows * rows).sum(axis=1) if sparse.issparse(rows) else np.einsum("pd,pd->p", rows, rows)


def matmul(left: Any, right: Any) -> np.ndarray:
    """Return the product of two dense or sparse matrices, as a dense array."""
    product = left @ right
    return product.toarray() if sparse.issparse(product) else product


@cache
def count_threads() -> int:
    """Return how many threads `in_threads` uses."""
    return min(cpu_count(), _MAX_THREADS)


def in_threads(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Map a function over the items in a few threads, under the caller's `np.errstate`."""
    items = list(items)
    function = np.errstate(**np.geterr())(function)
    with one_blas_thread():
        if min(len(items), count_threads()) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(count_threads()) as executor:
            return list(executor.map(function, items))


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
