"""One chain of the pooled model: `init`, then `step` after `step` of Hamiltonian Monte Carlo."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.model.xla import once
from bkm_jax.pooled.density import Evaluation, log_density
from bkm_jax.pooled.problem import PooledProblem

# Each move draws its step size between these multiples of the mean. The short ones free a chain
# from a place where the posterior bends sharply.
_SHORTEST, _LONGEST = 0.6, 1.4
# Chains start so far from the mode, in the standard deviations that the mass implies.
_START_SPREAD = 0.5


class PooledState(NamedTuple):
    """One chain of the pooled model."""

    position: Array
    """(outputs, size) float32: all the parameters, which are standard normal under the prior."""
    centre: Array
    """(outputs,) the mean pooled value of the training bags."""
    log_likelihood: Array


class PooledInfo(NamedTuple):
    """What happened in one move."""

    acceptance: Array
    """The probability with which it was accepted. Lower `step_size` if that is far below 0.8."""
    log_likelihood: Array


class PooledDraw(NamedTuple):
    """A state, marked with the problem that it is for."""

    position: Array
    centre: Array
    log_likelihood: Array
    origin: Array


class _Path(NamedTuple):
    position: Array
    momentum: Array
    """In the coordinates in which the mass is the identity."""
    log_density: Array
    evaluation: Evaluation


def start(key: Array, problem: PooledProblem) -> PooledState:
    """Return a position near the mode. The first `step` fills in the rest of the state."""
    noise = jax.random.normal(key, problem.mode.shape, jnp.float32)
    position = problem.mode + _START_SPREAD * _times(noise, problem.inverse_mass_root.mT)
    return PooledState(position, jnp.zeros(len(position), jnp.float32), jnp.zeros((), float))


def init(key: Array, problem: PooledProblem) -> PooledState:
    """Start a chain near the mode."""
    start_key, step_key = jax.random.split(key)
    return step(step_key, start(start_key, problem), replace(problem, num_leaps=0))[0]


def step(key: Array, state: PooledState, problem: PooledProblem) -> tuple[PooledState, PooledInfo]:
    """Follow one path of leapfrog steps, and accept or refuse its end."""
    momentum_key, uniform_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, state.position.shape, jnp.float32)
    jitter, uniform = jax.random.uniform(uniform_key, (2,), jnp.float32)
    size = jnp.float32(problem.step_size) * (_SHORTEST + (_LONGEST - _SHORTEST) * jitter)

    # Otherwise XLA would transpose it in every turn of the loop.
    transposed = once(problem.inverse_mass_root.mT)

    # The first turn stays at the start, so that the density is compiled only once.
    def leap(
        index: Array, carry: tuple[_Path, Array, Evaluation]
    ) -> tuple[_Path, Array, Evaluation]:
        path, *first = carry
        position = path.position + (index > 0) * size * _times(path.momentum, transposed)
        (value, evaluation), gradient = jax.value_and_grad(log_density, has_aux=True)(
            position, problem
        )
        if problem.axis_name is not None:
            # Each device has its own bags' part of the gradient, times the number of devices.
            gradient = lax.pmean(gradient, problem.axis_name)
        kick = jnp.where((index == 0) | (index == problem.num_leaps), size / 2, size)
        force = _times(gradient, problem.inverse_mass_root)
        first = jax.tree.map(lambda *both: jnp.where(index == 0, *both), [value, evaluation], first)
        return _Path(position, path.momentum + kick * force, value, evaluation), first[0], first[1]

    held = state.log_likelihood, Evaluation(state.log_likelihood, state.centre)
    # GPUs would otherwise round the factors of products to ten bits.
    with jax.default_matmul_precision("highest"):
        end, first_density, first = lax.fori_loop(
            0, problem.num_leaps + 1, leap, (_Path(state.position, momentum, *held), *held)
        )
    kinetic = jnp.sum(end.momentum**2 - momentum**2, dtype=float) / 2
    gain = end.log_density - first_density - kinetic
    acceptance = jnp.where(jnp.isfinite(gain), jnp.exp(jnp.minimum(gain, 0)), 0)
    position, (log_likelihood, centre) = jax.tree.map(
        lambda new, old: jnp.where(uniform < acceptance, new, old),
        (end.position, end.evaluation),
        (state.position, first),
    )
    info = PooledInfo(acceptance.astype(jnp.float32), log_likelihood)
    return PooledState(position, centre, log_likelihood), info


def draw(state: PooledState, problem: PooledProblem) -> PooledDraw:
    """Return the record of a state that `fit(..., draws=...)` takes."""
    return PooledDraw(*state, problem.origin)


def _times(rows: Array, matrices: Array) -> Array:
    """Multiply each output's row by its own matrix."""
    return rows @ matrices[0] if len(rows) == 1 else jnp.einsum("op,opq->oq", rows, matrices)
