"""One chain: `init`, then `step` after `step` (the paper's Fig. 6, reordered)."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfinv, ndtr
from jax.typing import ArrayLike

from bkm_jax.model.probit import probit
from bkm_jax.model.shapes import NUM_SETTLING
from bkm_jax.sampler.algebra import precisions, times
from bkm_jax.sampler.hamiltonian import step_hamiltonian
from bkm_jax.sampler.jumps import jump
from bkm_jax.sampler.pool import centre_features, load_slots
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Draw, Info, Pool, State
from bkm_jax.sampler.steps import (
    SelectionInfo,
    step_coefficients,
    step_expansion,
    step_latent,
    step_scale,
    step_selection,
)

_Tally = tuple[State, SelectionInfo, Array]


def init(key: Array, problem: Problem) -> State:
    """Start a chain from random centres, and from its own draw of f around the mode."""
    start_key, settle_key = jax.random.split(key)
    fixed = replace(problem, num_refills=0)
    keys = jax.random.split(settle_key, NUM_SETTLING)
    return lax.scan(lambda state, key: step(key, state, fixed), start(start_key, problem), keys)[0]


def step(key: Array, state: State, problem: Problem) -> tuple[State, Info]:
    """Run one sweep: α → γ → β → δ² → jumps and the Hamiltonian move, if they are on → z.

    The paper draws β before γ. But γ's step integrates β out, so β must follow it. The other
    steps run `problem.num_cycles` times for each visit to γ.

    Returns
    -------
    The new state, and an `Info` that reports a full pool or a failed factorisation.
    """
    return sweep(key, state, problem)[:2]


def sweep(key: Array, state: State, problem: Problem) -> tuple[State, Info, Array]:
    """Return what `step` does, and the mean acceptances of the Hamiltonian move and of jumps."""

    def cycle(index: Array, carry: _Tally) -> _Tally:
        state, record, accepted = carry
        keys = jax.random.split(jax.random.fold_in(key, index), 6)
        failed = jnp.array(False)
        if problem.parameter_expansion:
            state, failed = step_expansion(keys[1], state, problem)

        def select(index: Array, carry: tuple[State, SelectionInfo]) -> tuple[State, SelectionInfo]:
            state, info = step_selection(jax.random.fold_in(keys[2], index), carry[0], problem)
            return state, jax.tree.map(jnp.add, carry[1], info)

        num_refills = jnp.where(index == 0, problem.num_refills, 0)
        state, record = lax.fori_loop(0, num_refills, select, (state, record))
        state, also_failed = step_coefficients(keys[3], state, problem)
        state = step_scale(keys[4], state, problem)
        if problem.hamiltonian:
            jumped, shape = jnp.zeros(()), precisions(state, problem)
            if problem.num_jumps:
                state, record, jumped = jump(keys[5], state, problem, shape, record)
            state, moved = step_hamiltonian(keys[0], state, problem, shape)
            accepted += jnp.stack([moved, jumped]).astype(accepted.dtype)
        else:
            state = step_latent(keys[0], state, problem)
        failed |= also_failed | record.factorization_failed
        return state, record._replace(factorization_failed=failed), accepted

    # Zeros made from the chain's own values spare `vmap` a second pass over the loop.
    zero = 0 * state.pool.instances[0].astype(jnp.int32)
    tally = state, SelectionInfo(zero, zero, zero > 0, zero > 0), jnp.full(2, zero, jnp.float32)
    state, record, accepted = lax.fori_loop(0, problem.num_cycles, cycle, tally)
    info = Info(
        num_active=jnp.sum(state.pool.active, dtype=jnp.int32),
        log_likelihood=draw(state, problem).log_likelihood,
        **record._asdict(),
    )
    return state, info, accepted / problem.num_cycles


def recorded_sweep(key: Array, state: State, problem: Problem) -> tuple[State, dict, Array]:
    """Do as `sweep` does, with all that a fit keeps of it in place of the `Info`."""
    state, info, acceptances = sweep(key, state, problem)
    record = info._asdict() | draw(state, problem)._asdict()
    del record["origin"]
    return state, record, acceptances


def draw(state: State, problem: Problem) -> Draw:
    """Return the little of a state that prediction needs, for `fit(..., draws=...)`."""
    terms = probit(jnp.where(state.latent > 0, state.response, -state.response)).log_on
    log_likelihood = jnp.sum(terms, where=problem.is_instance, dtype=state.log_delta2.dtype)
    return Draw(
        centres=jnp.where(state.pool.active, state.pool.instances, -1),
        coefficients=state.coefficients.astype(jnp.float32),
        intercept=state.intercept,
        log_delta2=state.log_delta2,
        log_likelihood=problem.total(log_likelihood),
        origin=problem.origin,
    )


def predict(state: State, problem: Problem, features: ArrayLike) -> Array:
    """Return Φ(f) under one state (eq. 1) for an (n, d) array of the user's features."""
    if not isinstance(problem, Problem):
        raise ValueError("predict is for the paper's model. Pass pooled draws to fit(draws=...).")
    values = jnp.asarray(features)
    if problem.ranks is not None:
        values = jax.vmap(jnp.interp, (1, 0, 0), 1)(values, *problem.ranks)
    points = problem.scaling(values).astype(problem.features.dtype)
    columns = problem.kernel(centre_features(state.pool.instances, problem), points)
    return ndtr(times(state.coefficients, columns) + state.intercept)


def start(key: Array, problem: Problem) -> State:
    """Return a state to take a first step from. Its z is a guess, and its β is zero."""
    prior, total, size = problem.prior, problem.num_instances, problem.pool_size
    used, slots = jnp.minimum(size, total), jnp.arange(size, dtype=jnp.int32)
    ways, rows = problem.around_mode.shape
    uniform = jax.random.uniform(key, (2 * size + ways + rows,), jnp.float32, minval=1e-7)
    position, priority, rest = jnp.split(uniform, [size, 2 * size])
    weights, noise = jnp.split(2**0.5 * erfinv(2 * rest - 1), [ways])
    # One instance from each of `used` stretches of the data, so that none is taken twice.
    length, extra = total // used, total % used
    offset = (position * (length + (slots < extra))).astype(jnp.int32)
    index = jnp.where(slots < used, slots * length + jnp.minimum(slots, extra) + offset, -1)
    count = jnp.minimum(jnp.ceil(total * (prior.a / (prior.a + prior.b))), used - used // 8)
    priority = jnp.where(slots < used, priority, 2)
    active = jnp.sum(priority[:, None] > priority[None, :], axis=1) < count

    guess = jnp.sum(weights.at[0].set(1)[:, None] * problem.around_mode, axis=0) + noise
    state = fill_pool(jnp.where(problem.is_instance, guess, 0), index, active, problem)
    log_delta2 = jnp.log((prior.nu + total) / (prior.mu + count)).astype(state.log_delta2.dtype)
    return state._replace(log_delta2=log_delta2)


def fill_pool(latent: Array, index: Array, active: Array, problem: Problem) -> State:
    """Return the state with the given z and pool, β = 0 and δ² = 1."""
    size, (tiles, tile_rows) = len(index), problem.squared_norms.shape
    vector, scalar = jnp.zeros(size, float), jnp.zeros((), float)
    columns = jnp.zeros((tiles, size, tile_rows), problem.features.dtype)
    pool = Pool(index, active, columns, vector, vector, jnp.zeros((size, size), float))
    state = State(latent, pool, vector, scalar, scalar, jnp.zeros_like(latent), vector)
    return load_slots(state, jnp.arange(size), index, problem)
