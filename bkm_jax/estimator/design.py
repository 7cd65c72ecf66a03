"""Joins the user's settings to the data, and builds the sampler's problem from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.estimator import defaults
from bkm_jax.estimator.targets import Training
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Supervision
from bkm_jax.sampler.layout import Layout, Sizes, make_layout
from bkm_jax.sampler.problem import Effort, Problem, Scaling, Settings, build_problem, choose_probes


class Choice(NamedTuple):
    """The settings that a fit chooses for itself, unless the user has."""

    supervision: Supervision
    standardize: bool
    kernel_width: Any
    smoothing: float = 1.0
    """A factor on the default ε."""


@dataclass(frozen=True)
class Design:
    """Training data, and the settings that are the same for every `Choice`."""

    training: Training
    kernel: Kernel
    prior: Prior
    num_active: float
    effort: Effort
    fit_intercept: bool
    parameter_expansion: bool
    free_share: bool
    """Whether the share of positives is ours to choose."""

    def typical_widths(self, standardize: bool) -> tuple[float, float]:
        """Return the mean and the median squared distance between instances."""
        features, scaling = self.training.bags.features, self._scaling(standardize)
        mean = float(2 * np.sum(self._moments[1] / scaling.scale**2)) or 1.0
        return mean, defaults.median_width(features, scaling)

    def settings(self, choice: Choice, num_instances: int | None = None) -> Settings:
        """Fix every setting. `num_instances` is N, if the training bags are only a sample."""
        features = self.training.bags.features
        total = num_instances or len(features)
        scaling = defaults.with_width(self._scaling(choice.standardize), choice.kernel_width)
        ridge = defaults.choose_ridge(total, self.training.num_labels) * choice.smoothing
        with np.errstate(over="ignore"):
            probes = choose_probes(features, scaling)
            prior = defaults.complete_prior(
                self.prior, self.num_active, total, features, scaling, self.kernel, ridge
            )
        flags = self.fit_intercept, self.parameter_expansion
        return Settings(self.kernel, scaling, probes, prior, self.effort, *flags, total)

    def layout(self, choice: Choice, least: Sizes | None = None) -> Layout:
        """Lay out what the chosen supervision says of the training bags."""
        evidence = self.training.evidence(choice.supervision, capped=self.free_share)
        return make_layout(evidence, self.free_share, least)

    def problem(self, choice: Choice) -> Problem:
        """Return the sampler's input."""
        return build_problem(
            self.training.bags.features, self.layout(choice), self.settings(choice)
        )

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return defaults.moments(self.training.bags.features)

    def _scaling(self, standardize: bool) -> Scaling:
        return defaults.feature_scaling(*self._moments, self.kernel, standardize)
