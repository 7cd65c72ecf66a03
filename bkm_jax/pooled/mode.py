"""Laplace's approximation to the pooled model.

The weights take Gauss-Newton steps towards their mode. Between those, the hyperparameters take
scoring steps up the approximate evidence, in which the weights are integrated out. A joint mode
would not do: it would buy a close fit with a large scale, at no cost for the volume.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from bkm_jax.pooled.expansion import STEP, Expansion, Jacobian, Target, Terms
from bkm_jax.pooled.parameters import BAG_AMPLITUDES, SCALE, SHARPNESS, is_mean

_MOST_STEPS, _MOST_HALVINGS = 12, 8
# The scale starts so far below its median, where the posterior has fewer false modes.
_FIRST_SCALE = -1.2
# So do the terms of whole bags, unless the pooling is a mean. They could learn the labels by heart
# before f had found a few positives among thousands, and leave it nothing to learn from.
_FIRST_BAG_AMPLITUDE = -2.0
# The hyperparameters move by at most this much in a step, in their prior's standard deviations.
_LONGEST = 0.7
# The data flatter a sharp pooling, whose cost in volume is not counted here. The precision of its
# prior is raised by this factor.
_FIRMNESS = 4.0
# The hyperparameters are settled once a step would gain less than this many nats for each output.
_SETTLED = 0.3
# The weights then take so many more steps, or fewer if one gains less than that.
_LAST_STEPS = 2
# The most steps and the least gain of a patient search.
_PATIENT = 24, 0.05


class Mode(NamedTuple):
    """The weights' mode, under the hyperparameters that the evidence favours."""

    position: np.ndarray
    """(outputs, size)"""
    roots: list[np.ndarray]
    """For each output, the lower Cholesky factor of the weights' precision."""
    evidence: float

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
        self.gradient, precision = -self.weights, np.eye(len(self.weights), dtype=np.float32)
        for terms, jacobian in zip(expansion.terms, self.jacobians, strict=True):
            (slope, curvature), width = terms.derivatives(output), jacobian.in_weights.shape[1]
            rows = jacobian.in_weights * np.sqrt(curvature, dtype=np.float32)[:, None]
            precision[:width, :width] += rows.T @ rows
            self.gradient[:width] += slope.astype(np.float32) @ jacobian.in_weights
        # This outweighs the rounding of float32.
        precision.flat[:: len(precision) + 1] *= 1 + 1e-5
        self.root = linalg.cholesky(precision, lower=True, check_finite=False)
        self.step = self._solve(self.gradient)

    def hyperparameter_step(self, caution: np.ndarray) -> tuple[np.ndarray, float]:
        """Return a step of the whole row in which the weights follow along, and its gain.

        `caution` has a factor on the information in each hyperparameter.
        """
        expansion, count = self.expansion, self.expansion.target.prior.num_hyperparameters
        lower = linalg.lapack.spotri(self.root, lower=True)[0]
        covariance = lower + np.tril(lower, -1).T
        pairs = list(zip(expansion.terms, self.jacobians, strict=True))
        firmness = np.ones(count)
        firmness[SHARPNESS] = _FIRMNESS
        coupling, information = np.zeros((len(self.weights), count)), np.diag(firmness)
        for terms, jacobian in pairs:
            stiff = terms.derivatives(self.output)[1][:, None] * jacobian.in_hyperparameters
            coupling[: jacobian.in_weights.shape[1]] += jacobian.in_weights.T @ np.float32(stiff)
            information += jacobian.in_hyperparameters.T @ stiff
        following = -self._solve(coupling)
        information += coupling.T @ following
        # A wider prior also lets the labels pull a weight further.
        of_spreads = self._log_spread_changes()
        following += self._solve(of_spreads.T * self.weights[:, None])

        gradient = coupling.T @ -self.step - firmness * expansion.position[self.output, :count]
        resolution = np.eye(len(covariance), dtype=np.float32) - covariance
        information += of_spreads @ (resolution**2 @ np.float32(of_spreads.T))
        for terms, jacobian in pairs:
            more, informed = self._from_terms(terms, jacobian, covariance, following)
            gradient, information = gradient + more, information + informed
        information += np.diag((caution - 1) / np.linalg.inv(information).diagonal())
        step = np.linalg.solve(information, gradient)
        gain, step = gradient @ step / 2, step / max(1, np.abs(step).max() / _LONGEST)
        return np.r_[step, following @ step], gain

    def _from_terms(
        self, terms: Terms, jacobian: Jacobian, covariance: np.ndarray, following: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what some terms add to the evidence's gradient and information."""
        expansion, output, prior = self.expansion, self.output, self.expansion.target.prior
        (slope, curvature), count = terms.derivatives(output), prior.num_functions
        matrix, width = jacobian.in_weights, jacobian.in_weights.shape[1]
        solved = np.float32(curvature[:, None]) * (matrix @ covariance[:width, :width])
        leverage, is_own = np.vecdot(solved, matrix), np.arange(len(expansion.position)) == output

        # The fit, at the scores that the weights' own step leads to.
        moved = terms._replace(scores=terms.scores + np.outer(matrix @ self.step[:width], is_own))
        noisier = moved._replace(log_noise=moved.log_noise + STEP)
        in_noise = np.sum(noisier.log_likelihood() - moved.log_likelihood(), axis=1) / STEP
        gradient = slope @ jacobian.in_hyperparameters + in_noise @ jacobian.of_log_noise

        # The volume, −½ log det of the precision: through each term's curvature and factor ...
        def log_curvature_change(**changed: Any) -> np.ndarray:
            return np.log(terms._replace(**changed).derivatives(output)[1] / curvature)[:, None]

        drift = jacobian.in_hyperparameters + matrix @ np.float32(following[:width])
        by_score = log_curvature_change(scores=terms.scores + STEP * is_own) / STEP * drift
        by_noise = log_curvature_change(log_noise=terms.log_noise + STEP) / STEP
        by_noise = by_noise * jacobian.of_log_noise
        gradient -= leverage @ (jacobian.of_log_factor + (by_score + by_noise) / 2)
        information = by_noise.T @ (by_noise * (terms.weights[:, :1] > 0)) / 2
        information *= max(1 - leverage.mean(), 0.05)

        # ... and through the weights' spreads and the views' amplitudes.
        hyper_change = expansion.changes[output][0]
        crossed, mixing = jacobian.before_mixing.T @ solved[:, :count], expansion.mixing(output)
        settled = np.r_[np.vecdot(crossed, mixing), np.sum(solved * matrix, axis=0)[count:]]
        spreads = expansion.hyper.spreads[output, :width] + 1e-30
        by_view = np.einsum("kl,kvl->v", crossed, prior.view_parts.reshape(count, -1, count))
        gradient -= hyper_change.spreads[:, :width] / spreads @ settled
        gradient -= hyper_change.view_amplitudes @ by_view
        return gradient, information

    def _log_spread_changes(self) -> np.ndarray:
        """Return (hyperparameters, weights): about how each moves the log of each prior spread."""
        expansion, count = self.expansion, self.expansion.target.prior.num_functions
        change, parts = expansion.changes[self.output][0], expansion.target.prior.view_parts
        found = change.spreads / (expansion.hyper.spreads[self.output] + 1e-30)
        diagonals = np.einsum("kvk->vk", parts.reshape(count, -1, count))
        amplitudes = expansion.hyper.view_amplitudes[self.output]
        found[:, :count] += change.view_amplitudes @ diagonals / (amplitudes @ diagonals)
        return found

    def _solve(self, vectors: np.ndarray) -> np.ndarray:
        return linalg.cho_solve((self.root, True), np.float32(vectors), check_finite=False)


def find_mode(target: Target, patient: bool = False) -> Mode:
    """Start from one fixed position, so that a refit owes nothing to left-out bags."""
    prior, outputs = target.prior, range(target.design.num_outputs)
    start, count = np.zeros((len(outputs), prior.size)), prior.num_hyperparameters
    start[:, SCALE] = _FIRST_SCALE
    start[:, BAG_AMPLITUDES] = 0 if is_mean(prior.sharpness) else _FIRST_BAG_AMPLITUDE
    expansion = Expansion(target, start)
    caution, earlier = np.ones((len(outputs), count)), np.zeros((len(outputs), count))
    most_steps, settled = _PATIENT if patient else (_MOST_STEPS, _SETTLED)
    remaining = most_steps + _LAST_STEPS
    for number in range(remaining):
        # The weights must be near their mode before the evidence means anything.
        tunes = number > 0 and remaining > _LAST_STEPS
        steps, tuning, roots = np.zeros_like(expansion.position), 0 * expansion.position, []
        gain = tuning_gain = 0.0
        for output in outputs:
            newton = _Newton(expansion, output)
            steps[output, count:] = newton.step
            gain += newton.gradient @ newton.step / 2
            roots.append(newton.root)
            if tunes:
                tuning[output], more = newton.hyperparameter_step(caution[output])
                tuning_gain += more
        remaining -= 1
        if not remaining or (number and not tunes and gain < _SETTLED * len(outputs)):
            break
        expansion, length = _line_search(expansion, steps, gain)
        if tunes:
            # A step that had to be shortened shows that the expansion cannot be trusted far.
            expansion = Expansion(target, expansion.position + max(length, 0.25) * tuning)
            # A hyperparameter that turns back has overshot, and takes shorter steps from now on.
            caution *= np.where(tuning[:, :count] * earlier < 0, 2.5, 1)
            earlier = tuning[:, :count]
            if tuning_gain < settled * len(outputs):
                remaining = _LAST_STEPS
    volume = sum(np.log(root.diagonal()).sum(dtype=float) for root in roots)
    return Mode(expansion.position, roots, expansion.log_density - volume)


def _line_search(start: Expansion, steps: np.ndarray, gain: float) -> tuple[Expansion, float]:
    """Halve a step of the weights until it gains a fair part of what it promised."""
    for length in 0.5 ** np.arange(_MOST_HALVINGS):
        moved = Expansion(start.target, start.position + length * steps)
        if moved.log_density > start.log_density + 0.2 * length * gain:
            return moved, length
    return start, 0.0
