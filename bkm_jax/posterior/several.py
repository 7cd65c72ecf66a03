"""A classifier with an output for each of several classes or labels, from one model or many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, logit, logsumexp

from bkm_jax.data.bag_array import BagArray
from bkm_jax.outcomes.classes import against_the_rest
from bkm_jax.posterior.classifier import Classifier, DrawBatches


@dataclass(frozen=True)
class Several(Classifier):
    """Joins the outputs of some models. A label that all bags or none had gets its base rate."""

    models: tuple[Any, ...]
    """Each is both a `Posterior` and a `Classifier`. Their outputs are the modelled classes."""
    is_modelled: np.ndarray
    """(classes,) whether a model gives the class's output."""
    base_rates: np.ndarray
    """(classes,) the log odds of each class among the training bags."""
    is_exclusive: bool
    """Whether every bag has exactly one class."""

    @staticmethod
    def rates_of(present: np.ndarray) -> np.ndarray:
        """Return `base_rates`, given which classes each training bag has, as (bags, classes)."""
        return logit((present.sum(axis=0) + 0.5) / (len(present) + 1))

    def setting(self, name: str) -> Any:
        """Return the model's setting. It is an error if each class has a separate model."""
        if len(self.models) > 1:
            raise AttributeError(f"Each class has its own {name}_: see estimators_.")
        return self.models[0].setting(name)

    def parts(self, bags: BagArray) -> Iterator[BagArray]:
        return self.models[0].parts(bags, len(self.base_rates))

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        draws = [model.log_odds_draws(bags) for model in self.models]
        return self._fill_empty_bags(self._join_draws(draws), bags)

    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        for part_rows, part in _with_rows(self.parts(bags)):
            by_model = [
                np.hstack([block for _, block in model.instance_draws(part, context)])
                for model in self.models
            ]
            yield part_rows, self._join_draws(by_model, expit)

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        means = [model.instance_mean(bags, context) for model in self.models]
        return self._join_outputs(means, expit)

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        means, spreads = zip(*(m.instance_moments(bags, context) for m in self.models), strict=True)
        return np.stack(
            [self._join_outputs(means, expit), self._join_outputs(spreads, np.zeros_like)]
        )

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        intervals = [model.count_interval(bags, tails).mT for model in self.models]
        counts = self._join_outputs(intervals, np.zeros_like).mT
        return counts + np.outer(bags.sizes, expit(self.base_rates) * ~self.is_modelled)[..., None]

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        drops = [model.log_odds_drop(bags) for model in self.models]
        return self._join_outputs(drops, np.zeros_like)

    def _join_outputs(
        self, outputs: Sequence[np.ndarray], from_base_rates: Callable[..., np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Join the models' outputs on the last axis.

        A class with no model gets `from_base_rates` of its base rate.
        """
        joined = np.concatenate(outputs, axis=-1)
        filled = np.empty((*joined.shape[:-1], len(self.base_rates)), joined.dtype)
        filled[...] = from_base_rates(self.base_rates)
        filled[..., self.is_modelled] = joined
        return filled

    def _join_draws(
        self, draws: list[np.ndarray], from_base_rates: Callable[..., np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Join the models' draws as `_join_outputs` does. A subclass may align them first."""
        return self._join_outputs(draws, from_base_rates)

    def _fill_empty_bags(self, log_odds: np.ndarray, bags: BagArray) -> np.ndarray:
        """Give an empty bag the base rates if classes are exclusive, since it must have a class."""
        if self.is_exclusive:
            log_odds[..., bags.sizes == 0, :] = against_the_rest(log_expit(self.base_rates))
        return log_odds


@dataclass(frozen=True)
class OneVersusRest(Several):
    """One of the paper's models for each class against the rest, each with separate chains."""

    num_chains: int

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        log_odds = super().log_odds_draws(bags)
        if not self.is_exclusive:
            return log_odds
        # A class's score is the odds that only its model claims the bag, against no model doing so.
        # If none does, the base rates decide, and not whichever model rejects the bag least.
        rates = log_expit(self.base_rates) - logsumexp(log_expit(self.base_rates))
        scores = np.logaddexp(log_odds, rates[None, None])
        return self._fill_empty_bags(against_the_rest(scores), bags)

    def _join_draws(
        self, draws: list[np.ndarray], from_base_rates: Callable[..., np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Cut each class's chains to the length of the shortest."""
        length = min(map(len, draws)) // self.num_chains
        shortened = []
        for array in draws:
            chains = array.reshape(self.num_chains, len(array) // self.num_chains, *array.shape[1:])
            shortened.append(chains[:, :length])
        return np.concatenate(self._join_outputs(shortened, from_base_rates))


def _with_rows(parts: Iterator[BagArray]) -> Iterator[tuple[slice, BagArray]]:
    """Yield each part with the slice of all the instances that it covers."""
    start = 0
    for part in parts:
        yield slice(start, start + part.num_instances), part
        start += part.num_instances
