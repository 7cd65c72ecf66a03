"""A Hamiltonian move on β and the intercept, with z and the labels summed out.

Given z, β can move only by about 1/√N, while the bags constrain it far less. This move conditions
on the bags alone, and so takes steps as wide as the posterior.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

from bkm_jax.model.truncated_normal import standard_normal
from bkm_jax.sampler.algebra import Precisions, inverse_root, matmul, precisions
from bkm_jax.sampler.labels import sum_out
from bkm_jax.sampler.pool import compute_response, project
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Pool, State
from bkm_jax.sampler.steps import step_latent

# The smallest step size of a move, as a multiple of the mean. Each move draws its step size, since
# a path of fixed length could come back to its start, in some direction, every time.
_MIN_STEP_FACTOR = 0.6
# The width of the range of those multiples, which centres it on 1.
_STEP_FACTOR_RANGE = 0.8


class _PathPoint(NamedTuple):
    """A point on the leapfrog path."""

    displacement: Array
    """(P + 1,) the change in β, and then in the intercept, since the start."""
    momentum: Array
    """(P + 1,) in the coordinates in which the mass matrix is the identity."""
    response: Array
    initial_potential: Array
    potential: Array
    """Minus the log posterior density, up to a constant."""


def step_hamiltonian(
    key: Array, state: State, problem: Problem, shape: Precisions | None = None
) -> tuple[State, Array]:
    """Move β and the intercept given γ and δ², then draw the labels and z afresh.

    Return the state and the probability with which the move was accepted. About 0.8 is best:
    change `problem.step_size` if it is far from that. `shape` holds the terms of the mass matrix,
    which are computed here unless a sweep passes them in.
    """
    move_key, latent_key = jax.random.split(key)
    mass_terms = precisions(state, problem) if shape is None else shape
    state, acceptance = move(move_key, state, problem, mass_terms)
    return step_latent(latent_key, state, problem), acceptance


def move(key: Array, state: State, problem: Problem, mass_terms: Precisions) -> tuple[State, Array]:
    """Follow a leapfrog path, and accept or reject its end. This leaves z out of date."""
    pool, dtype = state.pool, state.pool.gram.dtype
    initial = jnp.append(state.coefficients, state.intercept)
    is_free = jnp.append(pool.active, problem.prior.intercept_scale > 0)
    curvature, prior = mass_terms
    root = inverse_root(curvature + prior, is_free)
    momentum_key, uniform_key = jax.random.split(key)
    momentum = standard_normal(momentum_key, len(initial), dtype) * is_free
    jitter, uniform = optimization_barrier(jax.random.uniform(uniform_key, (2,), dtype))
    size = (problem.step_size * (_MIN_STEP_FACTOR + _STEP_FACTOR_RANGE * jitter)).astype(dtype)
    last = problem.num_leaps
    prior_slope = matmul(prior, initial)

    # The first iteration stays at the start, so that the likelihood is compiled only once.
    def leapfrog_step(index: Array, point: _PathPoint) -> _PathPoint:
        drift = jnp.where(index == 0, 0, size) * matmul(root, point.momentum)
        displacement = point.displacement + drift
        position = initial + displacement
        response = compute_response(pool, position[:-1], position[-1])
        log_likelihood, gradient = log_likelihood_and_gradient(response, pool, problem)
        slope_change = matmul(prior, displacement)
        # The prior's part is counted from the start, which avoids subtracting two large numbers.
        potential = jnp.sum(displacement * (prior_slope + slope_change / 2)) - log_likelihood
        force = gradient - prior_slope - slope_change
        kick = jnp.where((index == 0) | (index == last), size / 2, size) * matmul(force, root)
        initial_potential = jnp.where(index == 0, potential, point.initial_potential)
        return _PathPoint(
            displacement, point.momentum + kick, response, initial_potential, potential
        )

    # Zeros made from the chain's values are batched already, so `vmap` traces the loop once.
    start = _PathPoint(0 * momentum, momentum, state.response, 0 * uniform, 0 * uniform)
    end = lax.fori_loop(0, last + 1, leapfrog_step, start)
    energy_error = (
        end.potential - end.initial_potential + jnp.sum(end.momentum**2 - momentum**2) / 2
    )
    acceptance = jnp.where(jnp.isfinite(energy_error), jnp.exp(-jnp.maximum(energy_error, 0)), 0)
    is_accepted = optimization_barrier(uniform < acceptance)
    position = jnp.where(is_accepted, initial + end.displacement, initial)
    response = jnp.where(is_accepted, end.response, state.response)
    state = state._replace(coefficients=position[:-1], intercept=position[-1], response=response)
    return state, acceptance


def log_likelihood_and_gradient(
    response: Array, pool: Pool, problem: Problem
) -> tuple[Array, Array]:
    """Return the log-likelihood of the supervision, and its gradient in β and the intercept."""
    dtype = pool.gram.dtype
    count_terms, known_terms, _, gradient = sum_out(response, problem.layout, problem.gpu_forms)
    value = count_terms.sum() + known_terms.sum(dtype=dtype)
    slot_gradient = project(pool, gradient, replace(problem, axis_name=None))
    # Devices that split the rows add up all three in a single exchange.
    total = problem.all_reduce(jnp.hstack([value, slot_gradient, gradient.sum(dtype=dtype)]))
    return total[0], total[1:]
