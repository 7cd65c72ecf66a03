"""Joins the user's settings to the data, and builds the sampler's problem from them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.estimator import defaults
from bkm_jax.estimator.targets import Training
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Supervision
from bkm_jax.sampler.problem import Effort, Problem, build_problem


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

    def typical_width(self, standardize: bool) -> float:
        """Return the median squared distance between instances."""
        features = self.training.bags.features
        scaling = defaults.feature_scaling(features, self.kernel, standardize)
        return defaults.typical_width(features, scaling)

    def problem(self, choice: Choice) -> tuple[Problem, Prior]:
        """Return the sampler's input, and the prior with nothing left open."""
        features = self.training.bags.features
        evidence = self.training.evidence(choice.supervision, capped=self.free_share)
        scaling = defaults.feature_scaling(features, self.kernel, choice.standardize)
        scaling = defaults.with_width(scaling, choice.kernel_width)
        prior = defaults.complete_prior(self.prior, self.num_active, features, scaling, self.kernel)
        with np.errstate(over="ignore"):
            problem = build_problem(
                features,
                evidence,
                general=self.free_share,
                scaling=scaling,
                kernel=self.kernel,
                prior=prior,
                effort=self.effort,
                fit_intercept=self.fit_intercept,
                parameter_expansion=self.parameter_expansion,
            )
        if not np.all(problem.squared_norms < 1e36):
            raise ValueError(
                "The features overflow float32 at this kernel width. Set standardize=True or "
                "raise kernel_width."
            )
        return problem, prior
