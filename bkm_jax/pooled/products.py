"""The pooled density's passes over large matrices, with their gradients written out.

JAX's own gradients and `vmap` would give the same numbers. But they transpose the large arrays on
the way, which on a CPU doubles the time of a leapfrog step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

# The value of a padding row. It is far below any real value, so it has no share in the pooling.
_ABSENT = -1e30


class Tiles(NamedTuple):
    """The instances and their bags, as in `PooledProblem`."""

    functions: Array
    is_instance: Array
    bags: Array
    sizes: Array


@jax.custom_vjp
def product(matrix: Array, rows: Array) -> Array:
    """Return matrix @ rows.T, with a gradient in the rows alone."""
    return matrix @ rows.T


product.defvjp(
    lambda matrix, rows: (matrix @ rows.T, matrix), lambda matrix, slope: (None, slope.T @ matrix)
)


@jax.custom_vjp
def log_mean_exp(tiles: Tiles, rows: Array) -> Array:
    """Return (bags, rows): log mean exp of the instances' values, under rows of coefficients."""
    return _pool(tiles, rows.T)[0]


def _with_chains_as_columns(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `vmap` put the chains side by side on the last axis of every array but the tiles."""
    batched = custom_vmap(function)

    @batched.def_vmap
    def rule(
        num_chains: int, is_mapped: list[Any], tiles: Tiles, *arrays: Array
    ) -> tuple[Any, Any]:
        if all(is_mapped[1:]) and not any(is_mapped[0]):
            joined = (
                jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1) for array in arrays
            )
            results = jax.tree.map(
                lambda array: jnp.moveaxis(array.reshape(*array.shape[:-1], num_chains, -1), -2, 0),
                batched(tiles, *joined),
            )
        else:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            results = jax.vmap(function, axes)(tiles, *arrays)
        return results, jax.tree.map(lambda _: True, results)

    return batched


@_with_chains_as_columns
def _pool(tiles: Tiles, columns: Array) -> tuple[Array, Array, Array]:
    """Return log mean exp by bag, each row's exp(value − bag's maximum), and the bags' sums."""
    functions, is_instance, bags, sizes = tiles
    values = (functions.reshape(-1, len(columns)) @ columns).reshape(*is_instance.shape, -1)
    values = jnp.where(is_instance[..., None], values, _ABSENT)
    is_padding = sizes[:, None] == 0
    highest = jnp.where(
        is_padding, 0, jax.ops.segment_max(values.max(axis=1), bags, len(sizes), True)
    )
    exponentials = jnp.exp(values - highest[bags, None])
    totals = jax.ops.segment_sum(exponentials.sum(axis=1), bags, len(sizes), True) + is_padding
    return highest + jnp.log(totals / (sizes[:, None] + is_padding)), exponentials, totals


@_with_chains_as_columns
def _pool_gradient(tiles: Tiles, exponentials: Array, slopes: Array) -> Array:
    """Return the (functions, columns) gradient. `slopes` are already divided by the bags' sums."""
    weights = (exponentials * slopes[tiles.bags, None]).reshape(-1, exponentials.shape[2])
    # The tiny addends keep XLA from folding the transpositions into the product, for which it would
    # transpose the functions.
    return ((weights.T + 1e-30) @ tiles.functions.reshape(len(weights), -1) + 1e-30).T


def _forward(tiles: Tiles, rows: Array) -> tuple[Array, tuple[Any, ...]]:
    pooled, *residuals = _pool(tiles, rows.T)
    return pooled, (tiles, *residuals)


def _backward(residuals: tuple[Any, ...], slopes: Array) -> tuple[None, Array]:
    tiles, exponentials, totals = residuals
    return None, _pool_gradient(tiles, exponentials, slopes / totals).T


log_mean_exp.defvjp(_forward, _backward)
