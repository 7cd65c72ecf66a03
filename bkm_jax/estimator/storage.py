"""What a saved estimator is made of.

The names in `TYPES`, their classes' fields and the estimator's attributes are part of the file
format. Changing one needs a new format version and a migration.
"""

from typing import Any, Self

from sklearn.base import BaseEstimator

from bkm_jax.estimator.draws import Draws
from bkm_jax.estimator.pooling import Pooling
from bkm_jax.io.archive import Outside
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Constraints, GroupStatistics
from bkm_jax.sampler.problem import Scaling

TYPES: dict[str, type] = {
    "Constraints": Constraints,
    "Draws": Draws,
    "GroupStatistics": GroupStatistics,
    "Kernel": Kernel,
    "Pooling": Pooling,
    "Prior": Prior,
    "Scaling": Scaling,
}


class Storable(BaseEstimator):
    """An estimator that an archive can hold: its arguments, and all that `fit` added."""

    _private_state: tuple[str, ...] = ()

    def saved_state(self) -> dict[str, Any]:
        """Return what an archive stores. Use `save`."""
        parameters = self.get_params(deep=False)
        if not isinstance(parameters.get("random_state"), int | None):
            # A generator has moved on since the fit, so it could not repeat it anyway.
            seed = parameters["random_state"]
            parameters["random_state"] = int(seed) if hasattr(seed, "__index__") else None
        fitted = {key: value for key, value in vars(self).items() if self._is_fitted_name(key)}
        return {"parameters": parameters, "fitted": fitted}

    @classmethod
    def from_saved_state(cls, state: dict[str, Any]) -> Self:
        """Undo `saved_state`. Use `bkm_jax.load`."""
        estimator = cls(**state["parameters"])
        estimator.__dict__.update(
            {k: v for k, v in state["fitted"].items() if cls._is_fitted_name(k)}
        )
        return estimator

    @classmethod
    def _is_fitted_name(cls, name: str) -> bool:
        return name in cls._private_state or (name.endswith("_") and not name.startswith("_"))


def own_kernels(*kernels: Any) -> dict[int, Outside]:
    """Mark those of the kernels that are the user's functions, for `write_archive`."""
    return {
        id(kernel): Outside("kernel", f"kernel function {getattr(kernel, '__name__', '')!r}")
        for kernel in kernels
        if callable(kernel)
    }
