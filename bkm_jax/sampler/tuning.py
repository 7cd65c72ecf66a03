"""Warm-up as a pure function, and the rules by which it and a fit tune the step sizes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.pooled import moves
from bkm_jax.pooled.problem import PATH_LENGTH, PooledProblem
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.sweep import sweep

# The acceptance probability to which the step size is tuned, as is usual for Hamiltonian moves.
_MOVE_ACCEPTANCE = 0.8
# The same for the jump size. A lower target gives longer jumps, of which fewer are accepted.
_JUMP_ACCEPTANCE = 0.55
# The first change in a log size, per unit of error in its acceptance. More is faster but noisier.
_INITIAL_GAIN = 1.5
# The sweeps for which the gain stays near that, so that a poor first size is soon left.
_GAIN_SWEEPS = 4
# The power at which the gain then decays. Robbins and Monro's conditions need one in (½, 1].
_GAIN_DECAY = 0.75


def warm_up(
    key: Array, state: Any, problem: Problem | PooledProblem, num_steps: int = 60
) -> tuple[Any, Any]:
    """Take steps whose draws are thrown away, and tune the problem's step size on them.

    Parameters
    ----------
    key
        A JAX random key.
    state
        A state from `init`.
    problem
        A problem of either model.
    num_steps
        How many steps to take, as a Python integer.

    Returns
    -------
    The state that was reached, and the problem to go on with. Call this inside the function that
    you `vmap`, so that each chain has its own step size and all share the rest.
    """
    is_pooled = isinstance(problem, PooledProblem)

    def with_sizes(sizes: Array) -> Any:
        if isinstance(problem, PooledProblem):
            return replace(
                problem, step_size=sizes[0], num_leaps=moves.num_leaps(PATH_LENGTH, sizes[0])
            )
        return replace(problem, step_size=sizes[0], jump_size=sizes[1])

    def tune(
        carry: tuple[Any, Array], entry: tuple[Array, Array]
    ) -> tuple[tuple[Any, Array], Array]:
        (state, sizes), (key, sweep_index) = carry, entry
        if is_pooled:
            state, info = moves.step(key, state, with_sizes(sizes))
            acceptances = jnp.stack([info.acceptance, _JUMP_ACCEPTANCE])
        else:
            state, _, acceptances = sweep(key, state, with_sizes(sizes))
        sizes = tuned(sizes, acceptances, gain(sweep_index))
        return (state, sizes), jnp.log(sizes)

    initial = jnp.array([problem.step_size, getattr(problem, "jump_size", 1)], jnp.float32)
    entries = jax.random.split(key, num_steps), jnp.arange(num_steps, dtype=jnp.float32)
    (state, _), log_sizes = lax.scan(tune, (state, initial), entries)
    # One chain's acceptances are noisy, so the sizes of the second half are averaged.
    return state, with_sizes(
        jnp.exp(log_sizes[num_steps // 2 :].mean(axis=0)) if num_steps else initial
    )


def gain(sweep_index: Any) -> Any:
    """Return the learning rate for the sizes in the given sweep of warm-up, counted from 0."""
    return _INITIAL_GAIN / (1 + sweep_index / _GAIN_SWEEPS) ** _GAIN_DECAY


def tuned(sizes: Array, acceptances: Array, gain: Array) -> Array:
    """Return the step size and the jump size after a sweep: size · exp(gain · (accepted − target)).

    An acceptance of NaN means that no such move was tried, and leaves its size alone.
    """
    targets = jnp.float32((_MOVE_ACCEPTANCE, _JUMP_ACCEPTANCE))
    return sizes * jnp.exp(gain * jnp.nan_to_num(acceptances - targets))
