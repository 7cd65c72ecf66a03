"""Freezes the centres of Gibbs chains that disagree, at the union of the centres of some states.

Each state has a normal prior on its centres' coefficients. The prior on the union is normal too.
It takes its shape from the states' covariances, and gives f the same total variance. A centre gets
no more of that variance for being in many states: how often it was chosen depends on the labels,
which the likelihood is about to count again.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bkm_jax.chains.schedule import Record
from bkm_jax.data.training import Training
from bkm_jax.model.products import in_threads
from bkm_jax.model.settings import Settings
from bkm_jax.model.shapes import pad, round_up
from bkm_jax.model.types import Matrix
from bkm_jax.posterior.draws import Draws
from bkm_jax.sampler.algebra import BASELINE_CURVATURE_SHARE, RIDGE_FLOOR_ROUNDINGS
from bkm_jax.sampler.frozen import Coordinates, FrozenProblem
from bkm_jax.sampler.layout import Layout
from bkm_jax.sampler.platforms import wants_gpu_forms
from bkm_jax.search.likelihood import Likelihood

# Centres in the union. More make it more flexible, and each leapfrog step slower.
_MAX_CENTRES = 1024
# Kernel values, instances times centres (256 MB of float32). This limits the union on large data.
_MAX_CELLS = 2**26
# States that are kept whatever the limits above: one from each of the default four chains.
_MIN_STATES = 4
# Evenly spaced sweeps of each chain that offer their states. They are ordered by a 4-bit index.
_CANDIDATE_SWEEPS = 16
# States over which the curvature is averaged. Each costs a gradient on the whole sample.
_CURVATURE_STATES = 8
# Posterior standard deviations. The step size from which warm-up starts to tune.
_FIRST_STEP_SIZE = 0.2
# Instances whose kernel values are computed at a time, which bounds the temporary arrays.
_BLOCK_ROWS = 2048


def chosen_states(record: Record, num_instances: int) -> np.ndarray:
    """Return the states whose centres are kept, as indices into the flattened (chain, draw).

    States are added, starting with each chain's last, until the union would be too large.
    """
    num_chains, length = record["intercept"].shape
    sweeps = np.unique(np.linspace(length - 1, 0, _CANDIDATE_SWEEPS, dtype=int))[::-1]
    # Bit-reversed order puts distant sweeps first, since neighbours have much the same centres.
    sweeps = sweeps[np.argsort([f"{at:04b}"[::-1] for at in range(len(sweeps))])]
    states = (sweeps[:, None] + length * np.arange(num_chains)[None]).ravel()
    centres = record["centres"].reshape(num_chains * length, -1)
    max_centres = min(_MAX_CENTRES, _MAX_CELLS / num_instances)
    union: set[int] = set()
    for count, state in enumerate(states):
        union |= set(centres[state].tolist())
        if count >= _MIN_STATES and len(union) > max_centres:
            return states[:count]
    return states


@dataclass(frozen=True)
class FrozenCentres:
    """The paper's model given fixed centres, and the map from its chains' positions to β."""

    states: Draws
    """The Gibbs states whose centres are kept."""
    to_coefficients: np.ndarray
    """(centres, functions): β for a unit weight on each basis function."""
    coordinates: Coordinates
    starts: np.ndarray
    """(states, functions + 2): the position of each state."""

    @classmethod
    def of(
        cls, states: Draws, log_delta2: np.ndarray, settings: Settings, sample: Training
    ) -> "FrozenCentres":
        """Find coordinates in which the posterior is about standard normal, and the starts in them.

        `log_delta2` is (states,). The Gram matrix and the curvature come from `sample`, which
        stands for all the bags.
        """
        prior: Any = settings.prior
        gram, curvature = _gram_and_curvature(states, settings, sample)
        root = linalg.cholesky(_prior_covariance(gram, states.coefficients, prior.epsilon), True)

        # Integrating out the intercept leaves a Schur complement as the weights' curvature.
        scale = prior.intercept_scale * settings.fit_intercept
        variance = 1 / (1 + scale**2 * curvature[-1, -1])
        coupling = scale * curvature[-1, :-1] @ root
        complement = root.T @ curvature[:-1, :-1] @ root - variance * np.outer(coupling, coupling)
        curvatures, rotation = linalg.eigh(complement, driver="evd")
        curvatures = curvatures.clip(0)
        intercept_slopes = variance * coupling @ rotation

        # The more weights the data determine, the narrower is the posterior of log δ².
        median = np.median(log_delta2)
        num_determined = np.sum(curvatures / (curvatures + np.exp(-median)))
        spread = min((2 / (prior.mu + num_determined)) ** 0.5, 1)

        size = round_up(len(root), minimum=64, steps=8)
        whitened = linalg.solve_triangular(root, states.coefficients.T.toarray(), lower=True)
        weights = whitened.T @ rotation
        intercepts = (states.intercepts / (scale or 1) + weights @ intercept_slopes) / variance**0.5
        scaled = weights * np.sqrt(curvatures + np.exp(-log_delta2)[:, None])
        # Padding entries are standard normal, and a start at zero would be far from typical.
        padding = np.random.default_rng(0).standard_normal((len(states), size - len(root)))
        starts = np.column_stack([scaled, padding, intercepts, (log_delta2 - median) / spread])
        values = (
            pad(curvatures, size),
            pad(intercept_slopes, size),
            variance**0.5,
            scale,
            (median, spread),
        )
        coordinates = Coordinates(
            *(np.asarray(value, "f4") for value in (*values, prior.mu, prior.nu))
        )
        return cls(states, pad((root @ rotation).T, size).T, coordinates, starts.astype(np.float32))

    def problem(
        self, settings: Settings, features: Matrix, layout: Layout, axis_name: str | None
    ) -> FrozenProblem:
        """Return the chains' input, for one device's bags."""
        coordinates = self.coordinates
        transform = self.to_coefficients.astype(np.float32)
        functions = np.zeros((len(layout.known), transform.shape[1]), np.float32)

        def fill(start: int) -> None:
            columns = _kernel_columns(self.states, settings, features[start : start + _BLOCK_ROWS])
            # Taking out the means keeps the float32 product accurate.
            means = columns.mean(axis=0)
            level = (
                means @ self.to_coefficients
                - coordinates.intercept_scale * coordinates.intercept_slopes
            )
            functions[start : start + len(columns)] = (columns - means) @ transform + level

        in_threads(fill, range(0, features.shape[0], _BLOCK_ROWS))
        # `HamiltonianRun` sets the number of leapfrog steps for each move, in place of this one.
        step_size, num_leaps = np.float32(_FIRST_STEP_SIZE), np.int32(8)
        return FrozenProblem(
            functions, layout, coordinates, step_size, num_leaps, wants_gpu_forms(), axis_name
        )

    def as_gibbs_record(self, record: Record) -> Record:
        """Convert the record of the frozen chains into the form of a record of Gibbs chains."""
        shape, num_centres = record["acceptance"].shape, len(self.states.instances)
        positions = record["position"].reshape(-1, record["position"].shape[2]).astype(float)
        weights, intercept, log_delta2 = (
            np.reshape(draws, (*shape, *np.shape(draws[0])))
            for draws in zip(*map(self.coordinates.parameters, positions), strict=True)
        )
        return {
            "centres": np.broadcast_to(self.states.instances, (*shape, num_centres)),
            "coefficients": (weights @ self.to_coefficients.T).astype(np.float32),
            "intercept": intercept * self.coordinates.intercept_scale,
            "log_delta2": log_delta2,
            "num_active": np.full(shape, num_centres, np.int32),
            **{name: np.zeros(shape, np.int32) for name in ("num_proposed", "num_flips")},
            **{name: np.zeros(shape, bool) for name in ("pool_full", "factorization_failed")},
            **{name: record[name] for name in ("log_likelihood", "acceptance", "num_leaps")},
        }


def _kernel_columns(states: Draws, settings: Settings, features: Matrix) -> np.ndarray:
    """Return Ψ, (instances, centres): the kernel between `features` and the states' centres."""
    points = settings.scaling.points(settings.rank(features))
    return settings.kernel.profile(settings.kernel.pairs(states.centres, points))


def _gram_and_curvature(
    states: Draws, settings: Settings, sample: Training
) -> tuple[np.ndarray, np.ndarray]:
    """Return ΨᵀΨ and the log-likelihood's curvature, each with a last row for the intercept."""
    features = sample.bags.features
    likelihood = Likelihood(sample, settings.supervision, by_instance=True)
    first_states = states.take(np.arange(min(len(states), _CURVATURE_STATES)))
    batches = first_states.responses(settings, settings.rank(features))
    responses = np.hstack([f for _, f in batches])
    # As in the Gibbs chains, the size of an instance's gradient stands for its curvature.
    row_curvatures = np.mean([np.abs(likelihood.gradient(f)) for f in responses], 0)
    counts = np.repeat(sample.sampling_weights(), sample.bags.sizes)
    totals = np.zeros((2, *[len(states.instances) + 1] * 2))
    for rows in (slice(at, at + _BLOCK_ROWS) for at in range(0, len(row_curvatures), _BLOCK_ROWS)):
        columns = _kernel_columns(states, settings, features[rows])
        columns = np.column_stack([columns, np.ones(len(columns))])
        for total, weights in zip(totals, (counts, counts * row_curvatures), strict=True):
            scaled = columns * np.sqrt(weights[rows])[:, None]
            total += scaled.T @ scaled
    return totals[0], totals[1] + BASELINE_CURVATURE_SHARE * np.average(
        row_curvatures, weights=counts
    ) * totals[0]


def _prior_covariance(
    gram: np.ndarray, coefficients: sparse.csr_array, epsilon: float
) -> np.ndarray:
    """Return the prior covariance of the union's coefficients, for δ² = 1.

    A state's own is (G + εI)⁻¹, where G is the Gram matrix of its centres. These are summed, and
    each centre's row and column are divided by the root of the number of states that have it.
    """
    centred_norms = gram.diagonal() - gram[-1] ** 2 / gram[-1, -1]
    ridges = np.maximum(epsilon, RIDGE_FLOOR_ROUNDINGS * np.finfo(np.float32).eps * centred_norms)
    total = np.zeros((len(gram) - 1,) * 2)
    for active in np.split(coefficients.indices, coefficients.indptr[1:-1]):
        block = np.ix_(active, active)
        total[block] += np.linalg.inv(gram[block] + np.diag(ridges[active]))
    counts = np.bincount(coefficients.indices, minlength=len(total))
    shape = (total + total.T) / np.sqrt(np.outer(counts, counts))
    # The trace of C G is the prior variance of f, summed over the instances.
    mean_variance = np.vdot(total, gram[:-1, :-1]) / coefficients.shape[0]
    return shape * mean_variance / np.vdot(shape, gram[:-1, :-1])
