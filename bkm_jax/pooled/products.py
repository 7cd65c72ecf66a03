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

# Far below any value, so that padding has no share in a pooled one.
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
    def rule(count: int, is_mapped: list[Any], tiles: Tiles, *arrays: Array) -> tuple[Any, Any]:
        if all(is_mapped[1:]) and not any(is_mapped[0]):
            joined = (jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1) for a in arrays)
            results = jax.tree.map(
                lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], count, -1), -2, 0),
                batched(tiles, *joined),
            )
        else:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            results = jax.vmap(function, axes)(tiles, *arrays)
        return results, jax.tree.map(lambda _: True, results)

    return batched


@_with_chains_as_columns
def _pool(tiles: Tiles, columns: Array) -> tuple[Array, Array, Array]:
    """Return log mean exp by bag, each instance's odds against its bag's top, and their sums."""
    functions, is_instance, bags, sizes = tiles
    values = (functions.reshape(-1, len(columns)) @ columns).reshape(*is_instance.shape, -1)
    values, is_padding = jnp.where(is_instance[..., None], values, _ABSENT), sizes[:, None] == 0
    highest = jnp.where(
        is_padding, 0, jax.ops.segment_max(values.max(axis=1), bags, len(sizes), True)
    )
    odds = jnp.exp(values - highest[bags, None])
    totals = jax.ops.segment_sum(odds.sum(axis=1), bags, len(sizes), True) + is_padding
    return highest + jnp.log(totals / (sizes[:, None] + is_padding)), odds, totals


@_with_chains_as_columns
def _pull_back(tiles: Tiles, odds: Array, slopes: Array) -> Array:
    """Return (functions, columns), given each bag's slope over its sum of odds."""
    weights = (odds * slopes[tiles.bags, None]).reshape(-1, odds.shape[2])
    # With nothing between the product and these transpositions, XLA would transpose the functions.
    return ((weights.T + 1e-30) @ tiles.functions.reshape(len(weights), -1) + 1e-30).T


def _forward(tiles: Tiles, rows: Array) -> tuple[Array, tuple[Any, ...]]:
    pooled, *kept = _pool(tiles, rows.T)
    return pooled, (tiles, *kept)


def _backward(kept: tuple[Any, ...], slopes: Array) -> tuple[None, Array]:
    tiles, odds, totals = kept
    return None, _pull_back(tiles, odds, slopes / totals).T


log_mean_exp.defvjp(_forward, _backward)
