"""What a regressor's models say of bags and instances, in the user's units."""

from typing import Any

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.measurement import Measurement
from bkm_jax.posterior.mixture import Component, Posterior, weighted


def slopes(rule: Measurement, f: np.ndarray, bags: BagArray) -> np.ndarray:
    """Return each instance's weight in its bag's pooled f."""
    if rule.is_linear:
        return 1 / bags.sizes[bags.owners()] if rule.pooling == "mean" else np.ones(len(f))
    return bags.is_highest(f).astype(float)


def pool(rule: Measurement, f: np.ndarray, bags: BagArray) -> np.ndarray:
    """Return each bag's number, but for noise, under one f."""
    return rule.from_f(bags.sum(slopes(rule, f, bags) * f), bags.sizes)


def bag_draws(one: Component, bags: BagArray) -> np.ndarray:
    """Return (draws, bags): `pool` under each draw."""
    rule, owners = one.settings.supervision, bags.owners()
    join, start = (np.add, 0.0) if rule.is_linear else (np.maximum, -np.inf)
    pooled = np.full((len(one.draws), len(bags)), start)
    for rows, f in one.draws.responses(one.settings, one.settings.rank(bags.features)):
        present, starts = np.unique(owners[rows], return_index=True)
        pooled[:, present] = join(pooled[:, present], join.reduceat(f, starts, 1, dtype=float))
    return rule.from_f(pooled / (bags.sizes if rule.pooling == "mean" else 1), bags.sizes[None])


def instance_draws(one: Component, features: Any) -> np.ndarray:
    """Return (draws, rows): each instance's value under each draw."""
    rule, batches = one.settings.supervision, one.draws.responses
    found = np.hstack([f for _, f in batches(one.settings, one.settings.rank(features))])
    return rule.offset + rule.scale * found.astype(float)


def bag_moments(mixture: Posterior, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each bag's number, without the noise."""
    mean, variance = np.zeros((2, len(bags)))
    for weight, one, features in weighted(mixture.components, "weight", bags):
        rule, draws = one.settings.supervision, bag_draws(one, bags)
        centre = draws.mean(axis=0)
        if one.draws.delta2 is not None:
            # A Gaussian around the mode would lift every maximum above what was fitted.
            centre = pool(rule, one.draws.response(one.settings, features), bags)
        mean, variance = mean + weight * centre, variance + weight * draws.var(axis=0)
    return mean, variance


def instance_moments(mixture: Posterior, bags: BagArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each instance's value."""
    rule, (mean, square) = _rule(mixture), np.zeros((2, bags.num_instances))
    for weight, one, features in weighted(mixture.components, "weight", bags):
        for rows, f in one.draws.responses(one.settings, features):
            mean[rows] += weight * f.mean(axis=0, dtype=float)
            square[rows] += weight * np.square(f, dtype=float).mean(axis=0)
    return rule.offset + rule.scale * mean, abs(rule.scale) * np.sqrt((square - mean**2).clip(0))


def falls(mixture: Posterior, values: np.ndarray, bags: BagArray) -> np.ndarray:
    """Return how far each bag's pooled `values` would fall without each; NaN for a lone one."""
    rule, owners = _rule(mixture), bags.owners()
    if rule.pooling == "sum":
        return values
    others = np.where(bags.sizes > 1, bags.sizes - 1, np.nan)[owners]
    if rule.pooling == "mean":
        return (values - (bags.sum(values) / bags.sizes)[owners]) / others
    signed = values * (sign := np.sign(rule.scale))
    return sign * (bags.highest(signed)[owners] - bags.highest_other(signed)) + 0 * others


def _rule(mixture: Posterior) -> Measurement:
    """All of a regressor's models have one pooling, and so the same units."""
    return mixture.components[0].settings.supervision
