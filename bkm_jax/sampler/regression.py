"""A regressor's sweep, made of the classifier's kernels.

Under a mean or a sum the bags' numbers are a Gaussian observation of β, as z is for a classifier,
so the steps for γ and β are conjugate. Under a maximum, jumps and the Hamiltonian move stand in.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from bkm_jax.model.gamma import log_gamma
from bkm_jax.sampler import sweep as classifier
from bkm_jax.sampler.algebra import Observed, conditional, precisions, times
from bkm_jax.sampler.hamiltonian import move
from bkm_jax.sampler.jumps import jump
from bkm_jax.sampler.measured import Measured
from bkm_jax.sampler.pool import refill
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Pool, State
from bkm_jax.sampler.steps import SelectionInfo, offer_flips, redraw, step_coefficients, step_scale


def start(key: Array, problem: Problem) -> State:
    """Return a state whose f is near the mode."""
    start_key, fit_key = jax.random.split(key)
    state = classifier.start(start_key, problem)
    prior = problem.prior
    log_delta2 = jnp.minimum(state.log_delta2, jnp.log(prior.nu / prior.mu))
    return step_coefficients(fit_key, state._replace(log_delta2=log_delta2), problem)[0]


def recorded_sweep(key: Array, state: State, problem: Problem) -> tuple[State, dict, Array]:
    """Run one sweep, noise → γ → β → δ², and return what the classifier's does."""
    assert problem.measured
    keys, row_bag = jax.random.split(key, 5), problem.layout.row_bag
    measured = _with_noise(keys[0], problem.measured, state.response, row_bag)
    problem, selects = replace(problem, measured=measured), problem.num_refills > 0
    state, num_proposed = refill(keys[1], state, problem)
    if measured.is_linear:
        gaussian = conditional(state, problem, _observe(state.pool, measured, row_bag))
        active, info = offer_flips(keys[2], gaussian, state, problem)
        pool = state.pool._replace(active=jnp.where(selects, active, state.pool.active))
        state, failed = redraw(keys[3], gaussian, state._replace(pool=pool))
        info = info._replace(factorization_failed=info.factorization_failed | failed)
        accepted = jnp.zeros(2)
    else:
        zero = 0 * num_proposed
        info = SelectionInfo(zero, zero, zero > 0, zero > 0)
        shape = precisions(state, problem)
        state, info, jumped = jump(keys[2], state, problem, shape, info)
        state, moved = move(keys[3], state, problem, shape)
        accepted = jnp.stack([moved, jumped])
    state = step_scale(keys[4], state, problem)
    normaliser = jnp.sum(measured.shares > 0) * jnp.log(2 * jnp.pi * measured.variance) / 2
    record = info._replace(num_proposed=num_proposed)._asdict() | {
        "num_active": jnp.sum(state.pool.active, dtype=jnp.int32),
        "centres": jnp.where(state.pool.active, state.pool.instances, -1),
        "coefficients": state.coefficients.astype(jnp.float32),
        "intercept": state.intercept,
        "log_delta2": state.log_delta2,
        "log_likelihood": measured.likelihood(state.response, row_bag)[0] - normaliser,
        "noise": jnp.sqrt(measured.variance),
    }
    return state, record, accepted.astype(jnp.float32)


def _with_noise(key: Array, measured: Measured, response: Array, row_bag: Array) -> Measured:
    """Draw the noise's variance given f."""
    errors, is_free = measured.errors(response, row_bag)[0], jnp.isfinite(measured.freedom)
    freedom = jnp.where(is_free, measured.freedom, 1)
    shape = (freedom + jnp.sum(measured.shares > 0)) / 2
    rate = (freedom * measured.variance + jnp.sum(errors**2)) / 2
    drawn = rate * jnp.exp(-log_gamma(key, shape[None])[0])
    return replace(measured, variance=jnp.where(is_free, drawn, measured.variance))


def _observe(pool: Pool, measured: Measured, row_bag: Array) -> Observed:
    """Pool the kernel columns, and a column of ones for the intercept, by bag."""
    rows = jnp.pad(pool.columns, ((0, 0), (0, 1), (0, 0)), constant_values=1).swapaxes(1, 2)
    sums = jax.ops.segment_sum(rows.reshape(len(row_bag), -1), row_bag, len(measured.shares), True)
    pooled = sums * measured.shares[:, None]
    pooled += jnp.outer(pooled[:, -1], jnp.append(pool.shift, 0))
    gram, seen = (times(pooled.T, one) / measured.variance for one in (pooled, measured.targets))
    return Observed(gram[:-1, :-1], gram[-1, :-1], gram[-1, -1], seen[:-1], seen[-1])
