"""Several classes or labels: one output each, whether one model gives them or many."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, logit, logsumexp

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.classes import against_the_rest
from bkm_jax.posterior.classifier import Blocks, Classifier


@dataclass(frozen=True)
class Several(Classifier):
    """The outputs of some models, with base rates for the labels that all bags or none had."""

    models: tuple[Any, ...]
    """Their outputs, end to end, are the classes that are modelled."""
    is_modelled: np.ndarray
    base_rates: np.ndarray
    """(classes,) log odds."""
    is_exclusive: bool

    @staticmethod
    def rates_of(present: np.ndarray) -> np.ndarray:
        """Return `base_rates`, given the (bags, classes) that training had."""
        return logit((present.sum(axis=0) + 0.5) / (len(present) + 1))

    def setting(self, name: str) -> Any:
        """Return the setting of the one model, where one gives all the outputs."""
        if len(self.models) > 1:
            raise AttributeError(f"Each class has its own {name}_: see estimators_.")
        return self.models[0].setting(name)

    def parts(self, bags: BagArray) -> Iterator[BagArray]:
        return self.models[0].parts(bags, len(self.base_rates))

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        return self._unless_empty(self._joined([m.log_odds_draws(bags) for m in self.models]), bags)

    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        for part_rows, part in _numbered(self.parts(bags)):
            each = [[p for _, p in model.instance_draws(part, context)] for model in self.models]
            yield part_rows, self._joined([np.hstack(blocks) for blocks in each], expit)

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        return self._filled([model.instance_mean(bags, context) for model in self.models], expit)

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        means, spreads = zip(*(m.instance_moments(bags, context) for m in self.models), strict=True)
        return np.stack([self._filled(means, expit), self._filled(spreads, np.zeros_like)])

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        ends = [model.count_interval(bags, tails).mT for model in self.models]
        counts = self._filled(ends, np.zeros_like).mT
        return counts + np.outer(bags.sizes, expit(self.base_rates) * ~self.is_modelled)[..., None]

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        return self._filled([model.log_odds_drop(bags) for model in self.models], np.zeros_like)

    def _filled(self, outputs: Any, of_rates: Callable[..., Any] = np.asarray) -> np.ndarray:
        """Join the models' outputs on the last axis. A class with no model has its base rate."""
        joined = np.concatenate(outputs, axis=-1)
        filled = np.empty((*joined.shape[:-1], len(self.base_rates)), joined.dtype)
        filled[...], filled[..., self.is_modelled] = of_rates(self.base_rates), joined
        return filled

    def _joined(
        self, draws: list[np.ndarray], of_rates: Callable[..., Any] = np.asarray
    ) -> np.ndarray:
        """Do as `_filled` does, for draws."""
        return self._filled(draws, of_rates)

    def _unless_empty(self, log_odds: np.ndarray, bags: BagArray) -> np.ndarray:
        """An empty bag must have one of the exclusive classes, and gives no hint of which."""
        if self.is_exclusive:
            log_odds[..., bags.sizes == 0, :] = against_the_rest(log_expit(self.base_rates))
        return log_odds


@dataclass(frozen=True)
class OneVersusRest(Several):
    """A model of the paper's for each class against the rest, each with chains of its own."""

    num_chains: int

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        log_odds = super().log_odds_draws(bags)
        if not self.is_exclusive:
            return log_odds
        # A class's odds are those of its model alone claiming the bag, against none doing so. If
        # none does, the base rates decide, so that the least unwilling model does not win it.
        rates = log_expit(self.base_rates) - logsumexp(log_expit(self.base_rates))
        scores = np.logaddexp(log_odds, rates[None, None])
        return self._unless_empty(against_the_rest(scores), bags)

    def _joined(
        self, draws: list[np.ndarray], of_rates: Callable[..., Any] = np.asarray
    ) -> np.ndarray:
        """Cut each class's chains to the length of the shortest."""
        length = min(len(own) for own in draws) // self.num_chains
        chains = [
            own.reshape(self.num_chains, len(own) // self.num_chains, *own.shape[1:])
            for own in draws
        ]
        return np.concatenate(self._filled([own[:, :length] for own in chains], of_rates))


def _numbered(parts: Iterator[BagArray]) -> Iterator[tuple[slice, BagArray]]:
    start = 0
    for part in parts:
        yield slice(start, start := start + part.num_instances), part
