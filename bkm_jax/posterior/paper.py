"""The posterior of the paper's model: draws of f, and a calibrated pooling of Φ(f) into bags."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Settings
from bkm_jax.posterior import shares
from bkm_jax.posterior.classifier import Blocks, Classifier, Posterior, mean_log_odds, sum_by_bag
from bkm_jax.posterior.diagnostics import describe_settings
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.pooling import Pooling

# Newton's method finds the shift of a bag's draws in so many steps, each at most so long.
_SHIFT_STEPS, _LONGEST_SHIFT = 12, 8.0


class Moving(NamedTuple):
    """What is kept of the Gibbs chains of a fit that went on with frozen centres."""

    centres: Draws
    """All that they used, which serve as prototypes. It holds no draws."""
    num_draws: int
    """In each chain."""
    r_hat: float
    """Their worst."""


@dataclass(frozen=True)
class PaperPosterior(Posterior, Classifier):
    """One model, with draws from its Gibbs chains or from the Gaussian around its mode."""

    settings: Settings
    draws: Draws
    pooling: Pooling
    left_out: dict[str, float] = field(default_factory=dict)
    moving: Moving | None = None
    share: float = 0.5
    """Of the training instances, that are positive."""

    @property
    def num_draws(self) -> int:
        return len(self.draws)

    @property
    def is_sampled(self) -> bool:
        return self.draws.delta2 is None

    @property
    def kernel(self) -> Kernel:
        return self.settings.kernel

    @property
    def centre_instances(self) -> np.ndarray:
        return self._prototypes.instances

    @property
    def _prototypes(self) -> Draws:
        return self.moving.centres if self.moving else self.draws

    @property
    def for_chains(self) -> "PaperPosterior":
        """The model that Gibbs chains sample."""
        return self

    def nearest_centre(self, features: Any) -> np.ndarray:
        return self._prototypes.nearest(self.settings, self.settings.rank(features))

    def setting(self, name: str) -> Any:
        return self.pooling.method if name == "pooling" else getattr(self.settings, name)

    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        found = {"model": "the paper's" + ", by Gibbs sampling" * self.is_sampled}
        for name, value in self.describe().items():
            found[name] = f"{value}{' (chosen)' * (name in chosen)}"
        prior = {name: value for name, value in vars(self.settings.prior).items() if value}
        found["prior"] = ", ".join(f"{name}={value:.4g}" for name, value in prior.items())
        if self.moving:
            found["model"] = "the paper's, by Gibbs sampling and then Hamiltonian Monte Carlo"
            found["centres"] = (
                f"frozen. The moving chains had an R-hat of up to {self.moving.r_hat:.2f} after "
                f"{self.moving.num_draws} draws each, so these draws are given "
                f"{len(self.draws.instances)} of their centres"
            )
        around = f"{shape[0] * shape[1]} from Laplace's approximation"
        return found | {"draws": f"{shape[0]} chains of {shape[1]}" if self.is_sampled else around}

    def describe(self) -> dict[str, str]:
        """Return, as text, the settings that a search may choose."""
        sized = ", with the bag's size" * bool(self.pooling.size_slope)
        return describe_settings(self) | {"pooling": self.pooling.method + sized}

    def with_kernel(self, kernel: Kernel) -> "PaperPosterior":
        return replace(self, settings=replace(self.settings, kernel=kernel))

    def with_chains(self, draws: Draws, bags: BagArray) -> "PaperPosterior":
        """Take the chains' draws in place of those around the mode.

        The pooling was calibrated on the mode's left-out bags. To carry that over, the chains'
        pooled values on some training `bags` are matched to the mode's in mean and spread.
        """
        pooling, sampled = self.pooling, replace(self, draws=draws)
        if pooling == Pooling(pooling.method):
            return sampled
        old, new = (
            pooling.link(pooling.pool(model.instance_mean(bags)[:, 0], bags))[bags.sizes > 0]
            for model in (self, sampled)
        )
        slope = pooling.slope * (old.std() + 0.01) / (new.std() + 0.01)
        offset = pooling.offset + pooling.slope * old.mean() - slope * new.mean()
        return replace(sampled, pooling=pooling._replace(slope=float(slope), offset=float(offset)))

    def instance_models(self) -> list[tuple[float, "PaperPosterior"]]:
        """Return the models that make up an instance's probability, with their weights."""
        return [(1.0, self)]

    def response(self, features: Any) -> np.ndarray:
        """Return the mean of f over the draws."""
        return self.draws.response(self.settings, self.settings.rank(features))

    def around_mode(self, features: Any, count: int = 8) -> np.ndarray:
        """Return (1 + count, rows): the mean of f, then deviations of some draws from it.

        With standard normal weights, as in the chains' starts, the deviations add up to the
        spread of all the draws.
        """
        mean, some = self.response(features), self.draws.take(np.arange(count) % len(self.draws))
        batches = some.responses(self.settings, self.settings.rank(features))
        return np.vstack([mean, (np.hstack([f for _, f in batches]) - mean) / np.sqrt(count)])

    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        yield slice(0, 0), np.zeros((len(self.draws), 0, 1), np.float32)
        features = self.settings.rank(bags.features)
        for rows, values in self.draws.probabilities(self.settings, features):
            yield rows, values[..., None]

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        return self.draws.mean(self.settings, self.settings.rank(bags.features))[:, None]

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        found = super().instance_moments(bags)
        return found if self.is_sampled else np.stack([self.instance_mean(bags), found[1]])

    def log_odds(self, bags: BagArray) -> np.ndarray:
        pooled = self.pooling.pool(self.instance_mean(bags)[:, 0], bags)
        return self.pooling.log_odds(pooled, bags.sizes)[:, None]

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        """The calibration is for a bag's mean pooled value, so its draws are shifted to agree."""
        pooled, middle = self.pooled_draws(bags)
        draws, wanted = (self.pooling.log_odds(values, bags.sizes) for values in (pooled, middle))
        for _ in range(_SHIFT_STEPS):
            chances = expit(draws)
            slope = np.mean(chances * expit(-draws), axis=0) / (
                chances.mean(axis=0) * expit(-draws).mean(axis=0) + 1e-300
            )
            change = (wanted - mean_log_odds(draws)) / np.maximum(slope, 0.05)
            draws += change.clip(-_LONGEST_SHIFT, _LONGEST_SHIFT)[None]
            if np.abs(change).max(initial=0) < 1e-6:
                break
        return draws[..., None]

    def _log_odds_given_draws(self, bags: BagArray, draws: np.ndarray) -> np.ndarray:
        return self.log_odds(bags)

    def pooled_draws(self, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's pooled values, (draws, bags), and those of the posterior mean.

        The instances' weights in their bags are those of the mean, which the calibration is for.
        """
        weights = self.pooling.weights(mean := self.instance_mean(bags)[:, 0], bags)
        blocks = ((rows, p * weights[None, rows, None]) for rows, p in self.instance_draws(bags))
        return sum_by_bag(blocks, bags)[..., 0], bags.sum(weights * mean)

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        usual = np.full((self.num_draws, 1), np.clip(self.share, 1e-6, 1 - 1e-6))

        def counts_of(part: BagArray) -> np.ndarray:
            return shares.count_draws(lambda: self.instance_draws(part), usual, part)[0]

        return shares.count_interval(counts_of, bags, tails)

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        chance, owners, pooling = self.instance_mean(bags)[:, 0], bags.owners(), self.pooling
        whole = pooling.log_odds(pooling.pool(chance, bags), bags.sizes)[owners]
        rest = pooling.log_odds(pooling.without_each(chance, bags), bags.sizes[owners] - 1)
        return (whole - rest)[:, None]
