"""One chain: `init`, then `step` after `step` (the paper's Fig. 6, reordered)."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfinv, ndtr
from jax.typing import ArrayLike

from bkm_jax.model.probit import probit
from bkm_jax.model.shapes import NUM_SETTLING_SWEEPS
from bkm_jax.sampler.algebra import matmul, precisions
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

# At least one slot in this many starts inactive, so that the first refills have room.
_SLOTS_PER_INACTIVE = 8


class _CycleInfo(NamedTuple):
    """What one cycle did, or the sum of that over a sweep's cycles."""

    selection: SelectionInfo
    acceptances: Array
    """(2,) the acceptance probabilities of the Hamiltonian move and of the jumps."""


def init(key: Array, problem: Problem) -> State:
    """Start a chain from random centres, and from a random f around the mode."""
    start_key, settle_key = jax.random.split(key)
    fixed_centres = replace(problem, num_refills=0)
    keys = jax.random.split(settle_key, NUM_SETTLING_SWEEPS)
    state = start(start_key, problem)
    return lax.scan(lambda state, key: step(key, state, fixed_centres), state, keys)[0]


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
    """Run `step`, and also return the mean acceptances of the Hamiltonian move and of the jumps.

    An acceptance is NaN if no such move was tried.
    """

    def add_cycle(index: Array, carry: tuple[State, _CycleInfo]) -> tuple[State, _CycleInfo]:
        # Only the first cycle updates γ.
        this_cycle = replace(problem, num_refills=jnp.where(index == 0, problem.num_refills, 0))
        state, info = cycle(jax.random.fold_in(key, index), carry[0], this_cycle)
        return state, jax.tree.map(jnp.add, carry[1], info)

    empty = _CycleInfo(
        _empty_selection(state), jnp.full(2, 0 * state.pool.instances[0], jnp.float32)
    )
    state, (selection, acceptances) = lax.fori_loop(
        0, problem.num_cycles, add_cycle, (state, empty)
    )
    info = Info(
        num_active=jnp.sum(state.pool.active, dtype=jnp.int32),
        log_likelihood=draw(state, problem).log_likelihood,
        **selection._asdict(),
    )
    was_tried = jnp.array([problem.hamiltonian, problem.num_jumps * problem.num_refills > 0])
    means = acceptances / jnp.array([problem.num_cycles, 1])
    return state, info, jnp.where(was_tried, means, jnp.nan)


def cycle(key: Array, state: State, problem: Problem) -> tuple[State, _CycleInfo]:
    """Draw each variable in turn, as the paper's Fig. 6 does."""
    alpha_key, gamma_key, beta_key, delta_key, z_key = jax.random.split(key, 5)
    state, alpha_failed = _expand(alpha_key, state, problem)
    state, selection = _select(gamma_key, state, problem)
    state, beta_failed = step_coefficients(beta_key, state, problem)
    state = step_scale(delta_key, state, problem)
    failed = alpha_failed | beta_failed
    state = _restart_if(failed, state, problem)
    selection = selection._replace(factorization_failed=selection.factorization_failed | failed)
    return _move_and_draw_latent(z_key, state, problem, selection)


def _expand(key: Array, state: State, problem: Problem) -> tuple[State, Array]:
    if problem.parameter_expansion:
        return step_expansion(key, state, problem)
    return state, jnp.array(False)


def _select(key: Array, state: State, problem: Problem) -> tuple[State, SelectionInfo]:
    def add_selection(
        index: Array, carry: tuple[State, SelectionInfo]
    ) -> tuple[State, SelectionInfo]:
        state, info = step_selection(jax.random.fold_in(key, index), carry[0], problem)
        return state, jax.tree.map(jnp.add, carry[1], info)

    return lax.fori_loop(0, problem.num_refills, add_selection, (state, _empty_selection(state)))


def _move_and_draw_latent(
    key: Array, state: State, problem: Problem, selection: SelectionInfo
) -> tuple[State, _CycleInfo]:
    """Draw the labels and z, after any jumps and the Hamiltonian move, which leave them stale."""
    if not problem.hamiltonian:
        return step_latent(key, state, problem), _CycleInfo(selection, jnp.zeros(2, jnp.float32))
    jump_key, move_key = jax.random.split(key)
    jump_acceptance = jnp.zeros(())
    mass_terms = precisions(state, problem)
    if problem.num_jumps:
        state, selection, jump_acceptance = jump(jump_key, state, problem, mass_terms, selection)
    state, move_acceptance = step_hamiltonian(move_key, state, problem, mass_terms)
    return state, _CycleInfo(
        selection, jnp.stack([move_acceptance, jump_acceptance]).astype(jnp.float32)
    )


def _restart_if(failed: Array, state: State, problem: Problem) -> State:
    """Put a chain whose factorisation failed back at f = 0, with no centres.

    It would otherwise keep the centres that cannot be factorised, and fail in every later sweep.
    """
    log_delta2 = jnp.log(problem.prior.nu / problem.prior.mu).astype(state.log_delta2.dtype)
    return state._replace(
        pool=state.pool._replace(active=state.pool.active & ~failed),
        coefficients=jnp.where(failed, 0, state.coefficients),
        intercept=jnp.where(failed, 0, state.intercept),
        log_delta2=jnp.where(failed, log_delta2, state.log_delta2),
        response=jnp.where(failed, 0, state.response),
    )


def _empty_selection(state: State) -> SelectionInfo:
    # Zeros made from the chain's values are batched already, so `vmap` traces a loop once.
    zero = 0 * state.pool.instances[0].astype(jnp.int32)
    return SelectionInfo(zero, zero, zero > 0, zero > 0)


def recorded_sweep(
    key: Array, state: State, problem: Problem
) -> tuple[State, dict[str, Array], Array]:
    """Run `sweep`, with the fields of both `Info` and `Draw` in place of the `Info`."""
    state, info, acceptances = sweep(key, state, problem)
    record = info._asdict() | draw(state, problem)._asdict()
    del record["origin"]
    return state, record, acceptances


def draw(state: State, problem: Problem) -> Draw:
    """Return the part of a state that prediction needs, for `fit(..., draws=...)`."""
    terms = probit(jnp.where(state.latent > 0, state.response, -state.response)).log_on
    log_likelihood = jnp.sum(terms, where=problem.is_instance, dtype=state.log_delta2.dtype)
    return Draw(
        centres=jnp.where(state.pool.active, state.pool.instances, -1),
        coefficients=state.coefficients.astype(jnp.float32),
        intercept=state.intercept,
        log_delta2=state.log_delta2,
        log_likelihood=problem.all_reduce(log_likelihood),
        origin=problem.origin,
    )


def predict(state: State, problem: Problem, features: ArrayLike) -> Array:
    """Return Φ(f) under one state (eq. 1) for an (n, d) array of the user's features."""
    if not isinstance(problem, Problem):
        raise ValueError("predict is for the paper's model. Pass pooled draws to fit(draws=...).")
    values = jnp.asarray(features)
    if problem.ranks is not None:
        values = problem.ranks.traced(values)
    points = problem.scaling(values).astype(problem.features.dtype)
    columns = problem.kernel(centre_features(state.pool.instances, problem), points)
    return ndtr(matmul(state.coefficients, columns) + state.intercept)


def start(key: Array, problem: Problem) -> State:
    """Return a state to take a first step from. Its z is a guess, and its β is zero."""
    prior, total, size = problem.prior, problem.num_instances, problem.pool_size
    used = jnp.minimum(size, total)
    slots = jnp.arange(size, dtype=jnp.int32)
    directions, rows = problem.around_mode.shape
    uniform = jax.random.uniform(key, (2 * size + directions + rows,), jnp.float32, minval=1e-7)
    position, priority, rest = jnp.split(uniform, [size, 2 * size])
    weights, noise = jnp.split(2**0.5 * erfinv(2 * rest - 1), [directions])
    # Each used slot takes an instance from a separate stretch of the data, so none is taken twice.
    length, extra = total // used, total % used
    offset = (position * (length + (slots < extra))).astype(jnp.int32)
    instances = jnp.where(slots < used, slots * length + jnp.minimum(slots, extra) + offset, -1)
    # As many random slots start active as the prior expects.
    count = jnp.minimum(
        jnp.ceil(total * (prior.a / (prior.a + prior.b))), used - used // _SLOTS_PER_INACTIVE
    )
    priority = jnp.where(slots < used, priority, 2)
    active = jnp.sum(priority[:, None] > priority[None, :], axis=1) < count

    guess = jnp.sum(weights.at[0].set(1)[:, None] * problem.around_mode, axis=0) + noise
    state = fill_pool(jnp.where(problem.is_instance, guess, 0), instances, active, problem)
    log_delta2 = jnp.log((prior.nu + total) / (prior.mu + count)).astype(state.log_delta2.dtype)
    return state._replace(log_delta2=log_delta2)


def fill_pool(latent: Array, instances: Array, active: Array, problem: Problem) -> State:
    """Return the state with the given z and pool, β = 0 and δ² = 1."""
    size = len(instances)
    tiles, tile_rows = problem.squared_norms.shape
    vector, scalar = jnp.zeros(size, float), jnp.zeros((), float)
    columns = jnp.zeros((tiles, size, tile_rows), problem.features.dtype)
    pool = Pool(instances, active, columns, vector, vector, jnp.zeros((size, size), float))
    state = State(latent, pool, vector, scalar, scalar, jnp.zeros_like(latent), vector)
    return load_slots(state, jnp.arange(size), instances, problem)
