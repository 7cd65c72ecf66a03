"""A Hamiltonian move on β and the intercept, with z and the labels summed out.

Given z, β can move only by about 1/√N, while the bags pin it down far less. This move sees only
the bags, and so takes steps as wide as the posterior.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

from bkm_jax.model.truncated_normal import standard_normal
from bkm_jax.sampler.algebra import Precisions, colouring, precisions, times
from bkm_jax.sampler.labels import sum_out
from bkm_jax.sampler.pool import project, respond
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Pool, State
from bkm_jax.sampler.steps import step_latent


class _Path(NamedTuple):
    """A point on the trajectory. Vectors are over the slots, and then the intercept."""

    displacement: Array
    momentum: Array
    """In the coordinates in which the mass is the identity."""
    response: Array
    first_energy: Array
    energy: Array
    """The potential alone."""


def step_hamiltonian(
    key: Array, state: State, problem: Problem, shape: Precisions | None = None
) -> tuple[State, Array]:
    """Move β and the intercept given γ and δ², then draw the labels and z afresh.

    Return the state and the probability with which the move was accepted. About 0.8 is best:
    change `problem.step_size` if it is far from that. A sweep passes the `shape` that its jumps
    have worked out already.
    """
    move_key, latent_key = jax.random.split(key)
    state, acceptance = move(move_key, state, problem, shape or precisions(state, problem))
    return step_latent(latent_key, state, problem), acceptance


def move(key: Array, state: State, problem: Problem, shape: Precisions) -> tuple[State, Array]:
    """Take leapfrog steps, and accept or refuse their end. This leaves z out of date."""
    pool, wide = state.pool, state.pool.gram.dtype
    origin = jnp.append(state.coefficients, state.intercept)
    is_free = jnp.append(pool.active, problem.prior.intercept_scale > 0)
    bending, prior = shape
    colour = colouring(bending + prior, is_free)
    momentum_key, uniform_key = jax.random.split(key)
    momentum = standard_normal(momentum_key, len(origin), wide) * is_free
    jitter, uniform = optimization_barrier(jax.random.uniform(uniform_key, (2,), wide))
    # A path of fixed length could come back to where it began, in some direction, every time.
    size, last = (problem.step_size * (0.6 + 0.8 * jitter)).astype(wide), problem.num_leaps
    pull = times(prior, origin)

    def leap(index: Array, path: _Path) -> _Path:
        drift = jnp.where(index == 0, 0, size) * times(colour, path.momentum)
        position = origin + (displacement := path.displacement + drift)
        response = respond(pool, position[:-1], position[-1])
        log_likelihood, gradient = likelihood(response, pool, problem)
        push = times(prior, displacement)
        # The prior's energy is counted from the origin, which spares it a cancellation.
        energy = jnp.sum(displacement * (pull + push / 2)) - log_likelihood
        force = gradient - pull - push
        kick = jnp.where((index == 0) | (index == last), size / 2, size) * times(force, colour)
        first_energy = jnp.where(index == 0, energy, path.first_energy)
        return _Path(displacement, path.momentum + kick, response, first_energy, energy)

    # Zeros made from the chain's own values spare `vmap` a second pass over the loop.
    start = _Path(0 * momentum, momentum, state.response, 0 * uniform, 0 * uniform)
    end = lax.fori_loop(0, last + 1, leap, start)
    gain = end.energy - end.first_energy + jnp.sum(end.momentum**2 - momentum**2) / 2
    acceptance = jnp.where(jnp.isfinite(gain), jnp.exp(-jnp.maximum(gain, 0)), 0)
    is_accepted = optimization_barrier(uniform < acceptance)
    position = jnp.where(is_accepted, origin + end.displacement, origin)
    response = jnp.where(is_accepted, end.response, state.response)
    state = state._replace(coefficients=position[:-1], intercept=position[-1], response=response)
    return state, acceptance


def likelihood(response: Array, pool: Pool, problem: Problem) -> tuple[Array, Array]:
    """Return the log-likelihood of the supervision, and its gradient in β and the intercept."""
    wide = pool.gram.dtype
    of_counts, of_known, _, gradient = sum_out(response, problem.layout, problem.gpu_forms)
    value = of_counts.sum() + of_known.sum(dtype=wide)
    on_slots = project(pool, gradient, replace(problem, axis_name=None))
    # Devices that split the rows meet once for all of these.
    total = problem.total(jnp.hstack([value, on_slots, gradient.sum(dtype=wide)]))
    return total[0], total[1:]
