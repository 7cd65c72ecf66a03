"""The posterior mode of β on fixed centres, with its Gaussian approximation.

The position w holds the intercept, then β in a `Basis`, so that f = `design` @ w and the prior
is diagonal. The log-likelihood is a sum of one `Likelihood` for each of the design's blocks.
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
from bkm_jax.search.blocks import Blocks, merge_in_order
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.terms import Derivatives

# Gauss-Newton steps for one mode. The limit bounds the time spent on a candidate that is slow.
_MAX_STEPS = 40
# Step lengths tried in a line search, each half the last. The shortest is too short to matter.
_MAX_HALVINGS = 10
# The share of the gain that the gradient predicts which a step must achieve (Armijo's rule).
_SUFFICIENT_GAIN = 0.1
# Nats. The search stops when a step promises less, since the evidence would hardly change.
_TOLERANCE = 0.03
# The share of the log posterior that is added to that tolerance, which saves steps on more data.
_RELATIVE_TOLERANCE = 0.003
# Nats. A larger log posterior counts as this large, which keeps the tolerance under a nat.
_MAX_TOLERANCE_SCALE = 300
# The divisor of the tolerance for the gain that a step achieved, which may fall short of promise.
_ACHIEVED_GAIN_DIVISOR = 4
# The share by which the curvature's diagonal is raised, to outweigh the rounding of float32.
_JITTER = 2e-6
# Added to the identity in Woodbury's system, which rounding could otherwise make singular.
_WOODBURY_JITTER = 1e-4
# The highest share of positives that a start assumes, which keeps its intercept finite.
_MAX_START_RATE = 0.9
# Degrees of freedom. From this μ on, the prior is narrow enough to take δ² as ν/μ. Below it, δ² is
# moved to where the evidence is highest.
_MIN_FIXED_SCALE_MU = 50
# Updates of δ². Each costs another mode.
_MAX_ROUNDS = 10
# The change in log δ² below which those updates stop. A smaller one takes more rounds.
_SCALE_TOLERANCE = 0.1
# Rows whose left-out f is computed at a time, which bounds a temporary (rows, w) array.
_BATCH_ROWS = 1024


class Part(NamedTuple):
    """One block's likelihood, evaluated at the `response` f of its instances."""

    likelihood: Likelihood
    response: np.ndarray
    derivatives: Derivatives


class Jacobian:
    """One block's share of the curvature and the gradient, with a row for each term.

    Attributes
    ----------
    rows
        (terms, w): the rows of A in `Curvature`, each √curvature · ∂margin/∂w.
    gradient_rows, gradient_scales
        (terms, w) and (terms,). A term's gradient in w is its row times its scale.
    """

    def __init__(self, design: np.ndarray, part: Part) -> None:
        self.design, self.part = design, part
        likelihood, _, derivatives = part
        root = np.sqrt(derivatives.curvature)
        slopes = derivatives.slope * np.repeat(root, likelihood.sizes)
        self.rows = likelihood.by_term(slopes) @ design
        self.gradient_rows = self.rows
        self.gradient_scales = (derivatives.score / root).astype(np.float32)
        if derivatives.direct_slope.any():
            direct = likelihood.by_term(derivatives.direct_slope) @ design
            self.gradient_rows = self.rows * self.gradient_scales[:, None] + direct
            self.gradient_scales = np.ones_like(self.gradient_scales)


class Curvature:
    """The log-likelihood's `gradient` in w, and the Gauss-Newton H = diag(`precision`) + AᵀA."""

    def __init__(self, design: Blocks, precision: np.ndarray, parts: Sequence[Part]) -> None:
        self._design, self._parts = design, parts
        self._cached = [*map(Jacobian, design, parts)] if len(parts) == 1 else None
        self.matrix, self.gradient = np.zeros((len(precision),) * 2), np.zeros(len(precision))
        for jacobian in self.jacobians():
            self.matrix += matmul(jacobian.rows.T, jacobian.rows)
            self.gradient += jacobian.gradient_scales @ jacobian.gradient_rows
        self.matrix.flat[:: len(precision) + 1] += precision + _JITTER * self.matrix.diagonal()
        self.factor = cho_factor(self.matrix, lower=True, check_finite=False)

    def jacobians(self) -> Iterable[Jacobian]:
        """Return each block's `Jacobian`. Several are computed afresh, to save memory."""
        return self._cached or map(Jacobian, self._design, self._parts)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Return H⁻¹ `vectors`."""
        return cho_solve(self.factor, vectors, check_finite=False)

    def inverse(self) -> np.ndarray:
        return self.solve(np.eye(len(self.matrix)))


@dataclass(frozen=True)
class Mode:
    """The most probable `position` w under one prior and one supervision."""

    design: Blocks
    parts: Sequence[Part]
    delta2: float
    precision: np.ndarray
    """The diagonal of the prior precision of w."""
    position: np.ndarray
    curvature: Curvature

    @property
    def response(self) -> np.ndarray:
        """Each instance's f."""
        return self._by_instance([part.response for part in self.parts])

    @property
    def log_likelihood(self) -> float:
        return _log_likelihood(self.parts)

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation to the log-probability of the labels."""
        log_root_determinant = np.log(self.curvature.factor[0].diagonal()).sum()
        volume = np.log(self.precision).sum() / 2 - log_root_determinant
        return float(self.log_likelihood - self.precision @ self.position**2 / 2 + volume)

    def left_out(self) -> np.ndarray:
        """Return each instance's f after one Newton step that leaves out its group of bags."""
        inverse = self.curvature.inverse().astype(np.float32)
        jacobians = self.curvature.jacobians()
        return self._by_instance([self._left_out(jacobian, inverse) for jacobian in jacobians])

    def draw(
        self, likelihoods: Sequence[Likelihood], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return (count, w) draws, with the curvature of `likelihoods`. Their mean is the mode."""
        parts = _evaluate(likelihoods, [part.response for part in self.parts])
        factor = Curvature(self.design, self.precision, parts).factor
        noise = rng.standard_normal((count, len(self.position)))
        noise -= noise.mean(axis=0)
        return self.position + solve_triangular(factor[0], noise.T, lower=True, trans="T").T

    def _by_instance(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return merge_in_order(values, (part.likelihood.training.numbers() for part in self.parts))

    def _left_out(self, jacobian: Jacobian, inverse: np.ndarray) -> np.ndarray:
        """Return `left_out` for one block, given H⁻¹."""
        design, rows = jacobian.design, jacobian.rows
        likelihood, response, _ = jacobian.part
        gradients = likelihood.by_group(jacobian.gradient_scales) @ jacobian.gradient_rows
        steps = matmul(gradients, inverse)
        for groups, terms in likelihood.groups_by_size:
            group_rows = rows[terms]
            if terms.shape[1] <= len(inverse):
                # Woodbury's identity: the system is the size of the group, not of w.
                flat = group_rows.reshape(-1, len(inverse))
                solved = matmul(flat, inverse).reshape(group_rows.shape)
                identity = np.eye(terms.shape[1], dtype=np.float32)
                system = (1 + _WOODBURY_JITTER) * identity - group_rows @ solved.mT
                extra = np.linalg.solve(system, group_rows @ steps[groups, :, None])
                steps[groups] += (extra.mT @ solved)[:, 0]
            else:
                remaining = self.curvature.matrix - group_rows.mT @ group_rows
                steps[groups] = np.linalg.solve(remaining, gradients[groups, :, None])[..., 0]
        change = np.empty(len(design))
        for batch in (slice(at, at + _BATCH_ROWS) for at in range(0, len(design), _BATCH_ROWS)):
            change[batch] = np.vecdot(design[batch], steps[likelihood.groups[batch]])
        return response - change


def find_mode(
    basis: Basis,
    design: Blocks,
    likelihoods: Sequence[Likelihood],
    prior: Prior,
    fit_intercept: bool,
    start: np.ndarray | None = None,
) -> Mode:
    """Return the mode under a complete `prior`. `design` must be `basis.design(prior.epsilon)`."""
    assert prior.mu and prior.nu and prior.epsilon
    size = next(iter(design)).shape[1]
    is_scale_fixed = prior.mu >= _MIN_FIXED_SCALE_MU
    if start is None:
        sizes = np.array([len(likelihood.groups) for likelihood in likelihoods])
        rate = sizes / sizes.sum() @ [likelihood.rate for likelihood in likelihoods]
        intercept = ndtri(np.clip(rate, 1e-6, _MAX_START_RATE)) * fit_intercept
        start = np.r_[intercept, np.zeros(size - 1)]
    first_guess = (prior.nu + basis.num_instances) / (prior.mu + len(basis.spectrum))
    delta2 = prior.nu / prior.mu if is_scale_fixed else first_guess
    for _ in range(_MAX_ROUNDS):
        intercept_precision = prior.intercept_scale**-2 if fit_intercept else 1e20
        precision = np.r_[intercept_precision, basis.precision(prior.epsilon, delta2)[: size - 1]]
        mode = _gauss_newton(design, likelihoods, delta2, precision, start)
        if is_scale_fixed:
            break
        # MacKay's fixed point: eq. 18 with K replaced by the directions the labels determine.
        num_determined = np.sum((1 - precision * mode.curvature.inverse().diagonal())[1:])
        energy = delta2 * precision[1:] @ mode.position[1:] ** 2
        start = mode.position
        delta2 = (prior.nu + energy) / (prior.mu + max(num_determined, 0))
        if abs(np.log(delta2 / mode.delta2)) < _SCALE_TOLERANCE:
            break
    return mode


def _gauss_newton(
    design: Blocks,
    likelihoods: Sequence[Likelihood],
    delta2: float,
    precision: np.ndarray,
    position: np.ndarray,
) -> Mode:
    """Take Gauss-Newton steps from `position`, halving each step until it gains enough."""

    def responses_at(position: np.ndarray) -> list[np.ndarray]:
        return [(block @ position.astype(np.float32)).astype(float) for block in design]

    parts = _evaluate(likelihoods, responses_at(position))
    value = _log_likelihood(parts) - precision @ position**2 / 2
    for remaining in reversed(range(_MAX_STEPS)):
        curvature = Curvature(design, precision, parts)
        gradient = curvature.gradient - precision * position
        step = curvature.solve(gradient)
        tolerance = _TOLERANCE + _RELATIVE_TOLERANCE * min(abs(value), _MAX_TOLERANCE_SCALE)
        if gradient @ step < 2 * tolerance or not remaining:
            break
        lines = list(zip(parts, responses_at(step), strict=True))
        for length in 0.5 ** np.arange(_MAX_HALVINGS):
            moved = position + length * step
            responses = [part.response + length * change for part, change in lines]
            trial = _evaluate(likelihoods, responses)
            gain = _log_likelihood(trial) - precision @ moved**2 / 2 - value
            if gain > _SUFFICIENT_GAIN * length * gradient @ step:
                break
        if not gain > tolerance / _ACHIEVED_GAIN_DIVISOR:
            break
        position, parts, value = moved, trial, value + gain
    return Mode(design, parts, delta2, precision, position, curvature)


def _evaluate(likelihoods: Sequence[Likelihood], responses: Sequence[np.ndarray]) -> list[Part]:
    pairs = zip(likelihoods, responses, strict=True)
    return [Part(likelihood, f, likelihood(f)) for likelihood, f in pairs]


def _log_likelihood(parts: Sequence[Part]) -> float:
    return sum(part.derivatives.value for part in parts)
