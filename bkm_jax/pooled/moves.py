"""One chain of the pooled model: `init`, then `step` after `step` of Hamiltonian Monte Carlo."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bkm_jax.model.leapfrog import Point, hamiltonian_move, rowwise_matmul
from bkm_jax.model.types import AnyArray
from bkm_jax.pooled.density import Evaluation, log_density
from bkm_jax.pooled.problem import PooledProblem

# The most leapfrog steps in a path, which bounds the time of a move when the step size is small.
_MAX_LEAPFROG_STEPS = 96
# The spread of the chains' starts around the mode, in the standard deviations that the mass
# implies. It trades distinct starts against a longer warm-up.
_START_SPREAD = 0.5


class PooledState(NamedTuple):
    """The state of one chain of the pooled model."""

    position: Array
    """(outputs, size) float32: all the parameters, which are standard normal under the prior."""
    centre: Array
    """(outputs,) the mean pooled value of the training bags."""
    log_likelihood: Array


class PooledInfo(NamedTuple):
    """What happened in one move."""

    acceptance: Array
    """The move's acceptance probability. Lower `step_size` if it is far below 0.8."""
    log_likelihood: Array


class PooledDraw(NamedTuple):
    """A recorded state, whose `origin` identifies the problem that it was drawn for."""

    position: Array
    centre: Array
    log_likelihood: Array
    origin: Array


def start(key: Array, problem: PooledProblem) -> PooledState:
    """Return a position near the mode. The first `step` fills in the rest of the state."""
    noise = jax.random.normal(key, problem.mode.shape, jnp.float32)
    position = problem.mode + _START_SPREAD * rowwise_matmul(noise, problem.inverse_mass_root.mT)
    return PooledState(position, jnp.zeros(len(position), jnp.float32), jnp.zeros((), float))


def init(key: Array, problem: PooledProblem) -> PooledState:
    """Start a chain near the mode."""
    start_key, step_key = jax.random.split(key)
    return step(step_key, start(start_key, problem), replace(problem, num_leaps=0))[0]


def step(key: Array, state: PooledState, problem: PooledProblem) -> tuple[PooledState, PooledInfo]:
    """Follow one path of leapfrog steps, and accept or reject its end."""
    current = Point(state.position, Evaluation(state.log_likelihood, state.centre))
    end, acceptance = hamiltonian_move(
        key, current, log_density, problem, problem.inverse_mass_root
    )
    log_likelihood, centre = end.evaluation
    return PooledState(end.position, centre, log_likelihood), PooledInfo(acceptance, log_likelihood)


def num_leaps(path_length: "float | AnyArray", step_size: "float | AnyArray") -> Array:
    """Return the number of leapfrog steps in a path of the given length."""
    return jnp.clip(jnp.ceil(path_length / step_size), 2, _MAX_LEAPFROG_STEPS).astype(jnp.int32)


def draw(state: PooledState, problem: PooledProblem) -> PooledDraw:
    """Return the record of a state that `fit(..., draws=...)` takes."""
    position = (
        state.position
        if problem.unpadded_order is None
        else state.position[:, problem.unpadded_order]
    )
    return PooledDraw(position, *state[1:], problem.origin)
