"""The posterior mode of β on fixed centres, with its Gaussian approximation.

w holds the intercept, then β in a `Basis`, so that f = `design` @ w and the prior is diagonal.
The log-likelihood is a `Likelihood` for each of the design's blocks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.special import ndtri

from bkm_jax.model.prior import Prior
from bkm_jax.model.products import matmul
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import Blocks, in_order
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.terms import Local

_MAX_STEPS, _MAX_HALVINGS = 40, 10
_BLOCK = 1024
# A step is not taken for a gain of less than this many nats, plus this share of the log posterior.
_TOLERANCE, _RELATIVE_TOLERANCE = 0.03, 0.003
# From this μ on, δ² is taken as ν/μ. Below, it is moved to where the evidence is highest.
_FIRM, _MAX_ROUNDS = 50, 10


class Part(NamedTuple):
    """The log-likelihood of one block's bags, around their f."""

    likelihood: Likelihood
    response: np.ndarray
    local: Local


class Jacobian:
    """One block's `rows` of A in `Curvature`, a row for each term."""

    def __init__(self, design: np.ndarray, part: Part) -> None:
        self.design, self.part, (likelihood, _, local) = design, part, part
        root = np.sqrt(local.curvature)
        self.rows = likelihood.by_term(local.slope * np.repeat(root, likelihood.sizes)) @ design
        self.pulls, self.strengths = self.rows, (local.score / root).astype(np.float32)
        """Each term's gradient in w is its row of `pulls` times its strength."""
        if local.drift.any():
            self.pulls = (
                self.rows * self.strengths[:, None] + likelihood.by_term(local.drift) @ design
            )
            self.strengths = np.ones_like(self.strengths)


class Curvature:
    """The log-likelihood's `gradient` in w, and the Gauss-Newton H = diag(`precision`) + AᵀA."""

    def __init__(self, design: Blocks, precision: np.ndarray, parts: Sequence[Part]) -> None:
        self._design, self._parts = design, parts
        self._only = [*map(Jacobian, design, parts)] if len(parts) == 1 else None
        self.matrix, self.gradient = np.zeros((len(precision),) * 2), np.zeros(len(precision))
        for one in self.jacobians():
            self.matrix += matmul(one.rows.T, one.rows)
            self.gradient += one.strengths @ one.pulls
        # The last part outweighs the rounding of float32.
        self.matrix.flat[:: len(precision) + 1] += precision + 2e-6 * self.matrix.diagonal()
        self.factor = cho_factor(self.matrix, lower=True, check_finite=False)

    def jacobians(self) -> Iterable[Jacobian]:
        """Return each block's. Several are worked out anew, one at a time."""
        return self._only or map(Jacobian, self._design, self._parts)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        return cho_solve(self.factor, vectors, check_finite=False)

    def inverse(self) -> np.ndarray:
        return self.solve(np.eye(len(self.matrix)))


@dataclass(frozen=True)
class Mode:
    """The most probable w under one prior and one supervision."""

    design: Blocks
    parts: Sequence[Part]
    delta2: float
    precision: np.ndarray
    weights: np.ndarray
    curvature: Curvature

    @property
    def response(self) -> np.ndarray:
        """Each instance's f."""
        return self._by_instance([part.response for part in self.parts])

    @property
    def log_likelihood(self) -> float:
        return _value(self.parts)

    @property
    def evidence(self) -> float:
        """Laplace's approximation to the log-probability of the labels."""
        volume = (
            np.log(self.precision).sum() / 2 - np.log(self.curvature.factor[0].diagonal()).sum()
        )
        return float(self.log_likelihood - self.precision @ self.weights**2 / 2 + volume)

    def left_out(self) -> np.ndarray:
        """Return each instance's f after one Newton step that forgets its group of bags."""
        inverse = self.curvature.inverse().astype(np.float32)
        jacobians = self.curvature.jacobians()
        return self._by_instance([self._left_out(one, inverse) for one in jacobians])

    def draw(
        self, likelihoods: Sequence[Likelihood], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return (count, w) draws, with the curvature of `likelihoods`. Their mean is the mode."""
        parts = _parts(likelihoods, [part.response for part in self.parts])
        factor = Curvature(self.design, self.precision, parts).factor
        noise = rng.standard_normal((count, len(self.weights)))
        noise -= noise.mean(axis=0)
        return self.weights + solve_triangular(factor[0], noise.T, lower=True, trans="T").T

    def _by_instance(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return in_order(values, (part.likelihood.training.numbers() for part in self.parts))

    def _left_out(self, jacobian: Jacobian, inverse: np.ndarray) -> np.ndarray:
        design, rows, (likelihood, response, _) = jacobian.design, jacobian.rows, jacobian.part
        gradients = likelihood.by_group(jacobian.strengths) @ jacobian.pulls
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
        return response - change


def find_mode(
    basis: Basis,
    design: Blocks,
    likelihoods: Sequence[Likelihood],
    prior: Prior,
    fit_intercept: bool,
    start: np.ndarray | None = None,
) -> Mode:
    """Return the mode under a complete `prior`. `design` is that of its ε."""
    assert prior.mu and prior.nu and prior.epsilon
    size, is_firm = next(iter(design)).shape[1], prior.mu >= _FIRM
    if start is None:
        sizes = np.array([len(one.groups) for one in likelihoods])
        rate = sizes / sizes.sum() @ [one.rate for one in likelihoods]
        start = np.r_[ndtri(np.clip(rate, 1e-6, 0.9)) * fit_intercept, np.zeros(size - 1)]
    vague = (prior.nu + basis.num_instances) / (prior.mu + len(basis.spectrum))
    delta2 = prior.nu / prior.mu if is_firm else vague
    for _ in range(_MAX_ROUNDS):
        pinned = prior.intercept_scale**-2 if fit_intercept else 1e20
        precision = np.r_[pinned, basis.precision(prior.epsilon, delta2)[: size - 1]]
        mode = _climb(design, likelihoods, delta2, precision, start)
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
    design: Blocks,
    likelihoods: Sequence[Likelihood],
    delta2: float,
    precision: np.ndarray,
    weights: np.ndarray,
) -> Mode:
    """Take Gauss-Newton steps from `weights`, each halved until it gains."""

    def respond(weights: np.ndarray) -> list[np.ndarray]:
        return [(block @ weights.astype(np.float32)).astype(float) for block in design]

    parts = _parts(likelihoods, respond(weights))
    value = _value(parts) - precision @ weights**2 / 2
    for remaining in reversed(range(_MAX_STEPS)):
        curvature = Curvature(design, precision, parts)
        gradient = curvature.gradient - precision * weights
        step = curvature.solve(gradient)
        least = _TOLERANCE + _RELATIVE_TOLERANCE * min(abs(value), 300)
        if gradient @ step < 2 * least or not remaining:
            break
        lines = list(zip(parts, respond(step), strict=True))
        for length in 0.5 ** np.arange(_MAX_HALVINGS):
            moved = weights + length * step
            trial = _parts(likelihoods, [part.response + length * change for part, change in lines])
            gain = _value(trial) - precision @ moved**2 / 2 - value
            if gain > 0.1 * length * gradient @ step:
                break
        if not gain > least / 4:
            break
        weights, parts, value = moved, trial, value + gain
    return Mode(design, parts, delta2, precision, weights, curvature)


def _parts(likelihoods: Sequence[Likelihood], responses: Sequence[np.ndarray]) -> list[Part]:
    return [Part(one, f, one(f)) for one, f in zip(likelihoods, responses, strict=True)]


def _value(parts: Sequence[Part]) -> float:
    return sum(part.local.value for part in parts)
