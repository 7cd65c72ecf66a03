"""What the user asked of the model, and so what is left to the fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.types import Matrix

CHOOSABLE = ("supervision", "standardize", "kernel_width", "pooling")
MAX_DEFAULT_ACTIVE = 200
"""The most centres that the paper's model expects by default, since each slows every sweep."""
# The fewest centres that it expects by default, to keep the classifier flexible on small data.
_MIN_ACTIVE = 60
# Between those limits it expects this many times √N centres, which trades flexibility for time.
_ACTIVE_PER_ROOT = 0.7
# The largest share of the instances that `num_active` may ask for. The prior needs one below 1.
_MAX_ACTIVE_SHARE = 0.9


@dataclass(frozen=True)
class ModelSpec:
    """The estimator's arguments that shape the model, under the same names."""

    standardize: bool | str
    kernel_width: Any
    pooling: str
    kernel: Kernel
    prior: Prior
    num_active: int | None
    fit_intercept: bool
    supervision: Any = None
    """None for a regressor."""
    noise: float | None = None
    """A regressor's noise, if the user gave it."""
    pos_label_is_inferred: bool = False
    """Whether the positive class was only inferred from the labels' names."""

    def is_open(self, name: str) -> bool:
        """Whether the named setting, one of `CHOOSABLE`, is left to the fit."""
        value = getattr(self, name)
        return isinstance(value, str) and value in ("auto", "per_feature")

    @property
    def has_choices(self) -> bool:
        """Whether there is more than one kernel or supervision to try."""
        return any(map(self.is_open, ("supervision", "standardize", "kernel_width")))

    @property
    def fixed_width(self) -> Any:
        """σ, or None if it is scaled to the data. A user's function sets its own distances."""
        if self.is_open("kernel_width"):
            return 1.0 if callable(self.kernel.function) else None
        return self.kernel_width

    @property
    def learns_widths(self) -> bool:
        """Whether each feature is to get a separate σ."""
        return self.fixed_width is None and self.kernel_width == "per_feature"

    def standardizations(self, features: Matrix) -> list[bool | str]:
        """Return the values of `standardize` that are allowed. Ranks would fill sparse features."""
        if not self.is_open("standardize"):
            return [self.standardize]
        return [False, True] if sparse.issparse(features) else ["rank", True, False]

    def check_width(self, num_features: int) -> None:
        """Require a `kernel_width` that is a single value, or has a value for each feature."""
        if (shape := np.shape(self.kernel_width)) not in ((), (num_features,)):
            raise ValueError(
                f"kernel_width must be one number, or one for each of the {num_features} "
                f"features; got shape {shape}."
            )

    def expected_active(self, num_instances: int) -> float:
        """Return the number of centres that the prior of the paper's model is to expect."""
        a, b = self.prior.a, self.prior.b
        if a is not None and b is not None:
            # Rounded, so that a fitted `prior_` gives back the number it was made from.
            return max(round(num_instances * a / (a + b), 9), 1e-9)
        if self.num_active is not None:
            return min(self.num_active, _MAX_ACTIVE_SHARE * num_instances)
        default = max(_MIN_ACTIVE, _ACTIVE_PER_ROOT * num_instances**0.5)
        return min(MAX_DEFAULT_ACTIVE, default, num_instances / 2)
