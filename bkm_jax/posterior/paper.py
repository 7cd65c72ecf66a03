"""The posterior of the paper's model: draws of f, and a calibrated pooling of Φ(f) into bags."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Settings
from bkm_jax.model.types import Matrix
from bkm_jax.posterior import shares
from bkm_jax.posterior.classifier import (
    Classifier,
    DrawBatches,
    Posterior,
    mean_log_odds,
    sum_by_bag,
)
from bkm_jax.posterior.diagnostics import describe_settings
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.pooling import Pooling

# Newton steps that find the shift of a bag's draws. They stop sooner once every bag agrees.
_MAX_SHIFT_STEPS = 12
# The longest of those steps, in log odds, so that a step on a flat stretch does not overshoot.
_MAX_SHIFT = 8.0
# The least slope that such a step divides by, for the same reason.
_MIN_SHIFT_SLOPE = 0.05
# Added to both spreads of the linked pooled values, so that their ratio is near 1 if both vanish.
_SPREAD_FLOOR = 0.01


class Moving(NamedTuple):
    """What is kept of the Gibbs chains of a fit that went on with frozen centres."""

    centres: Draws
    """Every centre that those chains used, without their draws. These serve as prototypes."""
    num_draws: int
    """The number of draws in each of those chains."""
    r_hat: float
    """The highest R-hat of those chains."""


@dataclass(frozen=True)
class PaperPosterior(Posterior, Classifier):
    """One model, with draws from its Gibbs chains or from the Gaussian around its mode."""

    settings: Settings
    draws: Draws
    pooling: Pooling
    left_out: dict[str, float] = field(default_factory=dict)
    moving: Moving | None = None
    share: float = 0.5
    """The share of the training instances that are positive."""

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
    def sampled_model(self) -> "PaperPosterior":
        """The model that Gibbs chains sample."""
        return self

    def nearest_centre(self, features: Matrix) -> np.ndarray:
        return self._prototypes.nearest(self.settings, self.settings.rank(features))

    def setting(self, name: str) -> Any:
        return self.pooling.method if name == "pooling" else getattr(self.settings, name)

    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        lines = {"model": "the paper's, by Gibbs sampling" if self.is_sampled else "the paper's"}
        for name, value in self.describe().items():
            lines[name] = f"{value} (chosen)" if name in chosen else f"{value}"
        prior = {name: value for name, value in vars(self.settings.prior).items() if value}
        lines["prior"] = ", ".join(f"{name}={value:.4g}" for name, value in prior.items())
        if self.moving:
            lines["model"] = "the paper's, by Gibbs sampling and then Hamiltonian Monte Carlo"
            lines["centres"] = (
                f"frozen. The moving chains had an R-hat of up to {self.moving.r_hat:.2f} after "
                f"{self.moving.num_draws} draws each, so these draws are given "
                f"{len(self.draws.instances)} of their centres"
            )
        laplace = f"{shape[0] * shape[1]} from Laplace's approximation"
        return lines | {"draws": f"{shape[0]} chains of {shape[1]}" if self.is_sampled else laplace}

    def describe(self) -> dict[str, str]:
        """Return, as text, the settings that a search may choose."""
        suffix = ", with the bag's size" if self.pooling.size_slope else ""
        return describe_settings(self) | {"pooling": self.pooling.method + suffix}

    def with_kernel(self, kernel: Kernel) -> "PaperPosterior":
        return replace(self, settings=replace(self.settings, kernel=kernel))

    def with_chains(self, draws: Draws, bags: BagArray) -> "PaperPosterior":
        """Return the model with the chains' draws in place of the draws around the mode.

        The pooling was calibrated on the mode's left-out bags. To carry that over, the chains'
        pooled values on some training `bags` are matched to the mode's in mean and spread.
        """
        pooling, sampled = self.pooling, replace(self, draws=draws)
        if pooling == Pooling(pooling.method):  # There is no calibration to carry over.
            return sampled
        old, new = (
            pooling.link(pooling.pool(model.instance_mean(bags)[:, 0], bags))[bags.sizes > 0]
            for model in (self, sampled)
        )
        slope = pooling.slope * (old.std() + _SPREAD_FLOOR) / (new.std() + _SPREAD_FLOOR)
        offset = pooling.offset + pooling.slope * old.mean() - slope * new.mean()
        return replace(sampled, pooling=pooling._replace(slope=float(slope), offset=float(offset)))

    def instance_models(self) -> list[tuple[float, "PaperPosterior"]]:
        """Return the models that make up an instance's probability, with their weights."""
        return [(1.0, self)]

    def response(self, features: Matrix) -> np.ndarray:
        """Return the mean of f over the draws."""
        return self.draws.response(self.settings, self.settings.rank(features))

    def around_mode(self, features: Matrix, count: int = 8) -> np.ndarray:
        """Return (1 + count, rows): the mean of f, then deviations of some draws from it.

        With standard normal weights, as in the chains' starts, the deviations add up to the
        spread of all the draws.
        """
        mean = self.response(features)
        draws = self.draws.take(np.arange(count) % len(self.draws))
        batches = draws.responses(self.settings, self.settings.rank(features))
        return np.vstack([mean, (np.hstack([f for _, f in batches]) - mean) / np.sqrt(count)])

    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        # An empty first block gives the callers a shape even if there are no instances.
        yield slice(0, 0), np.zeros((len(self.draws), 0, 1), np.float32)
        features = self.settings.rank(bags.features)
        for rows, values in self.draws.probabilities(self.settings, features):
            yield rows, values[..., None]

    def instance_mean(self, bags: BagArray, context: bool = True) -> np.ndarray:
        return self.draws.mean(self.settings, self.settings.rank(bags.features))[:, None]

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        moments = super().instance_moments(bags)
        return moments if self.is_sampled else np.stack([self.instance_mean(bags), moments[1]])

    def log_odds(self, bags: BagArray) -> np.ndarray:
        pooled = self.pooling.pool(self.instance_mean(bags)[:, 0], bags)
        return self.pooling.log_odds(pooled, bags.sizes)[:, None]

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags, 1), shifted so that their mean probability agrees with `log_odds`.

        The shift is needed because the calibration is for the mean pooled value, not for a draw.
        """
        pooled, middle = self.pooled_draws(bags)
        draws, wanted = (self.pooling.log_odds(values, bags.sizes) for values in (pooled, middle))
        for _ in range(_MAX_SHIFT_STEPS):
            chances, complements = expit(draws), expit(-draws)
            variance = chances.mean(axis=0) * complements.mean(axis=0)
            slope = np.mean(chances * complements, axis=0) / (variance + 1e-300)
            change = (wanted - mean_log_odds(draws)) / np.maximum(slope, _MIN_SHIFT_SLOPE)
            draws += change.clip(-_MAX_SHIFT, _MAX_SHIFT)[None]
            if np.abs(change).max(initial=0) < 1e-6:
                break
        return draws[..., None]

    def _log_odds_given_draws(self, bags: BagArray, draws: np.ndarray) -> np.ndarray:
        return self.log_odds(bags)

    def pooled_draws(self, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pooled values of each draw, (draws, bags), and of the posterior mean, (bags,).

        Every draw is pooled with the mean's instance weights, since the calibration is for those.
        """
        mean = self.instance_mean(bags)[:, 0]
        weights = self.pooling.weights(mean, bags)
        blocks = ((rows, p * weights[None, rows, None]) for rows, p in self.instance_draws(bags))
        return sum_by_bag(blocks, bags)[..., 0], bags.sum(weights * mean)

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        base_shares = np.full((self.num_draws, 1), np.clip(self.share, 1e-6, 1 - 1e-6))

        def counts_of(part: BagArray) -> np.ndarray:
            return shares.count_draws(lambda: self.instance_draws(part), base_shares, part)[0]

        return shares.count_interval(counts_of, bags, tails)

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        chance, owners, pooling = self.instance_mean(bags)[:, 0], bags.owners(), self.pooling
        whole = pooling.log_odds(pooling.pool(chance, bags), bags.sizes)[owners]
        rest = pooling.log_odds(pooling.without_each(chance, bags), bags.sizes[owners] - 1)
        return (whole - rest)[:, None]
