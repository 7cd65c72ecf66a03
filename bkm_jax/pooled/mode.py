"""Laplace's approximation to the pooled model.

The weights take Gauss-Newton steps towards their mode. Between those, the hyperparameters take
scoring steps up the approximate evidence, in which the weights are integrated out. A joint mode
would not do: it would buy a close fit with a large scale, at no cost for the volume.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from bkm_jax.pooled.expansion import DIFFERENCE_STEP, Expansion, Jacobian, LikelihoodTerms, Target
from bkm_jax.pooled.parameters import BAG_AMPLITUDES, SCALE, SHARPNESS, is_mean

# The most steps in which the hyperparameters are tuned, which bounds the time of a search.
_MAX_STEPS = 12
# Nats per output. The hyperparameters, or the weights, have converged once a step would gain less.
_TOLERANCE = 0.3
# The most tuning steps in a thorough search, which trades time for closer convergence.
_THOROUGH_MAX_STEPS = 24
# The hyperparameters' tolerance in a thorough search, in nats per output.
_THOROUGH_TOLERANCE = 0.05
# The most further steps for the weights alone, which must catch up with the hyperparameters.
_FINAL_STEPS = 2
# The lengths that a line search tries, each half the last, before it gives up the step.
_MAX_HALVINGS = 8
# The share of its predicted gain that a step of the weights must achieve (Armijo's condition).
_SUFFICIENT_GAIN = 0.2
# The scale's start, in prior standard deviations. A small scale leaves fewer false modes.
_INITIAL_SCALE = -1.2
# The bag amplitudes' start in the same units, unless the pooling is a mean. Larger bag terms could
# memorise the labels before f had found a few positives among thousands of instances.
_INITIAL_BAG_AMPLITUDE = -2.0
# The most that a hyperparameter moves in a step, in prior standard deviations, since the expansion
# holds only nearby.
_MAX_HYPERPARAMETER_STEP = 0.7
# The hyperparameters take at least this share of their step, even if the line search fails.
_MIN_TUNING_LENGTH = 0.25
# The factor on a hyperparameter's damping each time that it turns back, having overshot.
_DAMPING_GROWTH = 2.5
# The prior precision of the sharpness during the search, in place of 1. The evidence favours a
# sharp pooling too much, because its cost in volume is not counted here.
_SHARPNESS_PRECISION = 4.0
# The floor on the share of the terms that is left to inform the noise, 1 − the mean leverage. It
# limits the noise's step where f passes through every label.
_MIN_RESIDUAL_SHARE = 0.05


class Mode(NamedTuple):
    """The weights' mode, under the hyperparameters that the evidence favours."""

    position: np.ndarray
    """(outputs, size)"""
    roots: list[np.ndarray]
    """For each output, the lower Cholesky factor of the weights' precision."""
    evidence: float
    """Laplace's approximation to the log evidence, up to a constant."""

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (count, outputs, size) positions, in pairs on either side of the mode."""
        positions = np.repeat(self.position[None], count, axis=0)
        for output, root in enumerate(self.roots):
            noise = rng.standard_normal((len(root), count // 2), np.float32)
            noise = linalg.solve_triangular(root, noise, lower=True, trans="T").T
            positions[: 2 * len(noise), output, -len(root) :] += np.vstack([noise, -noise])
        return positions


class _Newton:
    """One output's Gaussian approximation around the position of an `Expansion`."""

    def __init__(self, expansion: Expansion, output: int) -> None:
        self.expansion, self.output = expansion, output
        self.jacobians = expansion.jacobians(output, expansion.pooled_functions(output))
        self.weights = expansion.position[output, expansion.target.prior.num_hyperparameters :]
        self.gradient = -self.weights
        precision = np.eye(len(self.weights), dtype=np.float32)
        for terms, jacobian in zip(expansion.terms, self.jacobians, strict=True):
            slope, curvature = terms.derivatives(output)
            width = jacobian.in_weights.shape[1]
            rows = jacobian.in_weights * np.sqrt(curvature, dtype=np.float32)[:, None]
            precision[:width, :width] += rows.T @ rows
            self.gradient[:width] += slope.astype(np.float32) @ jacobian.in_weights
        # This jitter outweighs the rounding of float32.
        precision.flat[:: len(precision) + 1] *= 1 + 1e-5
        self.root = linalg.cholesky(precision, lower=True, check_finite=False)
        self.step = self._solve(self.gradient)

    def hyperparameter_step(self, damping: np.ndarray) -> tuple[np.ndarray, float]:
        """Return a step of the hyperparameters and the weights together, and its predicted gain.

        `damping` has a factor on the information in each hyperparameter, which shortens its step.
        """
        expansion, count = self.expansion, self.expansion.target.prior.num_hyperparameters
        lower = linalg.lapack.spotri(self.root, lower=True)[0]
        covariance = lower + np.tril(lower, -1).T
        pairs = list(zip(expansion.terms, self.jacobians, strict=True))
        prior_precision = np.ones(count)
        prior_precision[SHARPNESS] = _SHARPNESS_PRECISION
        coupling, information = np.zeros((len(self.weights), count)), np.diag(prior_precision)
        for terms, jacobian in pairs:
            weighted = terms.derivatives(self.output)[1][:, None] * jacobian.in_hyperparameters
            width = jacobian.in_weights.shape[1]
            coupling[:width] += jacobian.in_weights.T @ np.float32(weighted)
            information += jacobian.in_hyperparameters.T @ weighted
        # (weights, hyperparameters): how the weights' mode moves with each hyperparameter.
        weight_response = -self._solve(coupling)
        information += coupling.T @ weight_response
        # A wider prior also lets the labels pull a weight further.
        d_log_spreads = self._log_spread_derivatives()
        weight_response += self._solve(d_log_spreads.T * self.weights[:, None])

        hyper_position = expansion.position[self.output, :count]
        gradient = coupling.T @ -self.step - prior_precision * hyper_position
        resolution = np.eye(len(covariance), dtype=np.float32) - covariance
        information += d_log_spreads @ (resolution**2 @ np.float32(d_log_spreads.T))
        for terms, jacobian in pairs:
            extra_gradient, extra_information = self._evidence_derivatives(
                terms, jacobian, covariance, weight_response
            )
            gradient, information = gradient + extra_gradient, information + extra_information
        information += np.diag((damping - 1) / np.linalg.inv(information).diagonal())
        step = np.linalg.solve(information, gradient)
        gain = gradient @ step / 2
        step = step / max(1, np.abs(step).max() / _MAX_HYPERPARAMETER_STEP)
        return np.r_[step, weight_response @ step], gain

    def _evidence_derivatives(
        self,
        terms: LikelihoodTerms,
        jacobian: Jacobian,
        covariance: np.ndarray,
        weight_response: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what one group of terms adds to the evidence's gradient and information."""
        expansion, output, prior = self.expansion, self.output, self.expansion.target.prior
        slope, curvature = terms.derivatives(output)
        count = prior.num_functions
        matrix, width = jacobian.in_weights, jacobian.in_weights.shape[1]
        solved = np.float32(curvature[:, None]) * (matrix @ covariance[:width, :width])
        leverage = np.vecdot(solved, matrix)
        is_output = np.arange(len(expansion.position)) == output

        # The fit, at the scores that the weights' Newton step leads to.
        score_steps = np.outer(matrix @ self.step[:width], is_output)
        moved = terms._replace(scores=terms.scores + score_steps)
        noisier = moved._replace(log_noise=moved.log_noise + DIFFERENCE_STEP)
        differences = noisier.log_likelihood() - moved.log_likelihood()
        in_noise = np.sum(differences, axis=1) / DIFFERENCE_STEP
        gradient = slope @ jacobian.in_hyperparameters + in_noise @ jacobian.of_log_noise

        # The volume, −½ log det of the precision: through each term's curvature and factor ...
        def log_curvature_slope(**changed: Any) -> np.ndarray:
            changed_curvature = terms._replace(**changed).derivatives(output)[1]
            return np.log(changed_curvature / curvature)[:, None] / DIFFERENCE_STEP

        d_scores = jacobian.in_hyperparameters + matrix @ np.float32(weight_response[:width])
        by_score = log_curvature_slope(scores=terms.scores + DIFFERENCE_STEP * is_output) * d_scores
        by_noise = log_curvature_slope(log_noise=terms.log_noise + DIFFERENCE_STEP)
        by_noise = by_noise * jacobian.of_log_noise
        gradient -= leverage @ (jacobian.of_log_factor + (by_score + by_noise) / 2)
        information = by_noise.T @ (by_noise * (terms.weights[:, :1] > 0)) / 2
        information *= max(1 - leverage.mean(), _MIN_RESIDUAL_SHARE)

        # ... and through the weights' spreads and the views' amplitudes.
        d_hyper = expansion.parameter_derivatives[output][0]
        crossed, mixing = jacobian.before_mixing.T @ solved[:, :count], expansion.mixing(output)
        resolution = np.r_[np.vecdot(crossed, mixing), np.sum(solved * matrix, axis=0)[count:]]
        spreads = expansion.hyper.spreads[output, :width] + 1e-30
        by_view = np.einsum("kl,kvl->v", crossed, prior.view_parts.reshape(count, -1, count))
        gradient -= d_hyper.spreads[:, :width] / spreads @ resolution
        gradient -= d_hyper.view_amplitudes @ by_view
        return gradient, information

    def _log_spread_derivatives(self) -> np.ndarray:
        """Return (hyperparameters, weights): approximate derivatives of the log prior spreads."""
        expansion, count = self.expansion, self.expansion.target.prior.num_functions
        d_hyper = expansion.parameter_derivatives[self.output][0]
        parts = expansion.target.prior.view_parts
        derivatives = d_hyper.spreads / (expansion.hyper.spreads[self.output] + 1e-30)
        diagonals = np.einsum("kvk->vk", parts.reshape(count, -1, count))
        amplitudes = expansion.hyper.view_amplitudes[self.output]
        derivatives[:, :count] += d_hyper.view_amplitudes @ diagonals / (amplitudes @ diagonals)
        return derivatives

    def _solve(self, vectors: np.ndarray) -> np.ndarray:
        return linalg.cho_solve((self.root, True), np.float32(vectors), check_finite=False)


def find_mode(target: Target, thorough: bool = False) -> Mode:
    """Search for the mode from a fixed start, so that a refit owes nothing to left-out bags."""
    prior, outputs = target.prior, range(target.design.num_outputs)
    start, count = np.zeros((len(outputs), prior.size)), prior.num_hyperparameters
    start[:, SCALE] = _INITIAL_SCALE
    start[:, BAG_AMPLITUDES] = 0 if is_mean(prior.sharpness) else _INITIAL_BAG_AMPLITUDE
    expansion = Expansion(target, start)
    damping, last_tuning = np.ones((len(outputs), count)), np.zeros((len(outputs), count))
    max_steps = _THOROUGH_MAX_STEPS if thorough else _MAX_STEPS
    tolerance = _THOROUGH_TOLERANCE if thorough else _TOLERANCE
    remaining = max_steps + _FINAL_STEPS
    for iteration in range(remaining):
        # The weights must be near their mode before the evidence means anything.
        is_tuning = iteration > 0 and remaining > _FINAL_STEPS
        steps, tuning = np.zeros_like(expansion.position), 0 * expansion.position
        roots = []
        gain = tuning_gain = 0.0
        for output in outputs:
            newton = _Newton(expansion, output)
            steps[output, count:] = newton.step
            gain += newton.gradient @ newton.step / 2
            roots.append(newton.root)
            if is_tuning:
                tuning[output], output_gain = newton.hyperparameter_step(damping[output])
                tuning_gain += output_gain
        remaining -= 1
        if not remaining or (iteration and not is_tuning and gain < _TOLERANCE * len(outputs)):
            break
        expansion, length = _line_search(expansion, steps, gain)
        if is_tuning:
            # A step that had to be shortened shows that the expansion cannot be trusted far.
            length = max(length, _MIN_TUNING_LENGTH)
            expansion = Expansion(target, expansion.position + length * tuning)
            damping *= np.where(tuning[:, :count] * last_tuning < 0, _DAMPING_GROWTH, 1)
            last_tuning = tuning[:, :count]
            if tuning_gain < tolerance * len(outputs):
                remaining = _FINAL_STEPS
    volume = sum(np.log(root.diagonal()).sum(dtype=float) for root in roots)
    return Mode(expansion.position, roots, expansion.log_density - volume)


def _line_search(start: Expansion, steps: np.ndarray, gain: float) -> tuple[Expansion, float]:
    """Halve a step of the weights until it gains enough. Return where it ends, and its length."""
    for length in 0.5 ** np.arange(_MAX_HALVINGS):
        moved = Expansion(start.target, start.position + length * steps)
        if moved.log_density > start.log_density + _SUFFICIENT_GAIN * length * gain:
            return moved, length
    return start, 0.0
