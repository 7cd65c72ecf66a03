"""The posterior mode of β on fixed centres, with its Gaussian approximation.

w holds the intercept, then β in a `Basis`, so that f = `design` @ w and the prior is diagonal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from bkm_jax.model.prior import Prior
from bkm_jax.model.products import matmul
from bkm_jax.search.basis import Basis
from bkm_jax.search.terms import Local, Sum

_MAX_STEPS, _MAX_HALVINGS = 40, 10
_BLOCK = 1024
# A step is not taken for a gain of less than this many nats, plus this share of the log posterior.
_TOLERANCE, _RELATIVE_TOLERANCE = 0.03, 0.003
# From this μ on, δ² is taken as ν/μ. Below, it is moved to where the evidence is highest.
_FIRM, _MAX_ROUNDS = 50, 10


class Curvature:
    """The Gauss-Newton Hessian H = diag(`precision`) + AᵀA, where A has a row for each term."""

    def __init__(
        self, design: np.ndarray, precision: np.ndarray, likelihood: Sum, local: Local
    ) -> None:
        root = np.sqrt(local.curvature)
        self.rows = likelihood.by_term(local.slope * np.repeat(root, likelihood.sizes)) @ design
        self.pulls, self.strengths = self.rows, (local.score / root).astype(np.float32)
        """Each term's gradient in w is its row of `pulls` times its strength."""
        if local.drift.any():
            self.pulls = (
                self.rows * self.strengths[:, None] + likelihood.by_term(local.drift) @ design
            )
            self.strengths = np.ones_like(self.strengths)
        self.matrix = matmul(self.rows.T, self.rows).astype(float)
        # The last part outweighs the rounding of float32.
        self.matrix.flat[:: len(precision) + 1] += precision + 2e-6 * self.matrix.diagonal()
        self.factor = cho_factor(self.matrix, lower=True, check_finite=False)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        return cho_solve(self.factor, vectors, check_finite=False)

    def inverse(self) -> np.ndarray:
        return self.solve(np.eye(len(self.matrix)))


@dataclass(frozen=True)
class Mode:
    """The most probable w under one prior and one supervision."""

    design: np.ndarray
    likelihood: Sum
    delta2: float
    precision: np.ndarray
    weights: np.ndarray
    response: np.ndarray
    local: Local
    curvature: Curvature

    @property
    def evidence(self) -> float:
        """Laplace's approximation to the log-probability of the labels."""
        volume = (
            np.log(self.precision).sum() / 2 - np.log(self.curvature.factor[0].diagonal()).sum()
        )
        return float(self.local.value - self.precision @ self.weights**2 / 2 + volume)

    def left_out(self) -> np.ndarray:
        """Return each instance's f after one Newton step that forgets its group of bags."""
        design, likelihood, rows = self.design, self.likelihood, self.curvature.rows
        gradients = likelihood.by_group(self.curvature.strengths) @ self.curvature.pulls
        inverse = self.curvature.inverse().astype(np.float32)
        steps = matmul(gradients, inverse)
        for members, terms in likelihood.blocks:
            own = rows[terms]
            if terms.shape[1] <= len(inverse):
                # Woodbury's identity: the system is the size of the group, not of w.
                solved = matmul(own.reshape(-1, len(inverse)), inverse).reshape(own.shape)
                system = (1 + 1e-4) * np.eye(terms.shape[1], dtype=np.float32) - own @ solved.mT
                extra = np.linalg.solve(system, own @ steps[members, :, None])
                steps[members] += (extra.mT @ solved)[:, 0]
            else:
                rest = self.curvature.matrix - own.mT @ own
                steps[members] = np.linalg.solve(rest, gradients[members, :, None])[..., 0]
        change = np.empty(len(design))
        for block in (slice(at, at + _BLOCK) for at in range(0, len(design), _BLOCK)):
            change[block] = np.vecdot(design[block], steps[likelihood.groups[block]])
        return self.response - change

    def draw(self, likelihood: Sum, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (count, w) draws, with the curvature of `likelihood`. Their mean is the mode."""
        factor = Curvature(
            self.design, self.precision, likelihood, likelihood(self.response)
        ).factor
        noise = rng.standard_normal((count, len(self.weights)))
        noise -= noise.mean(axis=0)
        return self.weights + solve_triangular(factor[0], noise.T, lower=True, trans="T").T


def find_mode(
    basis: Basis,
    design: np.ndarray,
    likelihood: Sum,
    prior: Prior,
    fit_intercept: bool,
    start: np.ndarray | None = None,
) -> Mode:
    """Return the mode under a complete `prior`. `design` is that of its ε."""
    assert prior.mu and prior.nu and prior.epsilon
    size, is_firm = design.shape[1], prior.mu >= _FIRM
    if start is None:
        start = np.r_[likelihood.level * fit_intercept, np.zeros(size - 1)]
    vague = (prior.nu + basis.num_instances) / (prior.mu + len(basis.spectrum))
    delta2 = prior.nu / prior.mu if is_firm else vague
    for _ in range(_MAX_ROUNDS):
        pinned = prior.intercept_scale**-2 if fit_intercept else 1e20
        precision = np.r_[pinned, basis.precision(prior.epsilon, delta2)[: size - 1]]
        mode = _climb(design, likelihood, delta2, precision, start)
        if is_firm:
            break
        # MacKay's fixed point: eq. 18 with K replaced by the directions that the labels settle.
        settled = np.sum((1 - precision * mode.curvature.inverse().diagonal())[1:])
        energy = delta2 * precision[1:] @ mode.weights[1:] ** 2
        start, delta2 = mode.weights, (prior.nu + energy) / (prior.mu + max(settled, 0))
        if abs(np.log(delta2 / mode.delta2)) < 0.1:
            break
    return mode


def _climb(
    design: np.ndarray,
    likelihood: Sum,
    delta2: float,
    precision: np.ndarray,
    weights: np.ndarray,
) -> Mode:
    """Take Gauss-Newton steps from `weights`, each halved until it gains."""

    def respond(weights: np.ndarray) -> np.ndarray:
        return (design @ weights.astype(np.float32)).astype(float)

    response = respond(weights)
    local = likelihood(response)
    value = local.value - precision @ weights**2 / 2
    for remaining in reversed(range(_MAX_STEPS)):
        curvature = Curvature(design, precision, likelihood, local)
        gradient = curvature.strengths @ curvature.pulls - precision * weights
        step = curvature.solve(gradient)
        least = _TOLERANCE + _RELATIVE_TOLERANCE * min(abs(value), 300)
        if gradient @ step < 2 * least or not remaining:
            break
        change = respond(step)
        for length in 0.5 ** np.arange(_MAX_HALVINGS):
            moved, trial = weights + length * step, likelihood(response + length * change)
            gain = trial.value - precision @ moved**2 / 2 - value
            if gain > 0.1 * length * gradient @ step:
                break
        if not gain > least / 4:
            break
        weights, response, local, value = moved, response + length * change, trial, value + gain
    return Mode(design, likelihood, delta2, precision, weights, response, local, curvature)
