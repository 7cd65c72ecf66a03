"""The five Gibbs kernels (paper §4). Each is a pure function of one chain.

Glossary: z `latent`, f `response`, γ `pool.active`, β `coefficients`, K active centres,
N instances, P slots in the pool, Ψ their kernel columns, G = ΨᵀΨ, S⁻¹ = G + εI, Q⁻¹ = G + S⁻¹/δ².
A *position* is β followed by the intercept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from bkm_jax.model.gamma import log_gamma
from bkm_jax.model.truncated_normal import SignedNormal, standard_normal
from bkm_jax.sampler.algebra import Gaussian, conditional, draw_gaussian, explained_squares
from bkm_jax.sampler.flips import FlipProposals, flip_slots
from bkm_jax.sampler.labels import draw_labels
from bkm_jax.sampler.pool import compute_response, project, refill
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State


class SelectionInfo(NamedTuple):
    """What `step_selection` did. `Info` describes the fields."""

    num_proposed: Array
    num_flips: Array
    pool_full: Array
    factorization_failed: Array


def step_latent(key: Array, state: State, problem: Problem) -> State:
    """Draw the labels and z given f (eqs 15 to 17)."""
    if problem.axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(problem.axis_name))
    label_key, latent_key = jax.random.split(key)
    labels = optimization_barrier(
        draw_labels(label_key, state.response, problem.layout, problem.gpu_forms)
    )
    latent = SignedNormal(state.response, labels, validate_args=False).sample(latent_key)
    latent = optimization_barrier(jnp.where(problem.is_instance, latent, 0))
    return state._replace(latent=latent, projection=project(state.pool, latent, problem))


def step_expansion(key: Array, state: State, problem: Problem) -> tuple[State, Array]:
    """Rescale z with β integrated out (§4.2). Return the state and whether it failed.

    The paper draws α̂² from its prior, which overflows, and then α² (eq. 22). Only their ratio
    matters: z ← z √(χ²(μ_α + N) / (χ²(μ_α) + R)), with R = zᵀz − zᵀΨQΨᵀz.
    """
    gaussian, dtype = conditional(state, problem), state.projection.dtype
    residual = (
        problem.all_reduce(jnp.sum(state.latent.astype(dtype) ** 2))
        - gaussian.intercept_variance * gaussian.latent_sum**2
        - explained_squares(gaussian.precision, gaussian.projection, state.pool.active)
    )
    degrees_of_freedom = problem.prior.mu_alpha + jnp.array([1, 0]) * problem.num_instances
    posterior, prior = 2 * jnp.exp(log_gamma(key, (degrees_of_freedom / 2).astype(dtype)))
    failed = ~(residual > 0)
    factor = jnp.where(failed, 1, jnp.sqrt(posterior / (prior + residual))).astype(dtype)
    latent = state.latent * factor.astype(state.latent.dtype)
    return state._replace(latent=latent, projection=state.projection * factor), failed


def step_selection(key: Array, state: State, problem: Problem) -> tuple[State, SelectionInfo]:
    """Update γ given z and δ², with β integrated out (§4.3). Draw β next: it is out of date."""
    refill_key, flip_key = jax.random.split(key)
    state, num_proposed = refill(refill_key, state, problem)
    active, info = propose_flips(flip_key, conditional(state, problem), state, problem)
    pool = state.pool._replace(active=active)
    return state._replace(pool=pool), info._replace(num_proposed=num_proposed)


def propose_flips(
    key: Array, gaussian: Gaussian, state: State, problem: Problem
) -> tuple[Array, SelectionInfo]:
    """Return γ after a proposed flip of every slot. A random order makes the pass reversible."""
    pool, dtype = state.pool, state.projection.dtype
    order, uniform = jax.random.uniform(key, (2, len(pool.instances)), dtype)
    turn = jnp.argsort(order).astype(jnp.int32)
    proposals = FlipProposals(
        turn=jnp.where(pool.instances >= 0, turn, -1),
        log_uniform=jnp.log(uniform),
        log_odds=log_prior_odds(jnp.arange(len(turn), dtype=dtype), problem) - state.log_delta2 / 2,
    )
    active, max_active, failed = flip_slots(gaussian, pool.active, proposals, problem.gpu_forms)
    return active, SelectionInfo(
        num_proposed=jnp.int32(0),
        num_flips=jnp.sum(active != pool.active, dtype=jnp.int32),
        pool_full=(max_active == len(active)) & (max_active < problem.num_instances),
        factorization_failed=failed,
    )


def log_prior_odds(k: Array, problem: Problem) -> Array:
    """Return the log prior odds that a slot is active, given k other active slots (eq. 23)."""
    n, prior = problem.num_instances, problem.prior
    odds = (k + prior.a) / (n - 1 - k + prior.b)
    # The inactive slots are a uniform sample of the inactive instances, whose probability
    # changes by (N − k)/(P − k). The last term is the change in the ceiling's (K − ceiling)²/4.
    pool_factor = (n - k) / (jnp.minimum(problem.pool_size, n) - k)
    return jnp.log(odds * pool_factor) - jnp.maximum(k + 0.5 - prior.ceiling, 0) / 2


def step_coefficients(key: Array, state: State, problem: Problem) -> tuple[State, Array]:
    """Draw β ~ N(QΨᵀz, Q) (eq. 14) and the intercept. Return the state and whether it failed."""
    pool = state.pool
    drawn = draw_position(key, conditional(state, problem), pool.active)
    failed = ~jnp.all(jnp.isfinite(drawn))
    coefficients = jnp.where(pool.active, jnp.where(failed, state.coefficients, drawn[:-1]), 0)
    intercept = jnp.where(failed, state.intercept, drawn[-1])
    response = compute_response(pool, coefficients, intercept)
    return state._replace(coefficients=coefficients, intercept=intercept, response=response), failed


def draw_position(key: Array, gaussian: Gaussian, active: Array) -> Array:
    """Draw a position, (P + 1,): β, zero in the inactive slots, and then the intercept given β."""
    noise = standard_normal(key, len(active) + 1, gaussian.precision.dtype)
    beta = draw_gaussian(gaussian.precision, gaussian.projection, active, noise[1:])
    beta = jnp.where(active, beta, 0)
    variance = gaussian.intercept_variance
    unexplained = gaussian.latent_sum - jnp.sum(gaussian.column_sums * beta)
    return jnp.append(beta, variance * unexplained + jnp.sqrt(variance) * noise[0])


def step_scale(key: Array, state: State, problem: Problem) -> State:
    """Draw δ² ~ InverseGamma((μ + K)/2, (ν + βᵀS⁻¹β)/2) (eq. 18)."""
    beta, dtype = state.coefficients, state.log_delta2.dtype
    quadratic_form = jnp.sum(conditional(state, problem).prior_precision * jnp.outer(beta, beta))
    shape = (problem.prior.mu + jnp.sum(state.pool.active)) / 2
    rate = (problem.prior.nu + jnp.maximum(quadratic_form, 0)) / 2
    log_delta2 = jnp.log(rate) - log_gamma(key, shape[None].astype(dtype))[0]
    return state._replace(log_delta2=log_delta2.astype(dtype))
