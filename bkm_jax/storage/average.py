"""Predicts from the classifiers of formats 1 and 2, which are weighted averages of a few models.

These classes are made only by loading a file.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Settings
from bkm_jax.model.types import Matrix
from bkm_jax.posterior.classifier import Classifier, DrawBatches, Posterior, simulate_counts
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.posterior.pooling import Pooling


class Component(NamedTuple):
    """One model in an average."""

    weight: float
    """The weight of this model in a bag's average log odds."""
    instance_weight: float
    """The weight of this model in an instance's average probability."""
    settings: Settings
    draws: Draws
    pooling: Pooling

    @property
    def model(self) -> PaperPosterior:
        return PaperPosterior(self.settings, self.draws, self.pooling)


@dataclass(frozen=True)
class Average(Posterior):
    """A weighted average of models. Only the first has chains, and sets the fitted attributes."""

    components: tuple[Component, ...]
    num_candidates: int
    """The number of candidates that the search tried."""
    left_out: dict[str, float]

    @property
    def sampled_model(self) -> PaperPosterior:
        return self.components[0].model

    @property
    def num_draws(self) -> int:
        return self.sampled_model.num_draws

    @property
    def is_sampled(self) -> bool:
        return self.sampled_model.is_sampled

    @property
    def kernel(self) -> Kernel:
        return self.sampled_model.kernel

    @property
    def centre_instances(self) -> np.ndarray:
        return self.sampled_model.centre_instances

    def nearest_centre(self, features: Matrix) -> np.ndarray:
        return self.sampled_model.nearest_centre(features)

    def setting(self, name: str) -> Any:
        return self.sampled_model.setting(name)

    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        lines = self.sampled_model.heading(chosen, shape)
        if self.num_candidates > 1:
            lines["search"] = f"{len(self.components)} kept of {self.num_candidates} candidates"
            for number, component in enumerate(self.components, 1):
                weight, instance_weight, settings, *_ = component
                described = ", ".join(f"{k}={v}" for k, v in component.model.describe().items())
                lines[f"candidate {number}"] = (
                    f"weight {weight:.3f}, for instances {instance_weight:.3f}; {described}, "
                    f"epsilon={settings.prior.epsilon:.3g}, nu={settings.prior.nu:.3g}"
                )
        return lines

    def with_first(self, model: PaperPosterior) -> Self:
        """Return the average with the draws and pooling of `model` in its first component."""
        first = self.components[0]._replace(draws=model.draws, pooling=model.pooling)
        return replace(self, components=(first, *self.components[1:]))

    def bag_models(self) -> list[tuple[float, PaperPosterior]]:
        """Return the models that make up a bag's prediction, with their weights."""
        return [(member.weight, member.model) for member in self.components if member.weight]

    def instance_models(self) -> list[tuple[float, PaperPosterior]]:
        """Return the models that make up an instance's probability, with their weights."""
        return [
            (member.instance_weight, member.model)
            for member in self.components
            if member.instance_weight
        ]


class AverageOfClassifiers(Average, Classifier):
    """Averages bags' log odds and instances' probabilities. Draws come from the first model."""

    def with_chains(self, draws: Draws, bags: BagArray) -> "AverageOfClassifiers":
        return self.with_first(self.sampled_model.with_chains(draws, bags))

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        first = self.sampled_model
        return first.pooling.log_odds(first.pooled_draws(bags)[0], bags.sizes)[..., None]

    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        return self.sampled_model.instance_draws(bags)

    def log_odds(self, bags: BagArray) -> np.ndarray:
        return np.sum([weight * model.log_odds(bags) for weight, model in self.bag_models()], 0)

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        return np.sum([w * model.log_odds_drop(bags) for w, model in self.bag_models()], 0)

    def log_odds_with_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        total = np.zeros((3, len(bags)))
        for weight, model in self.bag_models():
            pooled, middle = model.pooled_draws(bags)
            low, high = np.quantile(pooled, tails, axis=0)
            ends = np.stack([middle, np.minimum(low, middle), np.maximum(high, middle)])
            total += weight * model.pooling.log_odds(ends, bags.sizes)
        return total.T[:, None]

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        terms = [weight * model.instance_mean(bags) for weight, model in self.instance_models()]
        return np.minimum(np.sum(terms, axis=0), 1)

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        """Return the mean and a spread that counts the variance within and between the models."""
        mean, square = np.zeros((2, bags.num_instances, 1))
        for weight, model in self.instance_models():
            model_mean, model_spread = Classifier.instance_moments(model, bags)
            mean = mean + weight * model_mean
            square = square + weight * (model_mean**2 + model_spread**2)
        return np.stack([self.instance_mean(bags), np.sqrt(np.maximum(square - mean**2, 0))])

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        counts, weights = [], []
        for weight, model in self.instance_models():
            counts.append(simulate_counts(model.instance_draws(bags), bags))
            weights += [weight * len(counts[0]) / model.num_draws] * model.num_draws
        ends = np.quantile(np.vstack(counts), tails, 0, method="inverted_cdf", weights=weights)
        return np.moveaxis(ends, 0, 2)
