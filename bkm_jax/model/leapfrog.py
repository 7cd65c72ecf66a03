"""One move of Hamiltonian Monte Carlo on any density, for one chain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

# Each move draws its step size between these multiples of the mean. The short ones free a chain
# from a place where the posterior bends sharply.
_SHORTEST, _LONGEST = 0.6, 1.4


class Point(NamedTuple):
    """A position, with the second result of the density there."""

    position: Array
    evaluation: Any


class _Path(NamedTuple):
    point: Point
    log_density: Array
    momentum: Array
    """In the coordinates in which the mass is the identity."""


def hamiltonian_move(
    key: Array,
    start: Point,
    log_density: Callable[[Array, Any], tuple[Array, Any]],
    problem: Any,
    root: Array | None = None,
) -> tuple[Point, Array]:
    """Follow one path of leapfrog steps. Return its end or else the start, and the acceptance.

    The `problem` has a `step_size`, `num_leaps` and `axis_name`. The mass is the identity, unless
    `root` has a root of its inverse for each row of the position.
    """
    momentum_key, uniform_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, start.position.shape, jnp.float32)
    jitter, uniform = jax.random.uniform(uniform_key, (2,), jnp.float32)
    size = jnp.float32(problem.step_size) * (_SHORTEST + (_LONGEST - _SHORTEST) * jitter)
    # Otherwise XLA would transpose it in every turn of the loop.
    transposed = None if root is None else optimization_barrier(root.mT)

    # The first turn stays at the start, so that the density is compiled only once.
    def leap(index: Array, paths: tuple[_Path, _Path]) -> tuple[_Path, _Path]:
        first, path = paths
        position = path.point.position + (index > 0) * size * times_rows(path.momentum, transposed)
        (value, evaluation), gradient = jax.value_and_grad(log_density, has_aux=True)(
            position, problem
        )
        if problem.axis_name is not None:
            # Each device has its own bags' part of the gradient, times the number of devices.
            gradient = lax.pmean(gradient, problem.axis_name)
        kick = jnp.where((index == 0) | (index == problem.num_leaps), size / 2, size)
        path = _Path(
            Point(position, evaluation), value, path.momentum + kick * times_rows(gradient, root)
        )
        return _either(index == 0, path, first), path

    blank = _Path(start, jnp.zeros((), float), momentum)
    # GPUs would otherwise round the factors of products to ten bits.
    with jax.default_matmul_precision("highest"):
        first, end = lax.fori_loop(0, problem.num_leaps + 1, leap, (blank, blank))
    kinetic = jnp.sum(end.momentum**2 - momentum**2, dtype=float) / 2
    gain = end.log_density - first.log_density - kinetic
    acceptance = jnp.where(jnp.isfinite(gain), jnp.exp(jnp.minimum(gain, 0)), 0)
    return _either(uniform < acceptance, end.point, first.point), acceptance.astype(jnp.float32)


def times_rows(rows: Array, matrices: Array | None) -> Array:
    """Multiply each row by its own matrix, if there are any."""
    if matrices is None:
        return rows
    return rows @ matrices[0] if len(rows) == 1 else jnp.einsum("op,opq->oq", rows, matrices)


def _either(condition: Array, if_so: Any, if_not: Any) -> Any:
    return jax.tree.map(lambda *both: jnp.where(condition, *both), if_so, if_not)
