"""One move of Hamiltonian Monte Carlo on any density, for one chain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

# Each move draws its step size, from this multiple of the mean upwards. Short steps free a chain
# from a region of high curvature.
_MIN_STEP_FACTOR = 0.6
# The largest multiple, which centres the range on 1.
_MAX_STEP_FACTOR = 1.4


class Point(NamedTuple):
    """A position, with the auxiliary output of `log_density` there."""

    position: Array
    evaluation: Any


class _PathPoint(NamedTuple):
    """A point on the leapfrog path, with its density and momentum."""

    point: Point
    log_density: Array
    momentum: Array
    """In the coordinates in which the mass matrix is the identity."""


def hamiltonian_move(
    key: Array,
    start: Point,
    log_density: Callable[[Array, Any], tuple[Array, Any]],
    problem: Any,
    root: Array | None = None,
) -> tuple[Point, Array]:
    """Follow one path of leapfrog steps. Return its end or else the start, and the acceptance.

    The `problem` has a `step_size`, `num_leaps` and `axis_name`. The mass matrix M is the
    identity, unless `root` holds a matrix W with WWᵀ = M⁻¹ for each row of the position.
    """
    momentum_key, uniform_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, start.position.shape, jnp.float32)
    jitter, uniform = jax.random.uniform(uniform_key, (2,), jnp.float32)
    size = jnp.float32(problem.step_size) * (
        _MIN_STEP_FACTOR + (_MAX_STEP_FACTOR - _MIN_STEP_FACTOR) * jitter
    )
    # Otherwise XLA would transpose the root in every iteration.
    transposed = None if root is None else optimization_barrier(root.mT)

    # The first iteration stays at the start, so that the density is compiled only once.
    def leapfrog_step(
        index: Array, carry: tuple[_PathPoint, _PathPoint]
    ) -> tuple[_PathPoint, _PathPoint]:
        first, current = carry
        position = current.point.position + (index > 0) * size * rowwise_matmul(
            current.momentum, transposed
        )
        (value, evaluation), gradient = jax.value_and_grad(log_density, has_aux=True)(
            position, problem
        )
        if problem.axis_name is not None:
            # Each device holds its bags' part of the gradient, times the number of devices.
            gradient = lax.pmean(gradient, problem.axis_name)
        kick = jnp.where((index == 0) | (index == problem.num_leaps), size / 2, size)
        current = _PathPoint(
            Point(position, evaluation),
            value,
            current.momentum + kick * rowwise_matmul(gradient, root),
        )
        return _tree_where(index == 0, current, first), current

    blank = _PathPoint(start, jnp.zeros((), float), momentum)
    # GPUs would otherwise round the factors of products to ten bits.
    with jax.default_matmul_precision("highest"):
        first, end = lax.fori_loop(0, problem.num_leaps + 1, leapfrog_step, (blank, blank))
    kinetic_change = jnp.sum(end.momentum**2 - momentum**2, dtype=float) / 2
    log_ratio = end.log_density - first.log_density - kinetic_change
    acceptance = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    return _tree_where(uniform < acceptance, end.point, first.point), acceptance.astype(jnp.float32)


def rowwise_matmul(rows: Array, matrices: Array | None) -> Array:
    """Return rows[i] @ matrices[i] for each i, or the rows unchanged if `matrices` is None."""
    if matrices is None:
        return rows
    return rows @ matrices[0] if len(rows) == 1 else jnp.einsum("op,opq->oq", rows, matrices)


def _tree_where(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda *pair: jnp.where(condition, *pair), if_true, if_false)
