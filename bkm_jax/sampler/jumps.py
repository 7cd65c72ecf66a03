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
from bkm_jax.sampler.algebra import Observed, Precisions, colouring, conditional, times
from bkm_jax.sampler.hamiltonian import likelihood
from bkm_jax.sampler.pool import respond
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State
from bkm_jax.sampler.steps import SelectionInfo, draw_position, offer_flips

# A little of the prior's precision keeps the observation's from being singular.
_PRIOR_SHARE = 0.01


class _Point(NamedTuple):
    """Vectors other than `active` and `response` are over the slots, and then the intercept."""

    active: Array
    position: Array
    response: Array
    log_likelihood: Array
    gradient: Array


_Tally = tuple[_Point, SelectionInfo, Array]


def jump(
    key: Array, state: State, problem: Problem, shape: Precisions, record: SelectionInfo
) -> tuple[State, SelectionInfo, Array]:
    """Try some jumps, and add them to `record`. This leaves z out of date.

    Also return their mean probability of acceptance.
    """
    pool, wide = state.pool, state.pool.gram.dtype
    bending, prior = shape
    precision = (bending + _PRIOR_SHARE * prior) / problem.jump_size.astype(wide) ** 2
    colour = colouring(precision, jnp.ones(len(precision), bool))

    def point_at(active: Array, position: Array) -> _Point:
        response = respond(pool, position[:-1], position[-1])
        return _Point(active, position, response, *likelihood(response, pool, problem))

    def try_one(index: Array, tally: _Tally) -> _Tally:
        old, record, accepted = tally
        keys = jax.random.split(jax.random.fold_in(key, index), 4)
        # The observation is the position, a step up the gradient and noise, times its precision.
        noise = times(precision, times(colour, standard_normal(keys[0], len(colour), wide)))
        surprise = old.gradient + noise
        seen = times(precision, old.position) + surprise
        observed = Observed(
            precision[:-1, :-1], precision[-1, :-1], precision[-1, -1], seen[:-1], seen[-1]
        )
        gaussian = conditional(state, problem, observed)
        here = state._replace(pool=pool._replace(active=old.active))
        active, flips = offer_flips(keys[1], gaussian, here, problem)
        new = point_at(active, draw_position(keys[2], gaussian, active))

        pull = times(precision, change := new.position - old.position)
        forth, back = times(jnp.stack([noise, surprise - pull - new.gradient]), colour)
        gain = new.log_likelihood - old.log_likelihood + jnp.sum(forth**2 - back**2) / 2
        gain -= jnp.sum(change * (surprise - pull / 2))
        is_sound = jnp.isfinite(gain) & ~flips.factorization_failed
        acceptance = jnp.where(is_sound, jnp.exp(jnp.minimum(gain, 0)), 0)
        is_accepted = optimization_barrier(jax.random.uniform(keys[3], (), wide) < acceptance)
        record = jax.tree.map(lambda total, more: total + more * is_accepted, record, flips)
        point = jax.tree.map(lambda *both: jnp.where(is_accepted, *both), new, old)
        return point, record, accepted + acceptance

    start = point_at(pool.active, jnp.append(state.coefficients, state.intercept))
    count = problem.num_jumps * jnp.minimum(problem.num_refills, 1)
    end, record, accepted = lax.fori_loop(0, count, try_one, (start, record, 0 * state.intercept))
    state = state._replace(
        pool=pool._replace(active=end.active),
        coefficients=end.position[:-1],
        intercept=end.position[-1],
        response=end.response,
    )
    return state, record, accepted / problem.num_jumps
