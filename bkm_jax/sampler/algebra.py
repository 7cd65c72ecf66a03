"""The P × P Gaussian algebra shared by the steps that integrate β out or draw it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State

Function = TypeVar("Function", bound=Callable[..., Any])

# The ridge never falls below this many roundings of a Gram entry.
_ROUNDINGS = 64


def unbatched_on_cpu(function: Function) -> Function:
    """Under `vmap`, run a function of arrays one chain after another on CPUs.

    Two batched LAPACK calls can each hold one of XLA's CPU threads and wait for ever for the
    other. Other devices keep the batched form.
    """

    @wraps(function)
    def wrapper(*args: Any) -> Any:
        return lax.platform_dependent(*args, cpu=sequential_vmap(function), default=function)

    return cast(Function, wrapper)


class Gaussian(NamedTuple):
    """The prior and conditional of β over all slots, with the intercept integrated out."""

    prior_precision: Array
    """(P, P) S⁻¹ = G + εI."""
    precision: Array
    """(P, P) Q⁻¹ = G + S⁻¹/δ², less the part that the intercept explains."""
    projection: Array
    """(P,) Ψᵀz, likewise."""
    intercept_variance: Array
    """Of the intercept given β and z; 0 when there is no intercept."""
    latent_sum: Array


def conditional(state: State, problem: Problem) -> Gaussian:
    """Assemble the matrices of eqs 4 and 14 for the present z and δ²."""
    pool, wide = state.pool, state.pool.gram.dtype
    floor = _ridge_floor(state, problem)
    ridge = jnp.maximum(problem.prior.epsilon, floor)
    shrinkage = jnp.exp(-state.log_delta2)
    prior_variance = problem.prior.intercept_scale**2
    variance = prior_variance / (1 + problem.num_instances * prior_variance)
    latent_sum = problem.total(jnp.sum(state.latent, dtype=wide))
    precision = (1 + shrinkage) * pool.gram - variance * jnp.outer(pool.sums, pool.sums)
    return Gaussian(
        prior_precision=pool.gram + jnp.diag(ridge),
        precision=precision + jnp.diag(jnp.maximum(ridge * shrinkage, floor * (1 + shrinkage))),
        projection=state.projection - variance * latent_sum * pool.sums,
        intercept_variance=variance,
        latent_sum=latent_sum,
    )


def _ridge_floor(state: State, problem: Problem) -> Array:
    """Return, for each slot, the smallest ridge that outweighs the rounding in its Gram row.

    Duplicate rows and wide kernels leave G singular up to rounding. The floor acts on ε and
    ε/δ² only where they are too small to register.
    """
    pool = state.pool
    whole = jnp.diag(pool.gram)
    shifted = jnp.abs(whole - pool.shift * (2 * pool.sums - problem.num_instances * pool.shift))
    rounding = jnp.finfo(pool.columns.dtype).eps * shifted + jnp.finfo(whole.dtype).eps * whole
    return _ROUNDINGS * rounding + 1e-30


def factorize(matrix: Array, active: Array) -> Array:
    """Return the lower Cholesky factor of the active block, with the identity elsewhere."""
    identity = jnp.eye(len(active), dtype=matrix.dtype)
    block = jnp.where(active[:, None] & active[None, :], matrix, identity)
    return jax.lax.linalg.cholesky(block, symmetrize_input=False)


@unbatched_on_cpu
def explained(precision: Array, projection: Array, active: Array) -> Array:
    """Return zᵀΨQΨᵀz."""
    factor = factorize(precision, active)
    return jnp.sum(solve_triangular(factor, jnp.where(active, projection, 0), lower=True) ** 2)


@unbatched_on_cpu
def colour(precision: Array, projection: Array, active: Array, noise: Array) -> Array:
    """Turn standard normal noise into a draw from N(QΨᵀz, Q) in the active slots."""
    factor = factorize(precision, active)
    whitened = solve_triangular(factor, jnp.where(active, projection, 0), lower=True)
    return solve_triangular(factor, whitened + noise, lower=True, trans="T")
