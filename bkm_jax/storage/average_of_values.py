"""Predicts from the regressors of format 2. These classes are made only by loading a file."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from bkm_jax.data.bag_array import BagArray
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.storage.average import Average


@dataclass(frozen=True)
class Measurement:
    """A bag's number is its instances' values, `offset` + `scale` · f, pooled, plus normal noise.

    For "min" the scale is negative, so that the lowest value is at the highest f.
    """

    pooling: str
    offset: float
    scale: float
    noise: float
    is_known: bool

    @property
    def is_linear(self) -> bool:
        return self.pooling in ("mean", "sum")

    def numbers(self, pooled: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the bags' numbers, given the sums or the maxima of their f on the last axis."""
        pooled = pooled / sizes if self.pooling == "mean" else pooled
        return self.offset * (sizes if self.pooling == "sum" else 1) + self.scale * pooled


class AverageOfValues(Average):
    """A weighted average of regressors, which all have the same pooling and so the same units."""

    @property
    def noise(self) -> float:
        return self.left_out["noise"]

    @property
    def _measurement(self) -> Measurement:
        return self.components[0].settings.supervision

    def bag_moments(self, bags: BagArray) -> np.ndarray:
        """Return (2, bags): the mean of a new measurement, and its standard deviation."""
        mean, variance = np.zeros((2, len(bags)))
        for weight, model in self.bag_models():
            draws = self._bag_draws(model, bags)
            centre = draws.mean(axis=0)
            if not model.is_sampled:
                # A Gaussian around the mode would lift every maximum above what was fitted.
                pool = bags.sum if self._measurement.is_linear else bags.highest
                centre = self._measurement.numbers(pool(model.response(bags.features)), bags.sizes)
            mean, variance = mean + weight * centre, variance + weight * draws.var(axis=0)
        return np.stack([mean, np.sqrt(variance + self.noise**2)])

    def interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        """Return (bags, 2): the `tails` quantiles of a new measurement, taken as normal."""
        mean, spread = self.bag_moments(bags)
        return mean[:, None] + np.outer(spread, ndtri(tails))

    def value_moments(self, bags: BagArray) -> np.ndarray:
        """Return (2, instances): the mean and standard deviation of each instance's value."""
        rule = self._measurement
        mean, square = np.zeros((2, bags.num_instances))
        for weight, model in self.bag_models():
            features = model.settings.rank(bags.features)
            for rows, f in model.draws.responses(model.settings, features):
                mean[rows] += weight * f.mean(axis=0, dtype=float)
                square[rows] += weight * np.square(f, dtype=float).mean(axis=0)
        spread = np.sqrt((square - mean**2).clip(0))
        return np.stack([rule.offset + rule.scale * mean, abs(rule.scale) * spread])

    def drop(self, bags: BagArray) -> np.ndarray:
        """Return how far its bag's pooled value would fall without each instance.

        It is NaN for an instance that is alone in its bag, unless the pooling is a sum.
        """
        rule, owners, values = self._measurement, bags.owners(), self.value_moments(bags)[0]
        if rule.pooling == "sum":
            return values
        num_others = np.where(bags.sizes > 1, bags.sizes - 1, np.nan)[owners]
        if rule.pooling == "mean":
            return (values - (bags.sum(values) / bags.sizes)[owners]) / num_others
        sign = np.sign(rule.scale)
        signed = values * sign
        # Adding 0 * num_others carries over its NaN.
        return sign * (bags.highest(signed)[owners] - bags.highest_other(signed)) + 0 * num_others

    def _bag_draws(self, model: PaperPosterior, bags: BagArray) -> np.ndarray:
        """Return (draws, bags): the bags' numbers under one model, without the noise."""
        ufunc, start = (np.add, 0.0) if self._measurement.is_linear else (np.maximum, -np.inf)
        pooled, owners = np.full((model.num_draws, len(bags)), start), bags.owners()
        for rows, f in model.draws.responses(model.settings, model.settings.rank(bags.features)):
            present, starts = np.unique(owners[rows], return_index=True)
            pooled[:, present] = ufunc(
                pooled[:, present], ufunc.reduceat(f, starts, 1, dtype=float)
            )
        return self._measurement.numbers(pooled, bags.sizes)
