"""The P × P Gaussian algebra shared by the steps that integrate β out or draw it.

The symbols are in the glossary of `steps.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from bkm_jax.sampler.platforms import unbatched_on_cpu
from bkm_jax.sampler.pool import curvature_at_mode
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State

# The share of the mean curvature that is added to every row. A row that is flat at the mode may
# be curved away from it.
BASELINE_CURVATURE_SHARE = 0.1
# The floor on the ridge, in rounding errors of a Gram entry. A higher floor keeps factorisations
# from failing, but departs from the requested ε sooner.
RIDGE_FLOOR_ROUNDINGS = 64


class Gaussian(NamedTuple):
    """The prior and conditional of β over all slots, with the intercept integrated out."""

    prior_precision: Array
    """(P, P) S⁻¹ = G + εI."""
    precision: Array
    """(P, P) Q⁻¹ = G + S⁻¹/δ², less the part that the intercept explains."""
    projection: Array
    """(P,) Ψᵀz, less the part that the intercept explains."""
    intercept_variance: Array
    """The variance of the intercept given β and z; 0 when there is no intercept."""
    latent_sum: Array
    """1ᵀz."""
    column_sums: Array
    """(P,) Ψᵀ1."""


class SufficientStatistics(NamedTuple):
    """A Gaussian observation of β and the intercept. For z they are G, Ψᵀ1, N, Ψᵀz and 1ᵀz."""

    gram: Array
    column_sums: Array
    num_rows: Array
    projection: Array
    latent_sum: Array


class Precisions(NamedTuple):
    """The two terms of the mass matrix, each (P + 1, P + 1) over β and then the intercept.

    They must not depend on γ, β, z or the labels, or the moves that use them would not be exact.
    """

    curvature: Array
    """An estimate of minus the log-likelihood's Hessian."""
    prior: Array
    """The prior's precision given δ²."""


def conditional(
    state: State, problem: Problem, statistics: SufficientStatistics | None = None
) -> Gaussian:
    """Assemble the matrices of eqs 4 and 14 given δ², and given z or else the `statistics`."""
    pool = state.pool
    if statistics is None:
        latent_sum = problem.all_reduce(jnp.sum(state.latent, dtype=pool.gram.dtype))
        statistics = SufficientStatistics(
            pool.gram, pool.sums, problem.num_instances, state.projection, latent_sum
        )
    gram, column_sums, num_rows, projection, latent_sum = statistics
    ridge, scaled_prior = _ridge_and_prior(state, problem)
    prior_variance = problem.prior.intercept_scale**2
    variance = prior_variance / (1 + num_rows * prior_variance)
    return Gaussian(
        prior_precision=pool.gram + jnp.diag(ridge),
        precision=gram - variance * jnp.outer(column_sums, column_sums) + scaled_prior,
        projection=projection - variance * latent_sum * column_sums,
        intercept_variance=variance,
        latent_sum=latent_sum,
        column_sums=column_sums,
    )


def precisions(state: State, problem: Problem) -> Precisions:
    """Return the terms of the mass matrix, for the jumps and the Hamiltonian move."""
    pool, scale = state.pool, problem.prior.intercept_scale

    def bordered(matrix: Array, edge: Array, corner: Array) -> Array:
        return jnp.vstack([jnp.column_stack([matrix, edge]), jnp.append(edge, corner)])

    corner = 1 / jnp.where(scale > 0, scale, 1) ** 2
    prior = bordered(_ridge_and_prior(state, problem)[1], jnp.zeros_like(pool.sums), corner)
    total_curvature = problem.all_reduce(problem.row_curvature.weights.sum(dtype=prior.dtype))
    mean_curvature = total_curvature / problem.num_instances
    baseline = (
        BASELINE_CURVATURE_SHARE
        * mean_curvature
        * bordered(pool.gram, pool.sums, problem.num_instances)
    )
    return Precisions(curvature_at_mode(pool, problem) + baseline, prior)


def _ridge_and_prior(state: State, problem: Problem) -> tuple[Array, Array]:
    """Return each slot's ε, and β's prior precision S⁻¹/δ². Both respect the ridge's floor."""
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
    # The columns' squared norms, and the same for the shifted columns that are stored.
    norms = jnp.diag(pool.gram)
    shifted = jnp.abs(norms - pool.shift * (2 * pool.sums - problem.num_instances * pool.shift))
    rounding = jnp.finfo(pool.columns.dtype).eps * shifted + jnp.finfo(norms.dtype).eps * norms
    return RIDGE_FLOOR_ROUNDINGS * rounding + 1e-30


def matmul(left: Array, right: Array) -> Array:
    """Return left @ right in full precision. By default a GPU would round the factors."""
    return jnp.matmul(left, right, precision="highest")


def factorize(matrix: Array, active: Array) -> Array:
    """Return the lower Cholesky factor of the active block, with the identity elsewhere."""
    identity = jnp.eye(len(active), dtype=matrix.dtype)
    block = jnp.where(active[:, None] & active[None, :], matrix, identity)
    return jax.lax.linalg.cholesky(block, symmetrize_input=False)


@unbatched_on_cpu
def explained_squares(precision: Array, projection: Array, active: Array) -> Array:
    """Return zᵀΨQΨᵀz, the sum of squares that the active slots explain."""
    factor = factorize(precision, active)
    return jnp.sum(solve_triangular(factor, jnp.where(active, projection, 0), lower=True) ** 2)


@unbatched_on_cpu
def draw_gaussian(precision: Array, projection: Array, active: Array, noise: Array) -> Array:
    """Turn standard normal noise into a draw from N(QΨᵀz, Q) in the active slots."""
    factor = factorize(precision, active)
    whitened = solve_triangular(factor, jnp.where(active, projection, 0), lower=True)
    return solve_triangular(factor, whitened + noise, lower=True, trans="T")


@unbatched_on_cpu
def inverse_root(precision: Array, active: Array) -> Array:
    """Return a W for which WWᵀ is the inverse of the active block, and zero elsewhere."""
    selection = jnp.diag(active.astype(precision.dtype))
    return solve_triangular(factorize(precision, active), selection, lower=True, trans="T")
