"""The scores to first order around a position, from which Gauss-Newton curvatures are made."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bkm_jax.outcomes.labels import Labels
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.pooled.design import Design
from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, Hyperparameters, PooledPrior, unpack
from bkm_jax.pooled.scores import bag_scores, label_scores, log_noise, pool, size_factors

STEP = 1e-4
"""The step of finite differences, which are taken only of cheap functions and in float64."""


@dataclass(frozen=True)
class Target:
    """A posterior, in NumPy: the data, the kind of label and the prior."""

    design: Design
    outcome: Outcome
    prior: PooledPrior

    def select(self, chosen: np.ndarray) -> "Target":
        """Keep the bags marked in a boolean array."""
        return replace(self, design=self.design.select(chosen))

    def with_bag_features(self, count: int | None) -> "Target":
        """Keep only the first so many of the bags' features, or all."""
        design = replace(self.design, bag_features=self.design.bag_features[:, :count])
        prior = self.prior._replace(amplitude_of=self.prior.amplitude_of[:, :count])
        return Target(design, self.outcome, prior)

    def coefficients(self, position: np.ndarray) -> Coefficients:
        return unpack(position, self.prior)[1]


class Terms(NamedTuple):
    """Some terms of the log-likelihood: the bags' labels, or the instances' known ones."""

    outcome: Outcome
    scores: np.ndarray
    targets: np.ndarray
    log_noise: np.ndarray
    weights: np.ndarray

    def log_likelihood(self) -> np.ndarray:
        return self.weights * self.outcome.log_likelihood(*self[1:4])

    def derivatives(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each term's slope and curvature in one output's score."""
        slope, curvature = self.outcome.derivatives(*self[1:4])
        return (self.weights * slope)[:, output], (self.weights * curvature)[:, output] + 1e-12


class Jacobian(NamedTuple):
    """The derivatives of one output's scores, with a row for each of some `Terms`."""

    before_mixing: np.ndarray
    """(terms, functions): in the functions' weights after the views' amplitudes have acted."""
    in_weights: np.ndarray
    """(terms, weights). Known labels depend on the first few only, and have no more columns."""
    in_hyperparameters: np.ndarray
    """(terms, hyperparameters)"""
    of_log_factor: np.ndarray
    """(terms, hyperparameters): of the log of the factor on a pooled value, or on an instance's."""
    of_log_noise: np.ndarray


class Expansion:
    """The scores at a position of shape (outputs, size), and on request their derivatives."""

    def __init__(self, target: Target, position: np.ndarray) -> None:
        self.target, self.position, design = target, position, target.design
        self.hyper, self.coefficients = hyper, coefficients = unpack(position, target.prior)
        self.values = design.values(coefficients.of_functions)
        self.pooled, self.shares = pool(self.values, coefficients.sharpness, design.sizes)
        self.centre = self.pooled.mean(axis=0)
        of_bags = design.bag_features @ coefficients.of_bags.T.astype(np.float32)
        self._inner = self.pooled - self.centre + of_bags
        scores = bag_scores(self._inner, design.linear, coefficients)
        noise = log_noise(design.linear, coefficients)
        self.terms = [Terms(target.outcome, scores, design.targets, noise, design.weights)]
        if len(labelled := design.labelled):
            scores = label_scores(self.values[labelled], hyper.label_slope, coefficients)
            weights = design.label_weights(labelled)
            self.terms.append(Terms(Labels(), scores, design.known[labelled], 0 * scores, weights))

    @property
    def log_density(self) -> float:
        """The log of the likelihood times the prior, up to a constant."""
        log_likelihood = sum(terms.log_likelihood().sum() for terms in self.terms)
        return float(log_likelihood - np.sum(self.position**2) / 2)

    @cached_property
    def changes(self) -> list[tuple[Hyperparameters, Coefficients]]:
        """For each output, the parameters' derivatives, with a row for each hyperparameter."""
        prior, found = self.target.prior, []
        steps = STEP * np.eye(prior.num_hyperparameters + 1, prior.size, -1)
        for row in self.position:
            hyper, rest = (
                [(x[1:] - x[0]) / STEP for x in part] for part in unpack(row + steps, prior)
            )
            found.append((Hyperparameters(*hyper), Coefficients(*rest)))
        return found

    def mixing(self, output: int) -> np.ndarray:
        """Return the symmetric matrix through which the views' amplitudes act on the weights."""
        count, amplitudes = self.target.prior.num_functions, self.hyper.view_amplitudes[output]
        parts = self.target.prior.view_parts.reshape(count, -1, count)
        return np.einsum("v,kvl->kl", amplitudes.astype(np.float32), parts)

    def pooled_functions(self, output: int) -> np.ndarray:
        """Return (bags, functions): the derivatives of the pooled values in the coefficients."""
        return self.target.design.sum_by_bag(self.shares[:, output])

    def jacobians(self, output: int, pooled_functions: np.ndarray) -> list[Jacobian]:
        """Return one for each of `terms`."""
        design, (hyper_change, change) = self.target.design, self.changes[output]
        coefficients, log_sizes = self.coefficients, design.linear[:, 1:2]
        factors = size_factors(design.linear, coefficients)[:, output, None].astype(np.float32)
        columns = (
            factors * (pooled_functions - pooled_functions.mean(axis=0)),
            np.insert(design.linear, NUM_LINEAR - 1, 0, axis=1),
            factors * design.bag_features,
        )
        in_log_sharpness = pooled_functions @ coefficients.of_functions[output]
        in_log_sharpness -= self.pooled[:, output]
        in_log_sharpness -= in_log_sharpness.mean()
        of_log_factor = log_sizes * change.size_power
        direct = self._inner[:, output, None] * of_log_factor
        direct += np.outer(in_log_sharpness, change.sharpness / coefficients.sharpness[output])
        of_log_noise = change.log_noise + log_sizes * change.noise_power
        found = [self._jacobian(output, columns, factors * direct, of_log_factor, of_log_noise)]
        if len(labelled := design.labelled):
            slope, ones = self.hyper.label_slope[output], np.ones((len(labelled), 1), np.float32)
            functions = np.float32(slope) * design.matrix[design.rows[labelled]]
            linear = ones * np.eye(1, design.linear.shape[1] + 1, NUM_LINEAR - 1, np.float32)
            direct = np.outer(self.values[labelled, output], hyper_change.label_slope)
            of_log_factor = ones * hyper_change.label_slope / slope
            found.append(
                self._jacobian(output, (functions, linear), direct, of_log_factor, 0 * direct)
            )
        return found

    def _jacobian(
        self, output: int, columns: tuple[np.ndarray, ...], direct: np.ndarray, *others: np.ndarray
    ) -> Jacobian:
        """Apply the chain rule to the derivatives in the coefficients, and the `direct` ones."""
        matrix, count = np.hstack(columns), self.target.prior.num_functions
        change = np.hstack(self.changes[output][1][: len(columns)]).astype(np.float32)
        in_hyperparameters = direct + matrix @ change.T
        matrix *= self.hyper.spreads[output, : matrix.shape[1]].astype(np.float32)
        before_mixing = matrix[:, :count].copy()
        matrix[:, :count] = before_mixing @ self.mixing(output)
        return Jacobian(before_mixing, matrix, in_hyperparameters, *others)
