"""`init`, `step` and `draw`, for a problem of either model."""

from types import ModuleType
from typing import Any

from jax import Array

from bkm_jax.pooled import moves
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.sampler import sweep
from bkm_jax.sampler.problem import Problem


def init(key: Array, problem: Problem | PooledProblem) -> Any:
    """Start a chain near the mode, and return its `State` or `PooledState`.

    Parameters
    ----------
    key
        A JAX random key.
    problem
        From `BayesianKernelMachine.make_problem`.
    """
    return _module_for(problem).init(key, problem)


def step(key: Array, state: Any, problem: Problem | PooledProblem) -> tuple[Any, Any]:
    """Run one Gibbs sweep of the paper's model, or one Hamiltonian move of the pooled model.

    Returns
    -------
    The new state, and an `Info` or `PooledInfo` that says how the step went.
    """
    return _module_for(problem).step(key, state, problem)


def draw(state: Any, problem: Problem | PooledProblem) -> Any:
    """Return the part of a state that prediction needs, for `fit(..., draws=...)`."""
    return _module_for(problem).draw(state, problem)


def _module_for(problem: Problem | PooledProblem) -> ModuleType:
    return moves if isinstance(problem, PooledProblem) else sweep
