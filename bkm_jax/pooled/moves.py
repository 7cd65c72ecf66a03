"""One chain of the pooled model: `init`, then `step` after `step` of Hamiltonian Monte Carlo."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bkm_jax.model.leapfrog import Point, hamiltonian_move, times_rows
from bkm_jax.pooled.density import Evaluation, log_density
from bkm_jax.pooled.problem import PooledProblem

# A path has at most so many leapfrog steps.
_MOST_LEAPS = 96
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


def start(key: Array, problem: PooledProblem) -> PooledState:
    """Return a position near the mode. The first `step` fills in the rest of the state."""
    noise = jax.random.normal(key, problem.mode.shape, jnp.float32)
    position = problem.mode + _START_SPREAD * times_rows(noise, problem.inverse_mass_root.mT)
    return PooledState(position, jnp.zeros(len(position), jnp.float32), jnp.zeros((), float))


def init(key: Array, problem: PooledProblem) -> PooledState:
    """Start a chain near the mode."""
    start_key, step_key = jax.random.split(key)
    return step(step_key, start(start_key, problem), replace(problem, num_leaps=0))[0]


def step(key: Array, state: PooledState, problem: PooledProblem) -> tuple[PooledState, PooledInfo]:
    """Follow one path of leapfrog steps, and accept or refuse its end."""
    held = Point(state.position, Evaluation(state.log_likelihood, state.centre))
    end, acceptance = hamiltonian_move(key, held, log_density, problem, problem.inverse_mass_root)
    log_likelihood, centre = end.evaluation
    return PooledState(end.position, centre, log_likelihood), PooledInfo(acceptance, log_likelihood)


def num_leaps(path_length: Any, step_size: Any) -> Array:
    """Return the leapfrog steps that make a path of some length."""
    return jnp.clip(jnp.ceil(path_length / step_size), 2, _MOST_LEAPS).astype(jnp.int32)


def draw(state: PooledState, problem: PooledProblem) -> PooledDraw:
    """Return the record of a state that `fit(..., draws=...)` takes."""
    position = state.position if problem.own_first is None else state.position[:, problem.own_first]
    return PooledDraw(position, *state[1:], problem.origin)
