"""The P × P Gaussian algebra shared by the steps that integrate β out or draw it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from bkm_jax.sampler.platforms import unbatched_on_cpu
from bkm_jax.sampler.pool import stiff_gram
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State

# Away from the mode any row may bend the likelihood, so each has this share of the mean weight.
EVERY_ROW = 0.1
# The ridge never falls below this many roundings of a Gram entry.
ROUNDINGS = 64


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
    sums: Array
    """(P,) Ψᵀ1."""


class Observed(NamedTuple):
    """What a Gaussian observation says of (β, intercept). For z: G, Ψᵀ1, N, Ψᵀz and 1ᵀz."""

    gram: Array
    sums: Array
    num_rows: Array
    projection: Array
    latent_sum: Array


class Precisions(NamedTuple):
    """Two precisions of (β, intercept), which depend on the pool and δ² alone."""

    bending: Array
    """The likelihood's, roughly."""
    prior: Array


def conditional(state: State, problem: Problem, seen: Observed | None = None) -> Gaussian:
    """Assemble the matrices of eqs 4 and 14 for the present δ², and z or what stands in for it."""
    pool = state.pool
    if seen is None:
        latent_sum = problem.total(jnp.sum(state.latent, dtype=pool.gram.dtype))
        seen = Observed(pool.gram, pool.sums, problem.num_instances, state.projection, latent_sum)
    ridge, shrunk_prior = _priors(state, problem)
    prior_variance = problem.prior.intercept_scale**2
    variance = prior_variance / (1 + seen.num_rows * prior_variance)
    return Gaussian(
        prior_precision=pool.gram + jnp.diag(ridge),
        precision=seen.gram - variance * jnp.outer(seen.sums, seen.sums) + shrunk_prior,
        projection=seen.projection - variance * seen.latent_sum * seen.sums,
        intercept_variance=variance,
        latent_sum=seen.latent_sum,
        sums=seen.sums,
    )


def precisions(state: State, problem: Problem) -> Precisions:
    """Return the matrices that shape the jumps and the Hamiltonian move."""
    pool, scale = state.pool, problem.prior.intercept_scale

    def bordered(matrix: Array, edge: Array, corner: Array) -> Array:
        return jnp.vstack([jnp.column_stack([matrix, edge]), jnp.append(edge, corner)])

    corner = 1 / jnp.where(scale > 0, scale, 1) ** 2
    prior = bordered(_priors(state, problem)[1], jnp.zeros_like(pool.sums), corner)
    mean = problem.total(problem.stiffness.weights.sum(dtype=prior.dtype)) / problem.num_instances
    even = EVERY_ROW * mean * bordered(pool.gram, pool.sums, problem.num_instances)
    return Precisions(stiff_gram(pool, problem) + even, prior)


def _priors(state: State, problem: Problem) -> tuple[Array, Array]:
    """Return each slot's ε, and S⁻¹/δ²."""
    floor, shrinkage = _ridge_floor(state, problem), jnp.exp(-state.log_delta2)
    ridge = jnp.maximum(problem.prior.epsilon, floor)
    diagonal = jnp.maximum(ridge * shrinkage, floor * (1 + shrinkage))
    return ridge, shrinkage * state.pool.gram + jnp.diag(diagonal)


def _ridge_floor(state: State, problem: Problem) -> Array:
    """Return, for each slot, the smallest ridge that outweighs the rounding in its Gram row.

    Duplicate rows and wide kernels leave G singular up to rounding. The floor acts on ε and
    ε/δ² only where they are too small to register.
    """
    pool = state.pool
    whole = jnp.diag(pool.gram)
    shifted = jnp.abs(whole - pool.shift * (2 * pool.sums - problem.num_instances * pool.shift))
    rounding = jnp.finfo(pool.columns.dtype).eps * shifted + jnp.finfo(whole.dtype).eps * whole
    return ROUNDINGS * rounding + 1e-30


def times(left: Array, right: Array) -> Array:
    """Return a matrix product, whose factors not even a GPU may round."""
    return jnp.matmul(left, right, precision="highest")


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


@unbatched_on_cpu
def colouring(precision: Array, active: Array) -> Array:
    """Return a W for which WWᵀ inverts the active block, and is zero elsewhere."""
    selection = jnp.diag(active.astype(precision.dtype))
    return solve_triangular(factorize(precision, active), selection, lower=True, trans="T")
