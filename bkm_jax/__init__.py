"""Learn which instances matter from labels on whole bags: a Bayesian kernel machine in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bkm_jax.estimator.far_bags import NoveltyWarning
    from bkm_jax.estimator.machine import BayesianKernelMachine
    from bkm_jax.estimator.regressor import BayesianKernelRegressor
    from bkm_jax.estimator.survival import BayesianKernelSurvival
    from bkm_jax.estimator.transformer import InstanceTransformer
    from bkm_jax.evaluation import Evaluation, evaluate
    from bkm_jax.io import Bags, read_bags
    from bkm_jax.loading import load
    from bkm_jax.model.prior import Prior
    from bkm_jax.model.supervision import Constraints, GroupStatistics, NoisyThreshold, Pooled
    from bkm_jax.posterior.diagnostics import ConvergenceWarning
    from bkm_jax.sampler import init, step

__version__ = "0.3.0"
__all__ = [
    "Bags",
    "BayesianKernelMachine",
    "BayesianKernelRegressor",
    "BayesianKernelSurvival",
    "Constraints",
    "ConvergenceWarning",
    "Evaluation",
    "GroupStatistics",
    "InstanceTransformer",
    "NoisyThreshold",
    "NoveltyWarning",
    "Pooled",
    "Prior",
    "evaluate",
    "init",
    "load",
    "read_bags",
    "step",
]

# Imported on first use: JAX and scikit-learn take seconds to load, which reading a file, a
# worker process or `--help` should not pay.
_HOMES = {
    "Bags": "io",
    "BayesianKernelMachine": "estimator.machine",
    "BayesianKernelRegressor": "estimator.regressor",
    "BayesianKernelSurvival": "estimator.survival",
    "Constraints": "model.supervision",
    "ConvergenceWarning": "posterior.diagnostics",
    "Evaluation": "evaluation",
    "GroupStatistics": "model.supervision",
    "InstanceTransformer": "estimator.transformer",
    "NoisyThreshold": "model.supervision",
    "NoveltyWarning": "estimator.far_bags",
    "Pooled": "model.supervision",
    "Prior": "model.prior",
    "evaluate": "evaluation",
    "init": "sampler",
    "load": "loading",
    "read_bags": "io",
    "step": "sampler",
}


def __getattr__(name: str) -> Any:
    if name in ("io", "plots", "sampler", "vision"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
