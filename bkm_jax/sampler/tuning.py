"""Warm-up as a pure function, and the rules by which it and a fit tune their steps."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.pooled import moves
from bkm_jax.pooled.problem import PATH_LENGTH, PooledProblem
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.sweep import sweep

# The logs of the step size and the jump size move towards these acceptances.
_ACCEPTANCES = 0.8, 0.55


def warm_up(
    key: Array, state: Any, problem: Problem | PooledProblem, num_steps: int = 60
) -> tuple[Any, Any]:
    """Take some steps whose draws are thrown away, and tune the problem's step size on them.

    Parameters
    ----------
    key
        A JAX random key.
    state
        From `init`.
    problem
        Of either model.
    num_steps
        A Python integer.

    Returns
    -------
    The state that was reached, and the problem to go on with. Call this inside the function that
    you `vmap`, so that each chain has its own step size and all share the rest.
    """
    is_pooled = isinstance(problem, PooledProblem)

    def sized(sizes: Array) -> Any:
        if isinstance(problem, PooledProblem):
            return replace(
                problem, step_size=sizes[0], num_leaps=moves.num_leaps(PATH_LENGTH, sizes[0])
            )
        return replace(problem, step_size=sizes[0], jump_size=sizes[1])

    def tune(
        carry: tuple[Any, Array], entry: tuple[Array, Array]
    ) -> tuple[tuple[Any, Array], Array]:
        (state, sizes), (key, number) = carry, entry
        if is_pooled:
            state, info = moves.step(key, state, sized(sizes))
            acceptances = jnp.stack([info.acceptance, _ACCEPTANCES[1]])
        else:
            state, _, acceptances = sweep(key, state, sized(sizes))
        sizes = tuned(sizes, acceptances, gain(number))
        return (state, sizes), jnp.log(sizes)

    first = jnp.array([problem.step_size, getattr(problem, "jump_size", 1)], jnp.float32)
    entries = jax.random.split(key, num_steps), jnp.arange(num_steps, dtype=jnp.float32)
    (state, _), logs = lax.scan(tune, (state, first), entries)
    # One chain's acceptances are noisy, so the sizes of the second half are averaged.
    return state, sized(jnp.exp(logs[num_steps // 2 :].mean(axis=0)) if num_steps else first)


def gain(number: Any) -> Any:
    """Return how far a numbered sweep of warm-up moves the sizes. That is ever less."""
    return 1.5 / (1 + number / 4) ** 0.75


def tuned(sizes: Array, acceptances: Array, gain: Array) -> Array:
    """Return the step size and the jump size after a sweep. NaN is the acceptance of no try."""
    return sizes * jnp.exp(gain * jnp.nan_to_num(acceptances - jnp.float32(_ACCEPTANCES)))
