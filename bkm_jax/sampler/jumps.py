"""Moves on γ, β and the intercept together, with z and the labels summed out.

Given z, a centre can go only while its coefficient is within about 1/√N of zero, so on large data
the centres that matter hardly change. Here a much vaguer Gaussian observation of the coefficients
stands in for z. The paper's steps for γ and β run on that, and the true likelihood accepts or
refuses what they propose. It is the auxiliary gradient sampler of Titsias and Papaspiliopoulos
(2018), with the choice of centres counted as part of the prior.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier

from bkm_jax.model.truncated_normal import standard_normal
from bkm_jax.sampler.algebra import (
    Precisions,
    SufficientStatistics,
    conditional,
    inverse_root,
    matmul,
)
from bkm_jax.sampler.hamiltonian import log_likelihood_and_gradient
from bkm_jax.sampler.pool import compute_response
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State
from bkm_jax.sampler.steps import SelectionInfo, draw_position, propose_flips

# The share of the prior's precision that is added to the observation's, to keep it invertible.
_PRIOR_SHARE = 0.01


class _Point(NamedTuple):
    """A state of the jumps. `position` and `gradient` are (P + 1,): β, and then the intercept."""

    active: Array
    position: Array
    response: Array
    log_likelihood: Array
    gradient: Array


# The current point, the flips accepted so far, and the sum of the acceptance probabilities.
_Carry = tuple[_Point, SelectionInfo, Array]


def jump(
    key: Array, state: State, problem: Problem, mass_terms: Precisions, info: SelectionInfo
) -> tuple[State, SelectionInfo, Array]:
    """Try `problem.num_jumps` jumps, or none if `num_refills` is 0. This leaves z out of date.

    Return the state, `info` with the accepted flips added, and the mean acceptance probability.
    """
    pool, dtype = state.pool, state.pool.gram.dtype
    curvature, prior = mass_terms
    precision = (curvature + _PRIOR_SHARE * prior) / problem.jump_size.astype(dtype) ** 2
    root = inverse_root(precision, jnp.ones(len(precision), bool))

    def point_at(active: Array, position: Array) -> _Point:
        response = compute_response(pool, position[:-1], position[-1])
        log_likelihood, gradient = log_likelihood_and_gradient(response, pool, problem)
        return _Point(active, position, response, log_likelihood, gradient)

    def try_jump(index: Array, carry: _Carry) -> _Carry:
        old, info, acceptance_sum = carry
        keys = jax.random.split(jax.random.fold_in(key, index), 4)
        # With A the precision and x the position, observe u ~ N(x + A⁻¹ · gradient, A⁻¹).
        # Everything is held multiplied by A: `residual` is A(u − x), and `observed` is Au.
        noise = matmul(precision, matmul(root, standard_normal(keys[0], len(root), dtype)))
        residual = old.gradient + noise
        observed = matmul(precision, old.position) + residual
        statistics = SufficientStatistics(
            precision[:-1, :-1], precision[-1, :-1], precision[-1, -1], observed[:-1], observed[-1]
        )
        gaussian = conditional(state, problem, statistics)
        old_state = state._replace(pool=pool._replace(active=old.active))
        active, flips = propose_flips(keys[1], gaussian, old_state, problem)
        new = point_at(active, draw_position(keys[2], gaussian, active))

        # The ratio of likelihood × p(u | x), over the N(u; x, A⁻¹) that the proposal assumed.
        change = new.position - old.position
        scaled_change = matmul(precision, change)
        forward, reverse = matmul(jnp.stack([noise, residual - scaled_change - new.gradient]), root)
        log_ratio = new.log_likelihood - old.log_likelihood + jnp.sum(forward**2 - reverse**2) / 2
        log_ratio -= jnp.sum(change * (residual - scaled_change / 2))
        is_valid = jnp.isfinite(log_ratio) & ~flips.factorization_failed
        acceptance = jnp.where(is_valid, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
        is_accepted = optimization_barrier(jax.random.uniform(keys[3], (), dtype) < acceptance)
        info = jax.tree.map(lambda total, added: total + added * is_accepted, info, flips)
        point = jax.tree.map(lambda *pair: jnp.where(is_accepted, *pair), new, old)
        return point, info, acceptance_sum + acceptance

    start = point_at(pool.active, jnp.append(state.coefficients, state.intercept))
    count = problem.num_jumps * jnp.minimum(problem.num_refills, 1)
    end, info, acceptance_sum = lax.fori_loop(
        0, count, try_jump, (start, info, 0 * state.intercept)
    )
    state = state._replace(
        pool=pool._replace(active=end.active),
        coefficients=end.position[:-1],
        intercept=end.position[-1],
        response=end.response,
    )
    return state, info, acceptance_sum / problem.num_jumps
