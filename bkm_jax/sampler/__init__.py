"""The Gibbs sampler (paper §4), as pure JAX functions of one chain.

Get a `Problem` from `BayesianKernelMachine.make_problem`, and apply `jit`, `scan` and `vmap`
yourself. `init`, `warm_up`, `step`, `draw` and `stack` also take a `PooledProblem`.

To read the code, start at `steps.py`, which has the kernels and a glossary, and then `sweep.py`.
"""

from bkm_jax.pooled.moves import PooledDraw, PooledInfo, PooledState
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.sampler.dispatch import draw, init, step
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
