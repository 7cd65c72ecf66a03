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

DIFFERENCE_STEP = 1e-4
"""The step of finite differences, which are taken only of cheap functions and in float64."""


@dataclass(frozen=True)
class Target:
    """The posterior to be approximated, in NumPy: the data, the kind of label and the prior."""

    design: Design
    outcome: Outcome
    prior: PooledPrior

    def select(self, chosen: np.ndarray) -> "Target":
        """Keep the bags marked in a boolean array."""
        return replace(self, design=self.design.select(chosen))

    def with_bag_features(self, count: int | None) -> "Target":
        """Keep only the first `count` bag features, or all of them if it is None."""
        design = replace(self.design, bag_features=self.design.bag_features[:, :count])
        prior = self.prior._replace(amplitude_of=self.prior.amplitude_of[:, :count])
        return Target(design, self.outcome, prior)

    def coefficients(self, position: np.ndarray) -> Coefficients:
        return unpack(position, self.prior)[1]


class LikelihoodTerms(NamedTuple):
    """One group of terms of the log-likelihood: the bags' labels, or the known instance labels."""

    outcome: Outcome
    scores: np.ndarray
    targets: np.ndarray
    log_noise: np.ndarray
    weights: np.ndarray

    def log_likelihood(self) -> np.ndarray:
        return self.weights * self.outcome.log_likelihood(self.scores, self.targets, self.log_noise)

    def derivatives(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each term's slope and curvature in one output's score."""
        slope, curvature = self.outcome.derivatives(self.scores, self.targets, self.log_noise)
        return (self.weights * slope)[:, output], (self.weights * curvature)[:, output] + 1e-12


class Jacobian(NamedTuple):
    """The derivatives of one output's scores, with a row for each term of a `LikelihoodTerms`."""

    before_mixing: np.ndarray
    """(terms, functions): with respect to the functions' weights after `Expansion.mixing`."""
    in_weights: np.ndarray
    """(terms, weights). Known instance labels have no columns for the bag features."""
    in_hyperparameters: np.ndarray
    """(terms, hyperparameters)"""
    of_log_factor: np.ndarray
    """(terms, hyperparameters): the derivatives of log n^p, or of the log of `label_slope`."""
    of_log_noise: np.ndarray
    """(terms, hyperparameters): the derivatives of the log of the noise's scale."""


class Expansion:
    """The scores at a position of shape (outputs, size), and on request their derivatives."""

    def __init__(self, target: Target, position: np.ndarray) -> None:
        design = target.design
        hyper, coefficients = unpack(position, target.prior)
        self.target, self.position = target, position
        self.hyper, self.coefficients = hyper, coefficients
        self.values = design.values(coefficients.of_functions)
        self.pooled, self.shares = pool(self.values, coefficients.sharpness, design.sizes)
        self.centre = self.pooled.mean(axis=0)
        bag_terms = design.bag_features @ coefficients.of_bags.T.astype(np.float32)
        self._inner = self.pooled - self.centre + bag_terms
        scores = bag_scores(self._inner, design.linear, coefficients)
        noise = log_noise(design.linear, coefficients)
        self.terms = [
            LikelihoodTerms(target.outcome, scores, design.targets, noise, design.weights)
        ]
        if len(labelled := design.labelled):
            scores = label_scores(self.values[labelled], hyper.label_slope, coefficients)
            weights = design.label_weights(labelled)
            self.terms.append(
                LikelihoodTerms(Labels(), scores, design.known[labelled], 0 * scores, weights)
            )

    @property
    def log_density(self) -> float:
        """The log of the likelihood times the prior, up to a constant."""
        log_likelihood = sum(terms.log_likelihood().sum() for terms in self.terms)
        return float(log_likelihood - np.sum(self.position**2) / 2)

    @cached_property
    def parameter_derivatives(self) -> list[tuple[Hyperparameters, Coefficients]]:
        """For each output, all parameters' derivatives, with a row for each hyperparameter."""
        prior, derivatives = self.target.prior, []
        # Row 0 is no step, and row k + 1 a step in hyperparameter k.
        steps = DIFFERENCE_STEP * np.eye(prior.num_hyperparameters + 1, prior.size, -1)
        for row in self.position:
            hyper, coefficients = (
                [(field[1:] - field[0]) / DIFFERENCE_STEP for field in record]
                for record in unpack(row + steps, prior)
            )
            derivatives.append((Hyperparameters(*hyper), Coefficients(*coefficients)))
        return derivatives

    def mixing(self, output: int) -> np.ndarray:
        """Return the symmetric matrix through which the views' amplitudes act on the weights."""
        count, amplitudes = self.target.prior.num_functions, self.hyper.view_amplitudes[output]
        parts = self.target.prior.view_parts.reshape(count, -1, count)
        return np.einsum("v,kvl->kl", amplitudes.astype(np.float32), parts)

    def pooled_functions(self, output: int) -> np.ndarray:
        """Return (bags, functions): the derivatives of the pooled values in the coefficients."""
        return self.target.design.sum_by_bag(self.shares[:, output])

    def jacobians(self, output: int, pooled_functions: np.ndarray) -> list[Jacobian]:
        """Return a `Jacobian` for each entry of `terms`."""
        design = self.target.design
        d_hyper, d_coefficients = self.parameter_derivatives[output]
        coefficients, log_sizes = self.coefficients, design.linear[:, 1:2]
        factors = size_factors(design.linear, coefficients)[:, output, None].astype(np.float32)
        # The derivatives in `of_functions`, `of_linear` and `of_bags`. No bag's score depends on
        # the offset of known instance labels, so its column is zero.
        columns = (
            factors * (pooled_functions - pooled_functions.mean(axis=0)),
            np.insert(design.linear, NUM_LINEAR - 1, 0, axis=1),
            factors * design.bag_features,
        )
        in_log_sharpness = pooled_functions @ coefficients.of_functions[output]
        in_log_sharpness -= self.pooled[:, output]
        in_log_sharpness -= in_log_sharpness.mean()
        of_log_factor = log_sizes * d_coefficients.size_power
        direct = self._inner[:, output, None] * of_log_factor
        direct += np.outer(
            in_log_sharpness, d_coefficients.sharpness / coefficients.sharpness[output]
        )
        of_log_noise = d_coefficients.log_noise + log_sizes * d_coefficients.noise_power
        jacobians = [self._jacobian(output, columns, factors * direct, of_log_factor, of_log_noise)]
        if len(labelled := design.labelled):
            slope, ones = self.hyper.label_slope[output], np.ones((len(labelled), 1), np.float32)
            functions = np.float32(slope) * design.matrix[design.rows[labelled]]
            linear = ones * np.eye(1, design.linear.shape[1] + 1, NUM_LINEAR - 1, np.float32)
            direct = np.outer(self.values[labelled, output], d_hyper.label_slope)
            of_log_factor = ones * d_hyper.label_slope / slope
            jacobians.append(
                self._jacobian(output, (functions, linear), direct, of_log_factor, 0 * direct)
            )
        return jacobians

    def _jacobian(
        self,
        output: int,
        columns: tuple[np.ndarray, ...],
        direct: np.ndarray,
        of_log_factor: np.ndarray,
        of_log_noise: np.ndarray,
    ) -> Jacobian:
        """Apply the chain rule from the coefficients to the weights and the hyperparameters.

        `columns` are the scores' derivatives in the leading fields of `Coefficients`. `direct` is
        the part of their derivatives in the hyperparameters that bypasses those fields.
        """
        matrix, count = np.hstack(columns), self.target.prior.num_functions
        fields = self.parameter_derivatives[output][1][: len(columns)]
        d_coefficients = np.hstack(fields).astype(np.float32)
        in_hyperparameters = direct + matrix @ d_coefficients.T
        matrix *= self.hyper.spreads[output, : matrix.shape[1]].astype(np.float32)
        before_mixing = matrix[:, :count].copy()
        matrix[:, :count] = before_mixing @ self.mixing(output)
        return Jacobian(before_mixing, matrix, in_hyperparameters, of_log_factor, of_log_noise)
