"""The Gibbs sampler (paper §4), as pure JAX functions of one chain.

Get a `Problem` from `BayesianKernelMachine.make_problem`; `jit`, `scan` and `vmap` are yours.
`init`, `warm_up`, `step`, `draw` and `stack` take the pooled model's `PooledProblem` too.
"""

from bkm_jax.pooled.moves import PooledDraw, PooledInfo, PooledState
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.sampler.either import draw, init, step
from bkm_jax.sampler.hamiltonian import step_hamiltonian
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.stacking import stack
from bkm_jax.sampler.state import Draw, Info, State
from bkm_jax.sampler.steps import (
    step_coefficients,
    step_expansion,
    step_latent,
    step_scale,
    step_selection,
)
from bkm_jax.sampler.sweep import predict
from bkm_jax.sampler.tuning import warm_up

__all__ = [
    "Draw",
    "Info",
    "PooledDraw",
    "PooledInfo",
    "PooledProblem",
    "PooledState",
    "Problem",
    "State",
    "draw",
    "init",
    "predict",
    "stack",
    "step",
    "step_coefficients",
    "step_expansion",
    "step_hamiltonian",
    "step_latent",
    "step_scale",
    "step_selection",
    "warm_up",
]
