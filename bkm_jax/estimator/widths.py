"""Learns a kernel width for each feature, by gradient ascent on the collapsed likelihood."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bkm_jax.estimator.design import Choice, Design
from bkm_jax.sampler.algebra import conditional, factorize
from bkm_jax.sampler.chains import Run, Schedule, numerics
from bkm_jax.sampler.pool import centre_features
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State

# The labels and centres depend on the widths, so drawing and fitting take turns.
_ROUNDS = 3
_SWEEPS = 20
_STEPS = 40
_LEARNING_RATE = 0.1
# The prior spread of a feature's log width around the common one.
_SPREAD = 1.5
# A drawn z is f plus noise, and favours the widths that made f. Its signs alone do so far less.
_MARGIN = 2.0


def learn_widths(
    design: Design, choice: Choice, num_parallel: int, seed: int, on_sweeps: Callable[[int], object]
) -> np.ndarray:
    """Return one width for each feature, starting from the single width in `choice`."""
    rng = np.random.default_rng([seed, 2])
    offsets = np.zeros(design.training.bags.features.shape[1])
    for _ in range(_ROUNDS):
        problem = design.problem(
            choice._replace(kernel_width=choice.kernel_width * np.exp(offsets))
        )
        run = Run(rng.integers(2**32, size=(num_parallel, 2), dtype=np.uint32), [problem])
        for done in run.advance(Schedule(_SWEEPS, 0), grow=False):
            on_sweeps(done * num_parallel)
        with numerics():
            offsets = np.asarray(_ascend(offsets, run.progress().carry[0], problem))
    return choice.kernel_width * np.exp(offsets)


def collapsed_log_likelihood(change: Array, state: State, problem: Problem) -> Array:
    """Return log p(z | γ, δ²) (eq. 25) up to a constant, with log widths moved by `change`."""
    factor, active = jnp.exp(-change / 2)[None, :], state.pool.active
    points = problem.features.reshape(-1, len(change))
    columns = problem.kernel(
        centre_features(state.pool.instances, problem) * factor, points * factor
    )
    columns = jnp.where(problem.is_instance[None, :], columns, 0)
    pool = state.pool._replace(
        columns=columns,
        shift=jnp.zeros_like(state.pool.shift),
        sums=columns.sum(axis=1),
        gram=columns @ columns.T,
    )
    gaussian = conditional(state._replace(pool=pool, projection=columns @ state.latent), problem)
    prior, posterior = (
        factorize(m, active) for m in (gaussian.prior_precision, gaussian.precision)
    )
    whitened = solve_triangular(posterior, jnp.where(active, gaussian.projection, 0), lower=True)
    return jnp.sum(jnp.log(jnp.diag(prior) / jnp.diag(posterior)) + whitened**2 / 2)


@jax.jit
def _ascend(offsets: Array, states: State, problem: Problem) -> Array:
    optimizer = optax.chain(optax.zero_nans(), optax.adam(_LEARNING_RATE))

    def loss(change: Array, state: State) -> Array:
        penalty = jnp.sum((offsets + change) ** 2) / (2 * _SPREAD**2)
        return penalty - collapsed_log_likelihood(change, state, problem)

    def update(number: Array, carry: tuple) -> tuple:
        change, memory = carry
        # Each step takes the next chain's state, so that no one draw is fitted closely.
        state = jax.tree.map(lambda array: array[number % len(array)], states)
        state = state._replace(latent=_MARGIN * jnp.sign(state.latent))
        updates, memory = optimizer.update(jax.grad(loss)(change, state), memory)
        return optax.apply_updates(change, updates), memory

    start = jnp.zeros_like(offsets)
    return offsets + lax.fori_loop(0, _STEPS, update, (start, optimizer.init(start)))[0]
