"""Where a regressor's fit differs from a classifier's."""

from dataclasses import replace
from typing import Any

import numpy as np

from bkm_jax.chains.sampling import Record
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.gathering import gather_values
from bkm_jax.estimator.fitting import Fit, Result
from bkm_jax.model.supervision import Evidence
from bkm_jax.posterior import values
from bkm_jax.posterior.diagnostics import Rows, posterior_from, watch
from bkm_jax.posterior.draws import Draws, collect
from bkm_jax.posterior.mixture import Component, Posterior
from bkm_jax.sampler.layout import make_layout
from bkm_jax.sampler.measured import Measured
from bkm_jax.sampler.problem import NUM_JUMPS, Problem, build_problem
from bkm_jax.sampler.shapes import pad
from bkm_jax.sampler.stiffness import Stiffness
from bkm_jax.search import laplace
from bkm_jax.search.values import choose_values

# The prior on the noise counts for so many bags.
_NOISE_FREEDOM = 4.0


class ValueFit(Fit):
    """One fit of a `BayesianKernelRegressor`."""

    _choose = staticmethod(choose_values)

    def at_modes(self) -> Result:
        mixture, some = self.search(), self.site.sample.sample(2**13, 1, seed=0)
        lead, rule = mixture.components[0], mixture.components[0].settings.supervision
        errors = (values.bag_draws(lead, some.bags.loaded()) - some.values[None]) / rule.noise
        each = -np.mean(errors**2, axis=1) / 2 - np.log(rule.noise * np.sqrt(2 * np.pi))
        scalars = {"log_likelihood": each * len(self.site.sample.bags), "noise": rule.noise}
        record = laplace.as_chains(lead.draws, scalars, self.given["num_chains"])
        return Result(mixture, posterior_from(record))

    def _load(self, y: Any, labels: dict[str, Any], class_weight: Any) -> None:
        training = gather_values(self.intake.bags, y, **labels).weighed(None)
        self.site.training = self.site.sample = training

    def _problems(self, lead: Component) -> list[Problem]:
        training, rule = self.site.training, lead.settings.supervision
        bags, features = training.bags, training.bags.features
        free = [Evidence(known, np.zeros(len(known) + 1)) for known in bags.split(training.known)]
        layout, around = make_layout(free), lead.around_mode(features)
        count, variance = len(layout.bag_start), (rule.noise / rule.scale) ** 2
        measured = Measured(
            targets=pad(rule.in_f(training.values, bags.sizes), count),
            shares=pad(1 / bags.sizes if rule.pooling == "mean" else np.ones(len(bags)), count),
            variance=np.float64(variance),
            freedom=np.float64(np.inf if rule.is_known else _NOISE_FREEDOM),
            is_linear=rule.is_linear,
        )
        # A maximum bends only at the highest instance of each bag.
        rows = np.flatnonzero(bags.is_highest(around[0])).astype(np.int32)
        stiffness = Stiffness(pad(rows, count), pad(np.full(len(rows), 1 / variance, "f4"), count))
        whole = training.num_instances, features
        problem = build_problem(
            features, layout, around, stiffness, lead.settings, self.effort, *whole
        )
        moves = {"hamiltonian": not rule.is_linear, "num_jumps": NUM_JUMPS * (not rule.is_linear)}
        return [replace(problem, measured=measured, **moves)]  # type: ignore[arg-type]

    def _diagnose(self, modes: Posterior, draws: Draws, chains: int, bags: BagArray) -> Rows:
        lead = modes.components[0]._replace(draws=draws)
        return watch(lead, chains, bags, "value", values.bag_draws, values.instance_draws)

    def _sampled(
        self, modes: Posterior, record: Record, hurry: bool = False, pooling: Any = None
    ) -> Result:
        lead, *others = modes.components
        draws = collect(record, self.site.features_of, lead.settings)
        mixture = replace(modes, components=(lead._replace(draws=draws), *others))
        scale, count = abs(lead.settings.supervision.scale), len(self.site.training.bags)
        in_units = {
            "noise": record["noise"] * scale,
            "log_likelihood": record["log_likelihood"] - count * np.log(scale),
        }
        traces = posterior_from(record | in_units)
        return Result(mixture, traces, predictions=self._watch(modes, record))
