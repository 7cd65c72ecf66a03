"""What the user asked of the model, and so what is left to choose."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Constraints, GroupStatistics, Supervision

CHOOSABLE = ("supervision", "standardize", "kernel_width", "pooling")
MOST_ACTIVE = 200


@dataclass(frozen=True)
class Request:
    """The estimator's arguments that shape the model, under their own names."""

    supervision: Any
    standardize: Any
    kernel_width: Any
    pooling: str
    kernel: Kernel
    prior: Prior
    num_active: int | None
    fit_intercept: bool
    noise: float | None = None
    """A regressor's, if the user gave it."""
    doubts_direction: bool = False
    """Whether the positive class was only inferred from the labels' names."""
    smoothing: float = 1.0
    """A factor on the default ε, which only a checkpoint of format 1 sets."""

    def is_open(self, name: str) -> bool:
        """Whether one of `CHOOSABLE` is left to the search."""
        value = getattr(self, name)
        return isinstance(value, str) and value in ("auto", "per_feature")

    @property
    def has_choices(self) -> bool:
        """Whether there is more than one model to try."""
        return any(map(self.is_open, ("supervision", "standardize", "kernel_width")))

    @property
    def has_width(self) -> bool:
        """Whether to search for σ. A user's own kernel function has its own idea of distance."""
        return self.is_open("kernel_width") and not callable(self.kernel.function)

    @property
    def learns_widths(self) -> bool:
        """Whether each feature is to get a σ of its own."""
        return self.has_width and self.kernel_width == "per_feature"

    def first_supervision(self, training: Training) -> Supervision:
        """Return the user's supervision, or else the one that assumes least."""
        if not self.is_open("supervision"):
            return self.supervision
        return GroupStatistics() if training.has_proportions else Constraints()

    def check(self, training: Training) -> None:
        """Refuse a width or a supervision that does not fit the data."""
        count = training.bags.features.shape[1]
        if (shape := np.shape(self.kernel_width)) not in ((), (count,)):
            raise ValueError(
                f"kernel_width must be one number, or one for each of the {count} features; "
                f"got shape {shape}."
            )
        if not training.has_values:
            training.evidence(self.first_supervision(training))

    def expected_active(self, num_instances: int) -> float:
        """Return the number of centres that the leading model's prior is to expect."""
        a, b = self.prior.a, self.prior.b
        if a is not None and b is not None:
            # Rounded, so that a fitted `prior_` gives back the number it was made from.
            return max(round(num_instances * a / (a + b), 9), 1e-9)
        if self.num_active is not None:
            return min(self.num_active, 0.9 * num_instances)
        return min(MOST_ACTIVE, max(60, 0.7 * num_instances**0.5), num_instances / 2)
