"""Joins the user's settings to the data, and builds the sampler's problem from them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.estimator import defaults
from bkm_jax.estimator.targets import Training
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Supervision
from bkm_jax.sampler.layout import Layout, Sizes, make_layout
from bkm_jax.sampler.problem import Effort, Problem, Settings, build_problem, choose_probes


class Choice(NamedTuple):
    """The settings that a fit chooses for itself, unless the user has."""

    supervision: Supervision
    standardize: bool
    kernel_width: Any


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
        features = self.training.bags.features
        scaling = defaults.feature_scaling(features, self.kernel, standardize)
        return defaults.typical_width(features, scaling), defaults.median_width(features, scaling)

    def settings(self, choice: Choice, num_instances: int | None = None) -> Settings:
        """Fix every setting. `num_instances` is N, if the training bags are only a sample."""
        features = self.training.bags.features
        total = num_instances or len(features)
        scaling = defaults.feature_scaling(features, self.kernel, choice.standardize)
        scaling = defaults.with_width(scaling, choice.kernel_width)
        with np.errstate(over="ignore"):
            probes = choose_probes(features, scaling)
            prior = defaults.complete_prior(
                self.prior, self.num_active, total, features, scaling, self.kernel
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
